//! Finds and runs the C++ compiler.

use std::{
    env,
    fs::File,
    io::{self, Read, Seek},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{Pid, Signal, kill_process_group},
};

/// Gives `run` the first compiler that it can start, and returns its name too. The error is the name that was wanted.
fn with_compiler<T>(run: impl Fn(&mut Command) -> io::Result<T>) -> Result<(String, T), String> {
    let named = env::var("CXX").ok().filter(|name| !name.trim().is_empty());
    let compilers = named.map_or(["g++", "c++", "clang++"].map(String::from).to_vec(), |name| vec![name]);
    let attempt = |compiler: &String| {
        // CXX may be a command with arguments, such as "ccache g++", or a path with spaces.
        let words =
            if Path::new(compiler).is_file() { vec![&**compiler] } else { compiler.split_whitespace().collect() };
        // Its messages are read, so they must not be translated.
        let ran = run(Command::new(words[0]).args(&words[1..]).env("LC_ALL", "C").stdin(Stdio::null()));
        Some((compiler.clone(), ran.ok()?))
    };
    compilers.iter().find_map(attempt).ok_or_else(|| compilers[0].clone())
}

/// The name and version of the compiler that would build the shim, or why it could not.
pub fn working_compiler() -> Result<String, String> {
    let run = |arguments: &[&str]| with_compiler(|command| command.args(arguments).output());
    let trial = ["-std=c++17", "-fsyntax-only", "-include", "cstddef", "-x", "c++", "/dev/null"];
    let (compiler, tried) = run(&trial).map_err(|name| format!("{name} cannot be run"))?;
    let first_line = |bytes: &[u8]| String::from_utf8_lossy(bytes).lines().next().map(str::to_owned);
    if !tried.status.success() {
        let cause = first_line(&tried.stderr).unwrap_or_else(|| tried.status.to_string());
        return Err(format!("{compiler} does not compile C++17: {cause}"));
    }
    Ok(run(&["--version"]).ok().and_then(|ran| first_line(&ran.1.stdout)).unwrap_or(compiler))
}

/// A compiler in a process group of its own, so that dropping it stops the programs that it has started too.
pub struct Running {
    child: Child,
    /// In memory: a pipe would fill up unread, and the disk may be full already.
    messages: File,
}

impl Running {
    /// The error is the name of the compiler that was wanted.
    pub fn start(configure: impl Fn(&mut Command) -> &mut Command) -> Result<Self, String> {
        let started = with_compiler(|command| {
            let messages = File::from(memfd_create("compiler", MemfdFlags::CLOEXEC)?);
            let command = configure(command).process_group(0).stdout(Stdio::null()).stderr(messages.try_clone()?);
            Ok(Self { child: command.spawn()?, messages })
        });
        started.map(|(_, running)| running)
    }

    /// How it ended and what it said, once it has ended. A program that ignores SIGCHLD never learns the status.
    pub fn ending(&mut self) -> Option<(Option<ExitStatus>, String)> {
        let status = self.child.try_wait().transpose()?.ok();
        let mut messages = Vec::new();
        let _ = self.messages.rewind().and_then(|()| self.messages.read_to_end(&mut messages));
        Some((status, String::from_utf8_lossy(&messages).into_owned()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
