//! The rungs of the pressure ladder that must run outside the allocator's lock.

use std::time::Duration;

use crate::{Address, Refusal, Shared, Shortfall, Stream};

/// The process's other ways to free memory. They run with no lock of ours held, but inside an allocation, where the
/// framework may hold its own. So none may run a finalizer.
pub trait Relief {
    /// Frees what other processes have finished with, empties the foreign allocator's cache, and reports what it holds.
    fn trim_foreign(&self) {}

    fn may_collect(&self) -> bool {
        false
    }

    /// Has garbage collected as soon as that is safe, and `Allocator::settle` called.
    fn schedule_collection(&self) {}

    /// The bytes that a collection is known to free. Where that is less than `wanted`, 0 will do.
    fn garbage(&self, _wanted: u64) -> u64 {
        0
    }

    /// False only if little from earlier steps can be garbage. Asked while offloading, when a refusal says little.
    fn may_have_old_garbage(&self) -> bool {
        true
    }

    fn may_spill(&self) -> bool {
        true
    }

    /// Follows a request that was met by spilling.
    fn spilled(&self) {}
}

pub struct NoRelief;

impl Relief for NoRelief {}

/// Keeps collections that free too little to a small share of the run.
#[derive(Default)]
pub(crate) struct Backoff {
    next: Duration,
    fruitless: u32,
    /// What the last fruitless try took.
    took: Duration,
    /// The next collection will free what no look takes for garbage.
    pub(crate) is_promising: bool,
}

impl Backoff {
    /// The first pause, as a multiple of what the collection took. Each further failure doubles it.
    const PAUSE: u32 = 64;
    const MOST_DOUBLINGS: u32 = 4;

    pub(crate) fn promising() -> Self {
        Self { is_promising: true, ..Self::default() }
    }

    pub(crate) fn note(&mut self, took: Duration, now: Duration, helped: bool) {
        let pause = took * (Self::PAUSE << self.fruitless.min(Self::MOST_DOUBLINGS));
        *self = if helped {
            Self::default()
        } else {
            Self { next: now + pause, fruitless: self.fruitless + 1, took, is_promising: false }
        };
    }
}

impl Shared {
    #[inline]
    pub fn allocate(&self, bytes: u64, stream: Stream, relief: &impl Relief) -> Result<Address, Refusal> {
        let cached = self.lock().allocate_cached(bytes, stream);
        cached.map_or_else(|| self.allocate_slowly(bytes, stream, relief), Ok)
    }

    #[cold]
    fn allocate_slowly(&self, bytes: u64, stream: Stream, relief: &impl Relief) -> Result<Address, Refusal> {
        let first = self.lock().allocate(bytes, stream);
        match first {
            Err(Refusal::Full(_)) => self.climb(bytes, stream, relief),
            result => result,
        }
    }

    fn climb(&self, bytes: u64, stream: Stream, relief: &impl Relief) -> Result<Address, Refusal> {
        let (has_foreign, is_capturing, is_due, may_spill, looks_first) = {
            let mut allocator = self.lock();
            allocator.counters_mut().retries += 1;
            let is_due = allocator.backend().now() >= allocator.backoff.next && !allocator.is_borrowing();
            (
                allocator.foreign().reserved > 0 || allocator.has_shared(),
                allocator.is_capturing(),
                is_due,
                allocator.may_spill(0),
                allocator.is_offloading() && !allocator.backoff.is_promising,
            )
        };
        if has_foreign {
            relief.trim_foreign();
        }
        let (may_spill, may_collect) = (may_spill && relief.may_spill(), !is_capturing && relief.may_collect());
        let is_due = is_due && may_collect && !(may_spill && looks_first && self.rules_out_old_garbage(relief));
        let mut allocator = self.lock();
        // One lock for both, since spilling counts on what the refusal has just gathered.
        let mut result = allocator.allocate(bytes, stream);
        if !matches!(result, Err(Refusal::Full(_))) {
            return result;
        }
        if is_due && allocator.backend().now() >= allocator.backoff.next {
            allocator.start_borrowing(0);
        }
        if may_spill {
            result = allocator.allocate_spilled(bytes, stream);
            result.iter().for_each(|&address| allocator.note_borrowed(address, None));
        }
        let mut is_borrowing = allocator.is_borrowing();
        drop(allocator);
        if may_collect && let Err(Refusal::Full(shortfall)) = &result {
            result = self.borrow_against_garbage(shortfall, stream, relief);
            is_borrowing = self.lock().is_borrowing();
        }
        match &result {
            _ if is_borrowing => relief.schedule_collection(),
            Ok(_) => relief.spilled(),
            Err(_) => {}
        }
        if matches!(result, Err(Refusal::Full(_))) {
            self.lock().counters_mut().failures += 1;
        }
        result
    }

    /// An error cannot be taken back, so a request that would fail goes on if garbage is all that keeps it out.
    fn borrow_against_garbage(
        &self,
        shortfall: &Shortfall,
        stream: Stream,
        relief: &impl Relief,
    ) -> Result<Address, Refusal> {
        let (known, granule) = {
            let allocator = self.lock();
            (allocator.known_garbage(), allocator.geometry().granule)
        };
        let wanted = shortfall.missing().max(shortfall.requested.min(granule));
        let garbage = if known >= wanted || shortfall.is_absurd() { known } else { relief.garbage(wanted) };
        let mut allocator = self.lock();
        // Another thread may have collected it meanwhile.
        let now = match allocator.allocate(shortfall.requested, stream) {
            Err(Refusal::Full(now)) => Shortfall { spill_limit: shortfall.spill_limit, ..*now },
            result => return result,
        };
        if garbage < wanted.max(now.missing()) {
            return Err(Refusal::Full(Box::new(now)));
        }
        allocator.start_borrowing(garbage);
        allocator.borrow(&now, stream)
    }

    /// A look that finds none counts as another fruitless collection.
    fn rules_out_old_garbage(&self, relief: &impl Relief) -> bool {
        let start = self.lock().backend().now();
        if relief.may_have_old_garbage() {
            return false;
        }
        let mut allocator = self.lock();
        let now = allocator.backend().now();
        let took = allocator.backoff.took.max(now - start);
        allocator.backoff.note(took, now, false);
        true
    }
}
