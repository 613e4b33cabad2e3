//! Warnings from inside an allocation, or from a native thread.

use std::{fs::File, io::Write, mem::ManuallyDrop, os::fd::FromRawFd};

/// Takes no lock: Python's stream needs the GIL, and a forked child could inherit Rust's while it is held.
pub fn write_to_stderr(text: &str) {
    // SAFETY: the descriptor is only written to, and never closed.
    let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    let _ = stderr.write_all(text.as_bytes());
}
