//! The few CUDA driver calls that the backend makes, loaded at run time.

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    ptr,
    sync::LazyLock,
};

use elbowroom_core::Fault;
use libloading::{Library, os::unix};

/// Any of the driver's opaque pointers, device addresses and memory handles: all are 64 bits wide.
pub type Handle = u64;
pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const OUT_OF_MEMORY: Status = 2;
pub const NEEDS_NEWER_DRIVER: Status = 36;
pub const NOT_READY: Status = 600;
pub const NOT_SUPPORTED: Status = 801;

pub const ATTRIBUTE_KERNEL_TIME_LIMIT: c_int = 17;
pub const ATTRIBUTE_INTEGRATED: c_int = 18;
pub const ATTRIBUTE_VIRTUAL_MEMORY: c_int = 102;
pub const ATTRIBUTE_DESCRIPTORS: c_int = 103;
pub const ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY: c_int = 110;
pub const ATTRIBUTE_RDMA: c_int = 116;
pub const ATTRIBUTE_HOST_NUMA_ID: c_int = 134;
pub const ATTRIBUTE_HOST_PAGES: c_int = 145;
pub const LOCATION_DEVICE: c_int = 1;
pub const LOCATION_HOST: c_int = 2;
pub const LOCATION_HOST_NUMA: c_int = 3;
pub const ALLOCATION_PINNED: c_int = 1;
pub const HANDLE_DESCRIPTOR: c_int = 1;
pub const ACCESS_READ_WRITE: c_int = 3;
pub const HOST_ALLOC_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const CAPTURE_MODE_RELAXED: c_int = 2;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    pub kind: c_int,
    pub id: c_int,
}

#[derive(Default)]
#[repr(C)]
pub struct AllocationProperties {
    pub kind: c_int,
    pub handle_kinds: c_int,
    pub location: Location,
    pub windows_metadata: Handle,
    pub compression: u8,
    pub rdma_capable: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: c_int,
}

macro_rules! driver_table {
    ($($name:ident($($argument:ty),*);)* [optional] $($optional:ident($($its_argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub $optional: Option<unsafe extern "C" fn($($its_argument),*) -> Status>,)*
            _library: Library,
        }

        impl Api {
            fn bind(library: Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: the signature is the one in cuda.h, and the table keeps the library loaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| stringify!($name))?,)*
                    // SAFETY: as above.
                    $($optional: unsafe { library.get(stringify!($optional)) }.ok().map(|function| *function),)*
                    _library: library,
                })
            }
        }
    };
}

driver_table! {
    cuInit(c_uint);
    cuGetErrorName(Status, *mut *const c_char);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemGetInfo_v2(*mut u64, *mut u64);
    cuMemGetAllocationGranularity(*mut u64, *const AllocationProperties, c_int);
    cuMemAddressReserve(*mut Handle, u64, u64, Handle, u64);
    cuMemAddressFree(Handle, u64);
    cuMemAlloc_v2(*mut Handle, u64);
    cuMemFree_v2(Handle);
    cuMemCreate(*mut Handle, u64, *const AllocationProperties, u64);
    cuMemRelease(Handle);
    cuMemExportToShareableHandle(*mut c_int, Handle, c_int, u64);
    cuMemImportFromShareableHandle(*mut Handle, Handle, c_int);
    cuMemMap(Handle, u64, u64, Handle, u64);
    cuMemUnmap(Handle, u64);
    cuMemSetAccess(Handle, u64, *const Access, usize);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuStreamCreate(*mut Handle, c_uint);
    cuMemcpyAsync(Handle, Handle, u64, Handle);
    cuStreamQuery(Handle);
    cuStreamIsCapturing(Handle, *mut c_int);
    [optional]
    cuCtxRecordEvent(Handle, Handle);
    cuEventElapsedTime(*mut f32, Handle, Handle);
    cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    cuMemHostAlloc(*mut Handle, u64, c_uint);
    cuMemFreeHost(Handle);
    cuCtxGetId(Handle, *mut u64);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
}

/// The name under which the stand-in for `libcuda.so.1` loads the NVIDIA driver.
pub const REAL_DRIVER: &str = "libelbowroom-nvidia.so";

/// The NVIDIA driver itself, even where the stand-in has its name.
pub fn open_driver() -> Option<Library> {
    // SAFETY: the driver's initialisers have no preconditions.
    unsafe {
        let real = unix::Library::open(Some(REAL_DRIVER), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        real.map(Library::from).or_else(|_| Library::new("libcuda.so.1")).ok()
    }
}

impl Api {
    pub fn get() -> Result<&'static Self, Fault> {
        static API: LazyLock<Result<Api, String>> = LazyLock::new(|| {
            let library = open_driver()
                .ok_or("the NVIDIA driver (libcuda.so.1) cannot be loaded. Install it, or use --device cpu")?;
            Api::bind(library).map_err(|name| {
                format!(
                    "the NVIDIA driver lacks {name}, so it does not support virtual memory. Update the driver, or run \
                     without elbowroom"
                )
            })
        });
        API.as_ref().map_err(|message| Fault::Failed(message.clone()))
    }

    pub fn check(&self, call: &str, status: Status) -> Result<(), Fault> {
        match status {
            SUCCESS => Ok(()),
            OUT_OF_MEMORY => Err(Fault::Exhausted),
            // WSL2 says this when Windows cannot make the memory resident.
            NOT_READY if ["cuMemCreate", "cuMemMap", "cuMemSetAccess"].contains(&call) => Err(Fault::Exhausted),
            _ => {
                let [name, meaning] = [self.cuGetErrorName, self.cuGetErrorString].map(|describe| {
                    let mut text = ptr::null();
                    // SAFETY: the driver writes null or a pointer to a static C string.
                    unsafe {
                        describe(status, &mut text);
                        if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
                    }
                });
                // A kernel's failure shows in whatever call comes next, so this has the words that torch would use.
                Err(Fault::Driver(status, format!("{call} failed with {name} ({status}; CUDA error: {meaning})")))
            }
        }
    }
}
