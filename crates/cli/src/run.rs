//! `elbowroom run`: becomes the user's program, with elbowroom switched on through the environment.
//!
//! Since the process is replaced, arguments, stdin, signals, tracebacks and the exit code are the program's own.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    path::{self, Path},
    process::Command,
};

use clap::{Args, ValueHint};
use elbowroom_report::{Summary, SummaryFile};

use crate::{PARENT_VARIABLE, Settings, Stop, overwriting::casualty};

/// Run a Python script, a module or any command under elbowroom
#[derive(Args)]
#[command(
    override_usage = "elbowroom run [OPTIONS] SCRIPT [ARGS]...
       elbowroom run [OPTIONS] -m MODULE [ARGS]...
       elbowroom run [OPTIONS] -- COMMAND [ARGS]...",
    after_help = "Examples:
  elbowroom run --budget 8GiB train.py --epochs 3
  elbowroom run --record run.elbow train.py
  elbowroom run -m pytest tests/
  elbowroom run --summary memory.json -- torchrun --nproc-per-node 2 train.py"
)]
pub struct Run {
    #[command(flatten)]
    settings: Settings,

    /// Run a module, as python -m does
    #[arg(short, value_name = "MODULE", num_args = 1.., allow_hyphen_values = true)]
    module: Vec<OsString>,

    /// The script or the command, and its arguments
    #[arg(value_name = "SCRIPT", trailing_var_arg = true, required_unless_present = "module")]
    #[arg(value_hint = ValueHint::AnyPath)]
    program: Vec<OsString>,
}

impl Run {
    /// Returns only on failure. `arguments` is the whole command line, as parsing drops the `--`.
    pub fn execute(mut self, arguments: &[OsString], python: &Path) -> Stop {
        if elbowroom_doctor::is_autoload_off() {
            return Stop::bad_input(
                "TORCH_DEVICE_BACKEND_AUTOLOAD stops torch from loading elbowroom. Unset it, or call \
                 elbowroom.install() in the script"
                    .into(),
            );
        }
        if let Err(stop) = self.start_summary().and_then(|()| self.check_recording()) {
            return stop;
        }
        let mut command = self.command(arguments, python);
        let error = command.envs(self.settings.environment()).env_remove(PARENT_VARIABLE).exec();
        let name = command.get_program().display();
        let message = format!("cannot run {name}: {error}. After -- comes a command; a Python script needs no --");
        Stop { code: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }, message }
    }

    fn command(&self, arguments: &[OsString], python: &Path) -> Command {
        let mut command = Command::new(python);
        if !self.module.is_empty() {
            command.arg("-m").args(&self.module).args(&self.program);
        } else if arguments[arguments.len() - self.program.len() - 1] != "--" {
            command.args(&self.program);
        } else {
            command = Command::new(&self.program[0]);
            command.args(&self.program[1..]).envs(search_path(python).map(|path| ("PATH", path)));
        }
        command
    }

    /// Finds a bad path before the job starts. `--record train.py`, with the file forgotten, must not cost the script.
    fn check_recording(&mut self) -> Result<(), Stop> {
        let Some(named) = &mut self.settings.record else { return Ok(()) };
        let refuse = |cause: &dyn std::fmt::Display| {
            Stop::bad_input(format!(
                "cannot write the recording {}: {cause}. Name a new file in a writable directory",
                named.display()
            ))
        };
        if elbowroom_trace::is_another_file(named) {
            return Err(refuse(&"it exists, and is not a recording"));
        }
        let existed = named.exists();
        std::fs::File::options().append(true).create(true).open(&named).map_err(|error| refuse(&error.kind()))?;
        // Left in place, an earlier run would pass for this one if this one wrote nothing, or only its ranks' files.
        if !existed || named.symlink_metadata().is_ok_and(|file| file.is_file()) {
            let _ = std::fs::remove_file(&named);
        }
        *named = path::absolute(&named).map_err(|error| refuse(&error))?;
        Ok(())
    }

    /// An empty summary finds a bad path before the job starts, and replaces an earlier run's figures.
    fn start_summary(&mut self) -> Result<(), Stop> {
        let Some(named) = &mut self.settings.summary else { return Ok(()) };
        let is_named_as_script = named.extension().is_some_and(|ending| ending == "py");
        if let Some(kind) = is_named_as_script.then_some("script").or_else(|| casualty(named)) {
            let named = named.display();
            return Err(Stop::bad_input(format!(
                "the summary would replace the {kind} {named}. Give it a file of its own, as in --summary memory.json"
            )));
        }
        let started = path::absolute(&named).and_then(|absolute| {
            *named = absolute.clone();
            SummaryFile::new(absolute).write(None, Summary::new(Vec::new()))
        });
        started.map_err(|error| {
            let (named, cause) = (named.display(), error.kind());
            Stop::bad_input(format!("cannot write the summary {named}: {cause}. Name a file in a writable directory"))
        })
    }
}

/// A `PATH` on which `python` and `torchrun` are those of elbowroom's environment, if it is not activated.
fn search_path(python: &Path) -> Option<OsString> {
    let directory = python.parent()?;
    let present: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or("/usr/bin:/bin".into())).collect();
    if present.iter().any(|entry| entry == directory) {
        return None;
    }
    env::join_paths([directory.to_owned()].into_iter().chain(present)).ok()
}
