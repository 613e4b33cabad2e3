//! The order in which to drop a pass's values. A pass follows it as far as it needs, up to some rank.

use rustc_hash::FxHashMap;

pub const NEVER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Advice {
    /// The ranks at which the value is dropped, and from which its block is held after the program frees it.
    pub dropped_at: u32,
    pub held_at: u32,
    pub bytes: u64,
}

impl Advice {
    pub fn is_held_below(self, rank: u32) -> bool {
        self.held_at < rank && rank <= self.dropped_at
    }
}

/// What comes of following a plan below some rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct Relief {
    pub rank: u32,
    /// How much lower the pass's peak is.
    pub bytes: u64,
    /// The time of the replays.
    pub seconds: f64,
}

#[derive(Default)]
pub struct Plan {
    /// By the values' keys.
    pub advice: FxHashMap<u64, Advice>,
    /// For each operation of the plan's pass, by its key, the lowest rank at which a replay includes it.
    pub replayed_from: FxHashMap<u64, u32>,
    /// With rising ranks and bytes.
    pub reliefs: Vec<Relief>,
    /// The values that are made early enough to be copied, the largest first. A saved one counts as held from rank 0.
    pub movable: Vec<Advice>,
    /// The relief that takes less time than even copies that overlap other work.
    pub cheap_relief: u64,
    /// The most that one replay brings back.
    pub largest_replay: u64,
    pub forward_seconds: f64,
}

impl Plan {
    pub fn most_relief(&self) -> u64 {
        self.reliefs.last().map_or(0, |last| last.bytes)
    }

    /// The largest size from which the values that are kept below `rank` add up to `bytes`, or 0.
    pub fn size_to_gather(&self, rank: u32, bytes: u64) -> u64 {
        let (mut kept, mut sum) = (self.movable.iter().filter(|value| value.is_held_below(rank)), 0);
        let last = kept.find(|value| {
            sum += value.bytes;
            sum >= bytes
        });
        last.map_or(0, |value| value.bytes)
    }

    /// The lowest rank that gives `wanted`, or else the best.
    pub fn relief_for(&self, wanted: u64) -> Relief {
        let enough = self.reliefs.get(self.reliefs.partition_point(|entry| entry.bytes < wanted));
        enough.or(self.reliefs.last()).filter(|_| wanted > 0).copied().unwrap_or_default()
    }
}
