//! A device's allocator behind its lock.

use std::{
    ops::{Deref, DerefMut},
    panic::resume_unwind,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::panicking,
};

use crate::{
    Allocator,
    lock::{Mutex, MutexGuard, lock},
};

/// A panic under the lock left the allocator half way through a change.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("elbowroom has a bug, printed above. Report it, and run without elbowroom")]
pub struct Poisoned;

pub struct Shared {
    allocator: Mutex<Allocator>,
    is_poisoned: AtomicBool,
}

/// The lock on a device's allocator. A panic while it is held poisons it for good.
pub struct Locked<'a> {
    allocator: MutexGuard<'a, Allocator>,
    is_poisoned: &'a AtomicBool,
    was_panicking: bool,
}

impl Shared {
    pub fn new(allocator: Allocator) -> Self {
        Self { allocator: Mutex::new(allocator), is_poisoned: AtomicBool::new(false) }
    }

    /// Unwinds if the lock is poisoned. Nothing that can run user code may be called while it is held.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        self.lock_unless_poisoned().unwrap_or_else(|poisoned| resume_unwind(Box::new(poisoned.to_string())))
    }

    /// For callers that must not unwind.
    #[inline]
    pub fn lock_unless_poisoned(&self) -> Result<Locked<'_>, Poisoned> {
        let allocator = lock(&self.allocator);
        if self.is_poisoned() {
            return Err(Poisoned);
        }
        Ok(Locked { allocator, is_poisoned: &self.is_poisoned, was_panicking: panicking() })
    }

    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.is_poisoned.load(Relaxed)
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if panicking() && !self.was_panicking {
            self.is_poisoned.store(true, Relaxed);
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Allocator;

    #[inline]
    fn deref(&self) -> &Allocator {
        &self.allocator
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Allocator {
        &mut self.allocator
    }
}
