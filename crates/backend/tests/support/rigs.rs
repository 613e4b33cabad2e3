//! Ways to write and read a block's contents on each backend.

use std::{
    ops::Range,
    sync::{LazyLock, Mutex},
};

use elbowroom_backend::{Cuda, Host, Simulated};
use elbowroom_core::{Address, Backend, GIB, MIB, Stream};
use libloading::Library;

const LOST: &str = "a block lost its contents";

pub trait Rig: Default + Sync {
    fn backend(&self) -> Box<dyn Backend>;

    fn new_stream(&self) -> Stream;

    /// Queues the writing of `pattern` over a range.
    fn fill(&self, stream: Stream, range: Range<Address>, pattern: u8);

    /// Waits for `stream`, then checks the whole range.
    fn holds(&self, stream: Stream, range: Range<Address>, pattern: u8) -> bool;

    /// Queues a check of the whole range. If that fails, this or a later call panics.
    fn expect(&self, stream: Stream, range: Range<Address>, pattern: u8) {
        assert!(self.holds(stream, range, pattern), "{LOST}");
    }

    /// Completes the queued checks.
    fn settle(&self) {}
}

#[derive(Default)]
pub struct HostRig;

impl Rig for HostRig {
    fn backend(&self) -> Box<dyn Backend> {
        Box::new(Host::default())
    }

    fn new_stream(&self) -> Stream {
        Stream::new(fastrand::u64(..))
    }

    fn fill(&self, _: Stream, range: Range<Address>, pattern: u8) {
        // SAFETY: the test owns this block.
        unsafe { std::ptr::write_bytes(range.start as *mut u8, pattern, (range.end - range.start) as usize) }
    }

    fn holds(&self, _: Stream, range: Range<Address>, pattern: u8) -> bool {
        // SAFETY: the test owns this block.
        is_all(
            unsafe { std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize) },
            pattern,
        )
    }
}

fn is_all(bytes: &[u8], pattern: u8) -> bool {
    bytes[0] == pattern && bytes[1..] == bytes[..bytes.len() - 1]
}

pub struct SimulatedRig(Simulated);

impl Default for SimulatedRig {
    fn default() -> Self {
        Self(Simulated::new(8 * GIB))
    }
}

impl Rig for SimulatedRig {
    fn backend(&self) -> Box<dyn Backend> {
        Box::new(self.0.clone())
    }

    fn new_stream(&self) -> Stream {
        Stream::new(fastrand::u64(..))
    }

    fn fill(&self, stream: Stream, range: Range<Address>, pattern: u8) {
        self.0.device().write(stream, range, pattern.into());
    }

    fn holds(&self, stream: Stream, range: Range<Address>, pattern: u8) -> bool {
        let mut device = self.0.device();
        let holds = device.holds(stream, range, pattern.into());
        device.drain(stream);
        holds
    }

    fn expect(&self, stream: Stream, range: Range<Address>, pattern: u8) {
        let mut device = self.0.device();
        assert!(device.holds(stream, range, pattern.into()), "{LOST}");
        // Streams are usually busy, and sometimes catch up.
        if fastrand::u32(..16) == 0 {
            device.drain(stream);
        }
    }
}

/// Arguments that are integers or pointers travel in registers, and a function ignores those that it does not take.
type Function = unsafe extern "C" fn(u64, u64, u64, u64) -> i32;

fn function(name: &str) -> Function {
    // SAFETY: the driver's initialisers have no preconditions.
    static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    // SAFETY: the library stays loaded, and only functions with such arguments are asked for.
    *unsafe { DRIVER.get(name) }.unwrap()
}

fn call(function: Function, arguments: &[u64]) -> i32 {
    let [a, b, c, d] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: the callers pass what cuda.h asks for.
    unsafe { function(a, b, c, d) }
}

thread_local!(static CONTEXT: u64 = {
    let mut context = 0u64;
    assert_eq!(call(function("cuDevicePrimaryCtxRetain"), &[&raw mut context as u64, 0]), 0);
    assert_eq!(call(function("cuCtxSetCurrent"), &[context]), 0);
    context
});

/// Calls a driver function with the primary context current.
macro_rules! cuda {
    ($name:ident($($argument:expr),*)) => {{
        static FUNCTION: LazyLock<Function> = LazyLock::new(|| function(stringify!($name)));
        assert_eq!(CONTEXT.with(|_| call(*FUNCTION, &[$($argument),*])), 0, stringify!($name));
    }};
}

#[derive(Default)]
pub struct CudaRigOf<const HAS_RECORD_ALL: bool>(Mutex<Inbox>);

pub type CudaRig = CudaRigOf<true>;
/// As with a driver from before CUDA 12.5.
pub type OldCudaRig = CudaRigOf<false>;

/// Pinned memory that blocks are copied to, so that reading one does not wait for its stream.
#[derive(Default)]
struct Inbox {
    start: Address,
    /// The offsets of each queued copy, and its pattern.
    copies: Vec<(Range<u64>, u8)>,
}

impl Inbox {
    const BYTES: u64 = 64 * MIB;
    const MOST_COPIES: usize = 4096;

    fn check(&mut self) {
        cuda!(cuCtxSynchronize());
        for (range, pattern) in self.copies.drain(..) {
            HostRig.expect(Stream::default(), self.start + range.start..self.start + range.end, pattern);
        }
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        if self.start != 0 && !std::thread::panicking() {
            self.check();
            cuda!(cuMemFreeHost(self.start));
        }
    }
}

impl<const HAS_RECORD_ALL: bool> Rig for CudaRigOf<HAS_RECORD_ALL> {
    fn backend(&self) -> Box<dyn Backend> {
        let mut cuda = Cuda::open(0).unwrap();
        if !HAS_RECORD_ALL {
            cuda.do_without_record_all();
        }
        Box::new(cuda)
    }

    fn new_stream(&self) -> Stream {
        let mut handle = 0u64;
        cuda!(cuStreamCreate(&raw mut handle as u64, 1));
        Stream::new(handle)
    }

    fn fill(&self, stream: Stream, range: Range<Address>, pattern: u8) {
        cuda!(cuMemsetD8Async(range.start, pattern.into(), range.end - range.start, stream.handle));
    }

    fn holds(&self, stream: Stream, range: Range<Address>, pattern: u8) -> bool {
        let mut copy = vec![0u8; (range.end - range.start) as usize];
        cuda!(cuMemcpyAsync(copy.as_mut_ptr() as u64, range.start, copy.len() as u64, stream.handle));
        cuda!(cuStreamSynchronize(stream.handle));
        is_all(&copy, pattern)
    }

    fn expect(&self, stream: Stream, range: Range<Address>, pattern: u8) {
        let (mut inbox, bytes) = (self.0.lock().unwrap(), range.end - range.start);
        if inbox.start == 0 {
            cuda!(cuMemHostAlloc(&raw mut inbox.start as u64, Inbox::BYTES, 0));
        }
        let mut offset = inbox.copies.last().map_or(0, |copy| copy.0.end.next_multiple_of(512));
        if offset + bytes > Inbox::BYTES || inbox.copies.len() == Inbox::MOST_COPIES {
            inbox.check();
            offset = 0;
        }
        cuda!(cuMemcpyAsync(inbox.start + offset, range.start, bytes, stream.handle));
        inbox.copies.push((offset..offset + bytes, pattern));
    }

    fn settle(&self) {
        self.0.lock().unwrap().check();
    }
}
