//! Reduces any number of events to a bounded [`Analysis`], in two passes. The first finds the peaks, and so the
//! moments worth showing. The second breaks live memory down at each. Memory grows with live blocks and sites,
//! never with events.

mod address_map;
mod assemble;
mod breakdown;
mod breakdown_pass;
mod figures;
mod first_pass;
mod kind;
mod resolution;
mod schedule;
mod steps;
#[cfg(test)]
mod tests;
mod timeline;

use std::{path::Path, thread};

pub use address_map::AddressMap;
pub use breakdown::{Breakdown, Share};
use breakdown_pass::BreakdownPass;
use elbowroom_core::Limits;
pub use figures::{
    Analysis, At, Costs, DeviceAnalysis, Failed, Growth, Mark, Moment, Point, Reason, Span, StepEnd, Surge,
};
use first_pass::FirstPass;
pub use kind::Kind;
pub use resolution::Resolution;

use crate::{CsvTrace, Source, TraceError, open, replay};

/// `progress` is told the share done.
pub fn analyse(
    source: &mut dyn Source,
    resolution: Resolution,
    progress: &mut dyn FnMut(f64),
) -> Result<Analysis, TraceError> {
    let mut first_pass = FirstPass::new(resolution);
    let details = source.read(&mut |event| first_pass.see(event), &mut |share| progress(share / 2.0))?;
    first_pass.finish()?;
    let mut second_pass = BreakdownPass::new(&first_pass, &details.sites);
    source.read(&mut |event| second_pass.see(event), &mut |share| progress(0.5 + share / 2.0))?;
    let breakdowns = second_pass.finish();
    Ok(assemble::analysis(first_pass, breakdowns, details))
}

/// A CSV trace does not say what was reserved, so it is replayed meanwhile to find what elbowroom would reserve.
pub fn analyse_file(
    path: &Path,
    resolution: Resolution,
    progress: &mut dyn FnMut(f64),
) -> Result<Analysis, TraceError> {
    let mut source = open(path)?;
    thread::scope(|scope| {
        let replaying = scope.spawn(|| replayed_peak(path));
        let mut analysis = analyse(source.as_mut(), resolution, progress)?;
        if let ([device], Ok(Some(peak))) = (&mut analysis.devices[..], replaying.join()) {
            device.peak_reserved_bytes = Some(peak);
            device.is_reserved_replayed = true;
        }
        Ok(analysis)
    })
}

fn replayed_peak(path: &Path) -> Option<u64> {
    // A second reader of a pipe would take its bytes from the first.
    if !path.is_file() {
        return None;
    }
    let result = replay(CsvTrace::open(path).ok()?, Limits::default()).ok()?;
    result.failure.is_none().then(|| result.counters.peaks().reserved)
}
