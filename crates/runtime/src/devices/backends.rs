//! Opens the memory under a device.

use elbowroom_backend::{Cuda, Host, cuda_devices};
use elbowroom_core::{Backend, Device, Fault, Tier};
use elbowroom_system::fair_share;

pub struct OpenedBackend {
    pub backend: Box<dyn Backend>,
    /// The limit that `--spill auto` stands for.
    pub auto_spill: u64,
    /// That of a real GPU, under which its use is published for `elbowroom status`.
    pub uuid: Option<u128>,
}

pub fn open_real_backend(device: Device) -> Result<OpenedBackend, Fault> {
    let Device::Cuda(index) = device else {
        let mut host = Host::default();
        let auto_spill = fair_share(host.available(Tier::Spill)?, 1);
        return Ok(OpenedBackend { backend: Box::new(host), auto_spill, uuid: None });
    };
    let mut cuda = Cuda::open(index)?;
    if std::env::var_os("ELBOWROOM_TEST_OLD_DRIVER").is_some() {
        cuda.do_without_record_all();
    }
    let uuid = cuda_devices().into_iter().flatten().nth(index as usize).map(|gpu| gpu.uuid);
    Ok(OpenedBackend { auto_spill: cuda.auto_spill_limit(), backend: Box::new(cuda), uuid })
}
