//! Finds memory for a request that no free extent of its stream fits, by the cheapest means first.

use super::{Allocator, Body, Request, Stitched};
use crate::{
    Address, Fault, Tier, placement::heap::pool, placement::layout::Pool, placement::stitch::Plan,
    placement::streams::StreamId,
};

impl Allocator {
    /// Allocates on the device in one extent, growing the heap only if it stays near the peak of live bytes.
    pub(crate) fn allocate_in_one_piece(&mut self, request: Request) -> Result<Option<Address>, Fault> {
        let stream_id = self.stream_ids.of(request.stream);
        Ok(self
            .place_in_one_piece(stream_id, self.rounded(request.bytes))?
            .map(|body| self.admit(body, request, stream_id)))
    }

    /// Allocates on the device by any means: stitching, growing, or waiting for other streams.
    pub(crate) fn allocate_in_pieces(&mut self, request: Request) -> Result<Option<Address>, Fault> {
        let stream_id = self.stream_ids.of(request.stream);
        Ok(self
            .place_in_pieces(stream_id, self.rounded(request.bytes))?
            .map(|body| self.admit(body, request, stream_id)))
    }

    /// Comes before a pass that will fill the device, so that its stitched blocks are those of the last one.
    pub(crate) fn refill_scalar_slots(&mut self) {
        if self.geometry.aliases {
            let (stream_id, size) = (self.busiest_stream(), self.driver.held(Tier::Device));
            self.scalar_slots.refill(&mut self.heap, stream_id, self.geometry.alignment, size);
        }
    }

    /// Lets any block have their memory. Returns whether there were any.
    pub(crate) fn remove_scalar_slots(&mut self) -> bool {
        self.scalar_slots.remove(&mut self.heap)
    }

    pub(super) fn place(&mut self, stream_id: StreamId, bytes: u64) -> Result<Option<Body>, Fault> {
        self.place_in_one_piece(stream_id, bytes)?
            .map_or_else(|| self.place_in_pieces(stream_id, bytes), |body| Ok(Some(body)))
    }

    fn place_in_one_piece(&mut self, stream_id: StreamId, bytes: u64) -> Result<Option<Body>, Fault> {
        let own = pool(stream_id, Tier::Device);
        if self.heap.layout.best_fit(own, bytes).is_none() {
            self.recycle_finished();
        }
        if self.heap.layout.best_fit(own, bytes).is_none() {
            self.grow_freely(stream_id, bytes)?;
        }
        Ok(self.take_whole(&[own], bytes))
    }

    fn place_in_pieces(&mut self, stream_id: StreamId, bytes: u64) -> Result<Option<Body>, Fault> {
        match self.assemble(Plan::new(bytes), &[pool(stream_id, Tier::Device)], (stream_id, Tier::Device))? {
            None => self.place_after_waiting(stream_id, bytes),
            body => Ok(body),
        }
    }

    fn take_whole(&mut self, pools: &[Pool], bytes: u64) -> Option<Body> {
        pools.iter().find_map(|&pool| self.heap.layout.take(pool, bytes)).map(Body::Plain)
    }

    /// Completes `start` from `pools`, adding as few pages to `grown` as it can.
    pub(super) fn assemble(
        &mut self,
        start: Plan,
        pools: &[Pool],
        grown: (StreamId, Tier),
    ) -> Result<Option<Body>, Fault> {
        let bytes = start.missing;
        loop {
            if let Some(body) = start.pieces.is_empty().then(|| self.take_whole(pools, bytes)).flatten() {
                return Ok(Some(body));
            }
            let plan = start.clone().draw_on(&self.heap, pools);
            // A view maps two pages at least, which is too dear for a small block while one new page would do.
            let is_small = start.pieces.is_empty() && bytes < self.geometry.granule;
            if (plan.missing > 0 || is_small) && self.grow_as_needed(grown, bytes, plan.missing)? {
                continue;
            }
            return if plan.missing == 0 {
                self.off_the_clock(grown.0, |it| it.stitch(plan, grown.0))
            } else {
                Ok(None)
            };
        }
    }

    /// Says that from now on a kernel may start before the one ahead of it on its stream has ended.
    pub fn note_dependent_launch(&mut self) {
        self.may_overlap_kernels = self.geometry.aliases;
    }

    /// Comes before a view's block is used, and after it is freed. What a kernel writes through one address of a page
    /// reaches the others only when it ends, so the next kernel must not start sooner.
    pub(super) fn separate_aliases(&mut self, stream_id: StreamId) -> Result<(), Fault> {
        match self.may_overlap_kernels.then(|| self.stream_ids.lasting_stream(stream_id)).flatten() {
            Some(stream) => self.driver.backend.separate_kernels(stream),
            None => Ok(()),
        }
    }

    fn stitch(&mut self, plan: Plan, stream_id: StreamId) -> Result<Option<Body>, Fault> {
        if let [only] = &plan.pieces[..] {
            return Ok(Some(Body::Plain(self.heap.layout.carve(only.hole, only.range.clone()))));
        }
        self.separate_aliases(stream_id)?;
        let ranges: Vec<_> = plan.pieces.iter().map(|piece| piece.range.clone()).collect();
        let (start, calls) = (self.driver.backend.now(), self.driver.counters.mapping_calls);
        let mut opened = self.views.open(&mut self.driver, &self.heap, &ranges);
        let is_new = self.driver.counters.mapping_calls > calls;
        if self.captures == 0 {
            if matches!(opened, Err(Fault::Exhausted)) {
                self.driver.synchronize()?;
                self.views.close_idle(&mut self.driver, |_| true);
                opened = self.views.open(&mut self.driver, &self.heap, &ranges);
            }
            self.views.evict(&mut self.driver);
        }
        if is_new {
            self.slack.note_new_view(start, self.driver.backend.now());
        }
        let view = match opened {
            Err(Fault::Exhausted) => return Ok(None),
            opened => opened?,
        };
        let pieces = plan.pieces.into_iter().map(|piece| self.heap.layout.carve(piece.hole, piece.range)).collect();
        Ok(Some(Body::Stitched(Box::new(Stitched { pieces, view }))))
    }
}
