//! Tells the user's source files from everyone else's.

use std::sync::OnceLock;

use pyo3::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    User,
    Library,
    /// Python's own, torch's, or generated.
    Platform,
    Elbowroom,
}

struct Directories {
    elbowroom: String,
    torch: String,
    python: String,
}

static DIRECTORIES: OnceLock<Directories> = OnceLock::new();

pub fn learn_directories(py: Python<'_>) -> PyResult<()> {
    if DIRECTORIES.get().is_none() {
        let directory = |module: &str| -> PyResult<String> {
            let file = py.import(module)?.getattr("__file__")?.str()?.to_string_lossy().into_owned();
            Ok(file[..file.rfind('/').map_or(file.len(), |at| at + 1)].to_owned())
        };
        let found = Directories {
            elbowroom: directory("elbowroom")?,
            torch: directory("torch")?,
            python: directory("functools")?,
        };
        DIRECTORIES.get_or_init(|| found);
    }
    Ok(())
}

pub fn source_of(file: &str) -> Source {
    let Some(directories) = DIRECTORIES.get() else { return Source::Platform };
    let is_generated =
        ["<frozen ", "<eval_with_key>", "<shim>", "<decorator-gen"].iter().any(|start| file.starts_with(start))
            || file.contains("/torchinductor_");
    let is_launcher = file.rsplit('/').nth(1) == Some("bin") && !file.ends_with(".py");
    match file {
        _ if file.starts_with(&directories.elbowroom) => Source::Elbowroom,
        _ if file.starts_with(&directories.torch) || is_generated || is_launcher => Source::Platform,
        _ if file.contains("/site-packages/") || file.contains("/dist-packages/") => Source::Library,
        _ if file.starts_with(&directories.python) => Source::Platform,
        _ => Source::User,
    }
}
