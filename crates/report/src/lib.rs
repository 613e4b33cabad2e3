//! Puts figures, holders and histories into text, JSON, HTML and Perfetto's format.
#![forbid(unsafe_code)]

mod cells;
mod diagnosis;
mod fixes;
mod history;
mod holders;
mod out_of_memory;
mod page;
mod ranks;
mod replacing;
mod replay;
mod spilling;
mod summary;

pub use cells::{Cell, cells_svg, cells_text};
pub use diagnosis::{Crowd, Explanation};
pub use fixes::fix;
pub use history::{InputError, Perfetto, Report};
pub use holders::{growth_warning, holders_answer, leaks_answer, peak_page, why_answer};
pub use out_of_memory::out_of_memory;
pub use page::{Answer, Page, escape};
pub use ranks::{files_of_ranks, path_of_rank, with_ranks, with_tag};
pub use replacing::{is_other_than_a_report, is_other_than_a_summary, replace};
pub use replay::{replay_failure, replay_json, replay_text};
pub use spilling::{SpillWarning, SpillWarnings};
pub use summary::{DeviceSummary, Summary, SummaryFile};
