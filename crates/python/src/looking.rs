//! The ways to look at who holds memory: `holders`, `why`, and a glance at the moment of a failure.

use elbowroom_core::Device;
use elbowroom_holders::{Block, Holder, Moment, Routes, attribute, step_input};
use elbowroom_report::{holders_answer, why_answer};
use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use crate::{
    results::Shown,
    steps,
    walk::{Asker, Plan, Reach, Torch, live_blocks, raw::CollectorPause, walk},
};

const MOST_PATHS: usize = 5;

fn moment(py: Python<'_>, plan: Plan) -> PyResult<Moment> {
    let steps = steps::marks();
    let start = |block: &Block| {
        let marks = steps.iter().find(|steps| steps.0 == block.device);
        marks.and_then(|steps| steps.1.iter().rev().nth(1).copied()).unwrap_or(0)
    };
    let (holders, input) = walk(py, plan, |routes, names| (attribute(routes, names, start), step_input(routes)))?;
    Ok(Moment { holders, input, steps })
}

/// The holders of every live block, and with `takes_others` of the storages that no allocator here counts.
pub fn everything(py: Python<'_>, takes_others: bool) -> PyResult<Vec<Holder>> {
    let _pause = CollectorPause::new(py);
    let plan = Plan { reach: Reach::Everything, asker: Asker::this_thread(), blocks: live_blocks(py)?, takes_others };
    Ok(moment(py, plan)?.holders)
}

/// The holders that are quick to find, of the blocks that are `wanted`.
pub fn glance(py: Python<'_>, asker: Asker, wanted: impl Fn(&Block) -> bool) -> PyResult<Moment> {
    let _pause = CollectorPause::new(py);
    let blocks = live_blocks(py)?.into_iter().filter(wanted).collect();
    moment(py, Plan { reach: Reach::Glance, asker, blocks, takes_others: false })
}

/// Walks everything, for the holders of what a glance did not reach and is still live. Returns them too.
pub fn fill_gaps(py: Python<'_>, moment: &mut Moment) -> PyResult<Vec<Holder>> {
    fill_gaps_for(py, Asker::this_thread(), moment)
}

pub fn fill_gaps_for(py: Python<'_>, asker: Asker, moment: &mut Moment) -> PyResult<Vec<Holder>> {
    let _pause = CollectorPause::new(py);
    let gaps: FxHashSet<_> = moment.unexplained().map(Block::identity).collect();
    let blocks: Vec<_> = live_blocks(py)?.into_iter().filter(|block| gaps.contains(&block.identity())).collect();
    // What the failing operation itself held is gone by now.
    if !moment.is_worth_a_walk(&blocks) {
        return Ok(Vec::new());
    }
    let found = self::moment(py, Plan { reach: Reach::Everything, asker, blocks, takes_others: false })?.holders;
    moment.fill_gaps(found.clone());
    Ok(found)
}

/// A block in which the collector does not start by itself.
#[pyclass]
#[derive(Default)]
pub struct NoCollection {
    was_enabled: bool,
}

#[pymethods]
impl NoCollection {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __enter__(&mut self) {
        // SAFETY: the GIL is held.
        self.was_enabled = unsafe { pyo3::ffi::PyGC_Disable() } != 0;
    }

    fn __exit__(&self, _class: Py<PyAny>, _error: Py<PyAny>, _traceback: Py<PyAny>) {
        if self.was_enabled {
            // SAFETY: the GIL is held.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
    }
}

#[pyfunction]
pub fn holders(py: Python<'_>) -> PyResult<Shown> {
    Ok(holders_answer(&everything(py, true)?).into())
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
    let storages = Torch::new(py)?.storages(tensor);
    let addresses: Vec<_> = storages.iter().map(|storage| (Device::at(storage.device), storage.address)).collect();
    let plan =
        Plan { reach: Reach::Everything, asker: Asker::this_thread(), blocks: live_blocks(py)?, takes_others: true };
    let explain = |routes: &Routes, names: &mut dyn elbowroom_holders::Names| {
        let lies_in = |block: &Block, &(device, address)| {
            device == block.device && (block.address..block.address + block.bytes).contains(&address)
        };
        let is_under = |(_, block): &(_, Block)| addresses.iter().any(|address| lies_in(block, address));
        let (nodes, blocks): (Vec<_>, Vec<_>) = routes.blocks().iter().copied().filter(is_under).unzip();
        let paths = nodes.last().map(|&node| elbowroom_holders::why(routes, names, node, MOST_PATHS));
        why_answer(&blocks, &paths.unwrap_or_default())
    };
    Ok(walk(py, plan, explain)?.into())
}
