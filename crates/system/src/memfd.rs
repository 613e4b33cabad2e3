//! A small file in memory that a thread keeps up to date, for other processes to read through `/proc/PID/fd`.
//!
//! The kernel lets only the same user follow that link, and frees the file however the process ends. Its 64-bit words
//! are written through a mapping, so a program that closes the descriptor and reuses its number is not harmed.

use std::{
    fs::File,
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, IntoRawFd},
        unix::fs::MetadataExt,
    },
    ptr, slice,
    sync::{
        Once,
        atomic::{AtomicI32, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use rustix::{
    fs::{MemfdFlags, Mode, SealFlags, fchmod, fcntl_add_seals, memfd_create},
    process::{Resource, getrlimit},
};

static DESCRIPTOR: AtomicI32 = AtomicI32::new(-1);
/// The file's device and inode, by which a child knows that the descriptor is still this file's.
static IDENTITY: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// A process has one, until it ends. A forked child inherits none of it.
pub struct MappedMemfd(&'static [AtomicU64]);

impl MappedMemfd {
    pub fn new(name: &str, words: usize) -> io::Result<Self> {
        let bytes = words * size_of::<u64>();
        // Growing a file past this limit raises SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let created = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // It must not stand in for a closed stdout.
        let file = File::from(rustix::io::fcntl_dupfd_cloexec(created, 3)?);
        file.set_len(bytes as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let _ = fchmod(&file, Mode::RUSR);
        let metadata = file.metadata()?;
        // SAFETY: the mapping is new, aligned and never unmapped, and the seals keep the file under all of it. A
        // forked child lacks it, but also lacks the one thread that uses it.
        let words = unsafe {
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let start = libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            libc::madvise(start, bytes, libc::MADV_DONTFORK);
            slice::from_raw_parts(start.cast(), words)
        };
        IDENTITY[0].store(metadata.dev(), Relaxed);
        IDENTITY[1].store(metadata.ino(), Relaxed);
        DESCRIPTOR.store(file.into_raw_fd(), Relaxed);
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler lives as long as the process, and makes only calls that are safe after fork.
        REGISTERED.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(close_in_child));
        });
        Ok(Self(words))
    }

    /// Starts a thread that writes what `compose` gives, once each `period`. A reader may see it half written.
    pub fn keep_updated(
        self,
        period: Duration,
        mut compose: impl FnMut() -> Vec<u64> + Send + 'static,
    ) -> io::Result<()> {
        let update = move || {
            loop {
                self.0.iter().zip(compose()).for_each(|(slot, word)| slot.store(word, Relaxed));
                thread::sleep(period);
            }
        };
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is filled before it is read. The thread inherits the full mask, so it never takes a signal
        // that the program is waiting for.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let spawned = thread::Builder::new().name("elbowroom post".into()).spawn(update);
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            spawned.map(drop)
        }
    }
}

extern "C" fn close_in_child() {
    let (descriptor, mut status) = (DESCRIPTOR.swap(-1, Relaxed), MaybeUninit::<libc::stat>::uninit());
    // SAFETY: `status` is read only once fstat has filled it, and the descriptor is closed only if it is ours.
    unsafe {
        if descriptor >= 0 && libc::fstat(descriptor, status.as_mut_ptr()) == 0 {
            let status = status.assume_init();
            if [status.st_dev, status.st_ino] == IDENTITY.each_ref().map(|part| part.load(Relaxed)) {
                libc::close(descriptor);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_open_in_a_child(descriptor: i32) -> bool {
        let mut status = 0;
        // SAFETY: the child makes only calls that are safe after fork.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::_exit(i32::from(libc::fcntl(descriptor, libc::F_GETFD) >= 0));
            }
            libc::waitpid(child, &mut status, 0);
        }
        libc::WEXITSTATUS(status) == 1
    }

    #[test]
    fn a_child_loses_the_memfd_and_a_file_that_takes_its_number_is_left_alone() {
        MappedMemfd::new("test", 1).unwrap().keep_updated(Duration::from_millis(1), || vec![7]).unwrap();
        let descriptor = DESCRIPTOR.load(Relaxed);
        assert!(!is_open_in_a_child(descriptor));

        let file = tempfile::tempfile().unwrap();
        // SAFETY: nothing else uses the descriptor that is replaced.
        unsafe { libc::dup2(file.as_raw_fd(), descriptor) };
        thread::sleep(Duration::from_millis(20));
        assert!(is_open_in_a_child(descriptor));
        assert_eq!(file.metadata().unwrap().len(), 0);
    }
}
