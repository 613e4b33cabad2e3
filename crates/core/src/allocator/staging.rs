//! A buffer on the device, into which parts of spilled blocks are copied for operators to read.
//!
//! The buffer belongs to one stream. Every copy runs on the backend's staging stream, after all that the buffer's
//! stream has queued, so it never overwrites what a kernel is still reading.

use std::ops::Range;

use super::{Allocator, Block};
use crate::{Address, Event, Fault, Stream};

impl Allocator {
    /// Returns its address. `None` if the device has no room, or its work has stalled.
    pub(crate) fn open_staging(&mut self, bytes: u64, stream: Stream) -> Result<Option<Address>, Fault> {
        // The stock allocator would reuse no memory at this point, so any stream may still be reading it.
        if self.staging.is_some() || !self.could_fit(bytes)? || !self.drain()? {
            return Ok(None);
        }
        let stream_id = self.stream_ids.of(stream);
        self.staging = self.place(stream_id, self.rounded(bytes))?.map(|body| Block::new(body, bytes, stream_id));
        Ok(self.staging.as_ref().map(|buffer| self.address_of(&buffer.body)))
    }

    /// No operator may be about to read the buffer.
    pub(crate) fn close_staging(&mut self) {
        let Some(buffer) = self.staging.take() else { return };
        match self.driver.backend.staging_stream() {
            Ok(copies) => self.defer(buffer, vec![copies]),
            // No copy can have been queued.
            Err(_) => self.recycle(buffer),
        }
    }

    pub(crate) fn staging_bytes(&self) -> u64 {
        self.staging.as_ref().map_or(0, |buffer| buffer.requested)
    }

    /// Queues a copy of part of the block at `block` to `offset` in the buffer. The event marks its end.
    pub(crate) fn copy_to_staging(&mut self, block: Address, part: Range<u64>, offset: u64) -> Result<Event, Fault> {
        let (buffer, bytes) = (self.staging.as_ref().expect("the buffer is open"), part.end - part.start);
        assert!(self.size_of(block).is_some_and(|size| part.end <= size) && offset + bytes <= buffer.requested);
        let (to, reader) = (self.address_of(&buffer.body) + offset, self.stream_ids.stream(buffer.stream_id));
        let spilled = self.spilled_in_part(block, part.clone());
        let copies = self.driver.backend.staging_stream()?;
        self.order_after(copies, reader)?;
        #[expect(unsafe_code)]
        // SAFETY: both ranges were checked above. Nothing is unmapped before all of the device's work is done.
        unsafe {
            self.driver.backend.copy(copies, block + part.start, to, bytes)?
        };
        self.driver.counters.staged_bytes += spilled;
        self.driver.backend.record(copies)
    }

    /// The bytes off the device within part of a live block.
    pub(crate) fn spilled_in_part(&self, block: Address, part: Range<u64>) -> u64 {
        let (extents, mut start) = (self.live.get(block).map_or(&[][..], |block| block.body.extents()), 0);
        let in_extent = |&id| {
            let extent = self.heap.layout[id];
            let (from, to) = (part.start.saturating_sub(start), part.end.saturating_sub(start).min(extent.bytes));
            start += extent.bytes;
            if from < to { self.heap.spilled_in(extent.start + from..extent.start + to) } else { 0 }
        };
        extents.iter().map(in_extent).sum()
    }
}
