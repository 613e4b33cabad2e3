//! Explains a full device: in the out-of-memory error, and in the spill warning.
//!
//! The message is made at the moment of failure, from a glance. If that leaves much unexplained, a whole walk follows
//! only when somebody reads the error.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use elbowroom_core::{Bound as Limit, Bytes, Device, GIB, Shortfall, Tier};
use elbowroom_holders::{Block, Cause, Holder, Moment};
use elbowroom_report::{Explanation, OtherProcesses, out_of_memory};
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use crate::{devices, helper, interruption::unless_failed, looking, recorder, walk::Asker};

const MOST_FAILURES: usize = 8;
/// After a walk that explained too little, the next waits for this multiple of what it took.
const PAUSE: u32 = 20;
/// More than a CUDA context and its libraries take.
const OWN_OVERHEAD: u64 = 2 * GIB;

/// Where the calling thread is, which decides how it can look at the holders.
#[derive(Clone, Copy)]
pub enum Place<'a> {
    Allocation,
    /// After a collection, with the glance that the request took before it, and the request's serial number.
    Later(Python<'a>, &'a Moment, u64),
    /// Under another allocator's lock, or between steps, when a look would mislead.
    Blind,
}

struct Failure {
    message: String,
    device: Device,
    shortfall: Shortfall,
    crowd: Option<OtherProcesses>,
    moment: Moment,
    has_walked: bool,
}

pub struct Failures {
    recent: VecDeque<Failure>,
    /// The last walk's findings. A loop that retries meets the same old blocks again.
    found: Vec<Holder>,
    next_walk: Option<Instant>,
}

/// Nothing else is locked while this is held.
pub fn failures() -> MutexGuard<'static, Failures> {
    static FAILURES: Mutex<Failures> =
        Mutex::new(Failures { recent: VecDeque::new(), found: Vec::new(), next_walk: None });
    FAILURES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For an allocation on this thread, which waits meanwhile. `None` if the look fails or cannot be had in time.
pub fn glance_at(device: Device) -> Option<Moment> {
    let asker = Asker::this_thread();
    helper::ask(move |py| looking::glance(py, asker, |block| block.device == device).ok()).flatten()
}

pub fn message(device: Device, shortfall: &Shortfall, moment: Option<Moment>) -> String {
    let is_the_card = matches!(shortfall.bound, Limit::Capacity(_));
    let crowd = is_the_card.then(|| crowd(device)).flatten();
    let message = out_of_memory(
        device,
        shortfall,
        moment.as_ref().map(|moment| moment.diagnosis(shortfall.requested)).as_ref(),
        crowd.as_ref(),
    );
    recorder::failed(device, shortfall.requested, &message, moment.as_ref().map_or(&[], |moment| &moment.holders));
    if let Some(moment) = moment.filter(|moment| moment.needs_full_walk() && !shortfall.is_absurd()) {
        let recent = &mut failures().recent;
        recent.truncate(MOST_FAILURES - 1);
        recent.push_front(Failure {
            message: message.clone(),
            device,
            shortfall: *shortfall,
            crowd,
            moment,
            has_walked: false,
        });
    }
    message + &note_on_addresses(device)
}

fn note_on_addresses(device: Device) -> String {
    let scarce = devices::get(device).and_then(|managed| {
        let allocator = managed.allocator.lock();
        let wanted = allocator.limits().budget.unwrap_or(allocator.geometry().capacity);
        Some(Bytes(allocator.addressable())).filter(|room| room.0 < wanted)
    });
    scarce.map_or(String::new(), |room| format!("\nThere are addresses for only {room}. Raise or remove `ulimit -v`."))
}

/// The text of an out-of-memory error, with the gaps in its diagnosis filled.
#[pyfunction]
pub fn complete_diagnosis(error: &Bound<'_, PyAny>, text: &str) -> Option<String> {
    let (mut failure, found, next_walk) = {
        let mut failures = failures();
        let at = failures.recent.iter().position(|failure| text.contains(&failure.message))?;
        (failures.recent.remove(at)?, failures.found.clone(), failures.next_walk)
    };
    if !failure.has_walked {
        let gaps: FxHashSet<_> = failure.moment.unexplained().map(Block::identity).collect();
        let still_stands = |holder: &Holder| holder.blocks.iter().all(|block| gaps.contains(&block.identity()));
        failure.moment.add_explained(found.into_iter().filter(still_stands).collect());
        let start = Instant::now();
        if failure.moment.needs_full_walk() && next_walk.is_none_or(|next| start >= next) {
            let first = error.getattr("__traceback__").ok();
            let entries = std::iter::successors(first, |entry| entry.getattr("tb_next").ok());
            let unwound = entries.flat_map(|entry| entry.getattr("tb_frame")).map(Bound::unbind).collect();
            let found = looking::fill_gaps(error.py(), Asker::this_thread(), unwound, &mut failure.moment);
            let found = unless_failed(error.py(), found).unwrap_or_default();
            let mut failures = failures();
            failures.next_walk = failure.moment.needs_full_walk().then(|| Instant::now() + PAUSE * start.elapsed());
            failures.found = found;
        }
        failure.has_walked = true;
    }
    let Failure { device, shortfall, crowd, moment, .. } = &failure;
    let completed = text.replacen(
        &failure.message,
        &out_of_memory(*device, shortfall, Some(&moment.diagnosis(shortfall.requested)), crowd.as_ref()),
        1,
    );
    failures().recent.push_front(failure);
    Some(completed)
}

/// Why a device is spilling. A warning is always read, so the walk is not put off. It costs as much as several steps,
/// so later warnings spend it only on what has outlived a step.
pub fn explain_spilling(device: Device, is_first: bool, place: Place) -> Explanation {
    let asker = Asker::this_thread();
    let complete = move |py: Python<'_>, moment: &mut Moment| {
        if moment.needs_full_walk_for_old_blocks() || (is_first && moment.needs_full_walk()) {
            looking::fill_gaps(py, asker, Vec::new(), moment).ok();
        }
    };
    let look = move |py: Python<'_>| {
        let mut moment = looking::glance(py, asker, |block| block.device == device).ok()?;
        complete(py, &mut moment);
        Some(moment)
    };
    let moment = match place {
        Place::Allocation => helper::ask(look).flatten(),
        Place::Later(py, earlier, serial) => {
            // Garbage has gone since, and the request's own tensor is on its way to a variable.
            let is_live = |block: &Block| {
                let live = devices::get(device).and_then(|managed| managed.allocator.lock().live_block(block.address));
                live.is_some_and(|live| live.serial == block.serial) || block.serial == 0
            };
            let mut moment = with_unexplained(earlier.clone(), |block| block.serial < serial && is_live(block));
            complete(py, &mut moment);
            let own = with_unexplained(earlier.clone(), |block| block.serial >= serial).holders;
            moment.holders.extend(own.into_iter().filter(|holder| holder.cause == Cause::Unexplained));
            Some(moment)
        }
        Place::Blind => return Explanation::default(),
    };
    let diagnosis = moment.map(|moment| moment.diagnosis(0));
    let is_the_card = devices::get(device).is_some_and(|managed| {
        let mut allocator = managed.allocator.lock();
        let (reserved, available) =
            (allocator.counters().reserved.current, allocator.backend().available(Tier::Device));
        allocator.limits().bound().is_none_or(|bound| bound.bytes().saturating_sub(reserved) > available.unwrap_or(0))
    });
    Explanation::new(diagnosis.as_ref(), is_the_card.then(|| crowd(device)).flatten().as_ref(), false)
}

/// Keeps only some of the blocks that a look did not reach.
fn with_unexplained(mut moment: Moment, keeps: impl Fn(&Block) -> bool) -> Moment {
    for holder in moment.holders.iter_mut().filter(|holder| holder.cause == Cause::Unexplained) {
        holder.blocks.retain(&keeps);
        holder.bytes = holder.blocks.iter().map(|block| block.bytes).sum();
    }
    moment.holders.retain(|holder| !holder.blocks.is_empty());
    moment
}

/// `None` unless others have a tenth of the card.
fn crowd(device: Device) -> Option<OtherProcesses> {
    let Device::Cuda(index) = device else { return None };
    let mut allocator = devices::get(device)?.allocator.lock();
    let (capacity, reserved) = (allocator.geometry().capacity, allocator.counters().reserved.current);
    let elsewhere = capacity.saturating_sub(reserved + allocator.backend().available(Tier::Device).ok()?);
    drop(allocator);
    let others = (elsewhere > capacity / 10).then(|| elbowroom_backend::other_processes(index, reserved))?;
    let processes: Vec<_> = others.iter().map(|process| (process.pid, process.bytes)).collect();
    let named = processes.iter().map(|process| process.1).sum::<u64>().min(elsewhere);
    Some(OtherProcesses { processes, bytes: named.max(elsewhere.saturating_sub(OWN_OVERHEAD)) })
        .filter(|crowd| crowd.bytes > capacity / 10)
}
