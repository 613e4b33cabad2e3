//! The allocator behind its lock, and the rungs of the pressure ladder that must run outside that lock.

use std::time::Duration;

use crate::{
    Address, Allocator, Refusal, Shortfall, Stream,
    lock::{Mutex, MutexGuard, lock},
};

/// The process's other ways to free memory. They run with no lock held, and may allocate and free.
pub trait Relief {
    /// Frees what other processes have finished with, empties the foreign allocator's cache, and reports what it holds.
    fn trim_foreign(&self) {}

    /// Collects garbage within a deadline. Returns whether a collection ran to its end.
    fn collect(&self) -> bool {
        false
    }

    /// False only if less than `bytes` can be garbage. Asked after collections have freed too little.
    fn may_have_garbage(&self, _bytes: u64) -> bool {
        true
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
    is_promising: bool,
}

impl Backoff {
    /// The first pause, as a multiple of what the collection took. Each further failure doubles it.
    const PAUSE: u32 = 64;
    const MOST_DOUBLINGS: u32 = 4;

    pub(crate) fn promising() -> Self {
        Self { is_promising: true, ..Self::default() }
    }

    fn note(&mut self, took: Duration, now: Duration, helped: bool) {
        let pause = took * (Self::PAUSE << self.fruitless.min(Self::MOST_DOUBLINGS));
        *self = if helped {
            Self::default()
        } else {
            Self { next: now + pause, fruitless: self.fruitless + 1, took, is_promising: false }
        };
    }
}

/// The lock on a device's allocator.
pub type Locked<'a> = MutexGuard<'a, Allocator>;

pub struct Shared(Mutex<Allocator>);

impl Shared {
    pub fn new(allocator: Allocator) -> Self {
        Self(Mutex::new(allocator))
    }

    /// Nothing that can run user code may be called while this is held.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        lock(&self.0)
    }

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
        let (has_foreign, may_collect, is_due, may_spill, looks_first) = {
            let mut allocator = self.lock();
            allocator.counters_mut().retries += 1;
            let is_due = allocator.backend().now() >= allocator.backoff.next;
            (
                allocator.foreign().reserved > 0 || allocator.has_shared(),
                !allocator.is_capturing(),
                is_due,
                allocator.may_spill(0),
                allocator.is_offloading() && !allocator.backoff.is_promising,
            )
        };
        if has_foreign {
            relief.trim_foreign();
        }
        let may_spill = may_spill && relief.may_spill();
        let is_due = is_due && !(may_spill && may_collect && looks_first && self.rules_out_old_garbage(relief));
        let attempt = |spill: bool| {
            let mut allocator = self.lock();
            // One lock for both, since spilling counts on what the refusal has just gathered.
            match allocator.allocate(bytes, stream) {
                Err(Refusal::Full(_)) if spill => {
                    let result = allocator.allocate_spilled(bytes, stream);
                    drop(allocator);
                    result.inspect(|_| relief.spilled())
                }
                result => result,
            }
        };
        // While backing off, spilling comes first. Failure waits for any collection that could prevent it.
        let mut result = attempt(may_spill && !(may_collect && is_due));
        let could_help = |shortfall: &Shortfall| is_due || relief.may_have_garbage(shortfall.missing());
        if may_collect && matches!(&result, Err(Refusal::Full(shortfall)) if could_help(shortfall)) {
            result = self.collect_then(relief, || attempt(false));
            if may_spill && matches!(result, Err(Refusal::Full(_))) {
                result = attempt(true);
            }
        }
        if matches!(result, Err(Refusal::Full(_))) {
            self.lock().counters_mut().failures += 1;
        }
        result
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

    fn collect_then(
        &self,
        relief: &impl Relief,
        retry: impl Fn() -> Result<Address, Refusal>,
    ) -> Result<Address, Refusal> {
        let start = self.lock().backend().now();
        let collected = relief.collect();
        let result = retry();
        let mut allocator = self.lock();
        let now = allocator.backend().now();
        allocator.backoff.note(now - start, now, result.is_ok());
        let counters = allocator.counters_mut();
        counters.collections += u64::from(collected);
        counters.collection_nanos += (now - start).as_nanos() as u64;
        result
    }
}
