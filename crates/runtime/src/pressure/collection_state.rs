//! Whether a garbage collection is wanted, and which thread is running it.

use std::{
    cell::Cell,
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use elbowroom_core::Device;
use elbowroom_holders::Moment;

use crate::lock_order::{Rank, RankedGuard, RankedMutex};

/// After this long the main thread collects, if the thread that asked has not.
const OVERDUE: Duration = Duration::from_secs(1);

/// For the warning that follows if collecting does not help: the holders at the first request, and its serial number.
pub(super) type FirstScans = BTreeMap<Device, Option<(Moment, u64)>>;

thread_local!(static IS_COLLECTING: Cell<bool> = const { Cell::new(false) });

pub struct CollectionState {
    state: RankedMutex<Requests>,
    is_wanted: AtomicBool,
    is_running: AtomicBool,
}

#[derive(Default)]
pub struct Requests {
    wanted_since: Option<Instant>,
    /// Counts the collections.
    round: u64,
    pub(super) first_scans: FirstScans,
}

impl Default for CollectionState {
    fn default() -> Self {
        let [is_wanted, is_running] = Default::default();
        Self { state: RankedMutex::new(Rank::Collection, Requests::default()), is_wanted, is_running }
    }
}

impl CollectionState {
    pub fn lock(&self) -> RankedGuard<'_, Requests> {
        self.state.lock()
    }

    pub fn reset_in_child(&self) {
        self.is_running.store(IS_COLLECTING.get(), SeqCst);
    }

    /// Returns the round.
    pub(super) fn want(&self) -> u64 {
        let mut state = self.lock();
        state.wanted_since.get_or_insert_with(Instant::now);
        self.is_wanted.store(true, SeqCst);
        state.round
    }

    pub(super) fn wanted_round(&self) -> Option<u64> {
        self.is_wanted.load(SeqCst).then(|| self.lock().round)
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.lock().wanted_since.is_some_and(|since| since.elapsed() > OVERDUE)
    }

    pub(super) fn end_round(&self) -> FirstScans {
        let mut state = self.lock();
        self.is_wanted.store(false, SeqCst);
        (state.wanted_since, state.round) = (None, state.round + 1);
        std::mem::take(&mut state.first_scans)
    }

    /// Returns false if another thread is collecting, or this one is already.
    pub(super) fn start_running(&self) -> bool {
        !self.is_running.swap(true, SeqCst) && !IS_COLLECTING.replace(true)
    }

    pub(super) fn stop_running(&self) {
        IS_COLLECTING.set(false);
        self.is_running.store(false, SeqCst);
    }
}
