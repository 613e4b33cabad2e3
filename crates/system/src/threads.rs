//! This process's threads: which there are, whether they are asleep, and how long they have run.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use procfs::{FromRead, process::Stat};

/// The kernel's number for a thread.
pub type ThreadId = i32;

#[derive(Clone, Debug)]
pub struct ThreadState {
    /// At most 15 bytes of it.
    pub name: String,
    /// False if it is running, or waits only for a processor or for the disk.
    pub is_asleep: bool,
}

pub fn current_thread() -> ThreadId {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// Every thread but the caller, or `None` if they cannot be listed.
pub fn other_threads() -> Option<Vec<ThreadId>> {
    // `procfs`'s own list silently skips a thread that it cannot open, as when the process is short of descriptors.
    let names = fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.file_name());
    let own = current_thread();
    Some(names.filter_map(|name| name.to_str()?.parse().ok()).filter(|&thread| thread != own).collect())
}

/// `None` if the thread has ended.
pub fn thread_state(thread: ThreadId) -> Option<ThreadState> {
    let stat = Stat::from_file(format!("/proc/self/task/{thread}/stat")).ok()?;
    Some(ThreadState { name: stat.comm, is_asleep: !matches!(stat.state, 'R' | 'D') })
}

/// The processor time that the thread has used, or `None` if it has ended. `/proc` has it only to 10 ms.
pub fn thread_cpu_time(thread: ThreadId) -> Option<Duration> {
    /// Linux names a thread's clock by the thread's number and these bits, as `pthread_getcpuclockid` does.
    const THREAD_SCHEDULER_CLOCK: i32 = 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    let status = unsafe { libc::clock_gettime(!thread << 3 | THREAD_SCHEDULER_CLOCK, &mut time) };
    (status == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The words in up to `bytes` of a sleeping thread's stack, innermost first. Among them are the addresses that its
/// calls will return to. `None` if the thread is running, or the kernel does not say where its stack is.
pub fn innermost_stack(thread: ThreadId, bytes: usize) -> Option<Vec<u64>> {
    // The line ends with the stack pointer and the program counter.
    let call = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
    let pointer = u64::from_str_radix(call.split_whitespace().nth_back(1)?.strip_prefix("0x")?, 16).ok()?;
    let mut stack = vec![0; bytes];
    let length = fs::File::open("/proc/self/mem").ok()?.read_at(&mut stack, pointer).ok()?;
    Some(stack[..length].as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread};

    use super::*;

    fn soon(holds: impl Fn() -> bool) -> bool {
        (0..1000).any(|_| {
            thread::sleep(Duration::from_millis(10));
            holds()
        })
    }

    #[test]
    fn a_thread_is_seen_running_then_asleep_then_ended() {
        let ((send_id, id), (wake, woken)) = (mpsc::channel(), mpsc::channel::<()>());
        let wait = move || {
            assert!(!thread_state(current_thread()).unwrap().is_asleep);
            send_id.send(current_thread()).unwrap();
            woken.recv().unwrap_err();
        };
        let waiter = thread::Builder::new().name("a) R (b".into()).spawn(wait).unwrap();
        let (id, others) = (id.recv().unwrap(), other_threads().unwrap());
        assert!(others.contains(&id) && !others.contains(&current_thread()));
        assert_eq!(thread_state(id).unwrap().name, "a) R (b");

        assert!(soon(|| thread_state(id).unwrap().is_asleep));
        let times = || [id, current_thread()].map(|thread| thread_cpu_time(thread).unwrap());
        assert!(soon(|| {
            let (before, _, after) = (times(), thread_state(id), times());
            after[0] == before[0] && after[1] > before[1]
        }));

        drop(wake);
        waiter.join().unwrap();
        assert!(soon(|| thread_state(id).is_none() && thread_cpu_time(id).is_none()));
    }
}
