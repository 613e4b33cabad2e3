//! Keeps an output from overwriting a script or a trace. An option whose file was forgotten takes the next word.

use std::{fs::File, io::Read, path::Path};

const SCRIPT_ENDINGS: [&str; 6] = ["py", "pyw", "pyc", "pyz", "ipynb", "sh"];

/// What writing to this path would destroy, if it is something that no summary or report could be.
pub fn protected_kind(path: &Path) -> Option<&'static str> {
    // Reading a pipe or a terminal would wait, or take another reader's bytes.
    if !path.is_file() {
        None
    } else if is_script(path) {
        Some("script")
    } else {
        elbowroom_trace::is_input(path).then_some("trace")
    }
}

fn is_script(path: &Path) -> bool {
    let mut start = [0; 2];
    path.extension().is_some_and(|ending| SCRIPT_ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known)))
        || File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!"
}
