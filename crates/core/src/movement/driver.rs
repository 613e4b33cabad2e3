//! A backend's page calls, counted, and with teardown that cannot fail.
//!
//! An unmap or destroy that the backend refuses is queued and tried again before anything else is mapped. Callers
//! therefore roll back without error paths of their own, and nothing leaks.

use std::collections::VecDeque;

use crate::{Address, Backend, Counters, Fault, Loan, Page, Stream, Tier};

enum Debris {
    Mapping(Address, Page),
    Page(Page),
    /// Undoing an unmap takes these two.
    Remap(Address, Page),
    Regrant(Address, Page),
    /// Work that must end before the teardown behind it.
    Work,
}

pub struct Driver {
    pub backend: Box<dyn Backend>,
    pub counters: Counters,
    /// Set while spill pages are held, and for as long as anything about spilling is remembered by address.
    pub has_spilled: bool,
    /// Bytes of pages, by tier.
    held: [u64; 2],
    debris: VecDeque<Debris>,
    /// Unmapped spill pages, kept because making one takes ten times as long as filling it.
    spare: Vec<Page>,
}

impl Driver {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self {
            backend,
            counters: Counters::default(),
            has_spilled: false,
            held: [0; 2],
            debris: VecDeque::new(),
            spare: Vec::new(),
        }
    }

    pub fn held(&self, tier: Tier) -> u64 {
        self.held[tier as usize]
    }

    pub fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        if let Some(index) = self.spare.iter().rposition(|page| (page.tier, page.bytes) == (tier, bytes)) {
            return Ok(self.spare.swap_remove(index));
        }
        // The room that callers count on includes the spare pages.
        if tier == Tier::Spill {
            self.destroy_spare(bytes);
            self.sweep()?;
        }
        let page = self.backend.create(tier, bytes)?;
        self.held[tier as usize] += bytes;
        self.has_spilled |= tier == Tier::Spill;
        if tier == Tier::Device {
            self.counters.reserved.add(bytes);
            self.counters.segments.add(1);
        }
        Ok(page)
    }

    pub fn map(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        self.sweep()?;
        self.counters.mapping_calls += 1;
        self.backend.map(at, page)
    }

    pub fn lend(&mut self, at: Address, loan: &Loan) -> Result<(), Fault> {
        self.sweep()?;
        self.counters.mapping_calls += 1;
        self.backend.lend(at, loan)
    }

    pub fn unmap(&mut self, at: Address, page: Page) {
        self.discard(Debris::Mapping(at, page));
    }

    /// Unlike `unmap`, this reports a failure and queues nothing.
    pub fn try_unmap(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        self.sweep()?;
        self.counters.mapping_calls += 1;
        self.backend.unmap(at, page)
    }

    /// Undoes `try_unmap`.
    pub fn restore(&mut self, at: Address, page: Page) {
        self.debris.push_back(Debris::Remap(at, page));
        self.discard(Debris::Regrant(at, page));
    }

    pub fn wait_before_teardown(&mut self) {
        self.discard(Debris::Work);
    }

    /// Disposes of a page that is mapped nowhere.
    pub fn set_aside(&mut self, page: Page) {
        // On the host a spill page is cheap to make, and may go stale.
        let is_worth_keeping = page.tier == Tier::Spill && self.backend.geometry().aliases;
        if is_worth_keeping { self.spare.push(page) } else { self.destroy(page) }
    }

    pub fn spare_bytes(&self) -> u64 {
        self.spare.iter().map(|page| page.bytes).sum()
    }

    /// Destroys spare pages, the smallest first, until `enough` bytes have gone.
    pub fn destroy_spare(&mut self, mut enough: u64) {
        self.spare.sort_unstable_by_key(|page| std::cmp::Reverse(page.bytes));
        while let Some(page) = self.spare.pop_if(|_| enough > 0) {
            enough = enough.saturating_sub(page.bytes);
            self.destroy(page);
        }
    }

    pub fn take_back(&mut self, at: Address, loan: &Loan) {
        self.backend.take_back(at, loan);
        self.unmap(at, loan.page);
    }

    pub fn destroy(&mut self, page: Page) {
        self.discard(Debris::Page(page));
    }

    pub fn synchronize(&mut self) -> Result<(), Fault> {
        self.counters.synchronizations += 1;
        self.backend.synchronize()
    }

    /// `synchronize`, unless the device's work has stalled. Returns whether it is done.
    pub fn drain(&mut self, own: Option<Stream>) -> Result<bool, Fault> {
        self.counters.synchronizations += 1;
        let event = self.backend.record_all()?;
        let is_done = self.backend.finish_unless_stalled(event, own);
        event.into_iter().for_each(|event| self.backend.recycle(event));
        is_done
    }

    /// Finishes queued teardown, in order.
    pub fn sweep(&mut self) -> Result<(), Fault> {
        while let Some(debris) = self.debris.front() {
            match debris {
                Debris::Mapping(at, page) => self.backend.unmap(*at, *page)?,
                Debris::Page(page) => self.backend.destroy(*page)?,
                Debris::Remap(at, page) => self.backend.map(*at, *page)?,
                Debris::Regrant(at, page) => self.backend.grant(*at..at + page.bytes)?,
                Debris::Work => self.backend.synchronize()?,
            }
            match self.debris.pop_front() {
                Some(Debris::Page(page)) => self.forget(page),
                Some(Debris::Mapping(..) | Debris::Remap(..)) => self.counters.mapping_calls += 1,
                _ => {}
            }
        }
        Ok(())
    }

    /// Bytes of pages that are held but not in the heap.
    pub fn outside_the_heap(&self, tier: Tier) -> u64 {
        let bytes = |debris: &Debris| match debris {
            Debris::Page(page) if page.tier == tier => page.bytes,
            _ => 0,
        };
        self.debris.iter().map(bytes).sum::<u64>() + if tier == Tier::Spill { self.spare_bytes() } else { 0 }
    }

    fn discard(&mut self, debris: Debris) {
        self.debris.push_back(debris);
        // A failure leaves it queued, and is reported by the next call that needs the queue empty.
        let _ = self.sweep();
    }

    fn forget(&mut self, page: Page) {
        self.held[page.tier as usize] -= page.bytes;
        if page.tier == Tier::Device {
            self.counters.reserved.remove(page.bytes);
            self.counters.segments.remove(1);
        }
    }
}
