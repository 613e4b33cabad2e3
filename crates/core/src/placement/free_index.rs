//! Finds the best fit among the free extents of a pool.
//!
//! Ties go to the lowest address, so placement depends on what is live and not on the order of past frees. That is
//! what makes one training step repeat the layout of the last.
//!
//! Sizes fall into bins so narrow that most hold one extent or none, under two levels of bitmap. Each bin is a treap
//! linked by extent number: unlike a `BTreeSet`, it costs one store when the bin is empty.

use std::collections::BTreeMap;

use crate::{
    Address,
    placement::treaps::{Key, NONE, Treaps},
};

/// Sizes are multiples of the smallest alignment, so bins need be no narrower.
const UNIT_BITS: u32 = 6;
const SUBDIVISION_BITS: u32 = 7;
const BINS: usize = 64 * 64;
/// For sizes from 16 TiB. A search may step one past it.
const LAST_BIN: u64 = BINS as u64 - 2;
/// Bins take 16 KiB, so only this many pools have them. Each later pool is a single treap.
const BINNED_POOLS: u32 = 128;

struct Bins {
    roots: [u32; BINS],
    occupied: [u64; BINS / 64],
    occupied_words: u64,
    bytes: u64,
}

impl Bins {
    /// The lowest extent from `key` on, and its bin.
    #[inline(always)]
    fn first_from(&self, treaps: &Treaps, key: Key) -> Option<(u32, usize)> {
        let mut bin = bin_of(key.0);
        // Only the request's own bin can hold nothing large enough, so this runs twice at most.
        loop {
            bin = self.next_occupied(bin)? % BINS;
            match treaps.first_from(self.roots[bin], key) {
                NONE => bin += 1,
                id => return Some((id, bin)),
            }
        }
    }

    #[inline(always)]
    fn insert(&mut self, treaps: &mut Treaps, id: u32, key: Key) {
        let bin = bin_of(key.0);
        self.roots[bin] = treaps.insert(self.roots[bin], id, key);
        self.occupied[bin / 64] |= 1 << (bin % 64);
        self.occupied_words |= 1 << (bin / 64);
        self.bytes += key.0;
    }

    #[inline(always)]
    fn remove(&mut self, treaps: &mut Treaps, id: u32, bin: usize) {
        self.bytes -= treaps.key(id).0;
        self.roots[bin] = treaps.remove(self.roots[bin], id);
        self.occupied[bin / 64] &= !(u64::from(self.roots[bin] == NONE) << (bin % 64));
        self.occupied_words &= !(u64::from(self.occupied[bin / 64] == 0) << (bin / 64));
    }

    #[inline]
    fn next_occupied(&self, from: usize) -> Option<usize> {
        let bits = self.occupied[from / 64 % 64] & (!0 << (from % 64));
        if bits != 0 {
            return Some(from / 64 * 64 + bits.trailing_zeros() as usize);
        }
        let word = (self.occupied_words & (!1 << (from / 64))).trailing_zeros() as usize;
        Some(word * 64 + self.occupied.get(word)?.trailing_zeros() as usize)
    }
}

#[inline]
fn bin_of(bytes: u64) -> usize {
    let units = bytes >> UNIT_BITS;
    let shift = (units | 1 << SUBDIVISION_BITS).ilog2() - SUBDIVISION_BITS;
    ((u64::from(shift) << SUBDIVISION_BITS) + (units >> shift)).min(LAST_BIN) as usize
}

struct Unbinned {
    root: u32,
    bytes: u64,
}

/// Pools and extents are named by their numbers. Extents count from 1.
#[derive(Default)]
pub struct FreeIndex {
    binned: Vec<Bins>,
    /// Only those that are not empty.
    unbinned: BTreeMap<u32, Unbinned>,
    /// The bytes in the even ones of those, and in the odd ones.
    unbinned_bytes: [u64; 2],
    treaps: Treaps,
}

impl FreeIndex {
    pub fn bytes(&self, pool: u32) -> u64 {
        let unbinned = || self.unbinned.get(&pool).map_or(0, |tree| tree.bytes);
        self.binned.get(pool as usize).map_or_else(unbinned, |bins| bins.bytes)
    }

    /// The bytes in every second pool, from `first` on.
    pub fn bytes_in_every_second(&self, first: u32) -> u64 {
        let binned: u64 = self.binned.iter().skip(first as usize).step_by(2).map(|bins| bins.bytes).sum();
        binned + self.unbinned_bytes[first as usize % 2]
    }

    /// The pools that are not empty.
    pub fn pools(&self) -> impl Iterator<Item = u32> {
        let binned = (0..).zip(&self.binned).filter(|(_, bins)| bins.bytes > 0).map(|(pool, _)| pool);
        binned.chain(self.unbinned.keys().copied())
    }

    #[inline(always)]
    pub fn insert(&mut self, pool: u32, id: u32, start: Address, bytes: u64) {
        match self.binned.get_mut(pool as usize) {
            Some(bins) if self.treaps.has_room_for(id) => bins.insert(&mut self.treaps, id, (bytes, start)),
            _ => self.insert_slowly(pool, id, (bytes, start)),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, pool: u32, id: u32, bytes: u64) {
        match self.binned.get_mut(pool as usize) {
            Some(bins) => bins.remove(&mut self.treaps, id, bin_of(bytes)),
            None => self.remove_unbinned(pool, id),
        }
    }

    pub fn best_fit(&self, pool: u32, bytes: u64) -> Option<u32> {
        self.first_from(pool, (bytes, 0))
    }

    #[inline(always)]
    pub fn remove_best_fit(&mut self, pool: u32, bytes: u64) -> Option<u32> {
        let Some(bins) = self.binned.get_mut(pool as usize) else {
            return self.best_fit(pool, bytes).inspect(|&id| self.remove_unbinned(pool, id));
        };
        let (id, bin) = bins.first_from(&self.treaps, (bytes, 0))?;
        bins.remove(&mut self.treaps, id, bin);
        Some(id)
    }

    /// Extents of `bytes` or more, smallest first.
    pub fn at_least(&self, pool: u32, bytes: u64) -> impl Iterator<Item = u32> {
        std::iter::successors(self.best_fit(pool, bytes), move |&id| {
            let (bytes, start) = self.treaps.key(id);
            self.first_from(pool, (bytes, start + 1))
        })
    }

    #[inline(never)]
    fn first_from(&self, pool: u32, key: Key) -> Option<u32> {
        match self.binned.get(pool as usize) {
            Some(bins) => bins.first_from(&self.treaps, key).map(|(id, _)| id),
            None => Some(self.treaps.first_from(self.unbinned.get(&pool)?.root, key)).filter(|&id| id != NONE),
        }
    }

    #[cold]
    fn insert_slowly(&mut self, pool: u32, id: u32, key: Key) {
        self.treaps.make_room_for(id);
        if pool < BINNED_POOLS {
            let empty = || Bins { roots: [NONE; BINS], occupied: [0; BINS / 64], occupied_words: 0, bytes: 0 };
            self.binned.resize_with(self.binned.len().max(pool as usize + 1), empty);
            return self.binned[pool as usize].insert(&mut self.treaps, id, key);
        }
        let tree = self.unbinned.entry(pool).or_insert(Unbinned { root: NONE, bytes: 0 });
        *tree = Unbinned { root: self.treaps.insert(tree.root, id, key), bytes: tree.bytes + key.0 };
        self.unbinned_bytes[pool as usize % 2] += key.0;
    }

    #[cold]
    fn remove_unbinned(&mut self, pool: u32, id: u32) {
        let (tree, bytes) = (self.unbinned.get_mut(&pool).expect("the extent is in it"), self.treaps.key(id).0);
        *tree = Unbinned { root: self.treaps.remove(tree.root, id), bytes: tree.bytes - bytes };
        self.unbinned_bytes[pool as usize % 2] -= bytes;
        if tree.root == NONE {
            self.unbinned.remove(&pool);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set() {
        [2, BINNED_POOLS + 2].into_iter().for_each(compare_with_a_sorted_set);
    }

    fn compare_with_a_sorted_set(pool: u32) {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut index, mut sorted) = (FreeIndex::default(), BTreeSet::new());
        for id in 1..20_000 {
            // Half share one bin.
            let mut size = || if random.bool() { random.u64(65_536..66_000) } else { 1 << random.u32(0..62) };
            let (bytes, wanted) = (size(), size());
            index.insert(pool, id, u64::from(id), bytes);
            sorted.insert((bytes, id));
            let best = sorted.range((wanted, 0)..).next().copied();
            assert_eq!(index.best_fit(pool, wanted), best.map(|entry| entry.1));
            if let Some(entry) = best.filter(|_| id % 3 > 0) {
                assert_eq!(index.remove_best_fit(pool, wanted), Some(entry.1));
                sorted.remove(&entry);
            }
            while index.bytes(pool) > 1 << 62 {
                let (bytes, id) = sorted.pop_last().unwrap();
                index.remove(pool, id, bytes);
            }
        }
        assert!(index.at_least(pool, 1).eq(sorted.iter().map(|entry| entry.1)));
        assert_eq!([2, 3].map(|first| index.bytes_in_every_second(first)), [index.bytes(pool), 0]);
        assert!(index.pools().eq([pool]));
    }
}
