//! Spill pages for the CPU: parts of an unlinked file on a real disk.

use std::{
    collections::{BTreeMap, HashMap},
    env,
    fs::File,
    path::PathBuf,
    sync::Arc,
};

use elbowroom_core::{Address, Fault, GIB};
use rustix::{
    fs::{FallocateFlags, fallocate, statfs, statvfs},
    io::retry_on_intr,
};

use super::syscalls;

/// tmpfs and ramfs, whose files are memory.
const MEMORY_FILESYSTEMS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
/// Left free, for checkpoints and logs.
const DISK_HEADROOM: u64 = GIB;

/// The first of the usual temporary directories that is on a disk and takes a file.
pub fn directory_on_disk() -> Option<PathBuf> {
    let home = env::var_os("HOME").map(PathBuf::from);
    let candidates = [Some(env::temp_dir()), Some("/var/tmp".into()), home, env::current_dir().ok()];
    candidates.into_iter().flatten().find(|directory| {
        let on_disk = statfs(directory).is_ok_and(|stats| !MEMORY_FILESYSTEMS.contains(&(stats.f_type as u32)));
        on_disk && tempfile::tempfile_in(directory).is_ok()
    })
}

struct Slot {
    file: Arc<File>,
    offset: u64,
    bytes: u64,
}

/// The file that new pages come from.
struct Current {
    file: Arc<File>,
    length: u64,
    /// The offsets of destroyed pages, by size.
    gaps: HashMap<u64, Vec<u64>>,
}

#[derive(Default)]
pub struct SpillFile {
    directory: Option<PathBuf>,
    current: Option<Current>,
    /// By handle. A slot in an earlier file is frozen.
    slots: HashMap<u64, Slot>,
    frozen: usize,
    last_handle: u64,
    /// The mappings through which writes reach a file, with their handles.
    shared: BTreeMap<Address, u64>,
}

impl SpillFile {
    pub fn available(&mut self) -> u64 {
        let stats = self.directory().and_then(|directory| statvfs(directory).ok());
        stats.map_or(0, |stats| (stats.f_bavail * stats.f_frsize).saturating_sub(DISK_HEADROOM))
    }

    /// Allocates the disk blocks now, since a write to a hole on a full disk would kill the process.
    pub fn create(&mut self, bytes: u64) -> Result<u64, Fault> {
        let current = match self.current.take() {
            Some(current) => current,
            None => {
                let file = tempfile::tempfile_in(self.directory().ok_or(Fault::Exhausted)?);
                let file = Arc::new(file.map_err(|error| syscalls::fault("making the spill file", &error))?);
                Current { file, length: 0, gaps: HashMap::new() }
            }
        };
        let current = self.current.insert(current);
        let gaps = current.gaps.entry(bytes).or_default();
        let offset = gaps.last().copied().unwrap_or(current.length);
        retry_on_intr(|| fallocate(&current.file, FallocateFlags::empty(), offset, bytes))
            .map_err(|_| Fault::Exhausted)?;
        gaps.pop();
        current.length = current.length.max(offset + bytes);
        self.last_handle += 1;
        self.slots.insert(self.last_handle, Slot { file: current.file.clone(), offset, bytes });
        Ok(self.last_handle)
    }

    pub fn destroy(&mut self, handle: u64) {
        let Some(slot) = self.slots.remove(&handle) else { return };
        if let Some(current) = self.current.as_mut().filter(|current| Arc::ptr_eq(&current.file, &slot.file)) {
            // A filesystem that cannot punch holes keeps the blocks for the next page. Private copies outlive the hole.
            let _ =
                fallocate(&slot.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, slot.offset, slot.bytes);
            current.gaps.entry(slot.bytes).or_default().push(slot.offset);
        } else {
            self.frozen -= 1;
        }
    }

    /// # Safety
    /// As for the functions in `syscalls`, until `forget_mapping`.
    pub unsafe fn map(&mut self, at: Address, handle: u64) -> Result<(), Fault> {
        let (slot, is_shared) = (&self.slots[&handle], !self.is_frozen(handle));
        // SAFETY: passed on to the caller.
        unsafe { syscalls::map_file(at, slot.bytes, &slot.file, slot.offset, is_shared) }?;
        if is_shared {
            self.shared.insert(at, handle);
        }
        Ok(())
    }

    pub fn forget_mapping(&mut self, at: Address) {
        self.shared.remove(&at);
    }

    /// Turns every mapping into a private one of a file that is never written again, so that parent and child each
    /// keep their own writes. A private mapping in the child alone would still show the parent's.
    pub fn freeze(&mut self) -> Result<(), Fault> {
        self.current = None;
        self.frozen = self.slots.len();
        // What is refused stays listed, for the next fork to try again.
        while let Some(&at) = self.shared.keys().next() {
            // SAFETY: it is one of this file's mappings.
            unsafe { self.make_private(at) }?;
        }
        Ok(())
    }

    /// Keeps later writes at `at` from reaching the file. The contents do not change.
    ///
    /// # Safety
    /// As for the functions in `syscalls`.
    pub unsafe fn make_private(&mut self, at: Address) -> Result<(), Fault> {
        let Some(slot) = self.shared.get(&at).map(|handle| &self.slots[handle]) else { return Ok(()) };
        // SAFETY: this address already maps the same contents.
        let map = |is_shared| unsafe { syscalls::map_file(at, slot.bytes, &slot.file, slot.offset, is_shared) };
        // Private pages count against limits on memory. Before Linux 6.12, a refusal may leave the address unmapped.
        map(false).or_else(|fault| map(true).and(Err(fault)))?;
        self.shared.remove(&at);
        Ok(())
    }

    pub fn has_frozen(&self) -> bool {
        self.frozen > 0
    }

    pub fn is_frozen(&self, handle: u64) -> bool {
        self.current.as_ref().is_none_or(|current| !Arc::ptr_eq(&current.file, &self.slots[&handle].file))
    }

    fn directory(&mut self) -> Option<&PathBuf> {
        if self.directory.is_none() {
            self.directory = directory_on_disk();
        }
        self.directory.as_ref()
    }
}
