//! `elbowroom completions`.

use clap::{Args, Command, ValueEnum};
use clap_complete::aot;

use crate::{CommandError, output::print_line};

#[derive(Clone, Copy, ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

/// Print the script that lets a shell complete elbowroom's commands and options
#[derive(Args)]
#[command(after_help = "Examples:
  elbowroom completions bash > ~/.local/share/bash-completion/completions/elbowroom
  elbowroom completions zsh > ~/.zfunc/_elbowroom
  elbowroom completions fish > ~/.config/fish/completions/elbowroom.fish")]
pub struct Completions {
    /// The shell to write it for
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn execute(self, mut top: Command) -> Result<(), CommandError> {
        let shell = match self.shell {
            Shell::Bash => aot::Shell::Bash,
            Shell::Zsh => aot::Shell::Zsh,
            Shell::Fish => aot::Shell::Fish,
        };
        // The generator panics if a write fails, as to a closed pipe.
        let mut script = Vec::new();
        aot::generate(shell, &mut top, "elbowroom", &mut script);
        // With two colons, zsh would complete no option after a report's first file.
        print_line(String::from_utf8_lossy(&script).replace("'*::files", "'*:files").trim_end()).map(drop)
    }
}
