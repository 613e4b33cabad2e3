//! The ways to look at who holds memory: `holders`, `why`, and a glance at the moment of a failure.

use elbowroom_core::Device;
use elbowroom_holders::{Block, Holder, Moment, Routes, attribute, step_input};
use elbowroom_report::{holders_answer, why_answer};
use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    collector::CollectorPause,
    frames, helper,
    results::Shown,
    sources::{self, Source, source_of},
    steps,
    walk::{Asker, Plan, Reach, Torch, live_blocks, raw, walk},
};

const MOST_PATHS: usize = 5;

fn moment(py: Python<'_>, plan: Plan) -> PyResult<Moment> {
    let steps = steps::marks();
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
pub fn glance(py: Python<'_>, asker: Asker, wanted: impl Fn(&Block) -> bool) -> PyResult<Moment> {
    let _pause = CollectorPause::new(py);
    let mentions = mentions(py).unwrap_or_default();
    let blocks = live_blocks(py)?.into_iter().filter(wanted).collect();
    moment(py, Plan { asker, mentions, ..Plan::new(Reach::Glance, blocks) })
}

/// This runs Python code, so it comes before anything that must hold still.
fn mentions(py: Python<'_>) -> PyResult<FxHashMap<usize, Vec<String>>> {
    if !helper::may_run_python() {
        return Ok(FxHashMap::default());
    }
    sources::learn_directories(py)?;
    let names_in_use = py.import("elbowroom._callbacks")?.getattr("names_in_use")?;
    // No frame is kept meanwhile. Its thread might leave it, and its variables would then be finalized here.
    let mut places = Vec::new();
    for frame in frames::all_frames(py)? {
        let code = frame.getattr("f_code")?;
        if source_of(&raw::text(&code.getattr("co_filename")?).unwrap_or_default()) == Source::User {
            places.push((code, frame.getattr("f_lasti")?));
        }
    }
    places.into_iter().map(|place| Ok((place.0.as_ptr() as usize, names_in_use.call1(place)?.extract()?))).collect()
}

/// The holders of those live blocks that are `wanted`.
pub fn holders_within(py: Python<'_>, asker: Asker, reach: Reach, wanted: impl Fn(&Block) -> bool) -> PyResult<Moment> {
    let _pause = CollectorPause::new(py);
    let blocks = live_blocks(py)?.into_iter().filter(wanted).collect();
    moment(py, Plan { asker, ..Plan::new(reach, blocks) })
}

/// Walks everything, for the holders of what a glance did not reach and is still live. Returns them too.
pub fn fill_gaps(py: Python<'_>, asker: Asker, unwound: Vec<Py<PyAny>>, moment: &mut Moment) -> PyResult<Vec<Holder>> {
    let _pause = CollectorPause::new(py);
    let gaps: FxHashSet<_> = moment.unexplained().map(Block::identity).collect();
    let blocks: Vec<_> = live_blocks(py)?.into_iter().filter(|block| gaps.contains(&block.identity())).collect();
    // What the failing operation itself held is gone by now.
    if !moment.is_worth_a_walk(&blocks) {
        return Ok(Vec::new());
    }
    let found = self::moment(py, Plan { asker, unwound, ..Plan::new(Reach::Everything, blocks) })?.holders;
    moment.fill_gaps(found.clone());
    Ok(found)
}

/// A block in which the collector does not start by itself.
#[pyclass]
#[derive(Default)]
pub struct NoCollection(Option<CollectorPause>);

#[pymethods]
impl NoCollection {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __enter__(&mut self, py: Python<'_>) {
        self.0 = Some(CollectorPause::new(py));
    }

    fn __exit__(&mut self, _class: Py<PyAny>, _error: Py<PyAny>, _traceback: Py<PyAny>) {
        self.0 = None;
    }
}

#[pyfunction]
pub fn holders(py: Python<'_>) -> PyResult<Shown> {
    Ok(holders_answer(&everything(py, true)?).into())
}

/// Like `holders`, for what is quick to find.
#[pyfunction]
pub fn nearby_holders(py: Python<'_>) -> PyResult<Shown> {
    let _pause = CollectorPause::new(py);
    let plan = Plan { takes_others: true, ..Plan::new(Reach::Glance, live_blocks(py)?) };
    Ok(holders_answer(&moment(py, plan)?.holders).into())
}

/// The holders of the storages at these addresses, as far as they are still live.
#[pyfunction]
pub fn holders_of(py: Python<'_>, addresses: Vec<u64>) -> PyResult<Shown> {
    let addresses = FxHashSet::from_iter(addresses);
    let mut holders = everything(py, true)?;
    holders.retain_mut(|holder| {
        holder.blocks.retain(|block| addresses.contains(&block.address));
        holder.blocks.iter_mut().for_each(|block| block.is_counted = true);
        holder.bytes = holder.blocks.iter().map(|block| block.bytes).sum();
        holder.frees = holder.frees.min(holder.bytes);
        !holder.blocks.is_empty()
    });
    holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
    Ok(holders_answer(&holders).into())
}

#[pyfunction]
pub fn unheld<'py>(
    py: Python<'py>,
    tensors: Vec<Bound<'py, PyAny>>,
    containers: Vec<Bound<'py, PyAny>>,
) -> PyResult<Vec<bool>> {
    crate::walk::unheld(py, &tensors, &containers)
}

#[pyfunction]
pub fn why(tensor: &Bound<'_, PyAny>) -> PyResult<Shown> {
    let (py, _pause) = (tensor.py(), CollectorPause::new(tensor.py()));
    let torch = Torch::new(py)?;
    let mut storages = torch.storages(tensor);
    // A wrapper's memory is that of the tensors in its attributes.
    if storages.iter().all(|storage| storage.address == 0) {
        let inner = raw::attributes(tensor).into_iter().flat_map(|dict| raw::entries(&dict));
        storages = inner.flat_map(|(_, value)| torch.storages(&value)).collect();
    }
    drop(torch);
    let addresses: Vec<_> = storages.iter().map(|storage| (Device::at(storage.device), storage.address)).collect();
    let plan = Plan { takes_others: true, ..Plan::new(Reach::Everything, live_blocks(py)?) };
    let explain = |routes: &Routes, names: &mut dyn elbowroom_holders::Names| {
        let lies_in = |block: &Block, &(device, address)| {
            device == block.device && (block.address..block.address + block.bytes).contains(&address)
        };
        let is_under = |(_, block): &(_, Block)| addresses.iter().any(|address| lies_in(block, address));
        let (nodes, blocks): (Vec<_>, Vec<_>) = routes.blocks().iter().copied().filter(is_under).unzip();
        let largest = nodes.iter().zip(&blocks).max_by_key(|entry| entry.1.bytes);
        let paths = largest.map(|(&node, _)| elbowroom_holders::why(routes, names, node, MOST_PATHS));
        why_answer(&blocks, &paths.unwrap_or_default())
    };
    Ok(walk(py, plan, explain)?.into())
}
