//! Reduces any number of events to a bounded [`Analysis`], in two passes. The first finds the peaks and so the moments
//! that are worth a look; the second takes stock at each. Memory grows with live blocks and sites, never with events.

mod address_map;
mod breakdown;
mod breakdown_pass;
mod figures;
mod first_pass;
mod kind;
mod schedule;
mod steps;
#[cfg(test)]
mod tests;
mod timeline;

use std::{path::Path, thread};

pub use address_map::AddressMap;
pub use breakdown::{Breakdown, Share};
use breakdown_pass::Census;
use elbowroom_core::Limits;
pub use figures::{Analysis, At, Costs, DeviceAnalysis, Failed, Growth, Mark, Moment, Reason, Span, StepEnd, Surge};
use first_pass::Survey;
pub use kind::Kind;
pub use timeline::Point;

use crate::{CsvTrace, Source, TraceError, open, replay};

/// How much to keep of one input. Its devices share it.
#[derive(Clone, Copy, Debug)]
pub struct Resolution {
    /// Stretches of the timeline, each of which keeps its extremes.
    stretches: usize,
    moments: usize,
}

impl Resolution {
    /// A share that keeps a report of this many inputs about as small as a report of one.
    pub fn among(inputs: usize) -> Self {
        Self { stretches: 8192, moments: 400 }.split(inputs)
    }

    fn split(self, ways: usize) -> Self {
        let ways = ways.max(1);
        Self { stretches: (self.stretches / ways).max(64), moments: (self.moments / ways).max(4) }
    }
}

/// `progress` is told the share done.
pub fn analyse(
    source: &mut dyn Source,
    resolution: Resolution,
    progress: &mut dyn FnMut(f64),
) -> Result<Analysis, TraceError> {
    let mut survey = Survey::new(resolution);
    let details = source.read(&mut |event| survey.see(event), &mut |share| progress(share / 2.0))?;
    survey.finish()?;
    let mut census = Census::new(&survey, &details.sites);
    source.read(&mut |event| census.see(event), &mut |share| progress(0.5 + share / 2.0))?;
    let stock = census.finish();
    Ok(Analysis::new(survey, stock, details))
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

/// Names and messages come from the input, and may be of any length.
fn clip(text: &str, most_characters: usize) -> String {
    match text.char_indices().nth(most_characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
