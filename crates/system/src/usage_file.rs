//! The figures that a process publishes about itself.
//!
//! A notice is 64-bit words: the version, a checksum of all that follows, the writer's pid and the number of GPUs, then
//! for each GPU the two halves of its UUID, its live, reserved and spilled bytes, and its idle seconds.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    process, thread,
    time::{Duration, Instant},
};

use crate::memfd::Bulletin;

const NAME: &str = "elbowroom-status";
const VERSION: u64 = 1;
const HEADER_WORDS: usize = 4;
const GPU_WORDS: usize = 6;
const MOST_WORDS: usize = HEADER_WORDS + 128 * GPU_WORDS;
const PERIOD: Duration = Duration::from_millis(200);
const READ_ATTEMPTS: u32 = 5;

/// One process's use of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub uuid: u128,
    pub live: u64,
    pub reserved: u64,
    pub spilled: u64,
    /// Since the last allocation.
    pub idle_seconds: u64,
}

/// Publishes what `sample` gives until the process ends. With each usage comes a count that every allocation changes,
/// from which `idle_seconds` is worked out.
pub fn publish(sample: impl Fn() -> Vec<(Usage, u64)> + Send + 'static) -> io::Result<()> {
    let mut changes = HashMap::new();
    Bulletin::new(NAME, MOST_WORDS)?.refresh(PERIOD, move || {
        let timed = |(usage, count): (Usage, u64)| {
            let change = changes.entry(usage.uuid).or_insert((count, Instant::now()));
            if change.0 != count {
                *change = (count, Instant::now());
            }
            Usage { idle_seconds: change.1.elapsed().as_secs(), ..usage }
        };
        encode(process::id(), &sample().into_iter().map(timed).collect::<Vec<_>>())
    })
}

/// Whether a link in `/proc/PID/fd` leads to a notice.
pub fn is_notice(target: &Path) -> bool {
    let name = target.to_str().and_then(|target| target.trim_start_matches('/').strip_prefix("memfd:"));
    name.is_some_and(|name| name.trim_end_matches(" (deleted)") == NAME)
}

/// `pid` is the process's own idea of its pid, which tells its notice from an inherited one.
pub fn read(path: &Path, pid: u32) -> Option<Vec<Usage>> {
    // By now the descriptor may be a pipe or a terminal.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok()?;
    let mut bytes = [0; MOST_WORDS * 8];
    for _ in 0..READ_ATTEMPTS {
        let length = file.read_at(&mut bytes, 0).ok()?;
        let words: Vec<_> = bytes[..length].as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        if let Some((writer, usages)) = decode(&words) {
            return (writer == u64::from(pid)).then_some(usages);
        }
        thread::sleep(Duration::from_millis(1));
    }
    None
}

fn checksum(words: &[u64]) -> u64 {
    words.iter().fold(VERSION, |sum, word| (sum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn encode(pid: u32, usages: &[Usage]) -> Vec<u64> {
    let mut words = vec![VERSION, 0, pid.into(), usages.len() as u64];
    for &Usage { uuid, live, reserved, spilled, idle_seconds } in usages {
        words.extend([(uuid >> 64) as u64, uuid as u64, live, reserved, spilled, idle_seconds]);
    }
    words[1] = checksum(&words[2..]);
    words
}

/// Nothing if the notice is half written, or of another version.
fn decode(words: &[u64]) -> Option<(u64, Vec<Usage>)> {
    let &[VERSION, sum, pid, count, ref rest @ ..] = words else { return None };
    let gpus = rest.as_chunks::<GPU_WORDS>().0.get(..usize::try_from(count).ok()?)?;
    let usage = |&[high, low, live, reserved, spilled, idle_seconds]: &[u64; GPU_WORDS]| Usage {
        uuid: u128::from(high) << 64 | u128::from(low),
        live,
        reserved,
        spilled,
        idle_seconds,
    };
    (checksum(&words[2..HEADER_WORDS + gpus.len() * GPU_WORDS]) == sum).then(|| (pid, gpus.iter().map(usage).collect()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;
    use crate::processes;

    const USAGE: Usage = Usage { uuid: 5 << 100 | 9, live: 10, reserved: 30, spilled: 4, idle_seconds: 0 };

    #[test]
    fn a_notice_that_is_torn_short_or_newer_is_not_believed() {
        let words = encode(42, &[USAGE, Usage::default()]);
        assert_eq!(decode(&words), Some((42, vec![USAGE, Usage::default()])));
        for at in 0..words.len() {
            assert_eq!(decode(&words[..at]), None);
            for flip in [1, 1 << 63, u64::MAX] {
                let mut torn = words.clone();
                torn[at] ^= flip;
                assert_eq!(decode(&torn), None);
            }
        }
    }

    #[test]
    fn noise_is_not_believed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let noise = (0..random.usize(..40)).map(|_| random.u64(..) >> random.u32(..64));
            assert_eq!(decode(&[VERSION].into_iter().chain(noise).collect::<Vec<_>>()), None);
        }
    }

    #[test]
    fn published_figures_are_found_and_follow_the_process() {
        static LIVE: AtomicU64 = AtomicU64::new(10);
        publish(|| vec![(Usage { live: LIVE.load(Relaxed), ..USAGE }, LIVE.load(Relaxed))]).unwrap();
        let (link, _) = processes::open_files(process::id()).into_iter().find(|file| is_notice(&file.1)).unwrap();
        let becomes = |expected: Usage| {
            (0..500).any(|_| {
                thread::sleep(Duration::from_millis(10));
                read(&link, process::id()) == Some(vec![expected])
            })
        };
        assert!(becomes(Usage { idle_seconds: 1, ..USAGE }));
        LIVE.store(20, Relaxed);
        assert!(becomes(Usage { live: 20, ..USAGE }));
        assert_eq!(read(&link, process::id() + 1), None);
    }
}
