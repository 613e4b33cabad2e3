//! A seeded permutation that is computed, never stored: a Feistel network over the next power of four.

const ROUNDS: usize = 6;
/// Narrower halves would make some orders of a few texts much likelier than others.
const LEAST_HALF_BITS: u32 = 4;

pub struct Shuffle {
    count: u64,
    half_bits: u32,
    keys: [u64; ROUNDS],
}

impl Shuffle {
    pub fn new(count: usize, seed: u64, epoch: u64) -> Self {
        let bits = usize::BITS - count.saturating_sub(1).leading_zeros();
        let key = mix(mix(seed) ^ epoch);
        Self {
            count: count as u64,
            half_bits: bits.div_ceil(2).max(LEAST_HALF_BITS),
            keys: std::array::from_fn(|round| mix(key ^ round as u64)),
        }
    }

    /// The item at `place`, which must be below the count.
    pub fn get(&self, place: usize) -> usize {
        debug_assert!((place as u64) < self.count);
        // The cycle through `place` returns to it, so it meets a value in range.
        let mut value = self.permute(place as u64);
        while value >= self.count {
            value = self.permute(value);
        }
        value as usize
    }

    fn permute(&self, value: u64) -> u64 {
        let mask = (1 << self.half_bits) - 1;
        let (mut high, mut low) = (value >> self.half_bits, value & mask);
        for key in &self.keys {
            (high, low) = (low, high ^ (mix(low ^ key) & mask));
        }
        high << self.half_bits | low
    }
}

/// The SplitMix64 function. It is here so that no new version of a dependency can change a seed's order.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn order(count: usize, seed: u64, epoch: u64) -> Vec<usize> {
        let shuffle = Shuffle::new(count, seed, epoch);
        (0..count).map(|place| shuffle.get(place)).collect()
    }

    #[test]
    fn every_item_comes_once() {
        for count in (0..70).chain([255, 256, 257, 1024, 1025, 5000]) {
            let mut items = order(count, count as u64, 3);
            items.sort_unstable();
            assert!(items.into_iter().eq(0..count));
        }
    }

    #[test]
    fn all_orders_of_a_few_items_are_about_as_likely() {
        let mut seen = HashMap::new();
        for epoch in 0..12_000 {
            *seen.entry(order(4, 0, epoch)).or_insert(0) += 1;
        }
        assert_eq!(seen.len(), 24);
        assert!(seen.values().all(|times| (400..600).contains(times)), "{seen:?}");
    }

    #[test]
    fn the_seed_and_the_epoch_do_not_stand_in_for_each_other() {
        assert_ne!(order(50, 0, 1), order(50, 1, 0));
    }
}
