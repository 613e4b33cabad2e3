//! Tells the allocator which blocks autograd has saved, when only autograd can reach them, and when they are needed.
//!
//! Autograd is left alone: it has no hook of ours, and keeps the very tensors that it would have kept. Only the address
//! in a storage changes, and only while nothing can be holding it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    thread::ThreadId,
};

use elbowroom_capi::{
    abi::{NodeKey, Pointer},
    current_stream, devices, inspector, runtime, seam,
};
use elbowroom_core::{Address, Device};
use elbowroom_runtime::{ManagedDevice, Need};
use pyo3::{prelude::*, types::PyWeakrefReference};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::{
    node_search::{Found, NodeSearch, with_search},
    nodes::{Fields, Saver},
    recomputation,
    regions::{self, BlockKey, with_activations},
    seals::{self, Proof},
    storages,
};
use crate::cpython::{
    frames::{self, Position},
    helper_thread::is_python_thread,
    interruption::with_the_gil,
};

/// A block that the program still holds is looked at again after twice as many operators each time, up to this.
const LONGEST_WAIT: u64 = 256;
/// A look reads every node that saved the block, and a loop may save one block at each turn, as it does with autocast's
/// copy of a weight. So each saver past the first few delays the look, which keeps the cost of a pass linear.
const FEW_SAVERS: usize = 4;
const DELAY_PER_SAVER: u64 = 4;
const FEWEST_BEFORE_A_SWEEP: usize = 1 << 16;
/// Stands for the thread in the key of a saved tensor that has no node.
const NO_THREAD: u64 = u64::MAX;

struct Node {
    saver: Saver,
    /// For each tensor that it saved, the device and the block, if that may move. The small ones are listed too, so
    /// that every pass has the same points whatever its sizes.
    saved: SmallVec<[(Device, Option<u64>); 2]>,
}

#[derive(Default)]
struct Block {
    /// Once for each time that they saved it.
    savers: SmallVec<[NodeKey; 2]>,
    /// Kept for as long as the allocator may have the seal.
    proof: Option<Proof>,
    /// The tick of the next look, and the ticks that it waits besides the delay.
    due: Option<u64>,
    wait: u64,
    was_recalled: bool,
}

impl Block {
    fn delay(&self) -> u64 {
        DELAY_PER_SAVER * self.savers.len().saturating_sub(FEW_SAVERS) as u64
    }
}

#[derive(Default)]
struct Tracker {
    fields: Fields,
    nodes: FxHashMap<NodeKey, Node>,
    /// The savers of checkpoints' inputs, by their thread and the first sequence number within the checkpoint.
    checkpoints: BTreeMap<(u64, u64), Vec<NodeKey>>,
    blocks: FxHashMap<BlockKey, Block>,
    looks: BTreeSet<(u64, BlockKey)>,
    tick: u64,
    /// At the last operator that might have joined a pass: its thread, the seam's switches, and where Python was.
    position: Option<((ThreadId, usize), Option<Position>)>,
}

/// Does nothing if the tracker is in use, as it is when letting go of a node runs a finalizer. That only costs speed.
fn with_tracker(py: Python<'_>, work: impl FnOnce(&mut Tracker, Python<'_>)) {
    static TRACKER: Mutex<Option<Tracker>> = Mutex::new(None);
    if let Ok(mut tracker) = TRACKER.try_lock() {
        work(tracker.get_or_insert_default(), py);
    }
    seals::release_moved();
}

/// Takes the GIL, at a point where torch could call Python itself.
fn attached(work: impl FnOnce(&mut Tracker, Python<'_>)) {
    if !runtime().is_exiting() {
        with_the_gil(|py| with_tracker(py, work));
    }
}

/// Notes what has been saved on the way to an operator's tensors. While `main` has room, that is done for several
/// operators at once, which takes much less time.
///
/// # Safety
/// Each must be a live `TensorImpl`.
pub unsafe fn note_tensors(tensors: &[Pointer], main: Option<&ManagedDevice>) {
    let live = main.and_then(|main| Some((main.device, main.lock().activations().postpone_saves()?)));
    // SAFETY: passed on to the caller.
    let found = with_search(|search| (unsafe { search.find(tensors, live) }, search.seen_count()));
    let Some((can_wait, seen)) = found else { return };
    if !can_wait || live.is_none() {
        attached(|tracker, py| {
            tracker.advance(py);
            if seen > FEWEST_BEFORE_A_SWEEP.max(tracker.nodes.len()) {
                tracker.sweep(py);
            }
        });
    }
}

/// Follows an autograd function's forward.
///
/// # Safety
/// Each must be a live `TensorImpl`.
pub unsafe fn note_outputs(outputs: &[Pointer]) {
    // SAFETY: passed on to the caller.
    let (was_followed, ()) = unsafe { (regions::after_forward(outputs).is_some(), note_tensors(outputs, None)) };
    // What a large region has saved is sealed at once, since the next request may find nothing else to evict.
    if was_followed {
        attached(Tracker::advance);
    }
}

/// For what `torch.utils.checkpoint` saves with no node.
#[pyfunction]
pub fn note_saved_tensor(saved: &Bound<'_, PyAny>) {
    if let Some(reference) = is_offloading().then(|| PyWeakrefReference::new(saved).ok()).flatten() {
        with_tracker(saved.py(), |tracker, py| {
            tracker.advance(py);
            let (key, saver) = (NodeKey { thread: NO_THREAD, sequence: tracker.tick }, reference.unbind());
            tracker.add(py, Found { key, saver: Saver::Standalone(saver), operator: 0, live: None });
        });
    }
}

pub fn before_node(key: NodeKey, keeps_graph: bool) {
    let mut needed = None;
    attached(|tracker, py| {
        tracker.advance(py);
        tracker.recall_checkpoint(py, key);
        needed = Some(tracker.nodes.get(&key).map(|node| node.saved.clone()).unwrap_or_default());
        tracker.recall(py, key, keeps_graph, true);
    });
    let Some(needed) = needed else {
        // A compiled kernel could write unseen to a block that is being copied.
        return devices().all().for_each(|managed| managed.lock().activations().unseal_all());
    };
    for (managed, serial) in needed.into_iter().filter_map(|(device, serial)| devices().get(device).zip(serial)) {
        let dropped = managed.lock().activations().dropped(serial);
        dropped.into_iter().for_each(|dropped| storages::restore(managed, dropped, true));
    }
}

/// Seals what the program has let go of at the end of the forward pass, such as autocast's copies of the weights.
pub fn before_backward(py: Python<'_>) {
    if is_offloading() {
        with_tracker(py, Tracker::advance);
        recomputation::end_forward(py);
        with_tracker(py, |tracker, py| {
            let keys = std::mem::take(&mut tracker.looks).into_iter().map(|(_, key)| key);
            tracker.look_at(py, keys);
        });
    }
}

/// Whether this pass reports what it saves.
#[pyfunction]
pub fn is_offloading() -> bool {
    runtime().operators().has(Need::Offloading)
}

/// Starts on the pass under way, if it has turned out not to fit. It comes before an operator of its forward part.
pub fn join_pass(are_exports_watched: bool) {
    let should_join = || devices().all().filter(|managed| managed.lock().should_join_pass());
    if should_join().next().is_none() || (seam().is_in_backward)() || !is_python_thread() {
        return;
    }
    attached(|tracker, py| {
        // An operator that began before the seam was on may contain this one. It has ended once Python has moved on.
        let here = ((std::thread::current().id(), runtime().operators().switches()), frames::position(py));
        let has_moved_on = tracker.position.replace(here).is_some_and(|then| then.0 == here.0 && then.1 != here.1);
        // A pointer that is taken unseen could outlive a move.
        if has_moved_on && are_exports_watched && !is_offloading() && !frames::is_searching_for_a_batch_size(py) {
            should_join().for_each(|managed| managed.lock().join_pass());
            runtime().operators().set(Need::Offloading, true);
            recomputation::start_pass(py, true);
        }
    });
}

/// Stops watching a pass that was joined, if its graph has gone with no backward.
pub fn leave_pass(py: Python<'_>) {
    if devices().all().any(|managed| managed.lock().is_joining()) {
        with_tracker(py, Tracker::sweep);
        if runtime().leave_pass() {
            end_pass(py, false);
        }
    }
}

/// `offloads` says whether the next pass is to report what it saves.
pub fn end_pass(py: Python<'_>, offloads: bool) {
    if !offloads && !is_offloading() {
        return;
    }
    recomputation::start_pass(py, offloads);
    with_tracker(py, |tracker, py| {
        if !offloads {
            tracker.nodes.clear();
            with_search(NodeSearch::take);
        }
        tracker.sweep(py);
        regions::end_pass();
        for managed in devices().all() {
            managed.lock().activations().forget_strays(|serial| tracker.blocks.contains_key(&(managed.device, serial)));
        }
        // Only now is no block sealed, so that nothing needs to hear of its uses.
        runtime().operators().set(Need::Offloading, offloads);
    });
}

impl Tracker {
    fn add(&mut self, py: Python<'_>, Found { key, saver, live, .. }: Found) {
        let mut addresses = SmallVec::<[_; 8]>::new();
        // SAFETY: the variable holds still during the visit.
        let note = |variable| addresses.push(unsafe { (seam().saved_address)(variable) });
        let is_checkpoint = self.fields.for_each_variable(py, &saver, note);
        let mut saved = SmallVec::new();
        for (managed, address) in addresses.into_iter().filter_map(|at| Some((devices().owner_of(at)?, at))) {
            // A search may start between two passes. Its own must fail as they would with no offloading.
            if managed.lock().activations().is_between_passes() && frames::is_searching_for_a_batch_size(py) {
                return;
            }
            let stream = current_stream(managed.device);
            let live = live.filter(|&(device, _)| device == managed.device).map(|(_, live)| live);
            let serial = managed.lock().activations().note_saved_earlier(address, stream, live);
            saved.push((managed.device, serial));
            if let Some(block) = serial.map(|serial| (managed.device, serial)) {
                self.blocks.entry(block).or_default().savers.push(key);
                self.look_again(block, 1);
            }
        }
        if !saved.is_empty() {
            self.nodes.insert(key, Node { saver, saved });
            if let Some(position) = is_checkpoint.then(inspector::autograd_position).flatten() {
                self.checkpoints.entry((position.thread, position.next_sequence)).or_default().push(key);
            }
        }
    }

    /// The newest checkpoint that began before this node either contains it, or is the next to be run again.
    fn recall_checkpoint(&mut self, py: Python<'_>, NodeKey { thread, sequence }: NodeKey) {
        let Some((_, savers)) = self.checkpoints.range_mut((thread, 0)..=(thread, sequence)).next_back() else {
            return;
        };
        std::mem::take(savers).into_iter().for_each(|saver| self.recall(py, saver, true, false));
    }

    fn recall(&mut self, py: Python<'_>, key: NodeKey, keeps_graph: bool, is_used_now: bool) {
        let Some(saved) = self.nodes.get(&key).map(|node| node.saved.clone()) else { return };
        let late = (is_used_now && !keeps_graph).then(|| regions::start_backward(key, &saved)).flatten();
        let is_region = late.as_ref().is_some_and(|late| !late.is_empty());
        let later = late.map(|late| self.blocks_to_fetch_later(key, &saved, &late)).unwrap_or_default();
        for (device, serial) in saved {
            serial.into_iter().for_each(|serial| self.delay_or_look(py, (device, serial)));
            let block = serial.and_then(|serial| self.blocks.get_mut(&(device, serial)));
            // Nodes run from the newest to the oldest.
            let is_last =
                block.as_ref().is_none_or(|block| block.savers.iter().all(|other| other.sequence >= key.sequence));
            block.into_iter().filter(|_| !keeps_graph).for_each(|block| block.savers.retain(|other| *other != key));
            let serial = serial.filter(|&serial| !later.contains(&(device, serial)));
            if let Some(managed) = devices().get(device) {
                let stream = current_stream(device);
                // A region fetches ahead by itself, once it knows the order. After a failure the tensor is still valid where it is.
                let (mut manager, is_last) = (managed.lock(), is_last && is_used_now);
                let _ = match is_region {
                    true => manager.activations().recall_alone(serial, is_last, stream),
                    false => manager.activations().recall_saved(serial, is_last, stream),
                };
            }
        }
        for (device, serial) in later {
            // Autograd is about to hand the tensor to the region, which seals it again.
            with_activations(device, |activations| (activations.settle_saved(serial), activations.unseal(serial)));
        }
        if !keeps_graph {
            self.nodes.remove(&key);
        }
    }

    /// Those among a compiled region's `late` places that no other node has saved.
    fn blocks_to_fetch_later(
        &self,
        key: NodeKey,
        saved: &[(Device, Option<u64>)],
        late: &FxHashSet<usize>,
    ) -> BTreeSet<BlockKey> {
        let blocks =
            late.iter().filter_map(|&place| saved.get(place)).filter_map(|&(device, serial)| Some((device, serial?)));
        let may_wait = |block @ &(device, serial): &BlockKey| {
            let stream = current_stream(device);
            self.blocks.get(block).is_some_and(|block| block.savers.iter().all(|&saver| saver == key))
                && with_activations(device, |activations| activations.may_fetch_later(serial, stream)) == Some(true)
        };
        blocks.filter(may_wait).collect()
    }

    /// Each recall starts a block's delay again. The first ends it instead, since only a sealed block can be fetched.
    fn delay_or_look(&mut self, py: Python<'_>, key: BlockKey) {
        let Some(block) = self.blocks.get_mut(&key) else { return };
        let was_recalled = std::mem::replace(&mut block.was_recalled, true);
        let Some(due) = block.due.filter(|_| block.delay() > 0) else { return };
        if was_recalled {
            self.look_again(key, 0);
        } else {
            self.looks.remove(&(due, key));
            self.look_at(py, [key]);
        }
    }

    /// Adds the nodes that have been found, and seals the blocks that the program has let go of.
    fn advance(&mut self, py: Python<'_>) {
        let (found, operators) = with_search(NodeSearch::take).unwrap_or_default();
        let (start, mut found) = (self.tick, found.into_iter().peekable());
        while let Some(waited) = found.next_if(|found| found.operator < operators) {
            self.tick = start + waited.operator;
            self.add(py, waited);
        }
        self.tick = start + operators.max(1);
        self.look_at_due(py);
        // The last operator still has its tensors, so those cannot be sealed yet.
        found.for_each(|found| self.add(py, found));
        let classes = self.fields.take_new_classes();
        if !classes.is_empty() {
            with_search(|search| search.note_classes(classes));
        }
    }

    fn look_at_due(&mut self, py: Python<'_>) {
        for managed in devices().all() {
            let changed = managed.lock().activations().take_changed_saved();
            changed.into_iter().for_each(|serial| self.look_again((managed.device, serial), 0));
        }
        let mut due = SmallVec::<[_; 16]>::new();
        while let Some(&(_, key)) = self.looks.first().filter(|look| look.0 <= self.tick) {
            self.looks.pop_first();
            due.push(key);
        }
        self.look_at(py, due);
    }

    fn look_again(&mut self, key: BlockKey, wait: u64) {
        let Some(block) = self.blocks.get_mut(&key) else { return };
        let due = self.tick + wait + block.delay();
        if let Some(earlier) = block.due.replace(due) {
            self.looks.remove(&(earlier, key));
        }
        block.wait = wait;
        self.looks.insert((due, key));
    }

    /// Seals those of the blocks that only their savers reach. Each saver is read once, since a compiled region's node has
    /// saved hundreds of them.
    fn look_at(&mut self, py: Python<'_>, keys: impl IntoIterator<Item = BlockKey>) {
        let (mut proofs, mut places) = (SmallVec::<[_; 16]>::new(), SmallVec::<[_; 16]>::new());
        for key in keys {
            let Some(address) = self.address_to_seal(key) else { continue };
            let savers = self.blocks[&key].savers.iter();
            places.extend(savers.map(|saver| ((saver.thread, saver.sequence), address, proofs.len())));
            proofs.push((key, Proof::new(address)));
        }
        places.sort_unstable();
        for places in places.chunk_by(|one, next| one.0 == next.0) {
            let (thread, sequence) = places[0].0;
            let Some(node) = self.nodes.get(&NodeKey { thread, sequence }) else { continue };
            // SAFETY: the variable holds still during the visit.
            self.fields.for_each_variable(py, &node.saver, |variable| unsafe {
                let found = places.binary_search_by_key(&(seam().saved_address)(variable), |place| place.1);
                found.into_iter().for_each(|at| proofs[places[at].2].1.add(variable));
            });
        }
        for (key @ (device, serial), proof) in proofs {
            let Some(block) = self.blocks.get_mut(&key) else { continue };
            let take = |seal| with_activations(device, |activations| activations.seal_saved(serial, seal));
            // SAFETY: the block keeps the proof until it has lost the seal or is forgotten.
            if unsafe { proof.close(py) }.and_then(take) == Some(true) {
                block.proof = Some(proof);
            } else {
                let wait = (block.wait + 1 + block.wait / 2).min(LONGEST_WAIT);
                self.look_again(key, wait);
            }
        }
    }

    /// Starts a look. `None` if the block has a seal, or can get none.
    fn address_to_seal(&mut self, key @ (device, serial): BlockKey) -> Option<Address> {
        let block = self.blocks.get_mut(&key)?;
        block.due = None;
        let address = with_activations(device, |it| (!it.is_sealed(serial)).then(|| it.saved_address(serial)))??;
        block.proof = None;
        address.filter(|_| !block.savers.is_empty())
    }

    /// Forgets the nodes that are gone, and the blocks that no other has saved.
    fn sweep(&mut self, py: Python<'_>) {
        with_search(NodeSearch::sweep);
        self.nodes.retain(|_, node| node.saver.is_alive(py));
        regions::sweep(|key| self.nodes.contains_key(key));
        self.checkpoints.retain(|_, savers| savers.iter().any(|saver| self.nodes.contains_key(saver)));
        self.blocks.retain(|&(device, serial), block| {
            block.savers.retain(|saver| self.nodes.contains_key(saver));
            let forget = || devices().get(device).is_none_or(|it| it.lock().activations().forget_saved(serial));
            !(block.savers.is_empty() && forget())
        });
        self.looks.retain(|(_, key)| self.blocks.contains_key(key));
    }
}
