//! Tries the C++ compiler without torch's headers.

use std::{
    env,
    path::Path,
    process::{Command, Stdio},
};

/// The name and version of the compiler that would build the shim, or why it could not.
pub fn working_compiler() -> Result<String, String> {
    let named = env::var("CXX").ok().filter(|name| !name.trim().is_empty());
    let compilers = named.map_or(["g++", "c++", "clang++"].map(String::from).to_vec(), |name| vec![name]);
    let run = |compiler: &str, arguments: &[&str]| {
        let words = if Path::new(compiler).is_file() { vec![compiler] } else { compiler.split_whitespace().collect() };
        Command::new(words[0]).args(&words[1..]).args(arguments).stdin(Stdio::null()).output().ok()
    };
    let trial = ["-std=c++17", "-fsyntax-only", "-include", "cstddef", "-x", "c++", "/dev/null"];
    let found = compilers.iter().find_map(|compiler| Some((compiler, run(compiler, &trial)?)));
    let (compiler, tried) = found.ok_or_else(|| format!("{} cannot be run", compilers[0]))?;
    let first_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().next().map(str::to_owned);
    if !tried.status.success() {
        let cause = first_line(&tried.stderr).unwrap_or_else(|| tried.status.to_string());
        return Err(format!("{compiler} does not compile C++17: {cause}"));
    }
    Ok(run(compiler, &["--version"]).and_then(|ran| first_line(&ran.stdout)).unwrap_or_else(|| compiler.clone()))
}
