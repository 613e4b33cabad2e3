//! Checks that a machine can run elbowroom, and gives the remedy for what cannot.
//!
//! The driver and torch are tried in child processes, so that a crash or a hang is one more finding.
#![forbid(unsafe_code)]

mod check;
mod driver;
mod patches;
mod software;

use std::{path::Path, time::Duration};

pub use check::Checks;
pub use driver::probe_driver;
use elbowroom_status::probe;
pub use software::is_autoload_off;

const DRIVER_PATIENCE: Duration = Duration::from_secs(120);
/// It includes building the shim.
const TORCH_PATIENCE: Duration = Duration::from_secs(600);

/// `python` is the interpreter that elbowroom is installed in.
pub fn examine(python: &Path) -> Checks {
    let cuda = driver::findings(&probe(python, "driver", &[], DRIVER_PATIENCE));
    let probed = probe(python, "torch", &[], TORCH_PATIENCE);
    let torch = software::torch(&probed, cuda.is_ok(), is_autoload_off());
    let shim = software::shim(&probed, &torch);
    let allocation = software::allocation(&probed, &shim);
    let patches = patches::patches(&probed, &allocation);
    let mut checks = Checks(vec![
        driver::driver(&driver::Machine::this(), &cuda),
        driver::virtual_memory(&cuda),
        torch,
        software::compiler(),
        shim,
        driver::pinnable_memory(&cuda),
        allocation,
    ]);
    checks.0.extend(patches);
    checks
}
