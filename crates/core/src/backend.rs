//! The contract between the allocator and one device's memory.

use std::{
    ops::Range,
    os::fd::OwnedFd,
    sync::LazyLock,
    time::{Duration, Instant},
};

pub type Address = u64;

/// Where a page's bytes are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Device,
    /// Reachable from the device, but slowly: host memory for a GPU, a file for the CPU.
    Spill,
}

/// What a backend's spill tier is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpillMemory {
    /// Pages that can be mapped at any address, like the device's.
    Pages,
    /// Pages that come with an address of their own, which is their handle. They are never mapped or granted.
    Slabs,
    None,
}

/// Physical memory that maps whole or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    pub handle: u64,
    pub bytes: u64,
    pub tier: Tier,
}

/// A page as a view maps it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alias {
    pub page: Page,
    /// Where the page is mapped in the heap.
    pub in_heap: Address,
    /// The offsets that the view's block owns. The rest of the page may be live at `in_heap`.
    pub used: Range<u64>,
}

/// A queue of device work that runs in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Stream {
    pub handle: u64,
    pub device: i32,
    /// Its owner may destroy it, so the handle is valid only during the call that names it.
    pub transient: bool,
}

impl Stream {
    pub const fn new(handle: u64) -> Self {
        Self { handle, device: 0, transient: false }
    }
}

/// A point in a stream's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Event(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("no memory is left")]
    Exhausted,
    #[error("{0}")]
    Failed(String),
    /// The device's driver reported an error, with this code.
    #[error("{1}")]
    Driver(i32, String),
}

impl Fault {
    pub fn driver_code(&self) -> Option<i32> {
        if let Self::Driver(code, _) = self { Some(*code) } else { None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    /// Blocks start and end on multiples of this power of two.
    pub alignment: u64,
    /// Pages start and end on multiples of this.
    pub granule: u64,
    /// The largest page that the heap grows by.
    pub largest_page: u64,
    /// The device's total memory.
    pub capacity: u64,
    /// A page can be mapped at two addresses at once, so a view may stay open while no block uses it.
    pub aliases: bool,
}

/// A call that fails has changed nothing. Addresses lie in the reservation, on granule boundaries.
pub trait Backend: Send {
    fn geometry(&self) -> Geometry;

    /// A clock that never goes back, by which the cost of driver calls is judged.
    fn now(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
    }

    /// The total memory for spill pages, if that may be many times the device's. It decides how much is reserved.
    fn spill_capacity(&self) -> u64 {
        0
    }

    /// It never changes.
    fn spill_memory(&self) -> SpillMemory {
        SpillMemory::Pages
    }

    /// Bytes that `create` could still give, as far as is known.
    fn available(&mut self, tier: Tier) -> Result<u64, Fault>;

    /// Finds out by trying whether the device has `bytes`, which is more than `available` says. If it has, `available`
    /// says so from then on. Unless the request `must_fit`, the backend may decline to try.
    fn try_for_more(&mut self, _bytes: u64, _must_fit: bool) -> Result<bool, Fault> {
        Ok(false)
    }

    /// Sets addresses aside until the backend is dropped. Succeeds at most once.
    fn reserve(&mut self, bytes: u64) -> Result<Address, Fault>;

    fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault>;

    /// Starts making a spill page in the background. Returns false if the backend cannot, or would gain nothing.
    fn order_spill_page(&mut self, _bytes: u64) -> bool {
        false
    }

    /// Waits for the oldest order, and ends it. `None` if its page could not be made.
    fn collect_spill_page(&mut self) -> Option<Page> {
        None
    }

    /// The page must be mapped nowhere.
    fn destroy(&mut self, page: Page) -> Result<(), Fault>;

    /// Nothing may be mapped at `at`. The page is unusable until `grant` covers it.
    fn map(&mut self, at: Address, page: Page) -> Result<(), Fault>;

    /// No unfinished work may use the address: unmapping does not wait.
    fn unmap(&mut self, at: Address, page: Page) -> Result<(), Fault>;

    /// Maps a page of the heap into a view. The contents of the used part need not survive.
    fn map_alias(&mut self, at: Address, alias: &Alias) -> Result<(), Fault> {
        self.map(at, alias.page)
    }

    /// Comes before the `unmap` of a page of a view. Without aliasing, its used part is still free in the heap.
    fn release_alias(&mut self, _at: Address, _loan: &Alias) {}

    /// Keeps the stream's later kernels from starting until its earlier ones have ended.
    fn separate_kernels(&mut self, _stream: Stream) -> Result<(), Fault> {
        Ok(())
    }

    /// Makes a range of whole mapped pages readable and writable, by this device and its peers.
    fn grant(&mut self, range: Range<Address>) -> Result<(), Fault>;

    /// Includes another device in later grants.
    fn add_peer(&mut self, _device: i32) {}

    /// A descriptor by which another process can map the page.
    fn export(&mut self, _page: Page) -> Result<OwnedFd, Fault> {
        Err(Fault::Failed("this memory cannot be shared".into()))
    }

    /// While this is set, no collective can be under way, so only a very long wait counts as a stall.
    fn set_patient(&mut self, _is_patient: bool) {}

    /// Whether the program has reset the device, or has let go of it. If so, the backend's streams, events and
    /// slabs are gone. Its other pages are not.
    fn has_lost_context(&mut self) -> bool {
        false
    }

    /// Runs before `fork`, after which neither process may see the other's writes.
    fn prepare_for_fork(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether `is_stale` holds for any page.
    fn has_stale_pages(&self) -> bool {
        false
    }

    /// Whether a spill page should be replaced, because writes to it no longer stay off the device.
    fn is_stale(&self, _page: Page) -> bool {
        false
    }

    /// Whether `return_unseen` works.
    fn can_return_unseen(&self) -> bool {
        false
    }

    /// Turns the spill page at `at` into device memory while other threads go on reading and writing it. Only the
    /// contents of `live` are kept. The page may be destroyed once this has been done at each of its addresses.
    ///
    /// # Safety
    /// `page` must be mapped at `at`, and `live` must cover all of it that is in use.
    #[expect(unsafe_code)]
    unsafe fn return_unseen(&mut self, _at: Address, _page: Page, _live: &[Range<Address>]) -> Result<(), Fault> {
        Err(Fault::Failed("this memory cannot move while it is in use".into()))
    }

    /// The backend's own stream for copies to `tier`. The two directions run at the same time.
    fn copy_stream(&mut self, to: Tier) -> Result<Stream, Fault>;

    /// A further stream of the backend's own, for copies that must never wait behind those on a `copy_stream`.
    fn staging_stream(&mut self) -> Result<Stream, Fault>;

    /// Queues a copy between ranges that do not overlap. They need no alignment.
    ///
    /// # Safety
    /// Both ranges must stay mapped until the copy has ended, and nothing else may use the target meanwhile.
    #[expect(unsafe_code)]
    unsafe fn copy(&mut self, stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault>;

    /// `copy` from the device to spill pages, a little slower, for when `grant` will be called before it has ended.
    ///
    /// # Safety
    /// As for `copy`.
    #[expect(unsafe_code)]
    unsafe fn copy_giving_way(&mut self, stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy(stream, from, to, bytes) }
    }

    /// The speed of `copy`, in bytes a second. Others may be writing the source.
    ///
    /// # Safety
    /// As for `copy`.
    #[expect(unsafe_code)]
    unsafe fn measure_copy(&mut self, from: Address, to: Address, bytes: u64) -> Result<u64, Fault> {
        let stream = self.copy_stream(Tier::Spill)?;
        let mut time = |copies| {
            let start = self.now();
            // SAFETY: passed on to the caller.
            (0..copies).try_for_each(|_| unsafe { self.copy(stream, from, to, bytes) })?;
            let event = self.record(stream)?;
            let finished = self.finish(event);
            self.recycle(event);
            finished.map(|()| self.now() - start)
        };
        time(1)?;
        Ok((8.0 * bytes as f64 / time(8)?.as_secs_f64()) as u64)
    }

    /// Marks the work submitted to `stream` so far.
    fn record(&mut self, stream: Stream) -> Result<Event, Fault>;

    /// Marks the work submitted so far to every stream of the device, including streams that nobody has named. `None`
    /// if the driver cannot. It breaks any graph capture that is under way.
    fn record_all(&mut self) -> Result<Option<Event>, Fault>;

    fn is_done(&mut self, event: Event) -> Result<bool, Fault>;

    /// Holds later work on `stream` until `event`, without blocking the caller.
    fn hold(&mut self, stream: Stream, event: Event) -> Result<(), Fault>;

    /// Blocks the caller until `event`.
    fn finish(&mut self, event: Event) -> Result<(), Fault>;

    /// Blocks the caller until `event`, or with `None` until all of the device's work is done. Returns false instead if
    /// that work has stalled, as a collective does when its peer is waiting for this very thread. While `own`, the
    /// caller's stream, is busy, a long wait is taken for progress.
    fn finish_unless_stalled(&mut self, event: Option<Event>, own: Option<Stream>) -> Result<bool, Fault>;

    /// Ends the use of an event, done or not. Holds on it stay in force.
    fn recycle(&mut self, event: Event);

    /// Has the device note the time at which it has done the work submitted to `stream` so far.
    fn mark_time(&mut self, _stream: Stream) -> Result<(), Fault> {
        Err(Fault::Failed("this device has no clock".into()))
    }

    /// The times of the marks since the last call, from any fixed start. It ends before the first that is not known.
    fn take_times(&mut self) -> Vec<Duration> {
        Vec::new()
    }

    /// Blocks the caller until all of the device's work is done.
    fn synchronize(&mut self) -> Result<(), Fault>;
}
