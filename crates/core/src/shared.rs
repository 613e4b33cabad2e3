//! A device's manager behind its lock.

use std::{
    ops::{Deref, DerefMut},
    panic::resume_unwind,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::panicking,
};

use crate::{
    Manager,
    lock::{Mutex, MutexGuard, lock},
};

/// A panic under the lock left the allocator half way through a change.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("elbowroom has a bug, printed above. Report it, and run without elbowroom")]
pub struct Poisoned;

pub struct SharedManager {
    manager: Mutex<Manager>,
    is_poisoned: AtomicBool,
}

/// The lock on a device's manager. A panic while it is held poisons it for good.
pub struct ManagerGuard<'a> {
    manager: MutexGuard<'a, Manager>,
    is_poisoned: &'a AtomicBool,
    was_panicking: bool,
}

impl SharedManager {
    pub fn new(manager: Manager) -> Self {
        Self { manager: Mutex::new(manager), is_poisoned: AtomicBool::new(false) }
    }

    /// Unwinds if the lock is poisoned. Nothing that can run user code may be called while it is held.
    #[inline]
    pub fn lock(&self) -> ManagerGuard<'_> {
        self.lock_unless_poisoned().unwrap_or_else(|poisoned| resume_unwind(Box::new(poisoned.to_string())))
    }

    /// For callers that must not unwind.
    #[inline]
    pub fn lock_unless_poisoned(&self) -> Result<ManagerGuard<'_>, Poisoned> {
        let manager = lock(&self.manager);
        if self.is_poisoned() {
            return Err(Poisoned);
        }
        Ok(ManagerGuard { manager, is_poisoned: &self.is_poisoned, was_panicking: panicking() })
    }

    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.is_poisoned.load(Relaxed)
    }
}

impl Drop for ManagerGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if panicking() && !self.was_panicking {
            self.is_poisoned.store(true, Relaxed);
        }
    }
}

impl Deref for ManagerGuard<'_> {
    type Target = Manager;

    #[inline]
    fn deref(&self) -> &Manager {
        &self.manager
    }
}

impl DerefMut for ManagerGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Manager {
        &mut self.manager
    }
}
