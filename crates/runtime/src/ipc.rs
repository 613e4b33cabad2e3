//! CUDA tensors sent between processes. Torch carries a handle across and counts the users; the pages follow from here.

use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
    time::SystemTime,
};

use elbowroom_backend::{Import, IncomingBlock, SharedBlocks, serve_blocks};
use elbowroom_core::{Address, Fault, Page, Share};

use crate::devices::{DeviceGuard, DeviceRegistry};

/// It starts with a byte that the stock allocator takes for a later version of its own handles, and so refuses.
const PREFIX: &str = "elbowroom-share-1";

#[derive(Default)]
pub struct Ipc {
    /// The name of the socket at which other processes ask for our pages.
    socket: OnceLock<Result<String, String>>,
    /// The process that has mapped what it received. A forked child can neither use CUDA nor count on the lock below.
    receiver: AtomicU32,
    received: Mutex<Received>,
}

#[derive(Default)]
struct Received {
    imports: BTreeMap<Address, Import>,
    /// For each device, those that may reach its memory.
    peers: BTreeMap<i32, Vec<i32>>,
}

impl Ipc {
    /// The block's handle, and its offset from what `receive` returns.
    pub fn share(&self, devices: &'static DeviceRegistry, address: Address) -> Result<(String, u64), Fault> {
        let socket = self.socket.get_or_init(|| {
            // Containers may share the socket namespace and repeat a process number.
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
            let name = format!("elbowroom-{}-{now}", std::process::id());
            serve_blocks(&name, devices).map(|()| name).map_err(|error| format!("{error}. Send tensor.cpu()"))
        });
        let socket = socket.as_ref().map_err(|cause| failure("sent to", cause))?;
        let shared = manager_of(devices, address)?.share(address);
        let (Share { address, serial }, offset) = shared.ok_or_else(|| failure("sent to", "it has been freed"))?;
        Ok((format!("{PREFIX} {socket} {address:020} {serial}"), offset))
    }

    /// Maps the pages that another process's handle names.
    pub fn receive(&self, gpu: i32, handle: &str) -> Result<Address, Fault> {
        let parse = || {
            let [PREFIX, socket, address, serial] = handle.split(' ').collect::<Vec<_>>()[..] else { return None };
            Some((socket, Share { address: address.parse().ok()?, serial: serial.parse().ok()? }))
        };
        let open = || {
            let (socket, share) = parse().ok_or("another version of elbowroom sent it. Use the same in both")?;
            let block = IncomingBlock::request(socket, share).map_err(|error| error.to_string())?;
            let peers = self.received().peers.get(&gpu).cloned().unwrap_or_default();
            Import::open(gpu, &peers, block).map_err(|fault| fault.to_string())
        };
        let import = open().map_err(|cause| failure("received from", cause))?;
        let start = import.start();
        self.receiver.store(std::process::id(), Ordering::Relaxed);
        self.received().imports.insert(start, import);
        Ok(start)
    }

    /// Undoes `receive`.
    pub fn close(&self, start: Address) {
        if self.receiver.load(Ordering::Relaxed) == std::process::id() {
            let import = self.received().imports.remove(&start);
            // It waits for the device, so the lock is released first.
            drop(import);
        }
    }

    /// Lets another GPU reach what this one has received, now and later.
    pub fn add_peer(&self, gpu: i32, peer: i32) -> Result<(), Fault> {
        let mut received = self.received();
        received.peers.entry(gpu).or_default().push(peer);
        received.imports.values_mut().filter(|import| import.ordinal() == gpu).try_for_each(|each| each.admit(&[peer]))
    }

    fn received(&self) -> MutexGuard<'_, Received> {
        self.received.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SharedBlocks for DeviceRegistry {
    fn pages(&self, share: Share) -> Result<Vec<Page>, Fault> {
        manager_of(self, share.address)?.shared_pages(share)
    }

    fn export(&self, share: Share, page: Page) -> Result<OwnedFd, Fault> {
        manager_of(self, share.address)?.export(share, page)
    }
}

fn manager_of(devices: &DeviceRegistry, address: Address) -> Result<DeviceGuard<'_>, Fault> {
    Ok(devices.owner_of(address).ok_or_else(|| Fault::Failed("the memory is not elbowroom's".into()))?.lock())
}

fn failure(what: &str, cause: impl ToString) -> Fault {
    Fault::Failed(format!("the tensor cannot be {what} another process: {}", cause.to_string()))
}
