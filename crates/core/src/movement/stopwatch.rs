//! Times a stream's own work on the device, without its waits for copies and for the driver.

use std::time::Duration;

use crate::{Backend, Stream};

/// Bounds the marks of a pass that never ends.
const MOST_MARKS: usize = 1 << 15;
/// The longest stretches do not count, since the host may have paused in them, as it does to collect garbage.
const STRETCHES_PER_OUTLIER: usize = 32;
const MOST_OUTLIERS: usize = 3;

/// Its marks are in the backend. Each even one starts a stretch of work, and the next one ends it.
#[derive(Default)]
pub struct Stopwatch {
    /// `None` unless it has been started, and every mark has been made.
    stream: Option<Stream>,
    marks: usize,
    /// The marks that count.
    lap: usize,
}

impl Stopwatch {
    /// Does nothing if it has been started since it was last read.
    pub fn start(&mut self, backend: &mut dyn Backend, stream: Stream) {
        if self.marks == 0 {
            self.stream = Some(stream);
            self.toggle(backend);
        }
    }

    pub fn is_running_on(&self, stream: Stream) -> bool {
        self.stream == Some(stream) && self.marks % 2 == 1
    }

    /// Pauses it, or lets it go on.
    pub fn toggle(&mut self, backend: &mut dyn Backend) {
        self.marks += 1;
        self.stream = self.stream.filter(|&stream| self.marks < MOST_MARKS && backend.mark_time(stream).is_ok());
    }

    /// Makes the time up to the last pause count.
    pub fn lap(&mut self) {
        self.lap = self.marks;
    }

    pub fn has_started(&self) -> bool {
        self.marks > 0
    }

    /// The time up to the last lap, if it is known. The device must have reached every mark for that.
    pub fn take(&mut self, backend: &mut dyn Backend) -> Option<Duration> {
        let (Self { stream, lap, .. }, times) = (std::mem::take(self), backend.take_times());
        let stretches = times.get(..lap).filter(|_| stream.is_some() && lap > 0)?.chunks_exact(2);
        let mut stretches = Vec::from_iter(stretches.map(|ends| ends[1].saturating_sub(ends[0])));
        stretches.sort_unstable();
        stretches.truncate(stretches.len() - (stretches.len() / STRETCHES_PER_OUTLIER).min(MOST_OUTLIERS));
        Some(stretches.iter().sum())
    }
}
