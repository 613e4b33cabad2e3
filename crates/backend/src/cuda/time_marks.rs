//! Events that note when the device reaches them.

use std::time::Duration;

use elbowroom_core::{Fault, Stream};

use super::{Cuda, api, api::Handle};

/// The events are used again, and never destroyed.
#[derive(Default)]
pub(super) struct TimeMarks {
    events: Vec<Handle>,
    used: usize,
}

impl Cuda {
    pub(super) fn add_time_mark(&mut self, stream: Stream) -> Result<(), Fault> {
        let _entered = self.enter(self.ordinal)?;
        if self.is_capturing(stream) {
            return Err(Fault::Failed("a stream that is capturing a graph cannot be timed".into()));
        }
        let TimeMarks { events, used } = &mut self.time_marks;
        if *used == events.len() {
            let mut event = 0;
            call!(self.api, cuEventCreate(&mut event, 0))?;
            events.push(event);
        }
        call!(self.api, cuEventRecord(events[*used], stream.handle)).map(|()| *used += 1)
    }

    pub(super) fn read_time_marks(&mut self) -> Vec<Duration> {
        let used = std::mem::take(&mut self.time_marks.used);
        let Ok(_entered) = self.enter(self.ordinal) else { return Vec::new() };
        let events = &self.time_marks.events[..used];
        let since_the_first = |&event: &Handle| {
            let mut milliseconds = 0.0;
            call!(self.api, cuEventElapsedTime?(&mut milliseconds, events[0], event)).ok()?;
            Duration::try_from_secs_f32(milliseconds / 1e3).ok()
        };
        events.iter().map_while(since_the_first).collect()
    }
}
