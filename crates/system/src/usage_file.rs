//! The memory figures that a process publishes about itself, for `elbowroom status`.
//!
//! The file is 64-bit words: the version, a checksum of all that follows, the writer's pid and the number of GPUs, then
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

use crate::{OpenFiles, Process, memfd::MappedMemfd};

const NAME: &str = "elbowroom-status";
const VERSION: u64 = 1;
const HEADER_WORDS: usize = 4;
const GPU_WORDS: usize = 6;
const MOST_WORDS: usize = HEADER_WORDS + 128 * GPU_WORDS;
const PERIOD: Duration = Duration::from_millis(200);
const READ_ATTEMPTS: u32 = 5;

/// One process's use of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuUsage {
    pub uuid: u128,
    pub live: u64,
    pub reserved: u64,
    pub spilled: u64,
    /// Since the last allocation.
    pub idle_seconds: u64,
}

/// Publishes what `sample` gives until the process ends. With each usage comes a count that every allocation changes,
/// from which `idle_seconds` is worked out.
pub fn publish_usage(sample: impl Fn() -> Vec<(GpuUsage, u64)> + Send + 'static) -> io::Result<()> {
    let mut changes = HashMap::new();
    MappedMemfd::new(NAME, MOST_WORDS)?.keep_updated(PERIOD, move || {
        let timed = |(usage, count): (GpuUsage, u64)| {
            let change = changes.entry(usage.uuid).or_insert((count, Instant::now()));
            if change.0 != count {
                *change = (count, Instant::now());
            }
            GpuUsage { idle_seconds: change.1.elapsed().as_secs(), ..usage }
        };
        encode(process::id(), &sample().into_iter().map(timed).collect::<Vec<_>>())
    })
}

/// What a process has published, given its open files. Empty if it does not run under elbowroom.
pub fn read_usage(process: &Process, files: &OpenFiles) -> Vec<GpuUsage> {
    let mut links = files.memfds.iter().filter(|(name, _)| name == NAME);
    links.find_map(|(_, link)| read(link, process.inner_pid)).unwrap_or_default()
}

/// `pid` is the process's pid in its own namespace, which tells its file from an inherited one.
fn read(path: &Path, pid: u32) -> Option<Vec<GpuUsage>> {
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

fn encode(pid: u32, usages: &[GpuUsage]) -> Vec<u64> {
    let mut words = vec![VERSION, 0, pid.into(), usages.len() as u64];
    for &GpuUsage { uuid, live, reserved, spilled, idle_seconds } in usages {
        words.extend([(uuid >> 64) as u64, uuid as u64, live, reserved, spilled, idle_seconds]);
    }
    words[1] = checksum(&words[2..]);
    words
}

/// `None` if the file is half written, or of another version.
fn decode(words: &[u64]) -> Option<(u64, Vec<GpuUsage>)> {
    let &[VERSION, sum, pid, count, ref rest @ ..] = words else { return None };
    let gpus = rest.as_chunks::<GPU_WORDS>().0.get(..usize::try_from(count).ok()?)?;
    let usage = |&[high, low, live, reserved, spilled, idle_seconds]: &[u64; GPU_WORDS]| GpuUsage {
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

    const USAGE: GpuUsage = GpuUsage { uuid: 5 << 100 | 9, live: 10, reserved: 30, spilled: 4, idle_seconds: 0 };

    #[test]
    fn a_file_that_is_half_written_short_or_newer_is_refused() {
        let words = encode(42, &[USAGE, GpuUsage::default()]);
        assert_eq!(decode(&words), Some((42, vec![USAGE, GpuUsage::default()])));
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
    fn noise_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let noise = (0..random.usize(..40)).map(|_| random.u64(..) >> random.u32(..64));
            assert_eq!(decode(&[VERSION].into_iter().chain(noise).collect::<Vec<_>>()), None);
        }
    }

    #[test]
    fn published_figures_are_found_and_follow_the_process() {
        static LIVE: AtomicU64 = AtomicU64::new(10);
        publish_usage(|| vec![(GpuUsage { live: LIVE.load(Relaxed), ..USAGE }, LIVE.load(Relaxed))]).unwrap();
        let (own, files) = (Process::read(process::id()).unwrap(), OpenFiles::of(process::id()));
        let becomes = |expected: GpuUsage| {
            (0..500).any(|_| {
                thread::sleep(Duration::from_millis(10));
                read_usage(&own, &files) == [expected]
            })
        };
        assert!(becomes(GpuUsage { idle_seconds: 1, ..USAGE }));
        LIVE.store(20, Relaxed);
        assert!(becomes(GpuUsage { live: 20, ..USAGE }));
        assert_eq!(read_usage(&Process { inner_pid: own.inner_pid + 1, ..own }, &files), []);
    }
}
