//! Finds the best fit among free extents.
//!
//! Ties go to the lowest address, so placement depends on what is live and not on the order of past frees. That is
//! what makes one training step repeat the layout of the last.

use std::collections::BTreeSet;

use crate::{Address, layout::ExtentId};

const SUBDIVISION_BITS: u32 = 6;

/// Bytes, then start: the order of preference.
type Entry = (u64, Address, ExtentId);

/// Bins are so narrow that most hold one entry, and never touch their tree.
#[derive(Clone, Default)]
struct Bin {
    best: Option<Entry>,
    rest: BTreeSet<Entry>,
}

impl Bin {
    fn at_least(&self, bytes: u64) -> impl Iterator<Item = ExtentId> {
        let best = self.best.iter().filter(move |best| best.0 >= bytes);
        best.chain(self.rest.range((bytes, 0, ExtentId::MIN)..)).map(|entry| entry.2)
    }
}

/// Bins by size, under two levels of bitmap that skip the empty ones.
pub struct FreeIndex {
    bins: Vec<Bin>,
    occupied: [u64; 64],
    occupied_words: u64,
    bytes: u64,
}

impl Default for FreeIndex {
    fn default() -> Self {
        Self { bins: Vec::new(), occupied: [0; 64], occupied_words: 0, bytes: 0 }
    }
}

fn bin_of(bytes: u64) -> usize {
    let shift = (bytes | 1 << SUBDIVISION_BITS).ilog2() - SUBDIVISION_BITS;
    ((u64::from(shift) << SUBDIVISION_BITS) + (bytes >> shift)) as usize
}

impl FreeIndex {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub fn insert(&mut self, entry: Entry) {
        let index = bin_of(entry.0);
        if index >= self.bins.len() {
            self.bins.resize(index + 1, Bin::default());
        }
        let bin = &mut self.bins[index];
        match &mut bin.best {
            None => bin.best = Some(entry),
            Some(best) => drop(bin.rest.insert(if entry < *best { std::mem::replace(best, entry) } else { entry })),
        }
        self.occupied[index / 64] |= 1 << (index % 64);
        self.occupied_words |= 1 << (index / 64);
        self.bytes += entry.0;
    }

    #[inline]
    pub fn remove(&mut self, entry: Entry) {
        let index = bin_of(entry.0);
        let bin = &mut self.bins[index];
        self.bytes -= entry.0;
        if bin.rest.is_empty() {
            debug_assert_eq!(bin.best, Some(entry));
            bin.best = None;
            self.occupied[index / 64] &= !(1 << (index % 64));
            self.occupied_words &= !(u64::from(self.occupied[index / 64] == 0) << (index / 64));
        } else if bin.best == Some(entry) {
            bin.best = bin.rest.pop_first();
        } else {
            let was_present = bin.rest.remove(&entry);
            debug_assert!(was_present);
        }
    }

    #[inline]
    pub fn best_fit(&self, bytes: u64) -> Option<ExtentId> {
        let index = self.next_occupied(bin_of(bytes))?;
        let bin = &self.bins[index];
        match bin.best {
            Some(best) if best.0 >= bytes => Some(best.2),
            _ => bin.at_least(bytes).next().or_else(|| Some(self.bins[self.next_occupied(index + 1)?].best?.2)),
        }
    }

    /// Extents of `bytes` or more, smallest first.
    pub fn at_least(&self, bytes: u64) -> impl Iterator<Item = ExtentId> {
        std::iter::successors(self.next_occupied(bin_of(bytes)), |index| self.next_occupied(index + 1))
            .flat_map(move |index| self.bins[index].at_least(bytes))
    }

    #[inline]
    fn next_occupied(&self, from: usize) -> Option<usize> {
        let bits = self.occupied[from / 64] & (!0 << (from % 64));
        if bits != 0 {
            return Some(from / 64 * 64 + bits.trailing_zeros() as usize);
        }
        let word = (self.occupied_words & (!1 << (from / 64))).trailing_zeros() as usize;
        Some(word * 64 + self.occupied.get(word)?.trailing_zeros() as usize)
    }
}
