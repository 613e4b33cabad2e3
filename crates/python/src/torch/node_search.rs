//! Finds autograd's new nodes before each operator, and keeps them until the tracker takes them.
//!
//! It needs no GIL. Its lock is only tried: a node that is missed is found from a later operator, or is never tracked,
//! and then nothing that it has saved can be sealed.

use std::{ffi::c_void, sync::Mutex};

use elbowroom_capi::{
    abi::{NodeKey, Pointer},
    seam,
};
use elbowroom_core::Device;
use elbowroom_runtime::unless_panic;
use rustc_hash::{FxHashMap, FxHashSet};

use super::nodes::{Class, Saver};

pub struct Found {
    pub key: NodeKey,
    pub saver: Saver,
    /// The number of the operator before which it was found.
    pub operator: u64,
    /// If it was left to wait, a device and its live bytes at that time.
    pub live: Option<(Device, u64)>,
}

#[derive(Default)]
pub struct NodeSearch {
    /// The nodes found since the last sweep, and for each thread the newest from before it.
    seen: FxHashSet<NodeKey>,
    floors: FxHashMap<u64, u64>,
    classes: FxHashMap<Pointer, Class>,
    found: Vec<Found>,
    /// The operators since the last `take`.
    operators: u64,
}

pub fn with_search<T>(work: impl FnOnce(&mut NodeSearch) -> T) -> Option<T> {
    static SEARCH: Mutex<Option<NodeSearch>> = Mutex::new(None);
    SEARCH.try_lock().ok().map(|mut search| work(search.get_or_insert_default()))
}

impl NodeSearch {
    /// Adds the new nodes that lead to an operator's tensors and may have saved something. Returns whether all of them
    /// can wait. One that only Python can read cannot: it may begin a checkpoint, whose place has to be noted at once.
    ///
    /// # Safety
    /// Each must be a live `TensorImpl`.
    pub unsafe fn find(&mut self, tensors: &[Pointer], live: Option<(Device, u64)>) -> bool {
        type Visit<'a> = &'a mut dyn FnMut(NodeKey, Pointer, Pointer) -> bool;
        unsafe extern "C" fn call(visit: *mut c_void, key: NodeKey, kind: Pointer, node: Pointer) -> bool {
            // SAFETY: it is the closure below.
            unless_panic(|| unsafe { (*visit.cast::<Visit>())(key, kind, node) }).unwrap_or(false)
        }
        self.operators += 1;
        let (earlier, mut can_wait) = (self.found.len(), true);
        let mut visit: Visit = &mut |key, kind, node| {
            let is_new =
                self.floors.get(&key.thread).is_none_or(|&floor| key.sequence > floor) && self.seen.insert(key);
            if is_new && let class @ (None | Some(Class::Native)) = self.classes.get(&kind) {
                // SAFETY: the node is alive during the visit.
                let saver = Saver::Node { watch: unsafe { (seam().watch_node)(node) }, kind };
                self.found.push(Found { key, saver, operator: self.operators, live });
                can_wait &= class.is_some();
            }
            is_new
        };
        // SAFETY: passed on to the caller.
        tensors.iter().for_each(|&tensor| unsafe { (seam().visit_graph)(tensor, call, (&raw mut visit).cast()) });
        self.found[earlier..].sort_unstable_by_key(|found| found.key.sequence);
        can_wait
    }

    /// What has been found, oldest first, and the number of the last operator.
    pub fn take(&mut self) -> (Vec<Found>, u64) {
        (std::mem::take(&mut self.found), std::mem::take(&mut self.operators))
    }

    pub fn note_classes(&mut self, classes: Vec<(Pointer, Class)>) {
        self.classes.extend(classes);
    }

    pub fn seen_count(&self) -> usize {
        self.seen.len()
    }

    /// No node that is as old as those seen so far is found from now on.
    pub fn sweep(&mut self) {
        for key in self.seen.drain() {
            let floor = self.floors.entry(key.thread).or_default();
            *floor = key.sequence.max(*floor);
        }
    }
}
