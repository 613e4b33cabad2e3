//! The system calls that change this process's mappings.
//!
//! Each function that takes an address requires that the range lies in a reservation made by `reserve`, and that no
//! Rust reference points into it.

use std::{
    ffi::{c_int, c_void},
    fs::File,
    io,
    ops::Range,
    os::fd::AsRawFd,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use elbowroom_core::{Address, Fault};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};

const READ_WRITE: c_int = PROT_READ | PROT_WRITE;

pub fn fault(call: &str, error: &io::Error) -> Fault {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::ENOSPC | libc::EDQUOT | libc::EFBIG) => Fault::Exhausted,
        _ => Fault::Failed(format!("{call} failed: {error}")),
    }
}

fn check(call: &str, succeeded: bool) -> Result<(), Fault> {
    if succeeded { Ok(()) } else { Err(fault(call, &io::Error::last_os_error())) }
}

unsafe fn map(
    at: Address,
    bytes: u64,
    protection: c_int,
    flags: c_int,
    (file, offset): (c_int, u64),
) -> Result<Address, Fault> {
    // SAFETY: the caller owns any range that `flags` replaces.
    let start = unsafe { libc::mmap(at as *mut c_void, bytes as usize, protection, flags, file, offset as i64) };
    check("mmap", start != libc::MAP_FAILED).map(|()| start as Address)
}

pub fn reserve(bytes: u64) -> Result<Address, Fault> {
    // SAFETY: with no fixed address, nothing is replaced.
    let reserved = unsafe { map(0, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, (-1, 0)) };
    // Only the size can be wrong, though Valgrind calls that an invalid argument.
    reserved.map_err(|_| Fault::Exhausted)
}

/// Whether limits on data, addresses and committed memory leave the process this much more.
pub fn can_commit(bytes: u64) -> bool {
    // SAFETY: with no fixed address nothing is replaced, and nothing has used what is unmapped.
    unsafe {
        let probe = map(0, bytes, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, (-1, 0));
        probe.map(|at| unreserve(at, bytes)).is_ok()
    }
}

pub unsafe fn unreserve(at: Address, bytes: u64) {
    // SAFETY: the module's requirement.
    unsafe { libc::munmap(at as *mut c_void, bytes as usize) };
}

/// Drops whatever is mapped, and keeps the addresses.
pub unsafe fn vacate(at: Address, bytes: u64) -> Result<(), Fault> {
    // SAFETY: the module's requirement.
    unsafe { map(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, (-1, 0)) }.map(drop)
}

pub unsafe fn map_file(at: Address, bytes: u64, file: &File, offset: u64, shared: bool) -> Result<(), Fault> {
    let sharing = if shared { MAP_SHARED } else { MAP_PRIVATE | MAP_NORESERVE };
    // SAFETY: the module's requirement.
    unsafe { map(at, bytes, READ_WRITE, sharing | MAP_FIXED, (file.as_raw_fd(), offset)) }.map(drop)
}

pub unsafe fn allow(at: Address, bytes: u64) -> Result<(), Fault> {
    // SAFETY: the module's requirement.
    check("mprotect", unsafe { libc::mprotect(at as *mut c_void, bytes as usize, READ_WRITE) } == 0)
}

/// A hint, which a kernel without huge pages refuses.
pub unsafe fn prefer_huge_pages(at: Address, bytes: u64) {
    // SAFETY: the module's requirement.
    unsafe { libc::madvise(at as *mut c_void, bytes as usize, libc::MADV_HUGEPAGE) };
}

fn frame_bytes() -> u64 {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Writes to each frame that the range overlaps, and changes nothing, even while other threads write there too.
pub unsafe fn rewrite_frames(range: Range<Address>) {
    let frame = frame_bytes();
    for at in (range.start / frame * frame..range.end).step_by(frame as usize) {
        // SAFETY: the module's requirement, and the frame is mapped for writing.
        let byte = unsafe { AtomicU8::from_ptr(at as *mut u8) };
        // The compiler would turn a plain `fetch_or(0)` into a load.
        byte.fetch_or(std::hint::black_box(0), Relaxed);
    }
}

/// Gives the kernel back the frames that lie wholly in the range, which then reads as zeros.
pub unsafe fn discard(at: Address, bytes: u64) {
    let frame = frame_bytes();
    let (start, end) = (at.next_multiple_of(frame), (at + bytes) / frame * frame);
    if start < end {
        // SAFETY: the module's requirement.
        unsafe { libc::madvise(start as *mut c_void, (end - start) as usize, libc::MADV_DONTNEED) };
    }
}

#[derive(PartialEq, Eq)]
pub enum Move {
    Done,
    Refused,
    /// Refused for want of memory, with nothing left mapped at the target.
    LostTarget,
}

unsafe fn remap(from: Address, to: Address, bytes: u64, flags: c_int) -> bool {
    let (bytes, flags) = (bytes as usize, flags | libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    // SAFETY: the module's requirement, for both ranges.
    unsafe { libc::mremap(from as *mut c_void, bytes, bytes, flags, to as *mut c_void) != libc::MAP_FAILED }
}

/// Moves a page's private frames and leaves `from` mapped but empty. Refused before Linux 5.7.
pub unsafe fn move_frames(from: Address, to: Address, bytes: u64) -> Move {
    // SAFETY: the module's requirement, for both ranges.
    if unsafe { remap(from, to, bytes, libc::MREMAP_DONTUNMAP) } {
        return Move::Done;
    }
    // A call that fails late has already unmapped `to`. This fills that gap, and otherwise does nothing.
    // SAFETY: it replaces no mapping.
    match unsafe { map(to, bytes, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE, (-1, 0)) } {
        // SAFETY: kernels before 4.17 ignore the flag and have just mapped this elsewhere.
        Ok(elsewhere) if elsewhere != to => unsafe { unreserve(elsewhere, bytes) },
        Err(Fault::Exhausted) => return Move::LostTarget,
        _ => {}
    }
    Move::Refused
}

/// Moves the mapping itself, which takes no more memory. `from` must be vacated at once.
pub unsafe fn move_mapping(from: Address, to: Address, bytes: u64) {
    // SAFETY: the module's requirement, for both ranges.
    unsafe { remap(from, to, bytes, 0) };
}
