//! Times the bus, and the work that a stream does beside the copies.

use std::time::Duration;

use crate::{
    Address, Allocator, Stream, Tier,
    placement::{heap::pool, streams::StreamId},
};

impl Allocator {
    /// Does that once, with the first spill page.
    pub(crate) fn measure_the_bus(&mut self, unused_page: Address) {
        if self.driver.counters.bus_bytes_per_second == 0 && self.captures == 0 {
            self.time_copies_to(unused_page);
        }
    }

    /// Other work may have had the bus the first time. The device must have finished its own.
    pub(crate) fn measure_the_bus_again(&mut self) {
        let (layout, bytes) = (&self.heap.layout, self.geometry.granule);
        let free = |stream_id| layout.best_fit(pool(stream_id, Tier::Spill), bytes).map(|id| layout[id].start);
        let target = self.heap.streams_with_free(Tier::Spill).find_map(free);
        // The CPU's copies are not overlapped, so nothing is decided by their speed.
        if let Some(target) = target.filter(|_| self.geometry.aliases) {
            self.finish_making_spill_pages();
            self.time_copies_to(target);
        }
    }

    /// Times the block's stream from now until `take_work_time`, unless a stream is being timed already.
    pub(crate) fn start_timing(&mut self, address: Address) {
        let stream = self.live.get(address).and_then(|block| self.stream_ids.lasting_stream(block.stream_id));
        if let Some(stream) = stream.filter(|_| !self.stopwatch.has_started()) {
            self.finish_making_spill_pages();
            self.stopwatch.start(&mut *self.driver.backend, stream);
        }
    }

    /// Starts a new stretch of the stream's work, if that is being timed.
    pub(crate) fn split_timing(&mut self, stream: Stream) {
        if self.stopwatch.is_running_on(stream) {
            let stream_id = self.stream_ids.of(stream);
            self.off_the_clock(stream_id, |_| ());
        }
    }

    pub(crate) fn note_lap(&mut self) {
        self.stopwatch.lap();
    }

    /// How long that stream has worked until the last lap. It waits for the device.
    pub(crate) fn take_work_time(&mut self) -> Option<Duration> {
        // A device that fails here fails the next request too.
        let is_idle = self.stopwatch.has_started().then(|| self.drain() == Ok(true))?;
        let time = self.stopwatch.take(&mut *self.driver.backend).filter(|_| is_idle);
        time.inspect(|_| self.measure_the_bus_again())
    }

    /// Makes a call that may leave the stream idle, so that this does not count as its work.
    pub(crate) fn off_the_clock<T>(&mut self, stream_id: StreamId, call: impl FnOnce(&mut Self) -> T) -> T {
        if self.captures > 0 || !self.stopwatch.is_running_on(self.stream_ids.stream(stream_id)) {
            return call(self);
        }
        self.stopwatch.toggle(&mut *self.driver.backend);
        let result = call(self);
        self.finish_making_spill_pages();
        self.stopwatch.toggle(&mut *self.driver.backend);
        result
    }

    /// Keeps the best speed so far. `target` is a granule of spill memory that no block and no work uses.
    fn time_copies_to(&mut self, target: Address) {
        let Some((source, _)) = self.heap.all_pages().find(|(_, page)| page.tier == Tier::Device) else { return };
        #[expect(unsafe_code)]
        // SAFETY: both are in pages of the heap, and nothing uses the target.
        let speed = unsafe { self.driver.backend.measure_copy(source, target, self.geometry.granule) };
        // It only feeds estimates, so a failure just makes sure that no copy is left running.
        let speed = speed.inspect_err(|_| self.driver.wait_before_teardown()).unwrap_or(0);
        self.driver.counters.bus_bytes_per_second = speed.max(self.driver.counters.bus_bytes_per_second);
    }
}
