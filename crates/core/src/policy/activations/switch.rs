//! Decides, after each forward and backward pass, whether the next should offload, and prepares the heap for it. A pass
//! that turns out not to fit is joined while it runs.

use super::{forecast::is_the_same_peak, lookout::Lookout, offload::Activations};
use crate::{Allocator, Fault, GIB};

/// When shapes vary, offloading stays on for this many passes that fit, since the next large one may come at any time.
const FITTING_PASSES_WITH_VARYING_SHAPES: u32 = 256;
/// With fixed shapes, the passes that must fit to switch it off the first time, the second, and any later time.
const FITTING_PASSES_WITH_FIXED_SHAPES: [u32; 3] = [1, 16, 128];
const LASTING_PASSES: u32 = 5;
/// Changing the pages of a larger heap, and changing them back, takes half a second. One large batch is not worth that.
const SLOW_TO_RESIZE: u64 = 8 * GIB;

#[derive(Default)]
pub struct Switch {
    is_on: bool,
    times_switched_on: usize,
    /// The most that the last pass had offloaded or dropped.
    last_offloaded: u64,
    /// Passes in a row that fitted.
    fitting_passes: u32,
    /// The passes that have not fitted since it was switched on.
    full_passes: u32,
    last_peak: u64,
    last_fitting_peak: u64,
    lookout: Lookout,
    /// The peak that the lookout expects of this pass, if that does not fit.
    foreseen: Option<u64>,
    has_joined: bool,
}

impl Switch {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn last_peak(&self) -> u64 {
        self.last_peak
    }

    pub fn last_offloaded(&self) -> u64 {
        self.last_offloaded
    }

    pub fn last_pass_did_not_fit(&self) -> bool {
        self.is_on && self.fitting_passes == 0
    }

    /// Whether the next request must go past `look_out` or be considered for steering.
    #[inline(always)]
    pub fn wants_to_see(&self, serial: u64) -> bool {
        self.is_on || self.lookout.is_due(serial)
    }

    /// Returns whether the pass has just been found too large.
    pub fn look_out(&mut self, allocator: &mut Allocator) -> bool {
        let forecast = self.lookout.is_due(allocator.serial()).then(|| self.lookout.sample(allocator.own_live()));
        let Some(peak) = forecast.flatten() else { return false };
        let is_possible = allocator.may_spill(0) && !allocator.is_capturing();
        // The first test spares most passes a call to the driver.
        let is_too_large =
            is_possible && peak > allocator.counters().reserved.current && peak > allocator.device_size();
        is_too_large && self.foreseen.replace(peak).is_none()
    }

    pub fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// Whether a pass that is not being offloaded needs that, or has been joined.
    pub fn is_alert(&self) -> bool {
        self.has_joined || self.foreseen.is_some()
    }

    pub fn should_join(&self, has_overflowed: bool) -> bool {
        !self.is_on && !self.has_joined && (has_overflowed || self.foreseen.is_some())
    }

    pub fn join_pass(&mut self, activations: Activations) {
        self.has_joined = true;
        activations.saved.forecast.join_pass(self.lookout.base().unwrap_or(0), self.foreseen.unwrap_or(0));
        activations.saved.is_open_ended = self.foreseen.is_none();
        activations.recompute.pass.is_partial = true;
    }

    /// Gives up a pass whose graph has gone with no backward. Returns whether there was one.
    pub fn leave_pass(&mut self, mut activations: Activations) -> bool {
        if activations.recompute.pass.is_in_backward {
            return false;
        }
        self.foreseen = None;
        let is_over = self.has_joined && activations.saved.is_empty() && end_replays(&mut activations) == Ok(true);
        if is_over {
            self.has_joined = false;
            activations.end_pass(0, 0);
            activations.history.excuse_pass();
        }
        is_over
    }

    pub fn end_pass(&mut self, mut activations: Activations) -> Result<(), Fault> {
        let recent_peak = activations.history.take_recent_peak(activations.allocator);
        let (peak, has_overflowed) = activations.history.end_pass(activations.saved.room);
        let last_peak = std::mem::replace(&mut self.last_peak, peak);
        let was_unplanned = activations.recompute.is_unplanned();
        self.last_offloaded = activations.end_pass(recent_peak, peak);
        let (was_joined, was_foreseen) = (std::mem::take(&mut self.has_joined), self.foreseen.take().is_some());
        // Such a pass may have dropped tensors on a guess.
        if (was_joined || was_unplanned) && !has_overflowed && peak <= activations.saved.room {
            self.last_offloaded = 0;
        }
        let did_not_fit = has_overflowed || self.last_offloaded > 0;
        let is_one_batch = was_foreseen && self.times_switched_on == 0 && self.lookout.are_shapes_fixed();
        if did_not_fit && is_one_batch && activations.saved.room > SLOW_TO_RESIZE {
            self.times_switched_on = 1;
        } else if did_not_fit {
            self.times_switched_on += usize::from(!self.is_on);
            self.full_passes = if self.is_on { self.full_passes.saturating_add(1) } else { 1 };
            (self.is_on, self.fitting_passes) = (true, 0);
        } else {
            self.fitting_passes = self.fitting_passes.saturating_add(1);
            let enough = if is_the_same_peak(std::mem::replace(&mut self.last_fitting_peak, peak), peak) {
                // Pressure that has lasted is likely to come back, as it does when a few shapes take turns.
                let lasting = if self.full_passes >= LASTING_PASSES { self.full_passes.saturating_mul(4) } else { 0 };
                let usual = FITTING_PASSES_WITH_FIXED_SHAPES[self.times_switched_on.clamp(1, 3) - 1];
                usual.max(lasting.min(FITTING_PASSES_WITH_VARYING_SHAPES))
            } else {
                FITTING_PASSES_WITH_VARYING_SHAPES
            };
            self.is_on &= self.fitting_passes < enough;
        }
        self.is_on |= activations.has_dropped() || activations.recompute.is_forced;
        self.lookout.end_pass(activations.allocator.serial(), peak, self.is_on);
        if !self.is_on {
            end_replays(&mut activations)?;
        }
        // Only a fall shows that shapes change: a rise may be the optimizer's state.
        let have_shapes_changed = peak < last_peak && !is_the_same_peak(last_peak, peak);
        let is_streaming = activations.streaming.is_active();
        self.prepare_heap(activations.allocator, is_streaming, have_shapes_changed)?;
        if self.is_on && !is_streaming {
            activations.allocator.refill_scalar_slots();
        } else {
            activations.allocator.remove_scalar_slots();
        }
        Ok(())
    }

    /// Pays at once what would otherwise stall many later steps.
    ///
    /// A full heap stitches its large blocks again whenever shapes change, so it gets large pages while offloading.
    /// The small pages under the first gradients must wait for a later pass, which puts its gradients elsewhere.
    fn prepare_heap(
        &self,
        allocator: &mut Allocator,
        is_streaming: bool,
        have_shapes_changed: bool,
    ) -> Result<(), Fault> {
        // Streaming chooses the size of its own pages.
        if !is_streaming
            && self.is_on != allocator.has_large_pages()
            && allocator.geometry().aliases
            && allocator.drain()?
        {
            allocator.measure_the_bus_again();
            let size = self.is_on.then(|| allocator.device_size());
            allocator.resize_pages(size)
        } else if have_shapes_changed && allocator.has_large_pages() && !allocator.is_capturing() {
            allocator.enlarge_pages()
        } else {
            Ok(())
        }
    }
}

/// Writes on other streams will no longer be seen, so the replays that read their targets must have ended. Returns whether
/// they have.
fn end_replays(activations: &mut Activations) -> Result<bool, Fault> {
    let have_ended = activations.recompute.replay_reads.is_empty() || activations.allocator.drain()?;
    if have_ended {
        activations.recompute.replay_reads.clear();
    }
    Ok(have_ended)
}
