//! Offloads while a large compiled region runs. It is one node to autograd, so a whole compiled model would otherwise save
//! every activation at the end of its forward pass, and need them all back at the start of its backward pass.
//!
//! The generated code is not changed. Each operator that it calls is a chance to look at its variables.

mod generated;
mod run;
mod schedule;
mod variables;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

use elbowroom_capi::{
    abi::{NodeKey, Pointer},
    inspector, runtime, seam,
};
use elbowroom_core::Device;
use elbowroom_runtime::ManagedDevice;
use generated::Generated;
use run::{Backward, Forward};
pub use run::{BlockKey, with_activations};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cpython::{frames, interruption::with_the_gil};

/// Whether any node's forward has been followed. It spares every other backward pass the lock.
static HAS_NODES: AtomicBool = AtomicBool::new(false);

enum Progress {
    /// The region has not grown large. It began with these live bytes on the device.
    Small(Device, u64),
    Forward(Forward),
    Backward(Backward),
}

struct Run {
    node: NodeKey,
    /// The region's forward function, for its backward too.
    region: Arc<Generated>,
    progress: Progress,
}

#[derive(Default)]
struct Regions {
    runs: FxHashMap<ThreadId, Run>,
    /// The nodes whose forward has been followed.
    nodes: FxHashMap<NodeKey, Arc<Generated>>,
}

/// Does nothing if another thread is here. That only costs speed, since a region's seals run out by themselves.
fn with_regions<T>(work: impl FnOnce(&mut Regions) -> Option<T>) -> Option<T> {
    static REGIONS: Mutex<Option<Regions>> = Mutex::new(None);
    work(REGIONS.try_lock().ok()?.get_or_insert_default())
}

/// Comes before an operator that an autograd function's forward calls. `main` is the device of its tensors.
pub fn before_forward_operator(main: &ManagedDevice) -> Option<()> {
    let (frame, region) = generated::caller()?;
    // Hooks would take what is saved away from autograd.
    let position = inspector::autograd_position().filter(|position| !position.has_saved_tensor_hooks)?;
    let (node, thread) =
        (NodeKey { thread: position.thread, sequence: position.next_sequence - 1 }, thread::current().id());
    let (live, threshold) = main.lock().activations().region_threshold();
    with_regions(|regions| {
        if regions.runs.get(&thread).is_none_or(|run| run.node != node || !Arc::ptr_eq(&run.region, &region)) {
            let run = Run { node, region: region.clone(), progress: Progress::Small(main.device, live) };
            regions.runs.insert(thread, run);
        }
        let has_grown = matches!(regions.runs[&thread].progress, Progress::Small(device, start) if device == main.device && live > start + threshold);
        (region.is_followed() || has_grown).then_some(())
    })?;
    attached(|py| {
        let schedule = region.schedule(py)?;
        // A search's own passes must fail as they would with no offloading.
        if main.lock().activations().is_between_passes() && frames::is_searching_for_a_batch_size(py) {
            return None;
        }
        with_regions(|regions| {
            let run = regions.runs.get_mut(&thread).filter(|run| run.node == node)?;
            if let Progress::Small(..) = run.progress {
                run.progress = Progress::Forward(Forward::default());
                regions.nodes.insert(node, region.clone());
                HAS_NODES.store(true, Relaxed);
            }
            let Progress::Forward(forward) = &mut run.progress else { return None };
            forward.advance(py, &frame, schedule, &region.lessons()?.outputs);
            Some(())
        })
    })
}

/// Follows an autograd function's forward, before its node is noted.
///
/// # Safety
/// Each of its outputs must be a live `TensorImpl`.
pub unsafe fn after_forward(outputs: &[Pointer]) -> Option<()> {
    let thread = HAS_NODES.load(Relaxed).then(|| thread::current().id())?;
    with_regions(|regions| {
        let Run { region, progress: Progress::Forward(forward), .. } = regions.runs.get(&thread)? else { return None };
        // SAFETY: passed on to the caller.
        let storages = Vec::from_iter(outputs.iter().map(|&tensor| unsafe { (seam().storage_of)(tensor) }));
        region.lessons().into_iter().for_each(|mut lessons| lessons.outputs.extend(forward.slots_of(&storages)));
        regions.runs.remove(&thread).map(drop)
    })
}

/// Comes before a node runs for the last time. Returns the places in `saved` that it can fetch while it runs.
pub fn start_backward(node: NodeKey, saved: &[(Device, Option<u64>)]) -> Option<FxHashSet<usize>> {
    let thread = HAS_NODES.load(Relaxed).then(|| thread::current().id())?;
    with_regions(|regions| {
        let region = regions.nodes.remove(&node)?;
        // Nothing is put off next time, unless this backward turns out to call an operator.
        let late = region.lessons()?.late.replace(FxHashSet::default());
        regions.runs.insert(thread, Run { node, region, progress: Progress::Backward(Backward::new(saved)) });
        Some(late.unwrap_or_else(|| (0..saved.len()).collect()))
    })
}

/// Comes before any other operator that autograd does not record.
pub fn before_backward_operator() -> Option<()> {
    let position = HAS_NODES.load(Relaxed).then(inspector::autograd_position)?.filter(|it| it.is_running)?;
    let node = NodeKey { thread: position.running_thread, sequence: position.running_sequence };
    let thread = thread::current().id();
    with_regions(|regions| regions.runs.get(&thread).filter(|run| run.node == node).map(drop))?;
    let (frame, generated) = generated::caller()?;
    attached(|py| {
        let schedule = generated.schedule(py)?;
        with_regions(|regions| {
            let run = regions.runs.get_mut(&thread).filter(|run| run.node == node)?;
            let Progress::Backward(backward) = &mut run.progress else { return None };
            let late = backward.advance(py, &frame, schedule)?;
            run.region.lessons().map(|mut lessons| lessons.late = Some(late))
        })
    })
}

/// Forgets the nodes that are gone.
pub fn sweep(is_alive: impl Fn(&NodeKey) -> bool) {
    with_regions(|regions| {
        regions.nodes.retain(|node, _| is_alive(node));
        Some(())
    });
}

/// Takes back the seals of the regions that have ended, and of any that another thread is still running.
pub fn end_pass() {
    with_regions(|regions| {
        regions.runs.clear();
        HAS_NODES.store(!regions.nodes.is_empty(), Relaxed);
        Some(())
    });
}

fn attached<T>(work: impl FnOnce(pyo3::Python<'_>) -> Option<T>) -> Option<T> {
    (!runtime().is_exiting()).then(|| with_the_gil(work))?
}
