//! One device's allocator. This file has its state and the fast path: a best fit among the stream's free memory.

#[path = "../policy/activations/switch.rs"]
mod arming;
#[path = "../policy/long_lived/balance.rs"]
mod balance;
#[path = "../policy/garbage.rs"]
mod borrowing;
#[path = "pins.rs"]
mod exposure;
mod growth;
mod inspect;
mod mapped;
#[path = "../policy/activations/offload.rs"]
mod offload;
mod place;
mod relocate;
#[path = "../policy/residence.rs"]
mod residence;
#[path = "../policy/activations/saved.rs"]
mod saved;
#[path = "ipc.rs"]
mod sharing;
mod shrink;
#[path = "overflow.rs"]
mod spill;
mod transfer;
#[path = "stream_reuse.rs"]
mod waiting;

use std::ops::Range;

use rustc_hash::FxHashMap;

use arming::Arming;
use balance::Balance;
pub use balance::Roles;
use borrowing::Borrowing;
pub use borrowing::Settlement;
pub use exposure::{Exposure, Stopped};
pub use inspect::{BlockState, LiveBlock, Segment, SegmentBlock};
use residence::Residence;
use saved::Saved;
pub use saved::{Seal, Storages};
pub use sharing::Share;
use transfer::Transfer;

use crate::{
    Address, Backend, Counters, Fault, Foreign, GIB, Geometry, Limits, Refusal, Stream, Tier,
    ladder::Backoff,
    movement::driver::Driver,
    placement::address_map::AddressMap,
    placement::heap::{Heap, pool},
    placement::layout::ExtentId,
    placement::slack::Slack,
    placement::streams::{Lane, Lanes, Pending},
    placement::views::{View, Views},
};

/// Addresses to reserve, as a multiple of the device's size: half for the heap and half for views.
const ADDRESS_MULTIPLE: u64 = 16;
/// Keeps every quarter of the addresses aligned for the largest pages.
const SPAN_STEP: u64 = GIB / 4;
/// Each pending block holds events, so they are checked at this interval even if memory is plentiful.
const PENDING_INTERVAL: usize = 1024;

struct Stitched {
    pieces: Vec<ExtentId>,
    view: View,
}

enum Body {
    Plain(ExtentId),
    Stitched(Box<Stitched>),
}

impl Body {
    fn extents(&self) -> &[ExtentId] {
        match self {
            Self::Plain(id) => std::slice::from_ref(id),
            Self::Stitched(stitched) => &stitched.pieces,
        }
    }
}

struct Block {
    body: Body,
    requested: u64,
    lane: Lane,
    serial: u64,
    origin: u32,
}

impl Block {
    fn new(body: Body, requested: u64, lane: Lane) -> Self {
        Self { body, requested, lane, serial: 0, origin: 0 }
    }
}

pub struct Allocator {
    driver: Driver,
    geometry: Geometry,
    addresses: Range<Address>,
    heap: Heap,
    views: Views,
    lanes: Lanes,
    live: AddressMap<Block>,
    /// The serial number of the newest block.
    serial: u64,
    /// The other streams that use a live block.
    guests: FxHashMap<Address, Vec<Stream>>,
    pending: Pending<Block>,
    /// By the address of the block being copied.
    transfers: FxHashMap<Address, Transfer>,
    /// Spill pages that back the foreign allocator's pools.
    lent: FxHashMap<Address, Block>,
    /// The blocks that are reached from outside the framework, with their serial numbers. Some have been freed since.
    exposed: FxHashMap<Address, (u64, Exposure)>,
    has_shared: bool,
    borrowing: Option<Borrowing>,
    saved: Saved,
    arming: Arming,
    balance: Balance,
    residence: Residence,
    limits: Limits,
    foreign: Foreign,
    mapped: mapped::Mapped,
    /// Live bytes without the foreign ones, and their peak since the cache was last emptied.
    own_live: u64,
    own_peak: u64,
    /// Not yet counted in the longer peaks.
    recent_peak: u64,
    slack: Slack,
    /// Graph captures that may be under way, during which the device must not be asked or waited on.
    captures: u32,
    has_captured: bool,
    pub(crate) backoff: Backoff,
}

impl Allocator {
    pub fn new(mut backend: Box<dyn Backend>, limits: Limits) -> Result<Self, Fault> {
        let geometry = backend.geometry();
        let mut span = ADDRESS_MULTIPLE * geometry.capacity.next_power_of_two().max(GIB);
        // A limit on address space (ulimit -v, a sanitizer, a 39-bit kernel) may allow only less.
        let start = loop {
            match backend.reserve(span) {
                Err(Fault::Exhausted) if span > GIB => span = (span - span / 8) / SPAN_STEP * SPAN_STEP,
                reserved => break reserved?,
            }
        };
        Ok(Self {
            driver: Driver::new(backend),
            geometry,
            addresses: start..start + span,
            heap: Heap::new(start..start + span / 2, geometry.granule),
            views: Views::new(start + span / 2..start + span),
            lanes: Lanes::default(),
            live: AddressMap::default(),
            serial: 0,
            guests: FxHashMap::default(),
            pending: Pending::default(),
            limits,
            foreign: Foreign::default(),
            mapped: Default::default(),
            own_live: 0,
            own_peak: 0,
            recent_peak: 0,
            transfers: FxHashMap::default(),
            lent: FxHashMap::default(),
            exposed: FxHashMap::default(),
            has_shared: false,
            borrowing: None,
            saved: Saved::default(),
            arming: Arming::default(),
            balance: Balance::default(),
            residence: Residence::default(),
            slack: Slack::default(),
            captures: 0,
            has_captured: false,
            backoff: Backoff::default(),
        })
    }

    /// Allocates on the device, for work on `stream`. `requested` must not be zero.
    pub fn allocate(&mut self, requested: u64, stream: Stream) -> Result<Address, Refusal> {
        if let Some(address) = self.allocate_cached(requested, stream) {
            return Ok(address);
        }
        let (lane, bytes) = (self.lanes.of(stream), self.rounded(requested));
        let body = self.place_request(lane, bytes)?.ok_or_else(|| self.shortfall(requested, None))?;
        Ok(self.admit(Block::new(body, requested, lane)))
    }

    /// `allocate`, if one of the stream's free extents fits.
    #[inline(always)]
    pub(crate) fn allocate_cached(&mut self, requested: u64, stream: Stream) -> Option<Address> {
        let lane = self.lanes.of(stream);
        let id = self.heap.layout.take(pool(lane, Tier::Device), self.rounded(requested))?;
        Some(self.admit(Block::new(Body::Plain(id), requested, lane)))
    }

    /// Frees a block and returns its allocated size, or `None` if no block starts at `address`.
    #[inline]
    pub fn free(&mut self, address: Address) -> Option<u64> {
        if self.driver.has_spilled {
            self.forget_spilling(address);
        }
        let block = self.live.remove(address)?;
        let bytes = self.rounded(block.requested);
        self.own_live -= block.requested;
        self.driver.counters.freed(block.requested, bytes);
        match if self.guests.is_empty() { None } else { self.guests.remove(&address) } {
            None => self.recycle(block),
            Some(streams) => self.defer(block, streams),
        }
        Some(bytes)
    }

    /// Notes that `stream` uses the block too. Once freed, it is reused only after that stream's work up to the free.
    /// Returns whether a block starts at `address`.
    pub fn record_stream(&mut self, address: Address, stream: Stream) -> bool {
        let Some(block) = self.live.get(address) else { return false };
        if self.lanes.stream(block.lane) != stream {
            let guests = self.guests.entry(address).or_default();
            if !guests.contains(&stream) {
                guests.push(stream);
            }
        }
        true
    }

    pub fn set_origin(&mut self, address: Address, origin: u32) {
        if let Some(block) = self.live.get_mut(address) {
            block.origin = origin;
        }
    }

    /// Has the next request that does not fit ask for a collection, however little earlier ones freed.
    pub fn expect_garbage(&mut self) {
        self.backoff = Backoff::promising();
    }

    pub fn is_expecting_garbage(&self) -> bool {
        self.backoff.is_promising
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

    pub fn set_foreign(&mut self, mut foreign: Foreign) {
        foreign.reserved = foreign.reserved.saturating_sub(self.lent.values().map(|block| block.requested).sum());
        self.driver.counters.follow_foreign(&self.foreign, &foreign);
        self.foreign = foreign;
    }

    /// Lets another device reach this one's memory, now and later.
    pub fn add_peer(&mut self, device: i32) -> Result<(), Fault> {
        self.driver.backend.add_peer(device);
        let pages = self.heap.all_pages().map(|(at, page)| at..at + page.bytes);
        pages.chain(self.views.open_ranges()).try_for_each(|range| self.driver.backend.grant(range))
    }

    /// Every address that this allocator may ever return.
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

    pub fn foreign(&self) -> Foreign {
        self.foreign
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

    /// Clamped, so that an absurd request fails for its size and overflows nothing.
    fn rounded(&self, requested: u64) -> u64 {
        let mask = self.geometry.alignment - 1;
        (requested.clamp(1, 1 << 62) + mask) & !mask
    }

    #[inline(always)]
    fn admit(&mut self, block: Block) -> Address {
        let address = self.address_of(&block.body);
        self.own_live += block.requested;
        self.recent_peak = self.recent_peak.max(self.own_live);
        self.driver.counters.allocated(block.requested, self.rounded(block.requested));
        self.serial += 1;
        self.live.insert(address, Block { serial: self.serial, ..block });
        address
    }

    #[inline(always)]
    fn address_of(&self, body: &Body) -> Address {
        let first = self.heap.layout[body.extents()[0]].start;
        match body {
            Body::Plain(_) => first,
            Body::Stitched(stitched) => self.views.range(&stitched.view).start + (first - self.heap.floor(first)),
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

    /// Hands a freed block's memory to its lane, whose next work must come after every use of it.
    #[inline(always)]
    fn recycle(&mut self, block: Block) {
        match block.body {
            Body::Plain(id) if self.driver.held(Tier::Spill) == 0 => {
                self.heap.layout.release(id, pool(block.lane, Tier::Device));
            }
            _ => self.recycle_in_parts(block),
        }
    }

    #[cold]
    fn recycle_in_parts(&mut self, block: Block) {
        for &id in block.body.extents() {
            self.heap.release_by_tier(id, block.lane);
        }
        if let Body::Stitched(stitched) = block.body {
            self.views.retire(&mut self.driver, stitched.view);
        }
    }

    #[cold]
    fn forget_spilling(&mut self, address: Address) {
        self.cancel_transfer(address);
        self.live.get(address).into_iter().for_each(|block| self.saved.forget(block.serial));
        self.residence.forget(address);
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
