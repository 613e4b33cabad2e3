//! `elbowroom doctor`.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use clap::Args;

use crate::{
    CommandError,
    output::{Format, print_line},
};

/// Check the driver, torch, the compiler and elbowroom's C++ shim, and try an allocation
#[derive(Args)]
#[command(after_help = "Exits with 1 if a check fails. Having no GPU is not a failure.

Example:
  elbowroom doctor --format json")]
pub struct Doctor {
    /// The output format
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

impl Doctor {
    pub fn execute(self, python: &Path) -> Result<(), CommandError> {
        if io::stderr().is_terminal() {
            eprintln!("elbowroom: checking. The first run compiles the C++ shim, which can take a minute");
        }
        let checks = elbowroom_doctor::examine(python);
        print_line(&self.format.of(&checks.answer()))?;
        match checks.failures().join(", ") {
            names if names.is_empty() => Ok(()),
            names => Err(CommandError { code: 1, message: format!("these checks failed: {names}") }),
        }
    }
}
