//! Second mappings that make scattered pages of the heap contiguous.
//!
//! A view stays open after its block is freed. The next step of a training loop asks for the same pages again, and
//! gets them with no driver call.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;

use crate::{
    Address, Event, Fault, Loan, Page, Stream, Tier,
    driver::Driver,
    heap::Heap,
    layout::{ExtentId, Layout, Pool},
};

const UNUSED: Pool = Pool(0);
/// Idle views may map this many times the bytes that the heap holds.
const IDLE_MULTIPLE: u64 = 4;

/// The runs of whole pages that a view maps, by their home addresses.
type Runs = Vec<Range<Address>>;

pub struct View {
    addresses: ExtentId,
    runs: Runs,
    loans: Vec<Loan>,
}

impl View {
    /// Catches up with a change of the pages under `pieces`.
    pub fn follow(&mut self, heap: &Heap, pieces: &[Range<Address>]) {
        self.loans = loans_for(heap, pieces).collect();
    }
}

fn loans_for(heap: &Heap, pieces: &[Range<Address>]) -> impl Iterator<Item = Loan> {
    pieces.iter().flat_map(|piece| {
        let loan = |(home, page): (Address, Page)| Loan {
            page,
            home,
            used: piece.start.saturating_sub(home)..page.bytes.min(piece.end - home),
        };
        heap.pages(piece.clone()).map(loan)
    })
}

struct Idle {
    view: View,
    /// All work that used the view comes before this stream's next.
    last_stream: Stream,
}

pub struct Views {
    layout: Layout,
    /// By age, oldest first.
    idle: BTreeMap<u64, Idle>,
    ages: FxHashMap<Runs, u64>,
    clock: u64,
    idle_bytes: u64,
    /// Evicted views, to be closed after their event. One with no event waits for `close_idle`.
    evicted: Vec<(View, Option<Event>)>,
}

impl Views {
    pub fn new(range: Range<Address>) -> Self {
        let mut layout = Layout::default();
        layout.add_region(range, UNUSED);
        Self { layout, idle: BTreeMap::new(), ages: FxHashMap::default(), clock: 0, idle_bytes: 0, evicted: Vec::new() }
    }

    pub fn range(&self, view: &View) -> Range<Address> {
        self.layout[view.addresses].range()
    }

    /// Each page of a view, with its address there.
    pub fn loans<'a>(&self, view: &'a View) -> impl Iterator<Item = (Address, &'a Loan)> + use<'a> {
        view.loans
            .iter()
            .scan(self.range(view).start, |at, loan| Some((std::mem::replace(at, *at + loan.page.bytes), loan)))
    }

    /// The address ranges of all open views.
    pub fn open_ranges(&self) -> impl Iterator<Item = Range<Address>> {
        self.layout.walk().map(|id| self.layout[id]).filter(|extent| extent.pool.is_none()).map(|extent| extent.range())
    }

    /// A view of the pages under `pieces`. `Exhausted` means that addresses or page tables ran out.
    pub fn open(&mut self, driver: &mut Driver, heap: &Heap, pieces: &[Range<Address>]) -> Result<View, Fault> {
        let runs: Runs = pieces.iter().map(|piece| heap.floor(piece.start)..heap.ceiling(piece.end)).collect();
        if let Some(&age) = self.ages.get(&runs) {
            return Ok(self.wake(age).view);
        }
        let bytes = runs.iter().map(|run| run.end - run.start).sum();
        let addresses = self.layout.take(UNUSED, bytes).ok_or(Fault::Exhausted)?;
        let mut view = View { addresses, runs, loans: Vec::new() };
        if let Err(fault) = self.borrow_pages(driver, heap, pieces, &mut view) {
            self.close(driver, view);
            return Err(fault);
        }
        driver.counters.moved_bytes += bytes;
        Ok(view)
    }

    /// Addresses for the caller's own use, until `return_scratch`.
    pub fn take_scratch(&mut self, bytes: u64) -> Option<(ExtentId, Range<Address>)> {
        self.layout.take(UNUSED, bytes).map(|id| (id, self.layout[id].range()))
    }

    pub fn return_scratch(&mut self, scratch: ExtentId) {
        self.layout.release(scratch, UNUSED);
    }

    /// Keeps a view whose block was freed, if the backend allows.
    pub fn retire(&mut self, driver: &mut Driver, view: View, last_stream: Stream) {
        if !driver.backend.geometry().aliases {
            return self.close(driver, view);
        }
        self.clock += 1;
        self.idle_bytes += self.layout[view.addresses].bytes;
        self.ages.insert(view.runs.clone(), self.clock);
        self.idle.insert(self.clock, Idle { view, last_stream });
    }

    /// Bounds the idle views, without waiting for the device.
    pub fn evict(&mut self, driver: &mut Driver) {
        let allowed = IDLE_MULTIPLE * (driver.held(Tier::Device) + driver.held(Tier::Spill));
        while let Some(&oldest) = self.idle.keys().next().filter(|_| self.idle_bytes > allowed) {
            let Idle { view, last_stream } = self.wake(oldest);
            let event = if last_stream.transient { None } else { driver.backend.record(last_stream).ok() };
            self.evicted.push((view, event));
        }
        for (view, event) in std::mem::take(&mut self.evicted) {
            match event {
                Some(event) if driver.backend.is_done(event) == Ok(true) => {
                    driver.backend.recycle(event);
                    self.close(driver, view);
                }
                _ => self.evicted.push((view, event)),
            }
        }
    }

    /// Closes the views that have no block, or those of them that map `tier`. The device must have finished its work.
    pub fn close_idle(&mut self, driver: &mut Driver, tier: Option<Tier>) {
        let is_due = |idle: &Idle| tier.is_none_or(|tier| idle.view.loans.iter().any(|loan| loan.page.tier == tier));
        for age in self.idle.iter().filter(|(_, idle)| is_due(idle)).map(|(&age, _)| age).collect::<Vec<_>>() {
            let view = self.wake(age).view;
            self.close(driver, view);
        }
        for (view, event) in std::mem::take(&mut self.evicted) {
            event.into_iter().for_each(|event| driver.backend.recycle(event));
            self.close(driver, view);
        }
    }

    fn wake(&mut self, age: u64) -> Idle {
        let idle = self.idle.remove(&age).expect("every age names an idle view");
        self.ages.remove(&idle.view.runs);
        self.idle_bytes -= self.layout[idle.view.addresses].bytes;
        idle
    }

    fn borrow_pages(
        &self,
        driver: &mut Driver,
        heap: &Heap,
        pieces: &[Range<Address>],
        view: &mut View,
    ) -> Result<(), Fault> {
        let mut at = self.range(view).start;
        for loan in loans_for(heap, pieces) {
            driver.lend(at, &loan)?;
            at += loan.page.bytes;
            view.loans.push(loan);
        }
        driver.backend.grant(self.range(view))
    }

    fn close(&mut self, driver: &mut Driver, view: View) {
        for (at, loan) in self.loans(&view) {
            driver.take_back(at, loan);
        }
        self.layout.release(view.addresses, UNUSED);
    }
}
