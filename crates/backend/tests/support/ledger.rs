//! Counts what an allocator holds: of its backend, and of the process.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use elbowroom_core::{Address, Alias, Backend, Event, Fault, Geometry, Page, Stream, Tier};

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct CountedHeap;

#[global_allocator]
static HEAP: CountedHeap = CountedHeap;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountedHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// All that Rust code in this process has allocated.
pub fn heap_bytes() -> usize {
    HEAP_BYTES.load(Relaxed)
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The kernel's mappings within `addresses`. A process may have only some 65,000.
pub fn kernel_mappings(addresses: &Range<Address>) -> usize {
    let start = |line: &str| Address::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter(|line| addresses.contains(&start(line))).count()
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// Pages, mappings and events.
    pub held: [u64; 3],
    pub most_held: [u64; 3],
    /// The furthest that a mapping has lain from the start of its region.
    pub reach: u64,
    pub spill_pages_made: u64,
    reservation: Range<Address>,
}

const PAGES: usize = 0;
const MAPPINGS: usize = 1;
const EVENTS: usize = 2;

impl Ledger {
    fn open(&mut self, kind: usize) {
        self.held[kind] += 1;
        self.most_held[kind] = self.most_held[kind].max(self.held[kind]);
    }

    /// The device's pages, spill pages and views each start on a quarter of the reservation.
    fn note_mapping(&mut self, at: Address, page: Page) {
        let quarter = (self.reservation.end - self.reservation.start) / 4;
        self.reach = self.reach.max((at - self.reservation.start) % quarter + page.bytes);
        self.open(MAPPINGS);
    }
}

/// A backend that keeps a ledger of the calls that succeed.
pub struct Audited(pub Box<dyn Backend>, pub Arc<Mutex<Ledger>>);

impl Audited {
    fn noted<T>(&self, result: Result<T, Fault>, note: impl FnOnce(&mut Ledger)) -> Result<T, Fault> {
        result.inspect(|_| note(&mut self.1.lock().unwrap()))
    }
}

macro_rules! forward {
    ($(unsafe fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(unsafe fn $name(&mut self, $($argument: $kind),*) -> $result {
            // SAFETY: passed on to the caller.
            unsafe { self.0.$name($($argument),*) }
        })*
    };
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) -> $result { self.0.$name($($argument),*) })*
    };
}

impl Backend for Audited {
    fn geometry(&self) -> Geometry {
        self.0.geometry()
    }

    fn spill_capacity(&self) -> u64 {
        self.0.spill_capacity()
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn reserve(&mut self, bytes: u64) -> Result<Address, Fault> {
        self.0.reserve(bytes).inspect(|&start| self.1.lock().unwrap().reservation = start..start + bytes)
    }

    fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        let created = self.0.create(tier, bytes);
        self.noted(created, |ledger| {
            ledger.open(PAGES);
            ledger.spill_pages_made += u64::from(tier == Tier::Spill);
        })
    }

    fn collect_spill_page(&mut self) -> Option<Page> {
        self.0.collect_spill_page().inspect(|_| {
            let mut ledger = self.1.lock().unwrap();
            ledger.open(PAGES);
            ledger.spill_pages_made += 1;
        })
    }

    fn destroy(&mut self, page: Page) -> Result<(), Fault> {
        let destroyed = self.0.destroy(page);
        self.noted(destroyed, |ledger| ledger.held[PAGES] -= 1)
    }

    fn map(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let mapped = self.0.map(at, page);
        self.noted(mapped, |ledger| ledger.note_mapping(at, page))
    }

    fn map_alias(&mut self, at: Address, alias: &Alias) -> Result<(), Fault> {
        let pool_segments = self.0.map_alias(at, alias);
        self.noted(pool_segments, |ledger| ledger.note_mapping(at, alias.page))
    }

    fn unmap(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let unmapped = self.0.unmap(at, page);
        self.noted(unmapped, |ledger| ledger.held[MAPPINGS] -= 1)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Fault> {
        let recorded = self.0.record(stream);
        self.noted(recorded, |ledger| ledger.open(EVENTS))
    }

    fn record_all(&mut self) -> Result<Option<Event>, Fault> {
        self.0.record_all().inspect(|event| event.iter().for_each(|_| self.1.lock().unwrap().open(EVENTS)))
    }

    fn can_return_unseen(&self) -> bool {
        self.0.can_return_unseen()
    }

    fn has_stale_pages(&self) -> bool {
        self.0.has_stale_pages()
    }

    fn recycle(&mut self, event: Event) {
        self.0.recycle(event);
        self.1.lock().unwrap().held[EVENTS] -= 1;
    }

    fn is_stale(&self, page: Page) -> bool {
        self.0.is_stale(page)
    }

    forward! {
        unsafe fn copy(stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault>;
        unsafe fn copy_giving_way(stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault>;
        unsafe fn measure_copy(from: Address, to: Address, bytes: u64) -> Result<u64, Fault>;
        unsafe fn return_unseen(at: Address, page: Page, live: &[Range<Address>]) -> Result<(), Fault>;
    }

    forward! {
        fn available(tier: Tier) -> Result<u64, Fault>;
        fn order_spill_page(bytes: u64) -> bool;
        fn release_alias(at: Address, alias: &Alias) -> ();
        fn grant(range: Range<Address>) -> Result<(), Fault>;
        fn add_peer(device: i32) -> ();
        fn prepare_for_fork() -> Result<(), Fault>;
        fn copy_stream(to: Tier) -> Result<Stream, Fault>;
        fn staging_stream() -> Result<Stream, Fault>;
        fn is_done(event: Event) -> Result<bool, Fault>;
        fn hold(stream: Stream, event: Event) -> Result<(), Fault>;
        fn finish(event: Event) -> Result<(), Fault>;
        fn finish_unless_stalled(event: Option<Event>, own: Option<Stream>) -> Result<bool, Fault>;
        fn synchronize() -> Result<(), Fault>;
    }
}
