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
use elbowroom_core::{Address, Fault, Locked, Page, Share};

use crate::devices;

/// It starts with a byte that the stock allocator takes for a later version of its own handles, and so refuses.
const PREFIX: &str = "elbowroom-share-1";

/// The process that has mapped what it received. A forked child can neither use CUDA nor count on the lock below.
static RECEIVER: AtomicU32 = AtomicU32::new(0);
static RECEIVED: Mutex<Received> = Mutex::new(Received { imports: BTreeMap::new(), peers: BTreeMap::new() });

struct Received {
    imports: BTreeMap<Address, Import>,
    /// For each device, those that may reach its memory.
    peers: BTreeMap<i32, Vec<i32>>,
}

fn received() -> MutexGuard<'static, Received> {
    RECEIVED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn allocator_of(address: Address) -> Result<Locked<'static>, Fault> {
    let managed = devices::owner_of(address).ok_or_else(|| Fault::Failed("the memory is not elbowroom's".into()))?;
    Ok(managed.allocator.lock())
}

struct OwnBlocks;

impl SharedBlocks for OwnBlocks {
    fn pages(&self, share: Share) -> Result<Vec<Page>, Fault> {
        allocator_of(share.address)?.shared_pages(share)
    }

    fn export(&self, share: Share, page: Page) -> Result<OwnedFd, Fault> {
        allocator_of(share.address)?.export(share, page)
    }
}

fn failure(what: &str, cause: impl ToString) -> Fault {
    Fault::Failed(format!("the tensor cannot be {what} another process: {}", cause.to_string()))
}

/// The block's handle, and its offset from what `open` returns.
pub fn share(address: Address) -> Result<(String, u64), Fault> {
    static SOCKET: OnceLock<Result<String, String>> = OnceLock::new();
    let socket = SOCKET.get_or_init(|| {
        // Containers may share the socket namespace and repeat a process number.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("elbowroom-{}-{now}", std::process::id());
        serve_blocks(&name, &OwnBlocks).map(|()| name).map_err(|error| format!("{error}. Send tensor.cpu()"))
    });
    let socket = socket.as_ref().map_err(|cause| failure("sent to", cause))?;
    let shared = allocator_of(address)?.share(address);
    let (Share { address, serial }, offset) = shared.ok_or_else(|| failure("sent to", "it has been freed"))?;
    Ok((format!("{PREFIX} {socket} {address:020} {serial}"), offset))
}

pub fn open(device: i32, handle: &str) -> Result<Address, Fault> {
    let parse = || {
        let [PREFIX, socket, address, serial] = handle.split(' ').collect::<Vec<_>>()[..] else { return None };
        Some((socket, Share { address: address.parse().ok()?, serial: serial.parse().ok()? }))
    };
    let open = || {
        let (socket, share) = parse().ok_or("another version of elbowroom sent it. Use the same in both")?;
        let arrival = IncomingBlock::request(socket, share).map_err(|error| error.to_string())?;
        let peers = received().peers.get(&device).cloned().unwrap_or_default();
        Import::open(device, &peers, arrival).map_err(|fault| fault.to_string())
    };
    let import = open().map_err(|cause| failure("received from", cause))?;
    let start = import.start();
    RECEIVER.store(std::process::id(), Ordering::Relaxed);
    received().imports.insert(start, import);
    Ok(start)
}

pub fn close(start: Address) {
    if RECEIVER.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    let import = received().imports.remove(&start);
    // It waits for the device, so the lock is let go first.
    drop(import);
}

pub fn add_peer(device: i32, peer: i32) -> Result<(), Fault> {
    let mut received = received();
    received.peers.entry(device).or_default().push(peer);
    received
        .imports
        .values_mut()
        .filter(|import| import.ordinal() == device)
        .try_for_each(|import| import.admit(&[peer]))
}
