//! Second mappings that make scattered pages of the heap contiguous.
//!
//! A view stays open after its block is freed. The next step of a training loop asks for the same pages again, and
//! gets them with no driver call.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;

use crate::{
    Address, Alias, Event, Fault, Page, Tier,
    movement::driver::Driver,
    placement::heap::Heap,
    placement::layout::{ExtentId, Layout, Pool},
};

const UNUSED: Pool = Pool(0);
/// Idle views may map this many times the bytes that the heap holds.
const IDLE_MULTIPLE: u64 = 4;
/// With a driver that cannot mark all work, the device is drained after this many evictions.
const MOST_UNMARKED: usize = 16;

/// The runs of whole pages that a view maps, by their addresses in the heap.
type Runs = Vec<Range<Address>>;

pub struct View {
    addresses: ExtentId,
    runs: Runs,
    aliases: Vec<Alias>,
}

impl View {
    /// Catches up with a change of the pages under `pieces`.
    pub fn follow(&mut self, heap: &Heap, pieces: &[Range<Address>]) {
        self.aliases = aliases_for(heap, pieces).collect();
    }
}

fn aliases_for(heap: &Heap, pieces: &[Range<Address>]) -> impl Iterator<Item = Alias> {
    pieces.iter().flat_map(|piece| {
        let alias = |(in_heap, page): (Address, Page)| Alias {
            page,
            in_heap,
            used: piece.start.saturating_sub(in_heap)..page.bytes.min(piece.end - in_heap),
        };
        heap.pages(piece.clone()).map(alias)
    })
}

pub struct Views {
    addresses: Range<Address>,
    layout: Layout,
    /// By age, oldest first.
    idle: BTreeMap<u64, View>,
    ages: FxHashMap<Runs, u64>,
    clock: u64,
    idle_bytes: u64,
    /// Evicted views, to be closed after their event. Those with no event wait for the device to be drained.
    evicted: Vec<(Vec<View>, Option<Event>)>,
}

impl Views {
    pub fn new(addresses: Range<Address>) -> Self {
        let mut layout = Layout::default();
        layout.add_region(addresses.clone(), UNUSED);
        let (idle, ages, clock, idle_bytes, evicted) = Default::default();
        Self { addresses, layout, idle, ages, clock, idle_bytes, evicted }
    }

    pub fn addresses(&self) -> Range<Address> {
        self.addresses.clone()
    }

    pub fn range(&self, view: &View) -> Range<Address> {
        self.layout[view.addresses].range()
    }

    /// Each page of a view, with its address there.
    pub fn aliases<'a>(&self, view: &'a View) -> impl Iterator<Item = (Address, &'a Alias)> + use<'a> {
        view.aliases
            .iter()
            .scan(self.range(view).start, |at, alias| Some((std::mem::replace(at, *at + alias.page.bytes), alias)))
    }

    /// The address ranges of all open views, and of the scratch that is taken.
    pub fn open_ranges(&self) -> impl Iterator<Item = Range<Address>> {
        self.layout.walk().map(|id| self.layout[id]).filter(|extent| extent.pool.is_none()).map(|extent| extent.range())
    }

    /// A view of the pages under `pieces`. `Exhausted` means that addresses or page tables ran out.
    pub fn open(&mut self, driver: &mut Driver, heap: &Heap, pieces: &[Range<Address>]) -> Result<View, Fault> {
        let runs: Runs = pieces.iter().map(|piece| heap.floor(piece.start)..heap.ceiling(piece.end)).collect();
        if let Some(&age) = self.ages.get(&runs) {
            return Ok(self.wake(age));
        }
        let bytes = runs.iter().map(|run| run.end - run.start).sum();
        let addresses = self.layout.take(UNUSED, bytes).ok_or(Fault::Exhausted)?;
        let mut view = View { addresses, runs, aliases: Vec::new() };
        if let Err(fault) = self.map_pages(driver, heap, pieces, &mut view) {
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

    pub fn scratch_start(&self, scratch: ExtentId) -> Address {
        self.layout[scratch].start
    }

    pub fn return_scratch(&mut self, scratch: ExtentId) {
        self.layout.release(scratch, UNUSED);
    }

    /// Keeps a view whose block was freed, if the backend allows.
    pub fn retire(&mut self, driver: &mut Driver, view: View) {
        if !driver.backend.geometry().aliases {
            return self.close(driver, view);
        }
        self.clock += 1;
        self.idle_bytes += self.layout[view.addresses].bytes;
        self.ages.insert(view.runs.clone(), self.clock);
        self.idle.insert(self.clock, view);
    }

    /// Bounds the idle views. Any stream may still be reading one, so it is closed only after all work queued by now.
    pub fn evict(&mut self, driver: &mut Driver) {
        let (allowed, mut views) = (IDLE_MULTIPLE * (driver.held(Tier::Device) + driver.held(Tier::Spill)), Vec::new());
        while let Some(&oldest) = self.idle.keys().next().filter(|_| self.idle_bytes > allowed) {
            views.push(self.wake(oldest));
        }
        if !views.is_empty() {
            self.evicted.push((views, driver.backend.record_all().ok().flatten()));
        }
        let unmarked = self.evicted.iter().filter(|(_, event)| event.is_none()).count();
        let is_drained = unmarked >= MOST_UNMARKED && driver.drain(None) == Ok(true);
        for (views, event) in std::mem::take(&mut self.evicted) {
            if is_drained || event.is_some_and(|event| driver.backend.is_done(event) == Ok(true)) {
                self.close_evicted(driver, views, event);
            } else {
                self.evicted.push((views, event));
            }
        }
    }

    /// Closes the views that have no block and map a chosen page. The device must have finished its work.
    pub fn close_idle(&mut self, driver: &mut Driver, is_chosen: impl Fn(&Alias) -> bool) {
        self.close_chosen(driver, is_chosen);
        for (views, event) in std::mem::take(&mut self.evicted) {
            self.close_evicted(driver, views, event);
        }
    }

    /// As `close_idle`, but only the work that used the chosen pages must have finished.
    pub fn close_chosen(&mut self, driver: &mut Driver, is_chosen: impl Fn(&Alias) -> bool) {
        let is_due = |view: &View| view.aliases.iter().any(&is_chosen);
        let ages = Vec::from_iter(self.idle.iter().filter(|(_, view)| is_due(view)).map(|(&age, _)| age));
        let mut due = Vec::from_iter(ages.into_iter().map(|age| self.wake(age)));
        self.evicted.iter_mut().for_each(|(views, _)| due.extend(views.extract_if(.., |view| is_due(view))));
        due.into_iter().for_each(|view| self.close(driver, view));
    }

    /// For when the backend's events no longer exist.
    pub fn forget_events(&mut self) {
        self.evicted.iter_mut().for_each(|(_, event)| *event = None);
    }

    fn close_evicted(&mut self, driver: &mut Driver, views: Vec<View>, event: Option<Event>) {
        event.into_iter().for_each(|event| driver.backend.recycle(event));
        views.into_iter().for_each(|view| self.close(driver, view));
    }

    fn wake(&mut self, age: u64) -> View {
        let view = self.idle.remove(&age).expect("every age names an idle view");
        self.ages.remove(&view.runs);
        self.idle_bytes -= self.layout[view.addresses].bytes;
        view
    }

    fn map_pages(
        &self,
        driver: &mut Driver,
        heap: &Heap,
        pieces: &[Range<Address>],
        view: &mut View,
    ) -> Result<(), Fault> {
        let mut at = self.range(view).start;
        for alias in aliases_for(heap, pieces) {
            driver.map_alias(at, &alias)?;
            at += alias.page.bytes;
            view.aliases.push(alias);
        }
        driver.backend.grant(self.range(view))
    }

    fn close(&mut self, driver: &mut Driver, view: View) {
        for (at, alias) in self.aliases(&view) {
            driver.release_alias(at, alias);
        }
        self.layout.release(view.addresses, UNUSED);
    }
}
