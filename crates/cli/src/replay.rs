//! `elbowroom replay`.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use elbowroom_core::{Budget, Limits, Size};
use elbowroom_report::{files_of_ranks, replay_failure, replay_json, replay_text};
use elbowroom_runtime::settings::Spill;
use elbowroom_trace::replay_file;

use crate::{
    CommandError, arguments,
    output::{Format, print_line},
    progress::{progress_bar, show},
};

/// Run an allocation trace through the allocator on a simulated GPU
#[derive(Args)]
#[command(after_help = "Exits with 1 if the trace does not fit, and 2 if it cannot be read.

Examples:
  elbowroom replay snapshot.pickle --budget 12GB
  elbowroom replay trace.csv.gz --budget 12GB --format json")]
pub struct Replay {
    /// A recording, a PyTorch snapshot pickle, or a CSV trace with the columns event,id,bytes,stream
    #[arg(value_name = "FILE", value_parser = arguments::path(), value_hint = ValueHint::FilePath)]
    trace: PathBuf,

    /// The most memory to reserve: 8GiB, 7.5G, 6000MB
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = absolute_size, value_hint = ValueHint::Other)]
    budget: Option<u64>,

    /// Spill what does not fit to host memory; auto allows up to the size of the budget [default: off]
    #[arg(long, value_name = "auto|off|SIZE", allow_hyphen_values = true)]
    #[arg(value_parser = arguments::offering::<Spill>(&["auto", "off"]), hide_possible_values = true)]
    spill: Option<Spill>,

    /// The output format
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

fn absolute_size(text: &str) -> Result<u64, String> {
    absolute(text.parse::<Budget>()?.0)
}

fn absolute(size: Size) -> Result<u64, String> {
    match size {
        Size::Bytes(bytes) => Ok(bytes),
        Size::Percent(_) => {
            Err("a percentage needs a real device, and a replay has none. Write a size like 8GiB".into())
        }
    }
}

impl Replay {
    pub fn execute(self) -> Result<(), CommandError> {
        let spill = match self.spill.unwrap_or(Spill::Off) {
            Spill::Off => 0,
            // The RAM of the machine that would run the job is not known.
            Spill::Auto => self.budget.unwrap_or(0),
            Spill::UpTo(size) => absolute(size).map_err(CommandError::bad_input)?,
        };
        let limits = Limits { budget: self.budget, cap: None, spill };
        if let Some(first) = files_of_ranks(&self.trace).first() {
            let (named, first) = (self.trace.display(), first.display());
            return Err(CommandError::bad_input(format!(
                "{named}: each rank wrote its own file. Name one, such as {first}"
            )));
        }
        let bar = progress_bar();
        let result = replay_file(&self.trace, limits, &mut |share| show(&bar, share))
            .map_err(|error| CommandError::bad_input(format!("{}: {error}", self.trace.display())))?;
        let report = match self.format {
            Format::Text => replay_text(&result),
            Format::Json => replay_json(&result),
        };
        bar.finish_and_clear();
        print_line(report.trim_end())?;
        result.failure.map_or(Ok(()), |failure| Err(CommandError { code: 1, message: replay_failure(&failure) }))
    }
}
