//! A backend's page calls, counted, and with teardown that cannot fail.
//!
//! An unmap or destroy that the backend refuses is queued and tried again before anything else is mapped. Callers
//! therefore roll back without error paths of their own, and nothing leaks.

use std::collections::VecDeque;

use crate::{Address, Backend, Counters, Fault, Loan, Page, Tier};

enum Debris {
    Mapping(Address, Page),
    Page(Page),
}

pub struct Driver {
    pub backend: Box<dyn Backend>,
    pub counters: Counters,
    /// Bytes of pages, by tier.
    held: [u64; 2],
    debris: VecDeque<Debris>,
}

impl Driver {
    pub fn new(backend: Box<dyn Backend>) -> Self {
        Self { backend, counters: Counters::default(), held: [0; 2], debris: VecDeque::new() }
    }

    pub fn held(&self, tier: Tier) -> u64 {
        self.held[tier as usize]
    }

    pub fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        let page = self.backend.create(tier, bytes)?;
        self.held[tier as usize] += bytes;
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

    /// Finishes queued teardown, in order.
    pub fn sweep(&mut self) -> Result<(), Fault> {
        while let Some(debris) = self.debris.front() {
            match debris {
                Debris::Mapping(at, page) => self.backend.unmap(*at, *page)?,
                Debris::Page(page) => self.backend.destroy(*page)?,
            }
            match self.debris.pop_front() {
                Some(Debris::Page(page)) => self.forget(page),
                _ => self.counters.mapping_calls += 1,
            }
        }
        Ok(())
    }

    /// Bytes of pages that await destruction.
    pub fn doomed(&self, tier: Tier) -> u64 {
        let bytes = |debris: &Debris| match debris {
            Debris::Page(page) if page.tier == tier => page.bytes,
            _ => 0,
        };
        self.debris.iter().map(bytes).sum()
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
