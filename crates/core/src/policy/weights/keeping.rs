//! Keeps copies of spilled weights in the device memory that the program is not using just now.
//!
//! The weights that are off the device make room for the largest recent pass. A smaller one, such as a decoding step
//! after a long prompt, leaves much of that room unused. A copy there costs no extra fetch, and gives way at once.

use super::{
    order::Span,
    state::{Active, Keeping, Weights},
};
use crate::{Address, Fault, Request, Stream};

/// A review waits for the device, so reviews get rarer while their copies do not save as much as that costs.
const MOST_DOUBLINGS: u32 = 10;
/// The shortest period between reviews is this part of a round, and at least a layer's uses.
const PERIODS_PER_ROUND: u64 = 16;
const FEWEST_USES: u64 = 8;
/// A period must then span a whole step, in which a weight has up to four uses.
pub const DOUBLINGS_IN_TRAINING: u32 = 6;

impl Weights<'_> {
    /// Gives back all the memory that holds copies, except what operators are reading. Returns whether that was all.
    pub(crate) fn release_copies(&mut self) -> bool {
        let Some(active) = &mut self.streaming.active else { return true };
        active.writes.drop_fence(self.mover.allocator);
        active.copies.release_all(self.mover.allocator)
    }

    /// Whether copies should give way to a request that could be stitched. They do while live memory is rising, since
    /// they must go soon anyway.
    #[inline]
    pub(crate) fn is_outgrowing_copies(&self, bytes: u64) -> bool {
        let (allocator, Some(active)) = (&*self.mover.allocator, &self.streaming.active) else { return false };
        !active.copies.kept.is_empty()
            && allocator.own_live() + bytes > active.keeping.last_peak + active.planning.margin
    }

    /// Releases the fewest bytes of copies that leave a free extent for the request. Returns whether there were such.
    pub(crate) fn make_room_in_one_piece(&mut self, request: Request) -> bool {
        let Some(active) = &self.streaming.active else { return false };
        let idle = active.copies.kept.values().filter(|slot| slot.readers == 0 && slot.copied.is_none());
        let window = self.mover.allocator.cheapest_staging_for(request, idle.map(|slot| slot.buffer));
        window.is_some_and(|buffers| self.release_kept(|buffer| buffers.contains(&buffer), u64::MAX))
    }

    /// Releases copies of about `bytes`, which lie close together. Returns whether it released any.
    pub(crate) fn make_room(&mut self, bytes: u64) -> bool {
        self.release_kept(|_| true, bytes)
    }

    /// Gives buffers to as many spilled weights as the last period's peak left room for.
    pub(super) fn review_kept(&mut self, stream: Stream) -> Result<(), Fault> {
        let is_due = |active: &Active| {
            let shortest = (active.tracked.count() / PERIODS_PER_ROUND).max(FEWEST_USES);
            active.uses >= active.keeping.reviewed_at + (shortest << active.keeping.doublings)
        };
        if !self.streaming.active.as_deref().is_some_and(is_due) {
            return Ok(());
        }
        self.peak();
        let (allocator, Some(active)) = (&mut *self.mover.allocator, self.streaming.active.as_deref_mut()) else {
            return Ok(());
        };
        let Active { keeping, planning, copies, tracked, uses, .. } = active;
        let peak = std::mem::take(&mut keeping.peak);
        keeping.reviewed_at = *uses;
        let is_in_use = |span: Span| tracked.of(span).is_some_and(|weight| weight.was_spilled && weight.heat > 0.0);
        for span in Vec::from_iter(copies.kept.keys().copied().filter(|&span| !is_in_use(span))) {
            copies.release_kept(span, allocator);
        }

        let on_device = peak.saturating_sub(allocator.counters().spilled.current) + copies.kept_bytes();
        let mut spare = planning.device_size.saturating_sub(on_device + planning.ring_bytes + 2 * planning.margin);
        let is_rising = peak > std::mem::replace(&mut keeping.last_peak, peak) + allocator.geometry().granule / 2;
        if is_rising || spare < planning.margin || !copies.lent.is_empty() {
            return Ok(());
        }
        let mut weights = Vec::from_iter(tracked.iter().filter(|(address, weight)| {
            weight.was_spilled && weight.heat > 0.0 && weight.are_writes_seen(*address, allocator)
        }));
        weights.sort_by_key(|(_, weight)| weight.used_at);
        // The most used first, and among equals from all over the order.
        let mut weights = Vec::from_iter(weights.into_iter().map(|(_, weight)| weight).enumerate());
        weights.sort_by_key(|(at, weight)| (-((weight.heat + 2.0).log2() as i64), at.reverse_bits()));
        let mut spans = Vec::from_iter(weights.into_iter().flat_map(|(_, weight)| weight.spans_read()));
        spans.retain(|span| {
            // One that is mostly on the device saves too little for its size.
            let is_off = allocator.spilled_in_part(span.block, span.offset..span.offset + span.bytes) > span.bytes / 2;
            let fits = is_off && span.bytes <= spare && !copies.kept.contains_key(span);
            spare -= if fits { span.bytes } else { 0 };
            fits
        });
        let sizes = Vec::from_iter(spans.iter().map(|span| span.bytes));
        if sizes.iter().sum::<u64>() >= planning.margin {
            allocator.enlarge_pages()?;
            let buffers = allocator.open_staging(&sizes, stream, false)?;
            keeping.note_wait(planning.ring_bytes.max(planning.margin));
            spans.into_iter().zip(buffers).for_each(|(span, at)| at.into_iter().for_each(|at| copies.keep(span, at)));
        }
        Ok(())
    }

    fn release_kept(&mut self, is_chosen: impl Fn(Address) -> bool, mut enough: u64) -> bool {
        let Some(Active { copies, keeping, .. }) = self.streaming.active.as_deref_mut() else { return false };
        let before = copies.kept.len();
        let mut chosen = Vec::from_iter(copies.kept.values().map(|slot| (slot.buffer, slot.span)));
        chosen.retain(|&(buffer, _)| is_chosen(buffer));
        chosen.sort_unstable_by_key(|&(buffer, _)| buffer);
        for (_, span) in chosen {
            if enough > 0 && copies.release_kept(span, self.mover.allocator) {
                enough = enough.saturating_sub(span.bytes);
            }
        }
        keeping.has_given_way |= copies.kept.len() < before;
        copies.kept.len() < before
    }
}

impl Keeping {
    /// For the nth read of a kept copy since it was fetched. Only the first few count, or a copy that stays for good
    /// would pay for any number of useless reviews.
    pub(super) fn note_read(&mut self, nth: u32, bytes: u64) {
        self.credit += if (2..=5).contains(&nth) { bytes as i64 } else { 0 };
    }

    /// A wait for the device leaves the bus idle for about as long as it takes to fill the ring.
    fn note_wait(&mut self, ring_bytes: u64) {
        let cost = ring_bytes as i64;
        // Copies that are still there may yet pay.
        self.credit -= if std::mem::take(&mut self.has_given_way) { cost } else { 0 };
        if self.credit < 0 {
            (self.doublings, self.credit) = ((self.doublings + 4).min(MOST_DOUBLINGS), 0);
        } else if self.credit > 2 * cost {
            (self.doublings, self.credit) = (self.doublings.saturating_sub(2), 2 * cost);
        }
    }
}
