//! Holes that only a scalar fits, kept apart by taken extents of the same size.
//!
//! A step's loss is made when the heap is fullest, and lives through the next step. Left in the middle of the heap, it
//! shifts all of that step's blocks, and the stitched ones then need new views. A best fit puts it in a slot instead.

use crate::{
    Tier,
    placement::heap::{Heap, pool},
    placement::layout::ExtentId,
    placement::streams::StreamId,
};

/// A row has this many slots, unless that would take more than this part of the device.
const SLOTS_PER_ROW: u64 = 1024;
const ROWS_PER_DEVICE: u64 = 8192;
/// A row is added when less than this part of one is free. An optimizer may keep a scalar for each parameter.
const LOW: u64 = 4;
const MOST_ROWS: u32 = 4;

#[derive(Default)]
pub struct ScalarSlots {
    dividers: Vec<(ExtentId, StreamId)>,
    rows: u32,
}

impl ScalarSlots {
    /// Adds a row of slots of `bytes`, if the stream has few left and a free extent is large enough.
    pub fn refill(&mut self, heap: &mut Heap, stream_id: StreamId, bytes: u64, device_size: u64) {
        let (own, layout) = (pool(stream_id, Tier::Device), &mut heap.layout);
        let slots = SLOTS_PER_ROW.min(device_size / ROWS_PER_DEVICE / (2 * bytes));
        let free = layout.free_extents(own, bytes).take_while(|&id| layout[id].bytes == bytes);
        let is_low = (free.take((slots / LOW) as usize).count() as u64) < slots / LOW;
        let row = (is_low && self.rows < MOST_ROWS).then(|| layout.take(own, (2 * slots + 1) * bytes));
        let Some(mut divider) = row.flatten() else { return };
        for _ in 0..slots {
            let slot = layout.split(divider, layout[divider].start + bytes);
            let rest = layout.split(slot, layout[slot].start + bytes);
            layout.release(slot, own);
            self.dividers.push((std::mem::replace(&mut divider, rest), stream_id));
        }
        self.dividers.push((divider, stream_id));
        self.rows += 1;
    }

    /// Returns whether there were any.
    pub fn remove(&mut self, heap: &mut Heap) -> bool {
        let Self { dividers, rows } = std::mem::take(self);
        dividers.into_iter().for_each(|(id, stream_id)| heap.release_by_tier(id, stream_id));
        rows > 0
    }

    pub fn dividers(&self) -> impl Iterator<Item = (ExtentId, StreamId)> {
        self.dividers.iter().copied()
    }
}
