//! Finds and runs the C++ compiler.

use std::{
    env,
    ffi::OsStr,
    path::Path,
    process::{Command, Output, Stdio},
};

/// Runs the first compiler that can be run, and gives its name too. The error is the name of the one that was wanted.
pub(crate) fn run_compiler(arguments: &[impl AsRef<OsStr>]) -> Result<(String, Output), String> {
    let named = env::var("CXX").ok().filter(|name| !name.trim().is_empty());
    let compilers = named.map_or(["g++", "c++", "clang++"].map(String::from).to_vec(), |name| vec![name]);
    let run = |compiler: &String| {
        // CXX may be a command with arguments, such as "ccache g++", or a path with spaces.
        let words =
            if Path::new(compiler).is_file() { vec![&**compiler] } else { compiler.split_whitespace().collect() };
        let output = Command::new(words[0]).args(&words[1..]).args(arguments).stdin(Stdio::null()).output();
        Some((compiler.clone(), output.ok()?))
    };
    compilers.iter().find_map(run).ok_or_else(|| compilers[0].clone())
}

/// The name and version of the compiler that would build the shim, or why it could not.
pub fn working_compiler() -> Result<String, String> {
    let trial = ["-std=c++17", "-fsyntax-only", "-include", "cstddef", "-x", "c++", "/dev/null"];
    let (compiler, tried) = run_compiler(&trial).map_err(|name| format!("{name} cannot be run"))?;
    let first_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().next().map(str::to_owned);
    if !tried.status.success() {
        let cause = first_line(&tried.stderr).unwrap_or_else(|| tried.status.to_string());
        return Err(format!("{compiler} does not compile C++17: {cause}"));
    }
    Ok(run_compiler(&["--version"]).ok().and_then(|ran| first_line(&ran.1.stdout)).unwrap_or(compiler))
}
