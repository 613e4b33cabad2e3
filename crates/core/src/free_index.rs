//! Finds the best fit among the free extents of a pool.
//!
//! Ties go to the lowest address, so placement depends on what is live and not on the order of past frees. That is
//! what makes one training step repeat the layout of the last.
//!
//! Sizes fall into bins so narrow that most hold one extent or none, under two levels of bitmap. Each bin is a treap
//! linked by extent number: unlike a `BTreeSet`, it costs one store when the bin is empty.

use crate::Address;

const SUBDIVISION_BITS: u32 = 6;
const BINS: usize = 64 << SUBDIVISION_BITS;
/// No extent has this number.
const NONE: u32 = 0;

#[derive(Clone, Copy, Default)]
struct Node {
    /// Bytes, then start: the order of preference.
    key: (u64, Address),
    lower: u32,
    higher: u32,
}

struct Bins {
    roots: [u32; BINS],
    occupied: [u64; BINS / 64],
    occupied_words: u64,
    bytes: u64,
}

impl Bins {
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
    let shift = (bytes | 1 << SUBDIVISION_BITS).ilog2() - SUBDIVISION_BITS;
    ((u64::from(shift) << SUBDIVISION_BITS) + (bytes >> shift)) as usize % BINS
}

#[derive(Default)]
struct Treaps(Vec<Node>);

impl Treaps {
    /// Splits a tree into the keys below `key` and the rest.
    fn split(&mut self, root: u32, key: (u64, Address)) -> (u32, u32) {
        if root == NONE {
            return (NONE, NONE);
        }
        let node = self.0[root as usize];
        if node.key < key {
            let (lower, higher) = self.split(node.higher, key);
            self.0[root as usize].higher = lower;
            (root, higher)
        } else {
            let (lower, higher) = self.split(node.lower, key);
            self.0[root as usize].lower = higher;
            (lower, root)
        }
    }

    #[inline]
    fn join(&mut self, lower: u32, higher: u32) -> u32 {
        if lower == NONE || higher == NONE { lower | higher } else { self.join_both(lower, higher) }
    }

    fn join_both(&mut self, lower: u32, higher: u32) -> u32 {
        if priority(lower) > priority(higher) {
            self.0[lower as usize].higher = self.join(self.0[lower as usize].higher, higher);
            lower
        } else {
            self.0[higher as usize].lower = self.join(lower, self.0[higher as usize].lower);
            higher
        }
    }

    fn insert(&mut self, root: u32, id: u32) -> u32 {
        let (lower, higher) = self.split(root, self.0[id as usize].key);
        let lower = self.join(lower, id);
        self.join(lower, higher)
    }

    #[inline]
    fn remove(&mut self, root: u32, id: u32) -> u32 {
        let Node { lower, higher, .. } = self.0[id as usize];
        if root == id { self.join(lower, higher) } else { self.remove_below(root, id) }
    }

    fn remove_below(&mut self, root: u32, id: u32) -> u32 {
        let node = self.0[root as usize];
        if self.0[id as usize].key < node.key {
            self.0[root as usize].lower = self.remove(node.lower, id);
        } else {
            self.0[root as usize].higher = self.remove(node.higher, id);
        }
        root
    }

    #[inline]
    fn first_from(&self, mut root: u32, key: (u64, Address)) -> u32 {
        let mut first = NONE;
        while root != NONE {
            let node = self.0[root as usize];
            (first, root) = if node.key >= key { (root, node.lower) } else { (first, node.higher) };
        }
        first
    }
}

/// Scrambled, as extent numbers often rise with their keys.
fn priority(id: u32) -> u32 {
    let mixed = id.wrapping_mul(0x9e37_79b9);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b)
}

/// Pools and extents are named by their numbers. Extents count from 1.
#[derive(Default)]
pub struct FreeIndex {
    pools: Vec<Bins>,
    treaps: Treaps,
}

impl FreeIndex {
    pub fn bytes(&self, pool: u32) -> u64 {
        self.pools.get(pool as usize).map_or(0, |bins| bins.bytes)
    }

    #[inline(always)]
    pub fn insert(&mut self, pool: u32, id: u32, start: Address, bytes: u64) {
        if pool as usize >= self.pools.len() || id as usize >= self.treaps.0.len() {
            self.make_room(pool, id);
        }
        self.treaps.0[id as usize] = Node { key: (bytes, start), lower: NONE, higher: NONE };
        let (bins, bin) = (&mut self.pools[pool as usize], bin_of(bytes));
        bins.roots[bin] = if bins.roots[bin] == NONE { id } else { self.treaps.insert(bins.roots[bin], id) };
        bins.occupied[bin / 64] |= 1 << (bin % 64);
        bins.occupied_words |= 1 << (bin / 64);
        bins.bytes += bytes;
    }

    #[inline(always)]
    pub fn remove(&mut self, pool: u32, id: u32) {
        let bytes = self.treaps.0[id as usize].key.0;
        let (bins, bin) = (&mut self.pools[pool as usize], bin_of(bytes));
        bins.roots[bin] = self.treaps.remove(bins.roots[bin], id);
        bins.occupied[bin / 64] &= !(u64::from(bins.roots[bin] == NONE) << (bin % 64));
        bins.occupied_words &= !(u64::from(bins.occupied[bin / 64] == 0) << (bin / 64));
        bins.bytes -= bytes;
    }

    #[inline]
    pub fn best_fit(&self, pool: u32, bytes: u64) -> Option<u32> {
        self.first_from(pool, (bytes, 0))
    }

    /// Extents of `bytes` or more, smallest first.
    pub fn at_least(&self, pool: u32, bytes: u64) -> impl Iterator<Item = u32> {
        std::iter::successors(self.best_fit(pool, bytes), move |&id| {
            let (bytes, start) = self.treaps.0[id as usize].key;
            self.first_from(pool, (bytes, start + 1))
        })
    }

    #[inline]
    fn first_from(&self, pool: u32, key: (u64, Address)) -> Option<u32> {
        let bins = self.pools.get(pool as usize)?;
        let mut bin = bin_of(key.0);
        // Only the request's own bin can hold nothing large enough, so this runs twice at most.
        loop {
            bin = bins.next_occupied(bin)?;
            match self.treaps.first_from(bins.roots[bin % BINS], key) {
                NONE => bin += 1,
                id => return Some(id),
            }
        }
    }

    #[cold]
    fn make_room(&mut self, pool: u32, id: u32) {
        let empty = || Bins { roots: [NONE; BINS], occupied: [0; BINS / 64], occupied_words: 0, bytes: 0 };
        self.pools.resize_with(self.pools.len().max(pool as usize + 1), empty);
        self.treaps.0.resize(self.treaps.0.len().max(id as usize + 1), Node::default());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_sorted_set() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut index, mut sorted) = (FreeIndex::default(), BTreeSet::new());
        for id in 1..20_000 {
            // Half share one bin.
            let mut size = || if random.bool() { random.u64(65_536..66_000) } else { 1 << random.u32(0..62) };
            let (bytes, wanted) = (size(), size());
            index.insert(2, id, u64::from(id), bytes);
            sorted.insert((bytes, id));
            let best = sorted.range((wanted, 0)..).next().copied();
            assert_eq!(index.best_fit(2, wanted), best.map(|entry| entry.1));
            if let Some(entry) = best.filter(|_| id % 3 > 0) {
                index.remove(2, entry.1);
                sorted.remove(&entry);
            }
            while index.bytes(2) > 1 << 62 {
                index.remove(2, sorted.pop_last().unwrap().1);
            }
        }
        assert!(index.at_least(2, 1).eq(sorted.iter().map(|entry| entry.1)));
    }
}
