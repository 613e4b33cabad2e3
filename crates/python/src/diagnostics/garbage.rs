//! Finds how much a collection would free, without running one.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use elbowroom_capi::devices;
use elbowroom_core::Device;
use elbowroom_holders::{Block, Cause, Holder, Moment};
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::{
    heap_walk::{Reach, Requester},
    holders,
};
use crate::cpython::helper_thread;

#[derive(Clone, Copy, Default)]
struct Findings {
    /// When the last whole walk ended, and the bytes that it found.
    last: Option<(Instant, u64)>,
    /// The newest block when a collection last freed less than was expected.
    survivors: u64,
}

fn findings(_: Python<'_>) -> MutexGuard<'static, BTreeMap<Device, Findings>> {
    static FINDINGS: Mutex<BTreeMap<Device, Findings>> = Mutex::new(BTreeMap::new());
    FINDINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn note_survivors(py: Python<'_>, device: Device, serial: u64) {
    findings(py).entry(device).or_default().survivors = serial;
}

/// A look that finds no path to a block may still name it, from its size alone.
fn unreached(moment: &Moment) -> impl Iterator<Item = &Block> {
    let is_guess = |holder: &&Holder| matches!(holder.cause, Cause::Unexplained | Cause::Workspace | Cause::Autocast);
    moment.holders.iter().filter(is_guess).flat_map(|holder| &holder.blocks)
}

/// For an allocation on this thread, which has had a quick scan. It may return 0 for less than `wanted`. What any look
/// reaches is no garbage, so the quick ones come first. Threads that ask at the same time share one whole walk.
pub fn bytes(device: Device, quick_scan: &Moment, wanted: u64) -> u64 {
    let (asked, requester) = (Instant::now(), Requester::this_thread());
    // A notebook lets go of its last error before it collects.
    let takes_tracebacks = devices().get(device).is_some_and(|managed| managed.lock().garbage().is_expected());
    let is_enough = move |moment: &Moment| unreached(moment).map(|block| block.bytes).sum::<u64>() >= wanted;
    if !takes_tracebacks && !is_enough(quick_scan) {
        return 0;
    }
    let missed: FxHashSet<_> = unreached(quick_scan).map(Block::identity).collect();
    let search = move |py: Python<'_>| {
        let Findings { last, survivors } = findings(py).get(&device).copied().unwrap_or_default();
        if let Some((_, bytes)) = last.filter(|last| last.0 >= asked) {
            return Ok(bytes);
        }
        let is_unreached = |block: &Block| missed.contains(&block.identity());
        if !takes_tracebacks && !is_enough(&holders::holders_within(py, requester, Reach::Roots, is_unreached)?) {
            return Ok(0);
        }
        let holders =
            holders::holders_within(py, requester, Reach::Everything, |block| block.device == device)?.holders;
        let is_garbage =
            |holder: &&Holder| holder.cause == Cause::Cycle || (takes_tracebacks && holder.cause == Cause::Traceback);
        // The collector cannot see through every autograd node.
        let bytes_of = |holder: &Holder| {
            let blocks = holder.blocks.iter().filter(|block| !holder.is_in_graph_cycle || block.serial > survivors);
            blocks.map(|block| block.bytes).sum::<u64>()
        };
        let bytes = holders.iter().filter(is_garbage).map(bytes_of).sum();
        findings(py).entry(device).or_default().last = Some((Instant::now(), bytes));
        PyResult::Ok(bytes)
    };
    helper_thread::ask(move |py| search(py).unwrap_or(0)).unwrap_or(0)
}
