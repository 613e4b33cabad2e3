//! The `elbowroom` command.
#![forbid(unsafe_code)]

mod answers;
mod doctor;
mod progress;
mod replay;
mod report;
mod run;
mod settings;
mod status;

use std::{ffi::OsString, path::Path};

use clap::{Parser, Subcommand};
pub use settings::{Devices, PARENT_VARIABLE, Settings, Spill};

/// A GPU memory manager that slips under unmodified PyTorch.
#[derive(Parser)]
#[command(name = "elbowroom", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Report(report::Report),
    Replay(replay::Replay),
    Status(status::Status),
    Doctor(doctor::Doctor),
}

/// Why a command stopped, and the exit code for it.
struct Stop {
    code: i32,
    message: String,
}

impl Stop {
    fn bad_input(message: String) -> Self {
        Self { code: 2, message }
    }
}

/// Runs the command and returns its exit code. `python` is the interpreter that elbowroom is installed in.
pub fn main(arguments: Vec<OsString>, python: &Path) -> i32 {
    let parsed = match Arguments::try_parse_from([OsString::from("elbowroom")].iter().chain(&arguments)) {
        Ok(parsed) => parsed,
        Err(error) => {
            let _ = error.print();
            return error.exit_code();
        }
    };
    let outcome = match parsed.command {
        Command::Run(run) => Err(run.execute(&arguments, python)),
        Command::Report(report) => report.execute(),
        Command::Replay(replay) => replay.execute(),
        Command::Status(status) => status.execute(python),
        Command::Doctor(doctor) => doctor.execute(python),
    };
    outcome.err().map_or(0, |Stop { code, message }| {
        eprintln!("elbowroom: {message}");
        code
    })
}
