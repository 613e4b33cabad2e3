//! Ways to write and read a block's contents on each backend.

use std::{ops::Range, sync::LazyLock};

use elbowroom_backend::{Cuda, Host, Simulated};
use elbowroom_core::{Address, Backend, GIB, Stream};
use libloading::Library;

pub trait Rig: Default + Sync {
    fn backend(&self) -> Box<dyn Backend>;

    fn new_stream(&self) -> Stream;

    /// Queues the writing of `pattern` over a range.
    fn fill(&self, stream: Stream, range: Range<Address>, pattern: u8);

    /// Waits for `stream`, then checks the whole range.
    fn holds(&self, stream: Stream, range: Range<Address>, pattern: u8) -> bool;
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
}

#[derive(Default)]
pub struct CudaRig;

/// Calls a driver function whose arguments are all integers or pointers, with the primary context current.
fn cuda(name: &str, [a, b, c, d]: [u64; 4]) {
    // SAFETY: the driver's initialisers have no preconditions.
    static DRIVER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    let call = |name: &str, a: u64, b: u64, c: u64, d: u64| {
        // SAFETY: such arguments travel in registers, and a function ignores those that it does not take.
        let status =
            unsafe { DRIVER.get::<unsafe extern "C" fn(u64, u64, u64, u64) -> i32>(name).unwrap()(a, b, c, d) };
        assert_eq!(status, 0, "{name}");
    };
    let mut context = 0u64;
    call("cuDevicePrimaryCtxRetain", &raw mut context as u64, 0, 0, 0);
    call("cuCtxSetCurrent", context, 0, 0, 0);
    call(name, a, b, c, d);
}

impl Rig for CudaRig {
    fn backend(&self) -> Box<dyn Backend> {
        Box::new(Cuda::open(0).unwrap())
    }

    fn new_stream(&self) -> Stream {
        let mut handle = 0u64;
        cuda("cuStreamCreate", [&raw mut handle as u64, 1, 0, 0]);
        Stream::new(handle)
    }

    fn fill(&self, stream: Stream, range: Range<Address>, pattern: u8) {
        cuda("cuMemsetD8Async", [range.start, pattern.into(), range.end - range.start, stream.handle]);
    }

    fn holds(&self, stream: Stream, range: Range<Address>, pattern: u8) -> bool {
        let mut copy = vec![0u8; (range.end - range.start) as usize];
        cuda("cuMemcpyAsync", [copy.as_mut_ptr() as u64, range.start, copy.len() as u64, stream.handle]);
        cuda("cuStreamSynchronize", [stream.handle, 0, 0, 0]);
        is_all(&copy, pattern)
    }
}
