//! Counts the threads that are inside an operator, and can keep others from entering one.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

use super::{Need, need};
use crate::helper::holds_the_gil;

const NAP: Duration = Duration::from_micros(500);

static INSIDE: AtomicUsize = AtomicUsize::new(0);
static IS_CLOSED: AtomicBool = AtomicBool::new(false);

thread_local!(static DEPTH: Cell<u32> = const { Cell::new(0) });

pub(super) fn is_outermost() -> bool {
    DEPTH.get() == 0
}

pub(super) fn enter() {
    if DEPTH.replace(DEPTH.get() + 1) > 0 {
        return;
    }
    INSIDE.fetch_add(1, SeqCst);
    // Whoever closed it needs the GIL back to open it.
    while IS_CLOSED.load(SeqCst) && !holds_the_gil() {
        INSIDE.fetch_sub(1, SeqCst);
        while IS_CLOSED.load(SeqCst) {
            thread::sleep(NAP);
        }
        INSIDE.fetch_add(1, SeqCst);
    }
}

pub(super) fn leave() {
    if DEPTH.replace(DEPTH.get() - 1) == 1 {
        INSIDE.fetch_sub(1, SeqCst);
    }
}

pub fn reset_in_child() {
    INSIDE.store(usize::from(!is_outermost()), SeqCst);
    IS_CLOSED.store(false, SeqCst);
}

/// No other thread enters an operator while this lives. Only a holder of the GIL may make one.
pub struct ClosedGate(());

impl ClosedGate {
    /// Keeps the seam on meanwhile.
    pub fn new() -> Self {
        need(Need::Stop, true);
        IS_CLOSED.store(true, SeqCst);
        Self(())
    }

    /// Whether all other threads have left their operators.
    pub fn has_drained(&self) -> bool {
        INSIDE.load(SeqCst) == usize::from(!is_outermost())
    }
}

impl Drop for ClosedGate {
    fn drop(&mut self) {
        IS_CLOSED.store(false, SeqCst);
        need(Need::Stop, false);
    }
}
