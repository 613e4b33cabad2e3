//! Puts figures, holders and histories into text, JSON, HTML and Perfetto's format.
#![forbid(unsafe_code)]

mod document;
mod explanation;
mod fixes;
mod holders;
mod notebook_plot;
mod out_of_memory;
mod overwrite_check;
mod rank_files;
mod replay;
mod run_report;
mod spill_warning;
mod summary;

pub use document::{Answer, Page, escape};
pub use explanation::{Crowd, Explanation};
pub use fixes::fix;
pub use holders::{growth_warning, holders_answer, leaks_answer, peak_page, why_answer};
pub use notebook_plot::{Cell, cells_svg, cells_text};
pub use out_of_memory::out_of_memory;
pub use overwrite_check::{is_other_than_a_report, is_other_than_a_summary, replace};
pub use rank_files::{files_of_ranks, path_of_rank, with_ranks, with_tag};
pub use replay::{replay_failure, replay_json, replay_text};
pub use run_report::{InputError, Perfetto, Report};
pub use spill_warning::{SpillWarning, SpillWarnings};
pub use summary::{DeviceSummary, Summary, SummaryFile};
