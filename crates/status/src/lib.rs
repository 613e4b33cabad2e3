//! Each GPU's memory and processes, seen from outside and with no CUDA context.
#![forbid(unsafe_code)]

mod lineage;
mod notice;
mod numbering;
mod probe;
mod procfs;
mod survey;
mod surveyor;
mod text;

pub use notice::{Usage, publish};
pub use numbering::visible_gpus;
pub use probe::{Probed, probe};
pub use survey::Survey;
pub use surveyor::{Surveyor, cuda_order};
