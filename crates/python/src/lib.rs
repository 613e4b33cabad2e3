//! `elbowroom._native`. It is the only shared library with the allocator in it, so a process has one state.

mod abi;
mod collecting;
mod collector;
mod devices;
mod failure;
mod fitting;
mod fork;
mod frames;
mod garbage;
mod helper;
mod hooks;
mod inspector;
mod install;
mod interned;
mod interpreter;
mod interruption;
mod kept_locals;
mod leaks;
mod looking;
mod mapped;
mod meters;
mod moving;
mod origins;
mod pressure;
mod publishing;
mod recorder;
mod recovery;
mod relief;
mod reporting;
mod results;
mod room;
mod seam;
mod sharing;
mod shims;
mod signals;
mod snapshot;
mod sources;
mod status;
mod stderr;
mod steps;
mod stopping;
mod tokens;
mod walk;
mod watch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::{ffi::OsString, path::PathBuf};

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        collecting::finish_collecting,
        collector::instances,
        failure::complete_diagnosis,
        fitting::{BatchSearch, suspend_relief, suspend_spilling},
        frames::{is_running, running_instances},
        hooks::cpu_allocator,
        install::{Settings, install, install_to_watch, is_installed, load_inspector, manages, serves},
        leaks::{GrowthWatch, LeakSearch},
        looking::{NoCollection, holders, holders_of, nearby_holders, unheld, why},
        mapped::{count_mapping, count_slice},
        meters::{Meter, adopt_cpu_tensors},
        moving::{foreign_bytes, has_captured, is_managed, is_strained, park, rebalance, resume},
        origins::name_file,
        pressure::{ReviewedBackward, end_pass, end_step, prepare_for_exit},
        recorder::{Recorder, mark, note_optimizer},
        recovery::{locals_of, related_errors, release_frames, release_tracebacks, release_when_needed},
        reporting::{SummaryWriter, summary_json, summary_text},
        results::{Shown, parse_size, plot_cells, report, size_text},
        room::{Room, context_bytes, release_idle_pages, rooms},
        seam::{
            exports::{note_registered, watch_exports},
            offloading::{is_offloading, note_saved_tensor},
        },
        shims::build_shims,
        snapshot::{directory_on_disk, frames_of_thread},
        status::{cuda_order, freest_device, probe_driver, survey_devices},
        steps::mark_step,
        stopping::call_with_threads_stopped,
        tokens::{TokenEpoch, TokenIndex},
        watch::set_origins,
    };

    #[pymodule_export]
    const PARENT_VARIABLE: &str = elbowroom_cli::PARENT_VARIABLE;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::fork::register_handlers();
        crate::interned::prepare(module.py())?;
        crate::interpreter::prepare(module.py())
    }

    #[pyfunction]
    fn main(arguments: Vec<OsString>, python: PathBuf) -> i32 {
        crate::signals::undo_pythons_handling();
        elbowroom_cli::main(arguments, &python)
    }

    /// A GPU's free and total memory, narrowed to the budget.
    #[pyfunction]
    fn within_budget(free: u64, total: u64, reserved: u64) -> (u64, u64) {
        crate::devices::within_budget(free, total, reserved)
    }
}
