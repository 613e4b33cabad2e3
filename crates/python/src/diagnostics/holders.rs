//! Finds who holds memory, by walking all of Python's heap or only what is near the running code.

use elbowroom_capi::runtime;
use elbowroom_holders::{Block, Holder, Moment, attribute, step_input};
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::heap_walk::{Plan, Reach, Requester, live_blocks, walk};
use crate::{
    callbacks::callback,
    cpython::{
        frames,
        gc::CollectorPause,
        helper_thread, objects,
        source_files::{self, Source, source_of},
    },
};

pub fn moment(py: Python<'_>, plan: Plan) -> PyResult<Moment> {
    let steps = runtime().step_marks();
    let start = |block: &Block| {
        let marks = steps.iter().find(|steps| steps.0 == block.device);
        marks.and_then(|steps| steps.1.iter().rev().nth(1).copied()).unwrap_or(0)
    };
    let (holders, input, is_building) =
        walk(py, plan, |routes, names| (attribute(routes, names, start), step_input(routes), routes.is_building()))?;
    Ok(Moment { holders, input, is_building, steps })
}

/// The holders of every live block, and with `takes_others` of the storages that no allocator here counts.
pub fn everything(py: Python<'_>, takes_others: bool) -> PyResult<Vec<Holder>> {
    let _pause = CollectorPause::new(py);
    let plan = Plan { takes_others, ..Plan::new(Reach::Everything, live_blocks(py)?) };
    Ok(moment(py, plan)?.holders)
}

/// The holders that are quick to find, of the blocks that are `wanted`.
pub fn quick_scan(py: Python<'_>, requester: Requester, wanted: impl Fn(&Block) -> bool) -> PyResult<Moment> {
    let _pause = CollectorPause::new(py);
    let mentions = mentions(py).unwrap_or_default();
    let blocks = live_blocks(py)?.into_iter().filter(wanted).collect();
    moment(py, Plan { requester, mentions, ..Plan::new(Reach::Nearby, blocks) })
}

/// This runs Python code, so it comes before anything that must hold still.
fn mentions(py: Python<'_>) -> PyResult<FxHashMap<usize, Vec<String>>> {
    if !helper_thread::may_run_python() {
        return Ok(FxHashMap::default());
    }
    source_files::learn_directories(py)?;
    let names_in_use = callback(py, "names_in_use")?;
    // No frame is kept meanwhile. Its thread might leave it, and its variables would then be finalized here.
    let mut places = Vec::new();
    for frame in frames::all_frames(py)? {
        let code = frame.getattr("f_code")?;
        if source_of(&objects::text(&code.getattr("co_filename")?).unwrap_or_default()) == Source::User {
            places.push((code, frame.getattr("f_lasti")?));
        }
    }
    places.into_iter().map(|place| Ok((place.0.as_ptr() as usize, names_in_use.call1(place)?.extract()?))).collect()
}

/// The holders of those live blocks that are `wanted`.
pub fn holders_within(
    py: Python<'_>,
    requester: Requester,
    reach: Reach,
    wanted: impl Fn(&Block) -> bool,
) -> PyResult<Moment> {
    let _pause = CollectorPause::new(py);
    let blocks = live_blocks(py)?.into_iter().filter(wanted).collect();
    moment(py, Plan { requester, ..Plan::new(reach, blocks) })
}

/// Walks everything, for the holders of what a quick scan did not reach and is still live. Returns them too.
pub fn complete_scan(
    py: Python<'_>,
    requester: Requester,
    unwound: Vec<Py<PyAny>>,
    moment: &mut Moment,
) -> PyResult<Vec<Holder>> {
    let _pause = CollectorPause::new(py);
    let gaps: FxHashSet<_> = moment.unexplained().map(Block::identity).collect();
    let blocks: Vec<_> = live_blocks(py)?.into_iter().filter(|block| gaps.contains(&block.identity())).collect();
    // What the failing operation itself held is gone by now.
    if !moment.is_worth_a_walk(&blocks) {
        return Ok(Vec::new());
    }
    let found = self::moment(py, Plan { requester, unwound, ..Plan::new(Reach::Everything, blocks) })?.holders;
    moment.add_explained(found.clone());
    Ok(found)
}
