//! Finds memory for a request that no free extent of its stream fits, by the cheapest means first.

use super::{Allocator, Block, Body, Stitched};
use crate::{Fault, Stream, Tier, heap::pool, layout::Pool, stitch::Plan, streams::Lane};

impl Allocator {
    /// For the program's own requests, which may also have the memory of saved tensors that are on their way out.
    #[cold]
    pub(super) fn place_request(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        if let Some(body) = self.place_in_one_piece(lane, bytes)? {
            return Ok(Some(body));
        }
        if let Some(body) = self.take_from_leaving(lane, bytes)? {
            return Ok(Some(body));
        }
        self.place_in_pieces(lane, bytes)
    }

    pub(super) fn place(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        self.place_in_one_piece(lane, bytes)?.map_or_else(|| self.place_in_pieces(lane, bytes), |body| Ok(Some(body)))
    }

    fn place_in_one_piece(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        let own = pool(lane, Tier::Device);
        if self.heap.layout.best_fit(own, bytes).is_none() {
            self.recycle_finished();
        }
        if self.heap.layout.best_fit(own, bytes).is_none() {
            self.grow_freely(lane, bytes)?;
        }
        Ok(self.take_whole(&[own], bytes))
    }

    fn place_in_pieces(&mut self, lane: Lane, bytes: u64) -> Result<Option<Body>, Fault> {
        let own = pool(lane, Tier::Device);
        let pools = self.pools_open_to(lane);
        if let Some(body) = self.assemble(Plan::new(bytes), &pools, (lane, Tier::Device))? {
            return Ok(Some(body));
        }
        // Waiting on another stream costs overlap, and can deadlock collectives, so only a full device does it.
        while self.captures == 0 && (self.adopt_oldest_pending(lane)? || self.adopt_other_lanes(lane)?) {
            if let Some(body) = self.assemble(Plan::new(bytes), &[own], (lane, Tier::Device))? {
                return Ok(Some(body));
            }
        }
        Ok(None)
    }

    pub(super) fn take_whole(&mut self, pools: &[Pool], bytes: u64) -> Option<Body> {
        pools.iter().find_map(|&pool| self.heap.layout.take(pool, bytes)).map(Body::Plain)
    }

    /// The lane's own free memory, then that of streams with no unfinished work.
    fn pools_open_to(&mut self, lane: Lane) -> Vec<Pool> {
        let mut pools = vec![pool(lane, Tier::Device)];
        for other in self.lanes.all().filter(|&other| other != lane && self.captures == 0) {
            let (theirs, stream) = (pool(other, Tier::Device), self.lanes.stream(other));
            if self.heap.layout.free_bytes(theirs) > 0 && !stream.transient && self.driver.backend.is_idle(stream) {
                pools.push(theirs);
            }
        }
        pools
    }

    /// Completes `start` from `pools`, adding as few pages to `grown` as it can.
    pub(super) fn assemble(&mut self, start: Plan, pools: &[Pool], grown: (Lane, Tier)) -> Result<Option<Body>, Fault> {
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
            return if plan.missing == 0 { self.stitch(plan) } else { Ok(None) };
        }
    }

    fn stitch(&mut self, plan: Plan) -> Result<Option<Body>, Fault> {
        if let [only] = &plan.pieces[..] {
            return Ok(Some(Body::Plain(self.heap.layout.carve(only.hole, only.range.clone()))));
        }
        let ranges: Vec<_> = plan.pieces.iter().map(|piece| piece.range.clone()).collect();
        let (start, calls) = (self.driver.backend.now(), self.driver.counters.mapping_calls);
        let mut opened = self.views.open(&mut self.driver, &self.heap, &ranges);
        let is_new = self.driver.counters.mapping_calls > calls;
        if self.captures == 0 {
            if matches!(opened, Err(Fault::Exhausted)) {
                self.driver.synchronize()?;
                self.views.close_idle(&mut self.driver, None);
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

    /// Holds `lane` until the oldest pending block is out of use, and gives it that block's memory.
    fn adopt_oldest_pending(&mut self, lane: Lane) -> Result<bool, Fault> {
        let Some(owner) = self.pending.blocks().next().map(|block| block.lane) else { return Ok(false) };
        self.order_after(self.lanes.stream(lane), self.lanes.stream(owner))?;
        let stream = self.lanes.stream(lane);
        let block =
            self.pending.take_oldest(&mut *self.driver.backend, |backend, event| backend.hold(stream, event))?;
        block.into_iter().for_each(|block| self.recycle_pending(Block { lane, ..block }));
        Ok(true)
    }

    /// Holds `lane` behind every stream that has free memory, and gives it that memory.
    fn adopt_other_lanes(&mut self, lane: Lane) -> Result<bool, Fault> {
        let mut adopted = false;
        for other in self.lanes.all().filter(|&other| other != lane) {
            let tiers = [Tier::Device, Tier::Spill];
            if tiers.iter().any(|&tier| self.heap.layout.free_bytes(pool(other, tier)) > 0) {
                self.order_after(self.lanes.stream(lane), self.lanes.stream(other))?;
                tiers.iter().for_each(|&tier| self.heap.layout.merge_pools(pool(other, tier), pool(lane, tier)));
                adopted = true;
            }
        }
        Ok(adopted)
    }

    /// Holds `stream` until the work now queued on `earlier` is done.
    pub(super) fn order_after(&mut self, stream: Stream, earlier: Stream) -> Result<(), Fault> {
        if stream == earlier {
            return Ok(());
        }
        // Another device's can only be a live block's guest, which must last until that block is freed.
        if earlier.transient && earlier.device == stream.device {
            return self.driver.synchronize();
        }
        let event = self.driver.backend.record(earlier)?;
        let held = self.driver.backend.hold(stream, event);
        self.driver.backend.recycle(event);
        held
    }
}
