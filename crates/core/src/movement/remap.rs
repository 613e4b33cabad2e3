//! Replaces the pages under live addresses with pages of another tier, and keeps their contents.
//!
//! An address has no page for a moment, so nothing else may use the device meanwhile.
#![expect(unsafe_code)]

use std::{collections::VecDeque, ops::Range};

use crate::{Address, Event, Fault, Page, Stream, Tier, movement::driver::Driver};

/// Copies that run while the driver maps the next chunks.
const IN_FLIGHT: usize = 4;
/// Mapping waits for copies off the device, so this many chunks get their scratch address before any is copied.
const STAGED_AT_ONCE: usize = 64;
/// The best, and for when addresses are scarce.
pub const WAVES: [usize; 2] = [STAGED_AT_ONCE, 1];

const UNDO_ATTEMPTS: u32 = 16;

/// Neighbouring pages that become one.
pub struct Chunk {
    pub in_heap: Address,
    pub pages: Vec<Page>,
    /// Where live views map the same pages.
    pub aliases: Vec<Address>,
    /// Live bytes at the addresses that their users see, each with its offset in the chunk.
    pub contents: Vec<(Range<Address>, u64)>,
}

impl Chunk {
    pub fn bytes(&self) -> u64 {
        self.pages.iter().map(|page| page.bytes).sum()
    }
}

enum Change {
    Mapped(Address, Page),
    Unmapped(Address, Page),
}

/// One chunk on its way. Until it lands, its changes can be undone.
struct ChunkMove {
    chunk: Chunk,
    new: Page,
    scratch: Address,
    changes: Vec<Change>,
    copied: Option<Event>,
}

fn laid_out(at: Address, pages: &[Page]) -> impl Iterator<Item = (Address, Page)> {
    pages.iter().scan(at, |at, &page| Some((std::mem::replace(at, *at + page.bytes), page)))
}

impl ChunkMove {
    fn map(&mut self, driver: &mut Driver, at: Address, pages: &[Page]) -> Result<(), Fault> {
        for (at, page) in laid_out(at, pages) {
            driver.map(at, page)?;
            self.changes.push(Change::Mapped(at, page));
        }
        driver.backend.grant(at..at + self.new.bytes)
    }

    fn swap(&mut self, driver: &mut Driver) -> Result<(), Fault> {
        for at in [self.chunk.in_heap].into_iter().chain(self.chunk.aliases.clone()) {
            for (at, page) in laid_out(at, &self.chunk.pages) {
                driver.try_unmap(at, page)?;
                self.changes.push(Change::Unmapped(at, page));
            }
            self.map(driver, at, &[self.new])?;
        }
        Ok(())
    }

    fn undo(&mut self, driver: &mut Driver) {
        while let Some(change) = self.changes.pop() {
            match change {
                Change::Mapped(at, page) => driver.unmap(at, page),
                Change::Unmapped(at, page) => driver.restore(at, page),
            }
        }
    }

    /// Device pages are the cheaper to map, so it is always they that take the scratch address.
    fn leaves_device(&self) -> bool {
        self.chunk.pages[0].tier == Tier::Device
    }

    fn stage(&mut self, driver: &mut Driver) -> Result<(), Fault> {
        let pages = if self.leaves_device() { self.chunk.pages.clone() } else { vec![self.new] };
        self.map(driver, self.scratch, &pages)
    }

    fn launch(&mut self, driver: &mut Driver, stream: Stream) -> Result<(), Fault> {
        if self.leaves_device() {
            self.swap(driver)?;
            // SAFETY: the old pages are at the scratch address and the new one is in the heap. Only this move uses them.
            unsafe { driver.backend.copy_giving_way(stream, self.scratch, self.chunk.in_heap, self.new.bytes)? };
        } else {
            // SAFETY: the new page is at the scratch address, which only this move uses.
            unsafe { driver.backend.copy(stream, self.chunk.in_heap, self.scratch, self.new.bytes)? };
        }
        self.copied = Some(driver.backend.record(stream)?);
        Ok(())
    }

    fn land(&mut self, driver: &mut Driver) -> Result<(), Fault> {
        driver.backend.finish(self.copied.expect("it was launched"))?;
        if self.leaves_device() {
            laid_out(self.scratch, &self.chunk.pages).for_each(|(at, page)| driver.unmap(at, page));
        } else {
            self.swap(driver)?;
            driver.unmap(self.scratch, self.new);
        }
        Ok(())
    }

    /// Without aliasing, a page's contents are spread over its addresses, and end when it is unmapped.
    fn go_through_a_buffer(&mut self, driver: &mut Driver, stream: Stream) -> Result<(), Fault> {
        let buffer = driver.backend.create(Tier::Device, self.new.bytes)?;
        let mut saved = self.map(driver, self.scratch, &[buffer]);
        let mut buffering = std::mem::take(&mut self.changes);
        for (range, offset) in &self.chunk.contents {
            saved = saved.and_then(|()| {
                // SAFETY: the range is live, and the buffer has the chunk's size.
                unsafe { driver.backend.copy(stream, range.start, self.scratch + offset, range.end - range.start) }
            });
        }
        let result = saved.and_then(|()| {
            let swapped = self.swap(driver).inspect_err(|_| self.undo(driver));
            driver.sweep()?;
            for (range, offset) in &self.chunk.contents {
                // SAFETY: as above. The range has its new page or its old one again.
                unsafe { driver.backend.copy(stream, self.scratch + offset, range.start, range.end - range.start)? };
            }
            swapped
        });
        if buffering.pop().is_some() {
            driver.unmap(self.scratch, buffer);
        }
        driver.backend.destroy(buffer).and(result)
    }
}

/// The scratch addresses are a ring. It holds a wave, the rest of the last one, and what is skipped at its end.
pub fn scratch_bytes(chunks: &[Chunk], wave: usize) -> u64 {
    let sizes = || chunks.iter().map(Chunk::bytes);
    sizes().sum::<u64>().min((wave + IN_FLIGHT) as u64 * sizes().max().unwrap_or(0))
}

/// Moves chunks in order until one fails, and tells `landed` of each one's new page. `scratch` has `scratch_bytes` for
/// `wave`. The old pages are the caller's to dispose of.
///
/// # Safety
/// The chunks must describe mapped pages truly, and nothing else may use them or `scratch` meanwhile.
pub unsafe fn remap(
    driver: &mut Driver,
    chunks: Vec<Chunk>,
    (to, scratch, wave): (Tier, Range<Address>, usize),
    mut landed: impl FnMut(&mut Driver, Chunk, Page),
) -> Result<(), Fault> {
    let geometry = driver.backend.geometry();
    let stream = driver.backend.copy_stream(to)?;
    let most_launched = if geometry.aliases { IN_FLIGHT } else { 1 };
    let staged_at_once = if geometry.aliases && to == Tier::Spill { wave } else { 1 };
    // The launched ones come first.
    let (mut moves, mut launched) = (VecDeque::<ChunkMove>::new(), 0);
    let with_scratch = |next: &mut Address, chunk: Chunk| {
        let at = if *next + chunk.bytes() <= scratch.end { *next } else { scratch.start };
        *next = at + chunk.bytes();
        Some((at, chunk))
    };
    let mut chunks: VecDeque<_> = chunks.into_iter().scan(scratch.start, with_scratch).collect();
    let mut ran_out = Ok(());
    let mut advance = |driver: &mut Driver, moves: &mut VecDeque<ChunkMove>| {
        let is_wave_due = launched == moves.len() && launched < most_launched && ran_out.is_ok();
        for _ in 0..if is_wave_due { staged_at_once } else { 0 } {
            let Some((scratch, chunk)) = chunks.pop_front() else { break };
            let Ok(new) = driver.create(to, chunk.bytes()).map_err(|fault| ran_out = Err(fault)) else { break };
            let mut moving = ChunkMove { chunk, new, scratch, changes: Vec::new(), copied: None };
            let staged = if geometry.aliases { moving.stage(driver) } else { Ok(()) };
            // A full card may have no page tables for a whole wave until some of it has landed.
            if staged == Err(Fault::Exhausted) && !moves.is_empty() {
                moving.undo(driver);
                driver.set_aside(moving.new);
                chunks.push_front((scratch, moving.chunk));
                break;
            }
            moves.push_back(moving);
            staged?;
        }
        if let Some(moving) = moves.get_mut(launched).filter(|_| launched < most_launched) {
            launched += 1;
            if geometry.aliases { moving.launch(driver, stream) } else { moving.go_through_a_buffer(driver, stream) }?;
        } else if let Some(moving) = moves.front_mut() {
            if geometry.aliases {
                moving.land(driver)?;
            }
            launched -= 1;
            let ChunkMove { chunk, new, copied, .. } = moves.pop_front().expect("just seen");
            copied.into_iter().for_each(|event| driver.backend.recycle(event));
            landed(driver, chunk, new);
        } else {
            return ran_out.clone().map(|()| false);
        }
        Ok(true)
    };
    let result = loop {
        match advance(driver, &mut moves) {
            Ok(true) => {}
            ended => break ended.map(drop),
        }
    };
    if !moves.is_empty() {
        driver.wait_before_teardown();
    }
    for mut moving in moves.into_iter().rev() {
        moving.undo(driver);
        moving.copied.into_iter().for_each(|event| driver.backend.recycle(event));
        driver.destroy(moving.new);
    }
    // A live address may still lack its page, so this cannot wait for the next call.
    (0..UNDO_ATTEMPTS).any(|_| driver.sweep().is_ok());
    result
}

/// `remap` to the device, for a backend that can do it while other threads use the addresses.
///
/// # Safety
/// The chunks must describe mapped pages truly.
pub unsafe fn return_unseen(
    driver: &mut Driver,
    chunks: Vec<Chunk>,
    mut landed: impl FnMut(&mut Driver, Chunk, Page),
) -> Result<(), Fault> {
    for chunk in chunks {
        let new = driver.create(Tier::Device, chunk.bytes())?;
        let mut addresses = [chunk.in_heap].into_iter().chain(chunk.aliases.iter().copied());
        let returned = addresses.try_for_each(|at| {
            let ranges = chunk.contents.iter().map(|(range, _)| range.clone());
            let live: Vec<_> = ranges.filter(|range| (at..at + new.bytes).contains(&range.start)).collect();
            // SAFETY: passed on to the caller.
            unsafe { driver.backend.return_unseen(at, chunk.pages[0], &live) }
        });
        returned.inspect_err(|_| driver.destroy(new))?;
        landed(driver, chunk, new);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;

    #[test]
    fn scratch_is_no_larger_than_what_moves_or_than_a_wave_needs() {
        let page = Page { handle: 0, bytes: 2 * MIB, tier: Tier::Device };
        let chunk = || Chunk { in_heap: 0, pages: vec![page], aliases: Vec::new(), contents: Vec::new() };
        let bytes = |count| scratch_bytes(&Vec::from_iter(std::iter::repeat_with(chunk).take(count)), 64);
        assert_eq!([bytes(40), bytes(4000)], [80 * MIB, 68 * 2 * MIB]);
    }
}
