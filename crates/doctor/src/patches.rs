//! One check for each patch of torch or of a framework. `python/elbowroom/_patches/registry.py` lists and probes them.

use elbowroom_status::Probed;
use serde::Deserialize;

use crate::{
    check::{Check, Status, Subject},
    software::stage,
};

const REMEDY: &str = "Upgrade elbowroom, or report this output as a bug";

#[derive(Deserialize)]
struct Patch {
    name: String,
    targets: Vec<String>,
    reason: String,
    fallback: String,
    /// `None` if it is not needed on this machine.
    works: Option<bool>,
}

/// A patch that does not work is only a warning, since every fallback gives correct results.
pub fn patches(probed: &Probed, allocation: &Check) -> Vec<Check> {
    let subject = Subject("patches");
    if allocation.status != Status::Ok {
        return vec![subject.skipped("they need a working allocation")];
    }
    match stage::<Vec<Patch>>(probed, "patches") {
        Ok(patches) => patches.into_iter().map(check).collect(),
        Err(cause) => vec![subject.warning(format!("they could not be checked: {cause}"), REMEDY)],
    }
}

fn check(Patch { name, targets, reason, fallback, works }: Patch) -> Check {
    // A check's name is static, and `doctor` runs once.
    let (subject, targets) = (Subject(format!("patch {name}").leak()), targets.join(", "));
    match works {
        Some(true) => subject.ok(format!("{targets}: {reason}")),
        Some(false) => subject.warning(format!("{targets}: does not work here"), &format!("{fallback}. {REMEDY}")),
        None => subject.skipped(format!("{targets}: not needed here")),
    }
}
