//! A device made of bookkeeping, for replay and tests. It panics when the backend contract is broken.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use elbowroom_core::{Address, Backend, Event, Fault, Geometry, MIB, Page, Stream, Tier};

/// A place in a stream's work: the stream's handle, and how many kernels it had been given.
pub type Moment = (u64, u64);

/// For each stream, how many of its kernels are known to come first.
type Clock = HashMap<u64, u64>;

fn advance(clock: &mut Clock, to: &Clock) {
    for (&stream, &count) in to {
        let known = clock.entry(stream).or_default();
        *known = count.max(*known);
    }
}

struct Mapping {
    page: Page,
    granted: bool,
    users: Clock,
}

/// The device's side, through which a test launches kernels, lets them finish and makes calls fail.
#[derive(Default)]
pub struct SimulatedDevice {
    /// Bytes that no process holds, by tier.
    pub available: [u64; 2],
    /// The numbers of the fallible calls that fail, counted by `calls`.
    pub failing: Range<u64>,
    /// Failures look like exhausted memory, not like a broken driver.
    pub fail_as_exhausted: bool,
    pub calls: u64,
    /// What each call adds to the clock, which nothing else moves.
    pub call_time: Duration,
    /// Asking about streams or waiting on them is a breach while this is set.
    pub capturing: bool,
    reservation: Range<Address>,
    /// How many addresses each page is mapped at.
    pages: HashMap<u64, u32>,
    mappings: BTreeMap<Address, Mapping>,
    streams: HashMap<u64, Clock>,
    finished: Clock,
    events: HashMap<Event, Clock>,
    last_id: u64,
}

impl SimulatedDevice {
    /// Queues a kernel that uses `range`.
    pub fn launch(&mut self, stream: Stream, range: Range<Address>) -> Moment {
        let count = self.streams.entry(stream.handle).or_default().entry(stream.handle).or_default();
        *count += 1;
        let moment = (stream.handle, *count);
        for at in self.mapped_over(range) {
            self.mappings.get_mut(&at).expect("just listed").users.insert(moment.0, moment.1);
        }
        moment
    }

    /// Lets a stream's queued work, and all that it waits for, finish.
    pub fn drain(&mut self, stream: Stream) {
        advance(&mut self.finished, self.streams.entry(stream.handle).or_default());
    }

    /// Whether a kernel launched on `stream` now would run after `moment`.
    pub fn follows(&self, stream: Stream, moment: Moment) -> bool {
        let reaches = |clock: &Clock| clock.get(&moment.0).is_some_and(|&count| count >= moment.1);
        reaches(&self.finished) || self.streams.get(&stream.handle).is_some_and(reaches)
    }

    /// The physical memory under `range`, as pages and offsets into them.
    pub fn physical(&self, range: Range<Address>) -> Vec<(Page, Range<u64>)> {
        let part = |at: Address| {
            let page = self.mappings[&at].page;
            (page, range.start.saturating_sub(at)..page.bytes.min(range.end - at))
        };
        self.mapped_over(range.clone()).into_iter().map(part).collect()
    }

    /// How many pages, mappings and events exist.
    pub fn resources(&self) -> [usize; 3] {
        [self.pages.len(), self.mappings.len(), self.events.len()]
    }

    fn mapped_over(&self, range: Range<Address>) -> Vec<Address> {
        let mut at = self.mappings.range(..=range.start).next_back().map_or(range.start, |(&at, _)| at);
        let mut starts = Vec::new();
        while at < range.end {
            let mapping = self.mappings.get(&at).filter(|mapping| mapping.granted).expect("use of an unmapped address");
            starts.push(at);
            at += mapping.page.bytes;
        }
        starts
    }

    fn has_finished(&self, clock: &Clock) -> bool {
        clock.iter().all(|(stream, count)| self.finished.get(stream).is_some_and(|finished| finished >= count))
    }

    fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// Clones share one device.
#[derive(Clone)]
pub struct Simulated {
    geometry: Geometry,
    device: Arc<Mutex<SimulatedDevice>>,
}

impl Simulated {
    /// A GPU of `capacity` bytes, with unlimited host memory behind it.
    pub fn new(capacity: u64) -> Self {
        let geometry = Geometry { alignment: 512, granule: 2 * MIB, largest_page: 32 * MIB, capacity, aliases: true };
        let device = SimulatedDevice { available: [capacity, u64::MAX / 2], ..SimulatedDevice::default() };
        Self { geometry, device: Arc::new(Mutex::new(device)) }
    }

    pub fn device(&self) -> MutexGuard<'_, SimulatedDevice> {
        self.device.lock().expect("the contract was broken on another thread")
    }

    fn call(&self) -> Result<MutexGuard<'_, SimulatedDevice>, Fault> {
        let mut device = self.device();
        device.calls += 1;
        match (device.failing.contains(&device.calls), device.fail_as_exhausted) {
            (false, _) => Ok(device),
            (true, true) => Err(Fault::Exhausted),
            (true, false) => Err(Fault::Failed(format!("injected fault at call {}", device.calls))),
        }
    }

    fn stream_call(&self) -> Result<MutexGuard<'_, SimulatedDevice>, Fault> {
        assert!(!self.device().capturing, "a stream call during capture");
        self.call()
    }
}

impl Backend for Simulated {
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn now(&self) -> Duration {
        let device = self.device();
        device.call_time * device.calls as u32
    }

    fn available(&mut self, tier: Tier) -> Result<u64, Fault> {
        Ok(self.call()?.available[tier as usize])
    }

    fn reserve(&mut self, bytes: u64) -> Result<Address, Fault> {
        const START: Address = 1 << 40;
        self.call()?.reservation = START..START + bytes;
        Ok(START)
    }

    fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        assert!(bytes > 0 && bytes.is_multiple_of(self.geometry.granule));
        let mut device = self.call()?;
        let available = &mut device.available[tier as usize];
        *available = available.checked_sub(bytes).ok_or(Fault::Exhausted)?;
        let handle = device.fresh_id();
        device.pages.insert(handle, 0);
        Ok(Page { handle, bytes, tier })
    }

    fn destroy(&mut self, page: Page) -> Result<(), Fault> {
        let mut device = self.call()?;
        assert_eq!(device.pages.remove(&page.handle), Some(0), "destroyed while mapped, or twice");
        device.available[page.tier as usize] += page.bytes;
        Ok(())
    }

    fn map(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let mut device = self.call()?;
        let end = at + page.bytes;
        assert!(
            at.is_multiple_of(self.geometry.granule) && device.reservation.start <= at && end <= device.reservation.end
        );
        let below = device.mappings.range(..end).next_back();
        assert!(below.is_none_or(|(start, mapping)| start + mapping.page.bytes <= at), "mapped over a mapping");
        *device.pages.get_mut(&page.handle).expect("mapped after destruction") += 1;
        device.mappings.insert(at, Mapping { page, granted: false, users: Clock::new() });
        Ok(())
    }

    fn unmap(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let mut device = self.call()?;
        let mapping = device.mappings.remove(&at).expect("unmapped twice");
        assert_eq!(mapping.page, page);
        assert!(device.has_finished(&mapping.users), "unmapped under a running kernel");
        *device.pages.get_mut(&page.handle).expect("a mapped page exists") -= 1;
        Ok(())
    }

    fn grant(&mut self, range: Range<Address>) -> Result<(), Fault> {
        let mut granted = 0;
        for (_, mapping) in self.call()?.mappings.range_mut(range.clone()) {
            mapping.granted = true;
            granted += mapping.page.bytes;
        }
        assert_eq!(granted, range.end - range.start, "granted a range that is not whole mapped pages");
        Ok(())
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Fault> {
        let mut device = self.stream_call()?;
        let (event, clock) = (Event(device.fresh_id()), device.streams.get(&stream.handle).cloned());
        device.events.insert(event, clock.unwrap_or_default());
        Ok(event)
    }

    fn is_done(&mut self, event: Event) -> Result<bool, Fault> {
        let device = self.stream_call()?;
        Ok(device.has_finished(&device.events[&event]))
    }

    fn hold(&mut self, stream: Stream, event: Event) -> Result<(), Fault> {
        let device = &mut *self.stream_call()?;
        advance(device.streams.entry(stream.handle).or_default(), &device.events[&event]);
        Ok(())
    }

    fn finish(&mut self, event: Event) -> Result<(), Fault> {
        let device = &mut *self.stream_call()?;
        advance(&mut device.finished, &device.events[&event]);
        Ok(())
    }

    fn recycle(&mut self, event: Event) {
        self.device().events.remove(&event).expect("recycled twice");
    }

    fn is_idle(&mut self, stream: Stream) -> bool {
        assert!(!stream.transient, "asked about a stream that may be gone");
        self.stream_call()
            .is_ok_and(|device| device.streams.get(&stream.handle).is_none_or(|work| device.has_finished(work)))
    }

    fn synchronize(&mut self) -> Result<(), Fault> {
        let device = &mut *self.stream_call()?;
        device.streams.values().for_each(|work| advance(&mut device.finished, work));
        Ok(())
    }
}
