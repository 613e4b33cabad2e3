//! The heap's pages by their addresses.

use std::{collections::BTreeMap, ops::Range};

use crate::{Address, Page, Tier};

#[derive(Default)]
pub struct PageMap {
    all: BTreeMap<Address, Page>,
    /// The spill pages again. Under pressure each free asks about them, and a block may cover hundreds of other pages.
    spill: BTreeMap<Address, Page>,
    /// From the first spill page to the end of the last. Most blocks lie outside.
    spill_bounds: Range<Address>,
}

impl PageMap {
    pub fn insert(&mut self, at: Address, page: Page) {
        self.all.insert(at, page);
        if page.tier == Tier::Spill {
            self.spill.insert(at, page);
            self.find_spill_bounds();
        }
    }

    pub fn remove(&mut self, at: Address) {
        self.all.remove(&at);
        if self.spill.remove(&at).is_some() {
            self.find_spill_bounds();
        }
    }

    /// The page that starts at `at`.
    pub fn get(&self, at: Address) -> Option<Page> {
        self.all.get(&at).copied()
    }

    /// The addresses of the page that contains `at`.
    pub fn around(&self, at: Address) -> Option<Range<Address>> {
        around(&self.all, at)
    }

    pub fn overlapping(&self, range: Range<Address>) -> impl Iterator<Item = (Address, Page)> {
        overlapping(&self.all, range)
    }

    /// How much of `range` lies on spill pages.
    pub fn spilled_in(&self, range: Range<Address>) -> u64 {
        if range.end <= self.spill_bounds.start || self.spill_bounds.end <= range.start {
            return 0;
        }
        let overlap = |(at, page): (Address, Page)| (at + page.bytes).min(range.end) - at.max(range.start);
        overlapping(&self.spill, range.clone()).map(overlap).sum()
    }

    pub fn validate(&self) {
        let spill = self.all.iter().filter(|(_, page)| page.tier == Tier::Spill);
        assert!(spill.eq(&self.spill), "the index of spill pages is out of date");
    }

    fn find_spill_bounds(&mut self) {
        let ends = self.spill.first_key_value().zip(self.spill.last_key_value());
        self.spill_bounds = ends.map_or(0..0, |((&first, _), (&last, page))| first..last + page.bytes);
    }
}

fn around(pages: &BTreeMap<Address, Page>, at: Address) -> Option<Range<Address>> {
    let (&start, page) = pages.range(..=at).next_back()?;
    Some(start..start + page.bytes).filter(|range| range.contains(&at))
}

fn overlapping(pages: &BTreeMap<Address, Page>, range: Range<Address>) -> impl Iterator<Item = (Address, Page)> {
    let first = around(pages, range.start).map_or(range.start, |page| page.start);
    pages.range(first..range.end).map(|(&at, &page)| (at, page))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_the_parts_of_a_range_that_lie_on_spill_pages() {
        let mut pages = PageMap::default();
        for (at, tier) in [(0, Tier::Device), (10, Tier::Spill), (20, Tier::Device), (30, Tier::Spill)] {
            pages.insert(at, Page { handle: at, bytes: 10, tier });
        }
        assert_eq!([0..10, 5..12, 12..15, 15..35, 0..40].map(|range| pages.spilled_in(range)), [0, 2, 3, 10, 20]);
        pages.remove(10);
        pages.insert(10, Page { handle: 10, bytes: 10, tier: Tier::Device });
        assert_eq!(pages.spilled_in(0..40), 10);
        pages.validate();
    }
}
