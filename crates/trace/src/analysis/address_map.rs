//! Where the live blocks lie, at a fixed resolution.

use elbowroom_core::MIB;
use serde::Serialize;

use crate::levels::saturate;

const CELLS: u128 = 1024;
/// A smaller gap is only the rounding of the block before it.
const SMALLEST_HOLE: u128 = 512;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct AddressMap {
    pub cell_bytes: u64,
    /// A digit for each cell, from the lowest address: 0 is empty, 9 is full, and the rest are partly live.
    pub cells: String,
    /// The cells at which a gap was left out.
    pub breaks: Vec<u16>,
    /// Of the gaps that are drawn.
    pub holes: u64,
    pub hole_bytes: u64,
    pub largest_hole_bytes: u64,
}

impl AddressMap {
    /// Takes each block's address and size. A gap wider than `idle_bytes` cannot be all memory, so it is left out.
    pub(super) fn new(mut blocks: Vec<(u64, u64)>, idle_bytes: u64) -> Option<Self> {
        blocks.retain(|&(address, bytes)| address != 0 && bytes != 0);
        blocks.sort_unstable();
        let widest_hole = u128::from(idle_bytes.max(2 * MIB));
        let first = u128::from(blocks.first()?.0);
        // Each block's gap before it, and its size less any overlap.
        let pieces = || {
            blocks.iter().scan(first, |end, &(address, bytes)| {
                let start = u128::from(address).max(*end);
                let gap = start - *end;
                *end = start.max(u128::from(address) + u128::from(bytes));
                Some((gap, *end - start))
            })
        };
        let span: u128 = pieces().map(|(gap, bytes)| bytes + if gap > widest_hole { 0 } else { gap }).sum();
        let cell = span.div_ceil(CELLS);
        let mut map = Self { cell_bytes: saturate(cell), ..Self::default() };
        let mut filled = vec![0; span.div_ceil(cell) as usize];
        let (mut offset, mut index) = (0, 0);
        for (gap, bytes) in pieces() {
            if gap > widest_hole {
                map.breaks.push((offset / cell) as u16);
            } else {
                offset += gap;
                map.count_hole(gap);
            }
            let end = offset + bytes;
            while offset < end {
                let cell_end = (index as u128 + 1) * cell;
                let part = end.min(cell_end).saturating_sub(offset);
                filled[index] += part;
                offset += part;
                index += usize::from(offset >= cell_end);
            }
        }
        map.breaks.dedup();
        let digit = |(index, &live): (usize, &u128)| match cell.min(span - index as u128 * cell) {
            size if live == size => '9',
            size => char::from(b'0' + (live * 8).div_ceil(size) as u8),
        };
        map.cells = filled.iter().enumerate().map(digit).collect();
        Some(map)
    }

    fn count_hole(&mut self, gap: u128) {
        if gap >= SMALLEST_HOLE {
            self.holes += 1;
            self.hole_bytes = self.hole_bytes.saturating_add(saturate(gap));
            self.largest_hole_bytes = self.largest_hole_bytes.max(saturate(gap));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_drawn_and_vast_gaps_are_left_out() {
        let base = 0x7f00_0000_0000;
        let blocks = vec![(base + (1 << 40), 256 * MIB), (base, 256 * MIB), (base + 512 * MIB, 256 * MIB), (0, MIB)];
        let map = AddressMap::new(blocks, 300 * MIB).unwrap();
        assert_eq!(map.cells, "9".repeat(256) + &"0".repeat(256) + &"9".repeat(512));
        assert_eq!((map.cell_bytes, map.breaks, map.holes, map.largest_hole_bytes), (MIB, vec![768], 1, 256 * MIB));
    }

    #[test]
    fn a_tiny_block_shows_and_overlaps_count_once() {
        let map = AddressMap::new(vec![(1, 1), (MIB, 1)], 0).unwrap();
        assert_eq!(map.cells, format!("1{}1", "0".repeat(1022)));
        let map = AddressMap::new(vec![(u64::MAX, u64::MAX), (1, u64::MAX), (2, 5)], 0).unwrap();
        assert_eq!(map.cells, "9".repeat(1024));
        assert_eq!(AddressMap::new(vec![(0, 8)], 0), None);
    }
}
