//! A device made of bookkeeping, for replay and tests. It panics when the backend contract is broken.

mod device;

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

pub use device::SimulatedDevice;
use device::{Clock, Mapping};
use elbowroom_core::{Address, Backend, Event, Fault, Geometry, MIB, Page, SpillMemory, Stream, Tier};

/// PCIe 5 with 16 lanes.
const BUS_BYTES_PER_SECOND: u64 = 52_000_000_000;

/// Clones share one device.
#[derive(Clone)]
pub struct Simulated {
    geometry: Geometry,
    spill_capacity: u64,
    spill_memory: SpillMemory,
    start: Address,
    device: Arc<Mutex<SimulatedDevice>>,
}

impl Simulated {
    /// A GPU of `capacity` bytes, with unlimited host memory behind it.
    pub fn new(capacity: u64) -> Self {
        let geometry = Geometry { alignment: 512, granule: 2 * MIB, largest_page: 32 * MIB, capacity, aliases: true };
        let mut device = SimulatedDevice::default();
        device.available = [capacity, u64::MAX / 2];
        let (spill_memory, device) = (SpillMemory::Pages, Arc::new(Mutex::new(device)));
        Self { geometry, spill_capacity: 0, spill_memory, start: 1 << 40, device }
    }

    /// With no host pages.
    pub fn with_slabs(self) -> Self {
        Self { spill_memory: SpillMemory::Slabs, ..self }
    }

    /// With only that much host memory, and addresses for all of it.
    pub fn with_host_memory(self, bytes: u64) -> Self {
        self.device().available[Tier::Spill as usize] = bytes;
        Self { spill_capacity: bytes, ..self }
    }

    /// For several devices in one process, whose addresses must differ.
    pub fn starting_at(self, start: Address) -> Self {
        Self { start, ..self }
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

    fn new_page(&self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        assert!(bytes > 0 && bytes.is_multiple_of(self.geometry.granule));
        let mut device = self.call()?;
        let available = &mut device.available[tier as usize];
        *available = available.checked_sub(bytes).ok_or(Fault::Exhausted)?;
        let mut handle = device.fresh_id();
        if self.is_slab(tier) {
            // As with a real driver, slabs lie side by side, and their addresses are used again.
            handle = device.reservation.end;
            for (&at, mapping) in device.mappings.range(handle..) {
                handle = if at < handle + bytes { at + mapping.page.bytes } else { break };
            }
            let page = Page { handle, bytes, tier };
            device.mappings.insert(handle, Mapping { page, granted: Some(usize::MAX), users: Clock::new() });
        }
        device.pages.insert(handle, 0);
        Ok(Page { handle, bytes, tier })
    }

    fn is_slab(&self, tier: Tier) -> bool {
        tier == Tier::Spill && self.spill_memory == SpillMemory::Slabs
    }

    fn spill_page_ready_at(&self, bytes: u64) -> Duration {
        let (now, device) = (self.now(), self.device());
        let start = device.ordered.back().map_or(now, |order| order.1.max(now));
        start + device.spill_time_per_mib * (bytes / MIB) as u32
    }

    fn wait_until(&self, time: Duration) {
        let wait = time.saturating_sub(self.now());
        self.device().other_time += wait;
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
        device.call_time * device.calls as u32 + device.other_time
    }

    fn spill_capacity(&self) -> u64 {
        self.spill_capacity
    }

    fn spill_memory(&self) -> SpillMemory {
        self.spill_memory
    }

    fn available(&mut self, tier: Tier) -> Result<u64, Fault> {
        let mut device = self.call()?;
        device.memory_queries += 1;
        Ok(device.available[tier as usize])
    }

    fn reserve(&mut self, bytes: u64) -> Result<Address, Fault> {
        self.call()?.reservation = self.start..self.start + bytes;
        Ok(self.start)
    }

    fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        let page = self.new_page(tier, bytes)?;
        if tier == Tier::Spill {
            self.wait_until(self.spill_page_ready_at(bytes));
        }
        Ok(page)
    }

    fn order_spill_page(&mut self, bytes: u64) -> bool {
        let order = (self.new_page(Tier::Spill, bytes).ok(), self.spill_page_ready_at(bytes));
        self.device().ordered.push_back(order);
        true
    }

    fn collect_spill_page(&mut self) -> Option<Page> {
        let (page, ready_at) = self.device().ordered.pop_front().expect("collected without an order");
        self.wait_until(ready_at);
        page
    }

    fn destroy(&mut self, page: Page) -> Result<(), Fault> {
        let mut device = self.call()?;
        assert_eq!(device.pages.remove(&page.handle), Some(0), "destroyed while mapped, or twice");
        if self.is_slab(page.tier) {
            let mapping = device.mappings.remove(&page.handle).expect("a slab is always mapped");
            assert!(device.has_finished(&mapping.users), "destroyed under a running kernel");
        }
        device.available[page.tier as usize] += page.bytes;
        device.contents.remove(&page.handle);
        Ok(())
    }

    fn map(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let mut device = self.call()?;
        let end = at + page.bytes;
        assert!(!self.is_slab(page.tier), "a slab was mapped");
        assert!(
            at.is_multiple_of(self.geometry.granule) && device.reservation.start <= at && end <= device.reservation.end
        );
        let below = device.mappings.range(..end).next_back();
        assert!(below.is_none_or(|(start, mapping)| start + mapping.page.bytes <= at), "mapped over a mapping");
        *device.pages.get_mut(&page.handle).expect("mapped after destruction") += 1;
        device.mappings.insert(at, Mapping { page, granted: None, users: Clock::new() });
        let time = device.map_time;
        device.work_on_host(time);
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
        let (device, mut granted) = (&mut *self.call()?, 0);
        for (_, mapping) in device.mappings.range_mut(range.clone()) {
            assert!(!self.is_slab(mapping.page.tier), "a slab was granted");
            mapping.granted = Some(device.peers.len());
            granted += mapping.page.bytes;
        }
        assert_eq!(granted, range.end - range.start, "granted a range that is not whole mapped pages");
        Ok(())
    }

    fn add_peer(&mut self, device: i32) {
        self.device().peers.push(device);
    }

    fn copy_stream(&mut self, to: Tier) -> Result<Stream, Fault> {
        Ok(Stream::new(u64::MAX - to as u64))
    }

    fn staging_stream(&mut self) -> Result<Stream, Fault> {
        Ok(device::STAGING_STREAM)
    }

    unsafe fn copy(&mut self, stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault> {
        let mut device = self.stream_call()?;
        device.next_kernel_time = device.bus_time(from..from + bytes).max(device.bus_time(to..to + bytes));
        let contents = device.read(stream, from..from + bytes);
        device.write(stream, to..to + bytes, u64::MAX);
        for (part, value) in contents {
            device.write(stream, to + part.start..to + part.end, value);
        }
        Ok(())
    }

    unsafe fn copy_giving_way(&mut self, stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault> {
        // SAFETY: no real memory is touched.
        unsafe { self.copy(stream, from, to, bytes) }.inspect(|()| self.device().copies_giving_way += 1)
    }

    unsafe fn measure_copy(&mut self, _: Address, _: Address, _: u64) -> Result<u64, Fault> {
        Ok(BUS_BYTES_PER_SECOND / (1 + self.device().others_on_the_bus))
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Fault> {
        let mut device = self.stream_call()?;
        let (event, clock) = (Event(device.fresh_id()), device.streams.get(&stream.handle).cloned());
        device.events.insert(event, clock.unwrap_or_default());
        Ok(event)
    }

    fn record_all(&mut self) -> Result<Option<Event>, Fault> {
        let mut device = self.stream_call()?;
        if device.lacks_record_all {
            return Ok(None);
        }
        let (event, work) = (Event(device.fresh_id()), device.queued.clone());
        device.events.insert(event, work);
        Ok(Some(event))
    }

    fn is_done(&mut self, event: Event) -> Result<bool, Fault> {
        let device = self.stream_call()?;
        Ok(device.has_finished(&device.events[&event]))
    }

    fn hold(&mut self, stream: Stream, event: Event) -> Result<(), Fault> {
        let mut device = self.stream_call()?;
        let work = device.events[&event].clone();
        device.hold(stream, &work);
        Ok(())
    }

    fn finish(&mut self, event: Event) -> Result<(), Fault> {
        let mut device = self.stream_call()?;
        let work = device.events[&event].clone();
        device.finish(&work);
        Ok(())
    }

    fn finish_unless_stalled(&mut self, event: Option<Event>, _: Option<Stream>) -> Result<bool, Fault> {
        let mut device = self.stream_call()?;
        let work = event.map_or(&device.queued, |event| &device.events[&event]).clone();
        Ok((!device.has_stalled(&work)).then(|| device.finish(&work)).is_some())
    }

    fn recycle(&mut self, event: Event) {
        self.device().events.remove(&event).expect("recycled twice");
    }

    fn mark_time(&mut self, stream: Stream) -> Result<(), Fault> {
        let mut device = self.stream_call()?;
        let time = device.elapsed(stream);
        device.time_marks.push(time);
        Ok(())
    }

    fn take_times(&mut self) -> Vec<Duration> {
        std::mem::take(&mut self.device().time_marks)
    }

    fn synchronize(&mut self) -> Result<(), Fault> {
        let mut device = self.stream_call()?;
        let work = device.queued.clone();
        device.finish(&work);
        Ok(())
    }
}
