//! One device's allocator: it places and moves memory, and decides nothing about what should be where.
//!
//! This file has its state and the fast path, a best fit among the stream's free memory. Its `pub(crate)` methods are
//! for the policies, whose own records must follow what those methods do.

mod dropping;
mod events;
mod foreign;
mod growth;
mod inspect;
mod ipc;
mod mapped;
mod overflow;
mod page_size;
mod pins;
mod place;
mod readdress;
mod relocate;
mod shrink;
mod slabs;
mod spill_pages;
mod staging;
mod stream_reuse;
mod transfer;

use std::{ops::Range, sync::Arc};

use rustc_hash::FxHashMap;

pub use events::{AllocatorEvent, AllocatorListener};
pub use foreign::{FOREIGN, is_foreign};
pub use inspect::{BlockState, LiveBlock, Segment, SegmentBlock};
pub use ipc::Share;
pub(crate) use pins::Permit;
pub use pins::{Exposure, Stopped};
pub use readdress::LiveStorages;
pub(crate) use transfer::Fence;
use transfer::Transfer;

use crate::{
    Address, Backend, Counters, Fault, GIB, Geometry, Limits, MIB, SpillMemory, StockUsage, Stream, Tier,
    movement::{driver::Driver, stopwatch::Stopwatch},
    placement::{
        address_map::AddressMap,
        heap::{Heap, pool},
        layout::ExtentId,
        scalar_slots::ScalarSlots,
        slack::Slack,
        spill_allowance::SpillAllowance,
        streams::{Pending, StreamId, StreamIds},
        views::{View, Views},
    },
};

/// Addresses to reserve, as a multiple of the device's size: half for the heap and half for views.
const ADDRESS_MULTIPLE: u64 = 16;
/// Spill pages get a quarter of the addresses. On a small device that is raised to fit the host's memory, up to this.
const MOST_SPILL_CAPACITY: u64 = 512 * GIB;
/// Keeps every quarter of the addresses aligned for the largest pages.
const SPAN_STEP: u64 = GIB / 4;
/// Each pending block holds events, so they are checked at this interval even if memory is plentiful.
const PENDING_INTERVAL: usize = 1024;

/// The size of the stock allocator's segments for small blocks. Its others are larger.
const STOCK_SMALL_SEGMENT: u64 = 2 * MIB;

/// The origin of a block that is hidden from the program, and of a request for one.
pub(crate) const HIDDEN: u32 = u32::MAX;

/// A request for device memory.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Must not be zero.
    pub bytes: u64,
    /// The stream whose work will use the memory.
    pub stream: Stream,
    /// Any number by which the caller knows the source line, or 0.
    pub origin: u32,
}

impl Request {
    pub const fn new(bytes: u64, stream: Stream) -> Self {
        Self { bytes, stream, origin: 0 }
    }
}

struct Stitched {
    pieces: Vec<ExtentId>,
    view: View,
}

enum Body {
    Plain(ExtentId),
    Stitched(Box<Stitched>),
    /// Only addresses, from among the views'.
    Dropped(ExtentId),
}

impl Body {
    fn extents(&self) -> &[ExtentId] {
        match self {
            Self::Plain(id) => std::slice::from_ref(id),
            Self::Stitched(stitched) => &stitched.pieces,
            Self::Dropped(_) => &[],
        }
    }
}

struct Block {
    body: Body,
    requested: u64,
    stream_id: StreamId,
    serial: u64,
    origin: u32,
}

impl Block {
    /// A block that the program does not see, such as the target of a copy.
    fn new(body: Body, requested: u64, stream_id: StreamId) -> Self {
        Self { body, requested, stream_id, serial: 0, origin: 0 }
    }
}

pub struct Allocator {
    driver: Driver,
    geometry: Geometry,
    addresses: Range<Address>,
    heap: Heap,
    views: Views,
    scalar_slots: ScalarSlots,
    stream_ids: StreamIds,
    live: AddressMap<Block>,
    /// The serial number of the newest block.
    serial: u64,
    /// The other streams that use a live block.
    other_streams: FxHashMap<Address, Vec<Stream>>,
    pending: Pending<Block>,
    /// By the address of the block being copied.
    transfers: FxHashMap<Address, Transfer>,
    stopwatch: Stopwatch,
    /// Spill pages that back the stock allocator's pools.
    pool_segments: FxHashMap<Address, Block>,
    /// The blocks that are reached from outside the framework, with their serial numbers. Some have been freed since.
    exposed: FxHashMap<Address, (u64, Exposure)>,
    has_shared: bool,
    readdressing: readdress::Readdressing,
    staging: staging::Staging,
    /// The device's size, while its pages are made large for offloading or streaming.
    large_pages_for: Option<u64>,
    listener: Option<Arc<dyn AllocatorListener>>,
    limits: Limits,
    stock: StockUsage,
    mapped: mapped::Mapped,
    /// Live bytes without the stock allocator's, and their peak since the cache was last emptied.
    own_live: u64,
    own_peak: u64,
    /// The peak of `own_live` since `take_recent_peak`.
    recent_peak: u64,
    slack: Slack,
    /// The bytes of device pages held when the device last had no room for more, and the time.
    found_full: Option<(u64, std::time::Duration)>,
    /// The same, for when `restore_headroom` last asked.
    found_headroom: Option<(u64, std::time::Duration)>,
    /// The part of the headroom that the call under way may use.
    lent_headroom: u64,
    /// A kernel may start before the one ahead of it on its stream has ended.
    may_overlap_kernels: bool,
    spill_allowance: SpillAllowance,
    /// Graph captures that may be under way, during which the device must not be asked or waited on.
    captures: u32,
    has_captured: bool,
}

impl Allocator {
    pub(crate) fn new(mut backend: Box<dyn Backend>, limits: Limits) -> Result<Self, Fault> {
        let geometry = backend.geometry();
        let for_spill_pages = 4 * backend.spill_capacity().min(MOST_SPILL_CAPACITY).next_power_of_two();
        let mut span = for_spill_pages.max(ADDRESS_MULTIPLE * geometry.capacity.next_power_of_two().max(GIB));
        // A limit on address space (ulimit -v, a sanitizer, a 39-bit kernel) may allow only less.
        let start = loop {
            match backend.reserve(span) {
                Err(Fault::Exhausted) if span > GIB => span = (span - span / 8) / SPAN_STEP * SPAN_STEP,
                reserved => break reserved?,
            }
        };
        let limits = possible(limits, backend.spill_memory());
        Ok(Self {
            driver: Driver::new(backend),
            geometry,
            addresses: start..start + span,
            heap: Heap::new(start..start + span / 2, geometry.granule),
            views: Views::new(start + span / 2..start + span),
            scalar_slots: ScalarSlots::default(),
            stream_ids: StreamIds::default(),
            live: AddressMap::default(),
            serial: 0,
            other_streams: FxHashMap::default(),
            pending: Pending::default(),
            limits,
            stock: StockUsage::default(),
            mapped: Default::default(),
            own_live: 0,
            own_peak: 0,
            recent_peak: 0,
            transfers: FxHashMap::default(),
            stopwatch: Stopwatch::default(),
            pool_segments: FxHashMap::default(),
            exposed: FxHashMap::default(),
            has_shared: false,
            readdressing: Default::default(),
            staging: Default::default(),
            large_pages_for: None,
            listener: None,
            slack: Slack::default(),
            found_full: None,
            found_headroom: None,
            lent_headroom: 0,
            may_overlap_kernels: false,
            spill_allowance: SpillAllowance::default(),
            captures: 0,
            has_captured: false,
        })
    }

    /// Allocates on the device, if one of the stream's free extents fits.
    #[inline(always)]
    pub fn allocate_cached(&mut self, request: Request) -> Option<Address> {
        let stream_id = self.stream_ids.of(request.stream);
        let id = self.heap.layout.take(pool(stream_id, Tier::Device), self.rounded(request.bytes))?;
        Some(self.admit(Body::Plain(id), request, stream_id))
    }

    /// Frees a block and returns its allocated size, or `None` if no block starts at `address`.
    #[inline]
    pub(crate) fn free(&mut self, address: Address) -> Option<u64> {
        if self.holds_spill_pages() || self.has_transfers() {
            self.forget_spilling(address);
        }
        let block = self.live.remove(address)?;
        let Block { requested, serial, origin, .. } = block;
        self.release(address, block);
        if origin != HIDDEN {
            self.count_free(requested);
            self.emit(|_| AllocatorEvent::Freed { serial });
        }
        Some(self.rounded(requested))
    }

    /// Notes that `stream` uses the block too. Once freed, it is reused only after that stream's work up to the free.
    /// Returns whether a block starts at `address`.
    pub fn record_stream(&mut self, address: Address, stream: Stream) -> bool {
        let Some(block) = self.live.get(address) else { return false };
        if self.stream_ids.stream(block.stream_id) != stream {
            let other_streams = self.other_streams.entry(address).or_default();
            if !other_streams.contains(&stream) {
                other_streams.push(stream);
            }
        }
        true
    }

    /// The peak of this allocator's own live bytes since the last call. It is the only peak that the fast path keeps
    /// for the policies.
    pub(crate) fn take_recent_peak(&mut self) -> u64 {
        self.own_peak = self.own_peak.max(self.recent_peak);
        std::mem::replace(&mut self.recent_peak, self.own_live)
    }

    /// The live bytes, without the stock allocator's and the mapped ones.
    pub(crate) fn own_live(&self) -> u64 {
        self.own_live
    }

    pub fn begin_capture(&mut self) {
        (self.captures, self.has_captured) = (self.captures + 1, true);
    }

    pub fn end_capture(&mut self) {
        self.captures = self.captures.saturating_sub(1);
    }

    pub fn has_captured(&self) -> bool {
        self.has_captured
    }

    pub fn is_capturing(&self) -> bool {
        self.captures > 0
    }

    pub fn set_stock_usage(&mut self, mut stock: StockUsage) {
        let spilled = || self.pool_segments.values().map(|block| block.requested);
        stock.reserved = stock.reserved.saturating_sub(spilled().sum());
        let small = spilled().filter(|&bytes| bytes <= STOCK_SMALL_SEGMENT).sum();
        stock.small_reserved = stock.small_reserved.saturating_sub(small).min(stock.reserved);
        self.driver.counters.follow_stock(&self.stock, &stock);
        self.stock = stock;
        self.emit(|_| AllocatorEvent::StockChanged);
    }

    /// Lets another device reach this one's memory, now and later.
    pub fn add_peer(&mut self, device: i32) -> Result<(), Fault> {
        self.driver.backend.add_peer(device);
        // Every device can reach a slab.
        let pages = self.heap.all_pages().filter(|&(_, page)| !self.driver.is_slab(page));
        let pages = Vec::from_iter(pages.map(|(at, page)| at..at + page.bytes)).into_iter();
        let is_dropped = |start| self.live.get(start).is_some_and(|block| block.body.extents().is_empty());
        let views = Vec::from_iter(self.views.open_ranges().filter(|range| !is_dropped(range.start)));
        pages.chain(views).try_for_each(|range| self.driver.backend.grant(range))
    }

    /// Every address that this allocator may ever return, except those on slabs.
    pub fn addresses(&self) -> Range<Address> {
        self.addresses.clone()
    }

    /// The bytes of device pages that there are addresses for.
    pub fn addressable(&self) -> u64 {
        (self.addresses.end - self.addresses.start) / 4
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    pub fn stock_usage(&self) -> StockUsage {
        self.stock
    }

    pub fn counters(&self) -> &Counters {
        &self.driver.counters
    }

    pub fn counters_mut(&mut self) -> &mut Counters {
        &mut self.driver.counters
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.driver.backend
    }

    /// The backend's clock.
    pub(crate) fn now(&self) -> std::time::Duration {
        self.driver.backend.now()
    }

    /// The size that a request takes. Clamped, so that an absurd request fails for its size and overflows nothing.
    pub(crate) fn rounded(&self, requested: u64) -> u64 {
        let mask = self.geometry.alignment - 1;
        (requested.clamp(1, 1 << 62) + mask) & !mask
    }

    #[inline(always)]
    fn admit(&mut self, body: Body, request: Request, stream_id: StreamId) -> Address {
        let address = self.address_of(&body);
        let block = Block { origin: request.origin, ..Block::new(body, request.bytes, stream_id) };
        if request.origin == HIDDEN {
            self.live.insert(address, block);
        } else {
            self.admit_block(address, block);
        }
        address
    }

    #[inline(always)]
    fn admit_block(&mut self, address: Address, block: Block) {
        let requested = block.requested;
        self.own_live += requested;
        self.recent_peak = self.recent_peak.max(self.own_live);
        self.driver.counters.allocated(requested, self.rounded(requested));
        self.serial += 1;
        self.live.insert(address, Block { serial: self.serial, ..block });
        self.emit(|allocator| AllocatorEvent::Allocated(allocator.live_block(address).expect("just added")));
    }

    #[inline(always)]
    fn count_free(&mut self, requested: u64) {
        self.own_live -= requested;
        self.driver.counters.freed(requested, self.rounded(requested));
    }

    /// Lets the memory of the block that was at `address` be reused, once the other streams that use it are done.
    #[inline(always)]
    fn release(&mut self, address: Address, block: Block) {
        match if self.other_streams.is_empty() { None } else { self.other_streams.remove(&address) } {
            None => self.recycle(block),
            Some(streams) => self.defer(block, streams),
        }
    }

    #[inline(always)]
    fn address_of(&self, body: &Body) -> Address {
        match *body {
            Body::Plain(id) => self.heap.layout[id].start,
            Body::Stitched(ref stitched) => {
                let first = self.heap.layout[stitched.pieces[0]].start;
                self.views.range(&stitched.view).start + (first - self.heap.floor(first))
            }
            Body::Dropped(addresses) => self.views.scratch_start(addresses),
        }
    }

    /// The requested bytes of a block that lie on spill pages.
    fn spilled_in(&self, block: &Block) -> u64 {
        let mut left = block.requested;
        let in_piece = |&id: &ExtentId| {
            let extent = self.heap.layout[id];
            let bytes = extent.bytes.min(left);
            left -= bytes;
            self.heap.spilled_in(extent.start..extent.start + bytes)
        };
        block.body.extents().iter().map(in_piece).sum()
    }

    /// Gives a freed block's memory back to its stream, whose next work must come after every use of it.
    #[inline(always)]
    fn recycle(&mut self, block: Block) {
        match block.body {
            Body::Plain(id) if self.driver.held(Tier::Spill) == 0 => {
                self.heap.layout.release(id, pool(block.stream_id, Tier::Device));
            }
            _ => self.recycle_in_parts(block),
        }
    }

    #[cold]
    fn recycle_in_parts(&mut self, block: Block) {
        for &id in block.body.extents() {
            self.heap.release_by_tier(id, block.stream_id);
        }
        match block.body {
            Body::Plain(_) => {}
            Body::Stitched(stitched) => {
                // A device that fails here fails the next request too.
                let _ = self.separate_aliases(block.stream_id);
                self.views.retire(&mut self.driver, stitched.view);
            }
            Body::Dropped(addresses) => {
                self.views.return_scratch(addresses);
                self.driver.counters.dropped.remove(block.requested);
            }
        }
    }

    #[cold]
    fn forget_spilling(&mut self, address: Address) {
        self.cancel_transfer(address);
        let spilled = self.spilled_at(address);
        self.driver.counters.spilled.remove(spilled);
    }

    #[cold]
    fn defer(&mut self, block: Block, streams: Vec<Stream>) {
        self.driver.counters.deferred(self.rounded(block.requested));
        self.pending.push(block, streams, (self.captures == 0).then_some(&mut *self.driver.backend));
        if self.pending.len().is_multiple_of(PENDING_INTERVAL) {
            self.recycle_finished();
        }
    }

    fn recycle_finished(&mut self) {
        if self.captures == 0 {
            for block in self.pending.take_finished(&mut *self.driver.backend) {
                self.recycle_pending(block);
            }
        }
    }

    fn recycle_pending(&mut self, block: Block) {
        self.driver.counters.settled(self.rounded(block.requested));
        self.recycle(block);
    }
}

/// With nowhere to spill, no limit allows it.
fn possible(limits: Limits, spill_memory: SpillMemory) -> Limits {
    if spill_memory == SpillMemory::None { Limits { spill: 0, ..limits } } else { limits }
}
