//! The allocator's lock. It is nearly always free and held for nanoseconds, so what matters is that unlocking is a
//! plain store: `std::sync::Mutex` needs a second atomic exchange, 10% of the cost of an allocation.
//!
//! `parking_lot` is as fast with one thread, 70% slower with two on two cores, and 15% faster with eight. It is also
//! not safe across `fork`: unlocking in the child may hand the lock to a thread that exists only in the parent.

#[cfg(feature = "shuttle")]
pub use shuttle::sync::{Mutex, MutexGuard};
#[cfg(not(feature = "shuttle"))]
pub use spin::mutex::{SpinMutex as Mutex, SpinMutexGuard as MutexGuard};

#[cfg(feature = "shuttle")]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no thread panicked")
}

#[cfg(not(feature = "shuttle"))]
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.try_lock().unwrap_or_else(|| wait_for(mutex))
}

/// Spins, then yields, then sleeps, since the holder may be descheduled or waiting for the device.
#[cfg(not(feature = "shuttle"))]
#[cold]
fn wait_for<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let mut attempts = 0u32;
    loop {
        if let Some(guard) = (!mutex.is_locked()).then(|| mutex.try_lock()).flatten() {
            return guard;
        }
        attempts = attempts.saturating_add(1);
        match attempts {
            ..100 => std::hint::spin_loop(),
            100..200 => std::thread::yield_now(),
            _ => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
    }
}
