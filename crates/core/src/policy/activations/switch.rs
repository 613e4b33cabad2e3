//! Decides, after each forward and backward pass, whether the next should offload, and readies the heap for it.

use super::Allocator;
use crate::{Fault, GIB, Tier, placement::heap::pool, policy::activations::forecast::is_the_same_peak};

/// Calm passes to stay armed for when shapes vary, since the next large one may come at any time.
const PATIENCE: u32 = 256;
/// With fixed shapes, the calm passes that end the first spell of pressure, the second, and any later one.
const PROOF: [u32; 3] = [1, 16, 128];
/// Spill pages made in advance, as a divisor of the device's size, and at most.
const ADVANCE_DIVISOR: u64 = 4;
const MOST_IN_ADVANCE: u64 = 8 * GIB;
/// Fewer small pages than this do not repay waiting for the device and closing its views.
const WORTH_ENLARGING: usize = 64;

#[derive(Default)]
pub(super) struct Arming {
    pub(super) is_armed: bool,
    pub(super) has_overflowed: bool,
    pub(super) pass_peak: u64,
    /// The most that the last pass had offloaded.
    pub(super) last_away: u64,
    /// The device's size when it was armed, while its pages are large.
    pub(super) sized_for: Option<u64>,
    spells: usize,
    calm_passes: u32,
    last_peak: u64,
    last_calm_peak: u64,
}

impl Allocator {
    /// Ends a pass. Returns whether the next should report what it saves.
    pub fn end_pass(&mut self) -> Result<bool, Fault> {
        let recent_peak = self.take_recent_peak();
        let peak = std::mem::take(&mut self.arming.pass_peak);
        let last_peak = std::mem::replace(&mut self.arming.last_peak, peak);
        // Only a fall shows that shapes change: a rise may be the optimizer's state.
        let has_shrunk = peak < last_peak && !is_the_same_peak(last_peak, peak);
        self.arming.last_away = self.end_offload_pass(recent_peak, peak);
        let (was_armed, arming) = (self.arming.is_armed, &mut self.arming);
        if std::mem::take(&mut arming.has_overflowed) || arming.last_away > 0 {
            arming.spells += usize::from(!was_armed);
            (arming.is_armed, arming.calm_passes) = (true, 0);
        } else {
            arming.calm_passes = arming.calm_passes.saturating_add(1);
            let has_fixed_shapes = is_the_same_peak(std::mem::replace(&mut arming.last_calm_peak, peak), peak);
            let enough = if has_fixed_shapes { PROOF[arming.spells.clamp(1, PROOF.len()) - 1] } else { PATIENCE };
            arming.is_armed &= arming.calm_passes < enough;
        }
        if was_armed != self.arming.is_armed {
            self.forget_earlier_steps();
        }
        if self.arming.is_armed != self.arming.sized_for.is_some() && self.geometry.aliases && self.drain()? {
            self.refit()?;
        } else if has_shrunk && self.arming.sized_for.is_some() && self.captures == 0 {
            self.enlarge_pages()?;
        }
        Ok(self.arming.is_armed && self.may_spill(0))
    }

    /// Whether the last pass did not fit.
    pub fn is_strained(&self) -> bool {
        self.arming.is_armed && self.arming.calm_passes == 0
    }

    /// Pays at once what would otherwise stall many later steps.
    ///
    /// A full heap stitches its large blocks anew whenever shapes change, so it gets large pages, which it swaps
    /// back afterwards. And the next pass often needs more spill pages, as the optimizer's state arrives or a longer
    /// batch does, while making one takes ten times as long as filling it.
    fn refit(&mut self) -> Result<(), Fault> {
        let (start, size) = (self.driver.backend.now(), self.device_size());
        let old_page_bytes = self.page_bytes(Tier::Device, 0);
        self.arming.sized_for = self.arming.is_armed.then_some(size);
        let lane = self.busiest_lane();
        if self.page_bytes(Tier::Device, 0) != old_page_bytes {
            let released = self.shrink(Tier::Device, u64::MAX)?;
            self.grow_anywhere((lane, Tier::Device), released)?;
        }
        self.driver.counters.spill_nanos += (self.driver.backend.now() - start).as_nanos() as u64;
        if self.arming.is_armed {
            self.grow_anywhere((lane, Tier::Spill), (size / ADVANCE_DIVISOR).min(MOST_IN_ADVANCE))?;
        }
        Ok(())
    }

    /// `refit` had to leave the small pages under the gradients, which changing shapes would stitch in every pass.
    /// Later passes put their gradients elsewhere.
    fn enlarge_pages(&mut self) -> Result<(), Fault> {
        let (start, lane) = (self.driver.backend.now(), self.busiest_lane());
        let (free, page_bytes) = (pool(lane, Tier::Device), self.page_bytes(Tier::Device, 0));
        if self.heap.runs_of_small_pages(free, page_bytes).iter().map(|run| run.1).sum::<usize>() < WORTH_ENLARGING {
            return Ok(());
        }
        if !self.drain()? {
            return Ok(());
        }
        self.quiesce(Tier::Device)?;
        let released = self.heap.remove_small_pages(&mut self.driver, free, page_bytes);
        self.grow_anywhere((lane, Tier::Device), released)?;
        self.driver.counters.spill_nanos += (self.driver.backend.now() - start).as_nanos() as u64;
        Ok(())
    }
}
