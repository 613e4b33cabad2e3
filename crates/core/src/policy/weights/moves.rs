//! Moves weights between the device and spill pages until a plan is met.

use super::{
    spread::Candidate,
    state::{Active, Plan},
};
use crate::{Address, Fault, MIB, allocator::Permit, policy::long_lived::LongLived};

/// Weights leave and return in turns of this size, so that few spill pages are needed beyond those that stay.
const BATCH: u64 = 256 * MIB;
/// A weight's first and last pages may have to stay for its neighbours. More are then chosen, up to this many times.
const ATTEMPTS: u32 = 8;

impl Active {
    /// The permits are for leaving the device and for returning to it.
    pub(super) fn move_weights(
        &mut self,
        plan: &Plan,
        permits: (Permit, Permit),
        mover: &mut LongLived,
    ) -> Result<(), Fault> {
        if mover.allocator.is_capturing() || !mover.allocator.drain()? {
            return Ok(());
        }
        if plan.may_return {
            self.copies.release_all(mover.allocator);
            let choice = self.choose(mover, plan.wanted, true);
            let off = [addresses(&choice.off), self.small.idle(mover.allocator)].concat();
            exchange(&off, &addresses(&choice.on), plan.wanted, permits, mover)?;
        }
        self.send_out(plan.wanted, permits.0, mover)?;
        let stranded = self.small.stranded(mover);
        if !stranded.is_empty() {
            self.copies.release_all(mover.allocator);
            mover.relocate(|allocator| allocator.move_to_device(&stranded, u64::MAX, permits.1))?;
            // Their pages may have brought parts of weights back.
            self.send_out(plan.wanted, permits.0, mover)?;
        }
        Ok(())
    }

    fn send_out(&mut self, wanted: u64, permit: Permit, mover: &mut LongLived) -> Result<(), Fault> {
        let limit = mover.allocator.limits().spill;
        for attempt in 0..ATTEMPTS {
            let spilled = self.spilled(mover);
            let Some(missing) = wanted.checked_sub(spilled).filter(|&missing| missing > 0) else { break };
            let choice = self.choose(mover, spilled + (missing << attempt), false);
            let off = [addresses(&choice.off), self.small.idle(mover.allocator)].concat();
            mover.relocate(|allocator| allocator.move_off_device(&off, missing, limit, permit))?;
            if choice.on.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

fn addresses(candidates: &[Candidate]) -> Vec<Address> {
    candidates.iter().map(|candidate| candidate.address).collect()
}

/// Sends `off` out until `wanted` of its bytes are spilled, and brings `on` back as that makes room.
fn exchange(
    off: &[Address],
    on: &[Address],
    wanted: u64,
    (outward, inward): (Permit, Permit),
    mover: &mut LongLived,
) -> Result<(), Fault> {
    let limit = mover.allocator.limits().spill;
    let spilled = |mover: &LongLived, blocks: &[Address]| mover.allocator.placement(Some(blocks))[1];
    // A page that both kinds of weight share could otherwise go to and fro.
    for _ in 0..=wanted / BATCH + 1 {
        let (before, missing) = (spilled(mover, off), wanted.saturating_sub(spilled(mover, off)));
        if missing > 0 {
            mover.relocate(|allocator| allocator.move_off_device(off, missing.min(BATCH), limit, outward))?;
        }
        let (after, misplaced) = (spilled(mover, off), spilled(mover, on));
        let surplus = (after + misplaced).saturating_sub(wanted);
        if surplus > 0 && misplaced > 0 {
            mover.relocate(|allocator| allocator.move_to_device(on, surplus, inward))?;
        }
        if after == before {
            break;
        }
    }
    // The last of those chosen may be larger than was needed.
    let (surplus, last_first) = (spilled(mover, off).saturating_sub(wanted), Vec::from_iter(off.iter().rev().copied()));
    if surplus > 0 {
        mover.relocate(|allocator| allocator.move_to_device(&last_first, surplus, inward))
    } else {
        Ok(())
    }
}
