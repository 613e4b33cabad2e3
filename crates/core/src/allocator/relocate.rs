//! Moves live blocks between tiers under the same addresses, page by page.
//!
//! Callers must know that no other thread uses the device until the call returns.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashSet;

use super::{Allocator, Block, Body};
use crate::{
    Address, Fault, Page, Tier,
    layout::ExtentId,
    remap::{Chunk, WAVES, remap, scratch_bytes},
};

/// A move of this many of the largest pages joins them in pairs, so that the driver's calls keep up with the copy.
const PAGES_IN_A_LARGE_MOVE: u64 = 32;

/// The live blocks on one page.
#[derive(Default)]
struct Tenants {
    blocks: Vec<Address>,
    aliases: Vec<Address>,
    /// The piece of a stitched block that each alias is for.
    pieces: Vec<ExtentId>,
    contents: Vec<(Range<Address>, u64)>,
    /// Another process would go on using the old page.
    is_shared: bool,
}

impl Allocator {
    /// Moves the pages that hold nothing but `blocks`, in their order, until `enough` bytes have left the device or
    /// `limit` bytes of spill pages are held.
    pub(super) fn move_out(&mut self, blocks: &[Address], enough: u64, limit: u64) -> Result<(), Fault> {
        let (tenants, chosen) = (self.prepare_to_relocate(Tier::Device)?, FxHashSet::from_iter(blocks));
        let mut pages = self.pages_under(blocks, Tier::Device);
        pages.retain(|(at, _)| !tenants[at].is_shared && tenants[at].blocks.iter().all(|block| chosen.contains(block)));
        let wanted = total(&pages).min(enough);
        if self.spill_room(limit)? < wanted {
            self.shrink(Tier::Spill, u64::MAX)?;
        }
        let room = self.spill_room(limit)?;
        self.relocate(first_bytes(pages, enough, room), tenants, Tier::Spill)
    }

    /// Moves the spill pages under `blocks` to the device, in their order, up to `most` bytes.
    pub(super) fn move_home(&mut self, blocks: &[Address], most: u64) -> Result<(), Fault> {
        let tenants = self.prepare_to_relocate(Tier::Spill)?;
        let lent = self.pages_of(self.lent.values()).map(|(at, _)| at).collect::<FxHashSet<_>>();
        let mut pages = self.pages_under(blocks, Tier::Spill);
        pages.retain(|(at, _)| !tenants[at].is_shared && !lent.contains(at));
        let pages = first_bytes(pages, u64::MAX, most);
        let missing = total(&pages).saturating_sub(self.room_to_grow()?);
        self.shrink(Tier::Device, missing)?;
        let pages = first_bytes(pages, u64::MAX, self.room_to_grow()?);
        self.relocate(pages, tenants, Tier::Device)
    }

    /// Replaces the spill pages that the backend can no longer keep off the device, as after `fork`.
    pub(super) fn renew_stale_pages(&mut self) -> Result<(), Fault> {
        self.shrink(Tier::Spill, u64::MAX)?;
        let tenants = self.prepare_to_relocate(Tier::Spill)?;
        let pages =
            self.heap.all_pages().filter(|&(at, page)| self.driver.backend.is_stale(page) && tenants.contains_key(&at));
        self.relocate(pages.collect(), tenants, Tier::Spill)
    }

    fn prepare_to_relocate(&mut self, from: Tier) -> Result<BTreeMap<Address, Tenants>, Fault> {
        if self.captures > 0 {
            return Err(Fault::Failed("memory cannot move during a graph capture, or inside use_mem_pool".into()));
        }
        self.stop_offloading();
        self.quiesce(from)?;
        let mut tenants = BTreeMap::<_, Tenants>::new();
        for (address, block) in self.live.iter() {
            let mut seen_at = address;
            for (id, piece) in block.body.extents().iter().map(|&id| (id, self.heap.layout[id].range())) {
                for (home, page) in self.heap.pages(piece.clone()) {
                    let start = piece.start.max(home);
                    let bytes = piece.end.min(home + page.bytes) - start;
                    let on_page = tenants.entry(home).or_default();
                    on_page.blocks.push(address);
                    on_page.is_shared |= self.shared.get(&address) == Some(&block.serial);
                    on_page.contents.push((seen_at..seen_at + bytes, start - home));
                    if let Body::Stitched(_) = block.body {
                        on_page.aliases.push(seen_at - (start - home));
                        on_page.pieces.push(id);
                    }
                    seen_at += bytes;
                }
            }
        }
        Ok(tenants)
    }

    /// In the order of `blocks`, each page once.
    fn pages_under(&self, blocks: &[Address], tier: Tier) -> Vec<(Address, Page)> {
        let mut seen = FxHashSet::default();
        let pages = self.pages_of(blocks.iter().filter_map(|address| self.live.get(*address)));
        pages.filter(|&(at, page)| page.tier == tier && seen.insert(at)).collect()
    }

    pub(super) fn pages_of<'a>(
        &'a self,
        blocks: impl Iterator<Item = &'a Block>,
    ) -> impl Iterator<Item = (Address, Page)> {
        blocks.flat_map(|block| block.body.extents()).flat_map(|&id| self.heap.pages(self.heap.layout[id].range()))
    }

    fn relocate(
        &mut self,
        pages: Vec<(Address, Page)>,
        tenants: BTreeMap<Address, Tenants>,
        to: Tier,
    ) -> Result<(), Fault> {
        let chunks = self.chunks(pages, tenants);
        let take = |wave| {
            let bytes = scratch_bytes(&chunks, wave).max(self.geometry.granule);
            Some((self.views.take_scratch(bytes)?, wave))
        };
        let Some(((scratch, addresses), wave)) = WAVES.into_iter().find_map(take) else { return Ok(()) };
        let (start, before) = (self.driver.backend.now(), self.spilled_by_blocks());
        let mut changed = Vec::new();
        let result = remap(&mut self.driver, chunks, (to, addresses, wave), |driver, chunk, new| {
            chunk.pages.iter().for_each(|&old| driver.set_aside(old));
            driver.counters.spill_moved_bytes += new.bytes;
            changed.push((chunk.home, new));
        });
        self.views.return_scratch(scratch);
        self.heap.replace_pages(changed);
        for block in self.live.values_mut() {
            if let Body::Stitched(stitched) = &mut block.body {
                let pieces: Vec<_> = stitched.pieces.iter().map(|&id| self.heap.layout[id].range()).collect();
                stitched.view.follow(&self.heap, &pieces);
            }
        }
        let after = self.spilled_by_blocks();
        self.driver.counters.spilled.shift(before, after);
        self.driver.counters.spill_nanos += (self.driver.backend.now() - start).as_nanos() as u64;
        // Running out of pages only means that less has moved.
        result.or_else(|fault| if fault == Fault::Exhausted { Ok(()) } else { Err(fault) }).and(self.driver.sweep())
    }

    /// Joins neighbours that every view maps together, since spill pages are cheaper per byte when large.
    fn chunks(&self, mut pages: Vec<(Address, Page)>, mut tenants: BTreeMap<Address, Tenants>) -> Vec<Chunk> {
        pages.sort_unstable_by_key(|&(at, _)| at);
        let is_large = total(&pages) >= PAGES_IN_A_LARGE_MOVE * self.geometry.largest_page;
        let largest = self.geometry.largest_page << u32::from(is_large);
        let (mut chunks, mut last_pieces) = (Vec::<Chunk>::new(), Vec::new());
        for (home, page) in pages {
            let Tenants { aliases, pieces, contents, .. } = tenants.remove(&home).unwrap_or_default();
            let may_join = self.geometry.aliases && page.tier == Tier::Device && self.heap.is_inside_a_region(home);
            let joins = |last: &&mut Chunk| last.home + last.bytes() == home && last.bytes() + page.bytes <= largest;
            match chunks.last_mut().filter(joins).filter(|_| may_join && pieces == last_pieces) {
                Some(last) => last.pages.push(page),
                None => chunks.push(Chunk { home, pages: vec![page], aliases, contents }),
            }
            last_pieces = pieces;
        }
        chunks
    }

    pub(super) fn spilled_by_blocks(&self) -> u64 {
        self.live.values().map(|block| self.spilled_in(block)).sum()
    }
}

fn total(pages: &[(Address, Page)]) -> u64 {
    pages.iter().map(|(_, page)| page.bytes).sum()
}

/// The first pages that reach `enough` bytes without passing `most`.
fn first_bytes(pages: Vec<(Address, Page)>, enough: u64, most: u64) -> Vec<(Address, Page)> {
    let mut taken = 0;
    let fits = |(_, page): &(Address, Page)| {
        let is_wanted = taken < enough && taken + page.bytes <= most;
        taken += page.bytes;
        is_wanted
    };
    pages.into_iter().take_while(fits).collect()
}
