//! Each object's node, by its address. Objects that refer to each other tend to lie together, so a table for each page
//! stays in the processor's cache where one large hash map would miss on every object.

use elbowroom_holders::{Node, ROOT};
use pyo3::ffi::PyObject;
use rustc_hash::FxHashMap;

const PAGE: usize = 1 << 14;
/// No object that can refer to another is smaller.
const GRAIN: usize = 32;

#[derive(Default)]
pub struct Numbers {
    pages: FxHashMap<usize, Box<[Node; PAGE / GRAIN]>>,
}

impl Numbers {
    /// It holds `ROOT` until it is set.
    #[inline]
    pub fn slot(&mut self, object: *mut PyObject) -> &mut Node {
        let page = self.pages.entry(object as usize / PAGE).or_insert_with(|| Box::new([ROOT; PAGE / GRAIN]));
        &mut page[object as usize % PAGE / GRAIN]
    }

    /// A smaller object may get its neighbour's node.
    pub fn get(&self, object: *mut PyObject) -> Option<Node> {
        Some(self.pages.get(&(object as usize / PAGE))?[object as usize % PAGE / GRAIN]).filter(|&node| node != ROOT)
    }
}
