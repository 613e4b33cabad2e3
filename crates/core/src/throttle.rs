//! Keeps a chore that interrupts the program to a small share of its time, however slow the chore becomes.

use std::time::{Duration, Instant};

/// The rest after a chore, as a multiple of what it took.
const REST: u32 = 32;

pub struct Throttle {
    last_took: Duration,
    next: Option<Instant>,
}

impl Throttle {
    pub const FRESH: Self = Self { last_took: Duration::ZERO, next: None };

    pub fn is_due(&self, now: Instant) -> bool {
        self.next.is_none_or(|next| now >= next)
    }

    /// Goes by the quicker of the last two chores, since a lone slow one had real work, such as moving a model.
    pub fn note(&mut self, start: Instant, end: Instant) {
        let took = end - start;
        let usual = took.min(std::mem::replace(&mut self.last_took, took));
        self.next = Some(end + usual * REST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(50);

    /// Offers a chore at each of `ticks`. Returns how many ran, and their share of the time.
    fn run(ticks: u32, took: impl Fn(u32) -> Duration) -> (u32, f64) {
        let (mut throttle, mut now, mut chores, mut busy) = (Throttle::FRESH, Instant::now(), 0, Duration::ZERO);
        for _ in 0..ticks {
            now += TICK;
            if throttle.is_due(now) {
                throttle.note(now, now + took(chores));
                (now, busy, chores) = (now + took(chores), busy + took(chores), chores + 1);
            }
        }
        (chores, busy.div_duration_f64(busy + TICK * ticks))
    }

    #[test]
    fn slow_chores_take_a_small_share_and_still_run() {
        for millis in [5, 50, 500, 5000] {
            let (_, share) = run(1_000_000, |_| Duration::from_millis(millis));
            assert!((0.02..0.031).contains(&share), "{millis} ms: {share}");
        }
    }

    #[test]
    fn quick_chores_miss_no_tick_even_after_a_slow_one() {
        assert_eq!(run(100, |chore| Duration::from_millis(if chore == 7 { 3000 } else { 1 })).0, 100);
    }
}
