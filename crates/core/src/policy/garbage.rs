//! Tides requests over until garbage has been collected.
//!
//! Finalizers cannot run inside an allocation, so a request that garbage keeps out borrows spill pages. It comes back
//! to the device after the collection, and only if that frees too little does it count as spilled.

use std::time::Duration;

use super::{Allocator, Stopped, balance::OverflowRecord};
use crate::{Address, Fault, Limits, Refusal, Shortfall, Stream, Tier};

pub(super) struct Borrowing {
    /// With their serial numbers.
    blocks: Vec<(Address, u64)>,
    /// The most that the requests so far would have needed freed.
    missing: u64,
    spilled_before: u64,
    before: OverflowRecord,
    /// The bytes that are known to be garbage.
    garbage: u64,
    /// The last request that would have failed without the promise of a collection.
    refused: Option<Shortfall>,
}

/// What a collection did for the requests that waited for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// They fit now, or there were none.
    Fitted,
    Spilled,
    /// This one may not spill, and still does not fit.
    Refused(Shortfall),
}

impl Allocator {
    /// Whether requests are waiting for a collection.
    pub fn is_borrowing(&self) -> bool {
        self.borrowing.is_some()
    }

    pub(crate) fn known_garbage(&self) -> u64 {
        self.borrowing.as_ref().map_or(0, |borrowing| borrowing.garbage)
    }

    /// From now until `settle`, what is spilled is only borrowed.
    pub(crate) fn start_borrowing(&mut self, garbage: u64) {
        let (before, spilled_before) = (self.overflow_record(), self.driver.counters.spilled.current);
        let fresh = Borrowing { blocks: Vec::new(), missing: 1, spilled_before, before, garbage, refused: None };
        let borrowing = self.borrowing.get_or_insert(fresh);
        borrowing.garbage = borrowing.garbage.max(garbage);
    }

    /// Serves a refused request from spill pages, whatever their limit.
    pub(crate) fn borrow(&mut self, shortfall: &Shortfall, stream: Stream) -> Result<Address, Refusal> {
        let (lane, limits) = (self.lanes.of(stream), self.limits);
        let pages = self.rounded(shortfall.requested).next_multiple_of(self.geometry.granule);
        self.limits = Limits { spill: self.driver.held(Tier::Spill) + pages, ..limits };
        let address = self.overflow(lane, shortfall.requested);
        self.limits = limits;
        let address = address?.ok_or_else(|| Refusal::Full(Box::new(*shortfall)))?;
        self.note_borrowed(address, Some(*shortfall));
        Ok(address)
    }

    pub(crate) fn note_borrowed(&mut self, address: Address, refused: Option<Shortfall>) {
        let (size, serial) = (self.device_size(), self.serial);
        if let Some(borrowing) = &mut self.borrowing {
            borrowing.missing = borrowing.missing.max(self.own_live.saturating_sub(borrowing.spilled_before + size));
            borrowing.blocks.push((address, serial));
            borrowing.refused = refused.or(borrowing.refused);
        }
    }

    /// Whether `settle` has blocks to move.
    pub fn has_borrowed_blocks(&self) -> bool {
        self.borrowing.as_ref().is_some_and(|borrowing| self.still_borrowed(borrowing).next().is_some())
    }

    /// Ends the borrowing after a collection that freed `freed` bytes. What cannot come home with only those threads
    /// stopped follows at a later review. With `None`, nothing may move.
    pub fn settle(&mut self, freed: u64, took: Duration, stopped: Option<Stopped>) -> Result<Settlement, Fault> {
        let Some(borrowing) = self.borrowing.take() else { return Ok(Settlement::Fitted) };
        let (has_helped, now) = (freed >= borrowing.missing, self.driver.backend.now());
        self.backoff.note(took, now, has_helped);
        self.driver.counters.collections += 1;
        self.driver.counters.collection_nanos += took.as_nanos() as u64;
        let blocks: Vec<_> = self.still_borrowed(&borrowing).collect();
        let may_return = !blocks.is_empty() && (has_helped || borrowing.refused.is_some());
        if let Some(permit) = stopped.and_then(|stopped| self.permit(Tier::Device, stopped)).filter(|_| may_return)
            && self.drain()?
        {
            self.move_home(&blocks, u64::MAX, permit)?;
        }
        let owed = self.placement(Some(&blocks))[1];
        let allowed = if self.may_spill(0) { self.limits.spill } else { self.driver.counters.spilled.current - owed };
        if owed > 0
            && self.own_live > self.device_size() + allowed
            && let Some(shortfall) = borrowing.refused
        {
            self.driver.counters.failures += 1;
            return Ok(Settlement::Refused(shortfall));
        }
        if !has_helped && self.may_spill(0) {
            return Ok(Settlement::Spilled);
        }
        self.forgive_overflow(borrowing.before);
        Ok(Settlement::Fitted)
    }

    /// The newest first.
    fn still_borrowed(&self, borrowing: &Borrowing) -> impl Iterator<Item = Address> {
        let is_live = |&&(at, serial): &&(Address, u64)| self.live.get(at).is_some_and(|block| block.serial == serial);
        borrowing.blocks.iter().rev().filter(is_live).map(|block| block.0).filter(|&at| self.spilled_at(at) > 0)
    }
}
