//! A CUDA device's memory, through the driver's virtual memory calls.

mod api;
mod real_limit;

use std::{
    collections::{HashMap, HashSet},
    ffi::c_int,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
    thread::JoinHandle,
    time::Duration,
};

use api::{AllocationProperties, Api, Handle};
use elbowroom_core::{Address, Backend, Event, Fault, Geometry, MIB, Page, SpillMemory, Stream, Tier};
use elbowroom_system::{Machine, NumaNodes, fair_share};

const LARGEST_PAGE: u64 = 32 * MIB;
/// A copy that gives way does so after this much, about 0.15 ms.
const STRETCH: u64 = 8 * MIB;

/// Calls the driver and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {{
        // SAFETY: every pointer passed refers to a live local of the type in cuda.h. Handles come from the driver,
        // and the `Backend` contract keeps addresses inside the reservation.
        let status = unsafe { ($api.$name)($($argument),*) };
        $api.check(stringify!($name), status)
    }};
    ($api:expr, $name:ident?($($argument:expr),*)) => {{
        // SAFETY: as above.
        let status = $api.$name.map_or(api::NOT_SUPPORTED, |function| unsafe { function($($argument),*) });
        $api.check(stringify!($name), status)
    }};
}

// Below `call!`, which they use.
mod devices;
mod host_memory;
mod host_pages;
mod import;
mod lost_context;
mod pages;
mod probes;
mod room;
mod stalls;
mod time_marks;
pub use api::{REAL_DRIVER, open_driver};
pub use devices::{CudaDevice, cuda_devices, driver_path, other_processes, start_cuda};
use host_pages::HostPages;
pub use host_pages::PAGE_THREAD;
pub use import::Import;
use real_limit::RealLimit;
use time_marks::TimeMarks;

/// What the driver cannot tell. The default is this machine as it is.
#[derive(Clone, Debug, Default)]
pub struct CudaOptions {
    pub machine: Machine,
    /// For tests: behave as with a driver that has no host pages, and as with one that reports no free memory.
    pub lacks_host_pages: bool,
    pub reports_nothing_free: bool,
}

/// The kind of host memory that the device spills to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum HostMemory {
    /// Pages that are each bound to a NUMA node, from CUDA 12.2 on.
    NumaPages,
    /// Pages on any node, from CUDA 13 on.
    Pages,
    Slabs,
    None,
}

/// What the waits in `stalls` remember.
#[derive(Default)]
struct Stalls {
    count: u32,
    is_patient: bool,
    /// The work that had stalled last time. Until it ends, nothing is waited for.
    event: Option<Event>,
    thread: Option<JoinHandle<Result<(), Fault>>>,
}

/// Makes a context current, and lets this thread call the driver while another captures a graph.
struct Entered {
    api: &'static Api,
    previous: Option<Handle>,
    capture_mode: c_int,
}

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = call!(self.api, cuThreadExchangeStreamCaptureMode(&mut self.capture_mode));
        if let Some(previous) = self.previous {
            let _ = call!(self.api, cuCtxSetCurrent(previous));
        }
    }
}

pub struct Cuda {
    api: &'static Api,
    ordinal: i32,
    options: CudaOptions,
    geometry: Geometry,
    /// Its memory is the host's RAM.
    is_integrated: bool,
    may_have_display: bool,
    real_limit: RealLimit,
    rdma_capable: bool,
    /// By tier, whether pages are made so that other processes can map them.
    exportable: [bool; 2],
    host_memory: HostMemory,
    /// The node that is nearest to the device, and all nodes if there are several.
    host_node: i32,
    numa_nodes: Option<NumaNodes>,
    peers: Vec<i32>,
    /// By the tier copied to, made on first use.
    copy_streams: [Handle; 3],
    /// Two words on the device whose contents do not matter, made on first use.
    sink: Address,
    reservation: Range<Address>,
    /// Primary contexts by device: this one's, and those of guest streams.
    contexts: HashMap<i32, Handle>,
    /// It changes when this device's context is reset.
    context_id: u64,
    /// The device of each event. Events are pooled for good, as the process may end before they could be destroyed.
    event_devices: HashMap<Event, i32>,
    spare_events: HashMap<i32, Vec<Event>>,
    can_record_all: bool,
    time_marks: TimeMarks,
    stalls: Stalls,
    host_pages: HostPages,
    /// Those that have not ended with a context.
    slabs: HashSet<Address>,
}

impl Cuda {
    /// Opens the device's primary context, the one that PyTorch uses.
    pub fn open(ordinal: i32) -> Result<Self, Fault> {
        Self::open_with(ordinal, CudaOptions::default())
    }

    pub fn open_with(ordinal: i32, options: CudaOptions) -> Result<Self, Fault> {
        let mut cuda = Self::connect(ordinal, options)?;
        cuda.probe().map(|()| cuda)
    }

    /// This is enough to map another process's pages.
    fn connect(ordinal: i32, options: CudaOptions) -> Result<Self, Fault> {
        let api = Api::get()?;
        call!(api, cuInit(0))?;
        call!(api, cuDeviceGet(&mut 0, ordinal))?;
        let attribute = |name| attribute(api, ordinal, name);
        if attribute(api::ATTRIBUTE_VIRTUAL_MEMORY) == 0 {
            return Err(Fault::Failed(format!(
                "the driver offers no virtual memory on GPU {ordinal}. Update the driver (on a virtual GPU, enable \
                 unified memory), or run without elbowroom"
            )));
        }
        let mut cuda = Self {
            api,
            ordinal,
            geometry: Geometry { alignment: 512, granule: 0, largest_page: LARGEST_PAGE, capacity: 0, aliases: true },
            is_integrated: attribute(api::ATTRIBUTE_INTEGRATED) != 0,
            // The driver limits a kernel's time on a GPU that drives a display.
            may_have_display: attribute(api::ATTRIBUTE_KERNEL_TIME_LIMIT) != 0 || options.machine.is_wsl(),
            options,
            real_limit: RealLimit::default(),
            rdma_capable: attribute(api::ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY) != 0
                && attribute(api::ATTRIBUTE_RDMA) != 0,
            host_memory: HostMemory::None,
            numa_nodes: None,
            exportable: [attribute(api::ATTRIBUTE_DESCRIPTORS) != 0; 2],
            host_node: attribute(api::ATTRIBUTE_HOST_NUMA_ID).max(0),
            peers: Vec::new(),
            copy_streams: [0; 3],
            sink: 0,
            reservation: 0..0,
            contexts: HashMap::new(),
            context_id: 0,
            event_devices: HashMap::new(),
            spare_events: HashMap::new(),
            can_record_all: true,
            time_marks: TimeMarks::default(),
            stalls: Stalls::default(),
            host_pages: HostPages::default(),
            slabs: HashSet::new(),
        };
        let _entered = cuda.enter(ordinal)?;
        let properties =
            AllocationProperties { rdma_capable: 0, ..cuda.properties(Tier::Device, cuda.device_location()) };
        call!(api, cuMemGetAllocationGranularity(&mut cuda.geometry.granule, &properties, 0))?;
        call!(api, cuMemGetInfo_v2(&mut 0, &mut cuda.geometry.capacity))?;
        Ok(cuda)
    }

    /// The host memory that `--spill auto` may pin for this device.
    pub fn auto_spill_limit(&self) -> u64 {
        let mut count = 0;
        let devices = call!(self.api, cuDeviceGetCount(&mut count)).map_or(1, |()| count as u64);
        fair_share(self.host_memory_available(), devices)
    }

    fn own_stream(&mut self, index: usize) -> Result<Stream, Fault> {
        if self.copy_streams[index] == 0 {
            let _entered = self.enter(self.ordinal)?;
            call!(self.api, cuStreamCreate(&mut self.copy_streams[index], api::STREAM_NON_BLOCKING))?;
        }
        Ok(Stream { handle: self.copy_streams[index], device: self.ordinal, transient: false })
    }

    fn enter(&mut self, ordinal: i32) -> Result<Entered, Fault> {
        let api = self.api;
        let context = self.context(ordinal)?;
        let mut current = 0;
        call!(api, cuCtxGetCurrent(&mut current))?;
        let mut capture_mode = api::CAPTURE_MODE_RELAXED;
        call!(api, cuThreadExchangeStreamCaptureMode(&mut capture_mode))?;
        let entered = Entered { api, previous: (current != context).then_some(current), capture_mode };
        if entered.previous.is_some() {
            call!(api, cuCtxSetCurrent(context))?;
        }
        Ok(entered)
    }

    /// For calls that work without a context too. A context that the program has ended is not started again for them.
    fn enter_if_started(&mut self) -> Result<Option<Entered>, Fault> {
        self.contexts.contains_key(&self.ordinal).then(|| self.enter(self.ordinal)).transpose()
    }

    fn context(&mut self, ordinal: i32) -> Result<Handle, Fault> {
        if let Some(&context) = self.contexts.get(&ordinal) {
            return Ok(context);
        }
        let (mut device, mut context) = (0, 0);
        call!(self.api, cuDeviceGet(&mut device, ordinal))?;
        call!(self.api, cuDevicePrimaryCtxRetain(&mut context, device))?;
        self.contexts.insert(ordinal, context);
        if ordinal == self.ordinal {
            self.context_id = self.current_context_id();
        }
        Ok(context)
    }

    /// The context must be current.
    fn sink(&mut self) -> Result<Address, Fault> {
        if self.sink == 0 {
            call!(self.api, cuMemAlloc_v2(&mut self.sink, 8))?;
        }
        Ok(self.sink)
    }

    /// Behaves from now on as with a driver that cannot mark all work.
    pub fn do_without_record_all(&mut self) {
        self.can_record_all = false;
    }

    /// The device's context must be current.
    fn spare_event(&mut self, device: i32) -> Result<Event, Fault> {
        let mut event = self.spare_events.entry(device).or_default().pop().unwrap_or(Event(0));
        if event == Event(0) {
            call!(self.api, cuEventCreate(&mut event.0, api::EVENT_DISABLE_TIMING))?;
            self.event_devices.insert(event, device);
        }
        Ok(event)
    }

    fn is_capturing(&self, stream: Stream) -> bool {
        let mut status = 0;
        call!(self.api, cuStreamIsCapturing(stream.handle, &mut status)).is_err() || status != 0
    }
}

/// 0 if the driver is too old to know it.
fn attribute(api: &Api, ordinal: i32, name: c_int) -> c_int {
    let (mut device, mut value) = (0, 0);
    let found = call!(api, cuDeviceGet(&mut device, ordinal));
    found.and_then(|()| call!(api, cuDeviceGetAttribute(&mut value, name, device))).map_or(0, |()| value)
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.host_pages.collect_all().into_iter().for_each(|page| _ = self.destroy(page));
        if self.sink != 0 {
            let _ = self.enter(self.ordinal).and_then(|_entered| call!(self.api, cuMemFree_v2(self.sink)));
        }
        if !self.reservation.is_empty() {
            let _ = call!(
                self.api,
                cuMemAddressFree(self.reservation.start, self.reservation.end - self.reservation.start)
            );
        }
    }
}

impl Backend for Cuda {
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    fn spill_capacity(&self) -> u64 {
        if self.spill_memory() == SpillMemory::Pages { self.options.machine.total() } else { 0 }
    }

    fn spill_memory(&self) -> SpillMemory {
        match self.host_memory {
            HostMemory::NumaPages | HostMemory::Pages => SpillMemory::Pages,
            HostMemory::Slabs => SpillMemory::Slabs,
            HostMemory::None => SpillMemory::None,
        }
    }

    fn available(&mut self, tier: Tier) -> Result<u64, Fault> {
        match tier {
            Tier::Device => self.reported_free().map(|reported| self.real_limit.available(reported)),
            // Pinned pages cannot be swapped, so taking the last of the RAM would get some process killed.
            Tier::Spill => Ok(self.host_memory_available().saturating_sub(self.options.machine.total() / 16)),
        }
    }

    fn try_for_more(&mut self, bytes: u64, must_fit: bool) -> Result<bool, Fault> {
        self.try_device_memory(bytes, must_fit)
    }

    fn reserve(&mut self, bytes: u64) -> Result<Address, Fault> {
        let _entered = self.enter(self.ordinal)?;
        let mut start = 0;
        call!(self.api, cuMemAddressReserve(&mut start, bytes, LARGEST_PAGE, 0, 0))?;
        self.reservation = start..start + bytes;
        Ok(start)
    }

    fn create(&mut self, tier: Tier, bytes: u64) -> Result<Page, Fault> {
        let _entered = self.enter(self.ordinal)?;
        match tier {
            Tier::Device => self.create_on_device(bytes),
            // Drivers refuse host memory with all sorts of errors. A broken device fails the next call too.
            Tier::Spill => self.create_on_host(bytes).or_else(|_| self.reported_free().and(Err(Fault::Exhausted))),
        }
    }

    fn order_spill_page(&mut self, bytes: u64) -> bool {
        let Some(&location) = self.host_locations(bytes).first() else { return false };
        self.host_pages.order(self.api, self.contexts[&self.ordinal], self.properties(Tier::Spill, location), bytes)
    }

    fn collect_spill_page(&mut self) -> Option<Page> {
        self.host_pages.collect()
    }

    fn set_patient(&mut self, is_patient: bool) {
        self.stalls.is_patient = is_patient;
    }

    fn has_lost_context(&mut self) -> bool {
        self.forget_context_if_lost()
    }

    fn prepare_for_fork(&mut self) -> Result<(), Fault> {
        self.host_pages.finish();
        Ok(())
    }

    fn destroy(&mut self, page: Page) -> Result<(), Fault> {
        match page.tier {
            Tier::Device => self.release(page).map(|()| self.real_limit.note_destroyed(page.bytes)),
            Tier::Spill if self.host_memory == HostMemory::Slabs => self.free_slab(page.handle),
            Tier::Spill => self.release(page),
        }
    }

    fn map(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        call!(self.api, cuMemMap(at, page.bytes, 0, page.handle, 0))
    }

    fn unmap(&mut self, at: Address, page: Page) -> Result<(), Fault> {
        let _entered = self.enter_if_started()?;
        call!(self.api, cuMemUnmap(at, page.bytes))
    }

    fn grant(&mut self, range: Range<Address>) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        let granted = self.set_access(range);
        self.real_limit.note_grant(granted == Err(Fault::Exhausted));
        granted
    }

    /// Only a kernel that directly follows another can start early, so a copy goes between them. If the device has no
    /// room even for that, the caller waits.
    fn separate_kernels(&mut self, stream: Stream) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        // A capture runs nothing, and its graph's launch waits for all earlier kernels.
        if self.is_capturing(stream) {
            return Ok(());
        }
        if let Ok(sink) = self.sink() {
            return call!(self.api, cuMemcpyAsync(sink + 4, sink, 4, stream.handle));
        }
        let event = self.record(stream)?;
        let finished = self.finish(event);
        self.recycle(event);
        finished
    }

    fn export(&mut self, page: Page) -> Result<OwnedFd, Fault> {
        if !self.exportable[page.tier as usize] {
            return Err(Fault::Failed("the driver cannot share this memory. Send tensor.cpu() instead".into()));
        }
        let (_entered, mut descriptor) = (self.enter(self.ordinal)?, -1);
        call!(self.api, cuMemExportToShareableHandle(&mut descriptor, page.handle, api::HANDLE_DESCRIPTOR, 0))?;
        // SAFETY: the driver has opened it for the caller to close.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    fn add_peer(&mut self, device: i32) {
        // The driver would refuse every grant that named a device with no path to this one.
        if device != self.ordinal && !self.peers.contains(&device) && self.is_reachable_from(device) {
            self.peers.push(device);
        }
    }

    fn copy_stream(&mut self, to: Tier) -> Result<Stream, Fault> {
        self.own_stream(to as usize)
    }

    fn staging_stream(&mut self) -> Result<Stream, Fault> {
        self.own_stream(2)
    }

    unsafe fn copy(&mut self, stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        call!(self.api, cuMemcpyAsync(to, from, bytes, stream.handle))
    }

    /// The driver writes page tables with the engine that copies off the device, and a busy stream keeps that engine
    /// for a millisecond for each page. A stream gives it up while it waits for a copy in the other direction.
    unsafe fn copy_giving_way(&mut self, stream: Stream, from: Address, to: Address, bytes: u64) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        if self.sink().is_err() {
            // SAFETY: passed on to the caller.
            return unsafe { self.copy(stream, from, to, bytes) };
        }
        (0..bytes).step_by(STRETCH as usize).try_for_each(|done| {
            call!(self.api, cuMemcpyAsync(to + done, from + done, STRETCH.min(bytes - done), stream.handle))?;
            call!(self.api, cuMemcpyAsync(self.sink, to, bytes.min(4), stream.handle))
        })
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Fault> {
        let _entered = self.enter(stream.device)?;
        if self.is_capturing(stream) {
            return Err(Fault::Failed("memory is needed from a stream that is capturing a graph".into()));
        }
        let event = self.spare_event(stream.device)?;
        call!(self.api, cuEventRecord(event.0, stream.handle)).inspect_err(|_| self.recycle(event))?;
        Ok(event)
    }

    fn record_all(&mut self) -> Result<Option<Event>, Fault> {
        let Some(record) = self.api.cuCtxRecordEvent.filter(|_| self.can_record_all) else { return Ok(None) };
        let _entered = self.enter(self.ordinal)?;
        let event = self.spare_event(self.ordinal)?;
        // SAFETY: both handles came from the driver, and are never destroyed.
        let status = unsafe { record(self.contexts[&self.ordinal], event.0) };
        if status == api::SUCCESS {
            return Ok(Some(event));
        }
        self.recycle(event);
        self.can_record_all = ![api::NOT_SUPPORTED, api::NEEDS_NEWER_DRIVER].contains(&status);
        if self.can_record_all { self.api.check("cuCtxRecordEvent", status).map(|()| None) } else { Ok(None) }
    }

    fn is_done(&mut self, event: Event) -> Result<bool, Fault> {
        let _entered = self.enter(self.event_devices[&event])?;
        // SAFETY: the event came from the driver, and is never destroyed.
        match unsafe { (self.api.cuEventQuery)(event.0) } {
            api::NOT_READY => Ok(false),
            status => self.api.check("cuEventQuery", status).map(|()| true),
        }
    }

    fn hold(&mut self, stream: Stream, event: Event) -> Result<(), Fault> {
        let _entered = self.enter(stream.device)?;
        call!(self.api, cuStreamWaitEvent(stream.handle, event.0, 0))
    }

    fn finish(&mut self, event: Event) -> Result<(), Fault> {
        let _entered = self.enter(self.event_devices[&event])?;
        call!(self.api, cuEventSynchronize(event.0))
    }

    fn finish_unless_stalled(&mut self, event: Option<Event>, own: Option<Stream>) -> Result<bool, Fault> {
        let _entered = self.enter(self.ordinal)?;
        match event {
            Some(event) => self.await_event(event, own),
            None => self.await_context(own),
        }
    }

    fn recycle(&mut self, event: Event) {
        self.spare_events.entry(self.event_devices[&event]).or_default().push(event);
    }

    fn mark_time(&mut self, stream: Stream) -> Result<(), Fault> {
        self.add_time_mark(stream)
    }

    fn take_times(&mut self) -> Vec<Duration> {
        self.read_time_marks()
    }

    fn synchronize(&mut self) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        call!(self.api, cuCtxSynchronize())
    }
}
