//! Runs a trace through the real allocator on a simulated device.

use elbowroom_backend::Simulated;
use elbowroom_core::{Address, Allocator, Counters, Limits, Refusal, Shortfall, Stream};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::{Action, Row, TraceError};

/// Larger than any card, so that only a budget limits a replay.
const CAPACITY: u64 = 4 << 40;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct StepCost {
    pub moved_bytes: u64,
    pub mapping_calls: u64,
}

/// The request that did not fit.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    /// Counts the trace's events from 1.
    pub event: u64,
    pub line: u64,
    pub id: u64,
    pub shortfall: Shortfall,
}

/// Figures up to the end of the trace, or to its failure.
#[derive(Clone, Debug, Default)]
pub struct Replay {
    pub limits: Limits,
    pub events: u64,
    pub counters: Counters,
    pub steps: Vec<StepCost>,
    pub failure: Option<Failure>,
}

/// A trace says nothing of timing, so every stream's work counts as done at once.
pub fn replay(rows: impl IntoIterator<Item = Result<Row, TraceError>>, limits: Limits) -> Result<Replay, TraceError> {
    let mut allocator =
        Allocator::new(Box::new(Simulated::new(CAPACITY)), limits).expect("the simulated device has addresses");
    let mut blocks: FxHashMap<u64, Option<Address>> = FxHashMap::default();
    let mut result = Replay { limits, ..Replay::default() };
    let mut before = Counters::default();
    for row in rows {
        let Row { line, action } = row?;
        let bad_row = |problem| TraceError::BadRow { line, problem };
        result.events += 1;
        match action {
            Action::Alloc { id, .. } if blocks.contains_key(&id) => {
                return Err(bad_row(format!("id {id} is allocated again while live; give each block its own id")));
            }
            Action::Alloc { id, bytes: 0, .. } => drop(blocks.insert(id, None)),
            Action::Alloc { id, bytes, stream } => match allocate(&mut allocator, bytes, Stream::new(stream)) {
                Ok(address) => drop(blocks.insert(id, Some(address))),
                Err(Refusal::Full(shortfall)) => {
                    result.failure = Some(Failure { event: result.events, line, id, shortfall: *shortfall });
                    break;
                }
                Err(Refusal::Fault(fault)) => return Err(bad_row(fault.to_string())),
            },
            Action::Free { id } => {
                let missing = || bad_row(format!("id {id} is freed but is not live; the trace must include its alloc"));
                blocks.remove(&id).ok_or_else(missing)?.and_then(|address| allocator.free(address));
            }
            Action::Step => {
                let now = *allocator.counters();
                let moved_bytes = now.moved_bytes - before.moved_bytes;
                result.steps.push(StepCost { moved_bytes, mapping_calls: now.mapping_calls - before.mapping_calls });
                before = now;
            }
        }
    }
    result.counters = *allocator.counters();
    Ok(result)
}

fn allocate(allocator: &mut Allocator, bytes: u64, stream: Stream) -> Result<Address, Refusal> {
    allocator.allocate(bytes, stream).or_else(|_| allocator.allocate_spilled(bytes, stream))
}
