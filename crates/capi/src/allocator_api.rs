//! The C interface that the shim calls, as declared in `crates/shim/cpp/api.h`.

use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
};

use elbowroom_core::{
    Address, Bound, Class, Device, Exposure, Fault, Foreign, Gauge, Limits, Locked, Peaks, Poisoned, Refusal,
    SegmentBlock, Shortfall, Stream, Tier,
};

use crate::{
    devices,
    failure::{self, Place},
    meters, pressure, recorder,
    relief::ProcessRelief,
    seam, sharing, watch,
};

const NO_LIMIT: u64 = u64::MAX;

#[repr(C)]
struct Stats {
    classes: [Class; 3],
    reserved: Gauge,
    segments: Gauge,
    retries: u64,
    failures: u64,
    synchronizations: u64,
}

#[repr(C)]
struct Room {
    capacity: u64,
    free: u64,
    total: u64,
    for_foreign: u64,
    unreserved: u64,
    cached: u64,
    may_spill: bool,
}

#[repr(C)]
struct Sharing {
    /// The caller has zeroed it.
    handle: [u8; 128],
    offset: u64,
}

#[repr(u8)]
#[expect(dead_code, reason = "only the shim makes these")]
enum Action {
    EmptyCache,
    ReleaseIdle,
    ResetPeaks,
    ResetTotals,
    BeginCapture,
    EndCapture,
}

type SegmentVisitor = extern "C" fn(*mut c_void, Address, Stream, *const SegmentBlock, usize);

#[repr(C)]
pub struct Api {
    allocate: extern "C" fn(i32, u64, Stream) -> Address,
    free: extern "C" fn(Address, &mut i32) -> u64,
    size_of: extern "C" fn(Address) -> u64,
    record_stream: extern "C" fn(Address, Stream) -> bool,
    note_export: extern "C" fn(Address),
    last_error: extern "C" fn(&mut i32, &mut bool) -> *const c_char,
    is_open: extern "C" fn(i32) -> bool,
    act: extern "C" fn(i32, Action) -> bool,
    stats: extern "C" fn(i32, &mut Stats) -> bool,
    room: extern "C" fn(i32, &mut Room) -> bool,
    segments: extern "C" fn(i32, SegmentVisitor, *mut c_void) -> bool,
    set_cap: extern "C" fn(i32, u64) -> bool,
    set_foreign: extern "C" fn(i32, &Foreign, Option<&Peaks>) -> bool,
    add_peer: extern "C" fn(i32, i32) -> bool,
    lend_spill_pages: extern "C" fn(i32, u64, Stream) -> Address,
    take_back_spill_pages: extern "C" fn(Address) -> bool,
    share: extern "C" fn(i32, Address, &mut Sharing) -> bool,
    open_shared: unsafe extern "C" fn(i32, *const c_char) -> Address,
    close_shared: extern "C" fn(Address),
}

pub static API: Api = Api {
    allocate,
    free,
    size_of,
    record_stream,
    note_export,
    last_error,
    is_open,
    act,
    stats,
    room,
    segments,
    set_cap,
    set_foreign,
    add_peer,
    lend_spill_pages,
    take_back_spill_pages,
    share,
    open_shared,
    close_shared,
};

#[derive(Default)]
struct LastError {
    message: CString,
    driver_code: i32,
    is_out_of_memory: bool,
}

thread_local!(static LAST_ERROR: RefCell<LastError> = RefCell::default());

/// A panic under an allocator's lock has poisoned it, so later calls fail too.
#[inline]
pub fn unless_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}

/// Runs a call that can fail, and keeps the reason for `last_error`.
#[inline]
fn fallible<T>(device: Device, relief: Option<&ProcessRelief>, call: impl FnOnce() -> Result<T, Refusal>) -> Option<T> {
    match unless_panic(call) {
        Some(Ok(value)) => return Some(value),
        Some(Err(Refusal::Full(shortfall))) => set_out_of_memory(device, &shortfall, relief),
        Some(Err(Refusal::Fault(fault))) => {
            set_error(format!("elbowroom: on {device}, {fault}"), fault.driver_code().unwrap_or(0), false)
        }
        None => set_error(Poisoned.to_string(), 0, false),
    }
    None
}

/// A diagnosis that fails must not hide the error, and says nothing against the allocator's bookkeeping.
#[cold]
fn set_out_of_memory(device: Device, shortfall: &Shortfall, relief: Option<&ProcessRelief>) {
    let diagnosed =
        catch_unwind(AssertUnwindSafe(|| failure::message(device, shortfall, relief.and_then(ProcessRelief::moment))));
    set_error(diagnosed.unwrap_or_else(|_| elbowroom_report::out_of_memory(device, shortfall, None, None)), 0, true);
}

#[cold]
fn set_error(message: String, driver_code: i32, is_out_of_memory: bool) {
    let error = LastError { message: CString::new(message).unwrap_or_default(), driver_code, is_out_of_memory };
    let _ = LAST_ERROR.try_with(|last| last.replace(error));
}

fn with_allocator(index: i32, call: impl FnOnce(Locked) -> Result<(), Fault>) -> bool {
    let device = Device::at(index);
    fallible(device, None, || Ok(call(devices::open(device)?.allocator.lock())?)).is_some()
}

extern "C" fn allocate(index: i32, bytes: u64, stream: Stream) -> Address {
    let device = Device::at(index);
    let relief = ProcessRelief::new(device);
    let allocate = || {
        let managed = devices::open(device)?;
        let address = managed.allocator.allocate(bytes, stream, &relief)?;
        if watch::is_watching() {
            watch::allocated(managed, address);
        }
        Ok(address)
    };
    fallible(device, Some(&relief), allocate).unwrap_or(0)
}

extern "C" fn free(address: Address, index: &mut i32) -> u64 {
    let Some(managed) = devices::owner_of(address) else {
        meters::freed_elsewhere(address);
        return 0;
    };
    if let Device::Cuda(gpu) = managed.device {
        *index = gpu;
    }
    // After a panic the block is abandoned, and must not go to the stock allocator either.
    let free = || {
        if recorder::is_recording() { watch::free(managed, address) } else { managed.allocator.lock().free(address) }
    };
    unless_panic(|| free().unwrap_or(0)).unwrap_or(1)
}

extern "C" fn size_of(address: Address) -> u64 {
    unless_panic(|| devices::owner_of(address)?.allocator.lock().size_of(address)).flatten().unwrap_or(0)
}

extern "C" fn record_stream(address: Address, stream: Stream) -> bool {
    let Some(managed) = devices::owner_of(address) else { return false };
    // A pool's blocks may lie on lent pages, and are then the stock allocator's all the same.
    unless_panic(|| managed.allocator.lock().record_stream(address, stream)).unwrap_or(true)
}

extern "C" fn note_export(address: Address) {
    unless_panic(|| {
        devices::owner_of(address).map(|managed| managed.allocator.lock().expose(address, Exposure::Exported))
    });
}

extern "C" fn last_error(driver_code: &mut i32, out_of_memory: &mut bool) -> *const c_char {
    let read = |error: &RefCell<LastError>| {
        let error = error.borrow();
        (*driver_code, *out_of_memory) = (error.driver_code, error.is_out_of_memory);
        error.message.as_ptr()
    };
    LAST_ERROR.try_with(read).unwrap_or(c"elbowroom failed as a thread ended".as_ptr())
}

extern "C" fn is_open(index: i32) -> bool {
    devices::get(Device::at(index)).is_some()
}

extern "C" fn act(index: i32, action: Action) -> bool {
    with_allocator(index, |mut allocator| {
        match action {
            Action::EmptyCache => allocator.empty_cache()?,
            Action::ReleaseIdle => {
                // The shim has seen that the one open route to a pool, if any, is no capture.
                let is_routing = allocator.is_capturing();
                allocator.end_capture();
                let released = allocator.shrink(Tier::Device, u64::MAX);
                if is_routing {
                    allocator.begin_capture();
                }
                released?;
            }
            Action::ResetPeaks => allocator.counters_mut().reset_peaks(),
            Action::ResetTotals => allocator.counters_mut().reset_totals(),
            Action::BeginCapture => allocator.begin_capture(),
            Action::EndCapture => allocator.end_capture(),
        }
        drop(allocator);
        if matches!(action, Action::BeginCapture | Action::EndCapture) {
            seam::follow_captures();
        }
        Ok(())
    })
}

extern "C" fn stats(index: i32, stats: &mut Stats) -> bool {
    with_allocator(index, |allocator| {
        let counters = allocator.counters();
        *stats = Stats {
            classes: counters.classes,
            reserved: counters.reserved,
            segments: counters.segments,
            retries: counters.retries,
            failures: counters.failures,
            synchronizations: counters.synchronizations,
        };
        Ok(())
    })
}

extern "C" fn room(index: i32, room: &mut Room) -> bool {
    with_allocator(index, |mut allocator| {
        let (capacity, reserved) = (allocator.geometry().capacity, allocator.counters().reserved.current);
        let own = reserved - allocator.foreign().reserved;
        let for_foreign =
            allocator.limits().bound().map(Bound::bytes).map_or(NO_LIMIT, |limit| limit.saturating_sub(own));
        let (unreserved, cached) = (allocator.device_room()?, allocator.cached());
        let available = allocator.backend().available(Tier::Device)?;
        let may_spill = allocator.may_spill(0);
        // The policy's lock comes first.
        drop(allocator);
        let (free, total) = devices::within_budget(available, capacity, reserved);
        *room = Room { capacity, free, total, for_foreign, unreserved, cached, may_spill };
        Ok(())
    })
}

extern "C" fn segments(index: i32, visit: SegmentVisitor, context: *mut c_void) -> bool {
    with_allocator(index, |allocator| {
        for segment in allocator.segments() {
            visit(context, segment.address, segment.stream, segment.blocks.as_ptr(), segment.blocks.len());
        }
        Ok(())
    })
}

extern "C" fn set_cap(index: i32, bytes: u64) -> bool {
    with_allocator(index, |mut allocator| {
        let limits = Limits { cap: (bytes != NO_LIMIT).then_some(bytes), ..allocator.limits() };
        allocator.set_limits(limits)
    })
}

extern "C" fn set_foreign(index: i32, foreign: &Foreign, earlier_peaks: Option<&Peaks>) -> bool {
    with_allocator(index, |mut allocator| {
        allocator.set_foreign(*foreign);
        earlier_peaks.into_iter().for_each(|&peaks| allocator.counters_mut().inherit_peaks(peaks));
        if recorder::is_recording() {
            recorder::queues().follow(Device::at(index), &allocator);
        }
        drop(allocator);
        meters::sample(false);
        Ok(())
    })
}

extern "C" fn add_peer(index: i32, peer: i32) -> bool {
    with_allocator(index, |mut allocator| allocator.add_peer(peer).and_then(|()| sharing::add_peer(index, peer)))
}

extern "C" fn lend_spill_pages(index: i32, bytes: u64, stream: Stream) -> Address {
    let device = Device::at(index);
    let lend = || {
        let address = devices::open(device)?.allocator.lock().lend_spill_pages(bytes, stream)?;
        // The stock allocator's lock is held, and a look at the holders would need it.
        Ok(address.inspect(|_| pressure::note_spill(device, Place::Blind)))
    };
    fallible(device, None, lend).flatten().unwrap_or(0)
}

extern "C" fn take_back_spill_pages(address: Address) -> bool {
    let Some(managed) = devices::owner_of(address) else { return false };
    // If the device has failed, the pages stay lent until the process ends.
    unless_panic(|| managed.allocator.lock().take_back_spill_pages(address));
    true
}

extern "C" fn share(index: i32, address: Address, sharing: &mut Sharing) -> bool {
    let share = || {
        let handle;
        (handle, sharing.offset) = sharing::share(address)?;
        sharing.handle[..handle.len()].copy_from_slice(handle.as_bytes());
        Ok(())
    };
    fallible(Device::at(index), None, share).is_some()
}

/// # Safety
/// `handle` is a C string.
unsafe extern "C" fn open_shared(index: i32, handle: *const c_char) -> Address {
    // SAFETY: the caller's promise.
    let handle = unsafe { CStr::from_ptr(handle) }.to_string_lossy();
    fallible(Device::at(index), None, || Ok(sharing::open(index, &handle)?)).unwrap_or(0)
}

extern "C" fn close_shared(start: Address) {
    unless_panic(|| sharing::close(start));
}
