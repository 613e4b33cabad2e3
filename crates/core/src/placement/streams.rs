//! The streams that own memory, and freed blocks that other streams may still be using.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Backend, Event, Fault, Stream};

/// A stream that has allocated, as a small number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(pub u32);

#[derive(Default)]
pub struct StreamIds {
    streams: Vec<Stream>,
    numbers: FxHashMap<Stream, StreamId>,
}

impl StreamIds {
    #[inline]
    pub fn of(&mut self, stream: Stream) -> StreamId {
        if self.streams.first() == Some(&stream) { StreamId(0) } else { self.look_up(stream) }
    }

    #[inline(never)]
    fn look_up(&mut self, stream: Stream) -> StreamId {
        *self.numbers.entry(stream).or_insert_with(|| {
            self.streams.push(stream);
            StreamId(self.streams.len() as u32 - 1)
        })
    }

    pub fn stream(&self, stream_id: StreamId) -> Stream {
        self.streams[stream_id.0 as usize]
    }

    /// The stream's stream, if it can be used outside a call that names it.
    pub fn lasting_stream(&self, stream_id: StreamId) -> Option<Stream> {
        self.streams.get(stream_id.0 as usize).copied().filter(|stream| !stream.transient)
    }
}

/// One stream's use of a freed block.
struct Use {
    stream: Stream,
    /// Missing while it could not be recorded: during graph capture, or after a failed call.
    event: Option<Event>,
}

impl Use {
    fn event(&mut self, backend: &mut dyn Backend) -> Result<Event, Fault> {
        let event = self.event.map_or_else(|| backend.record(self.stream), Ok)?;
        Ok(*self.event.insert(event))
    }
}

/// Freed blocks, oldest first, each waiting for the streams that it was recorded on.
pub struct Pending<T>(VecDeque<(T, Vec<Use>)>);

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Pending<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn blocks(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(block, _)| block)
    }

    /// Without a backend, the events are recorded when first needed.
    pub fn push(&mut self, block: T, streams: Vec<Stream>, mut backend: Option<&mut dyn Backend>) {
        let mut start =
            |stream| Use { stream, event: backend.as_mut().and_then(|backend| backend.record(stream).ok()) };
        self.0.push_back((block, streams.into_iter().map(&mut start).collect()));
    }

    /// Removes the blocks whose streams are done with them.
    pub fn take_finished(&mut self, backend: &mut dyn Backend) -> Vec<T> {
        let mut busy = FxHashSet::default();
        let mut finished = Vec::new();
        for (block, mut uses) in std::mem::take(&mut self.0) {
            uses.retain_mut(|using| {
                let Ok(event) = using.event(backend) else { return true };
                // A stream's events complete in order, so one that is not done spares asking about the later ones.
                if busy.contains(&using.stream) {
                    return true;
                }
                let done = backend.is_done(event) == Ok(true);
                if done {
                    backend.recycle(event);
                } else {
                    busy.insert(using.stream);
                }
                !done
            });
            if uses.is_empty() { finished.push(block) } else { self.0.push_back((block, uses)) }
        }
        finished
    }

    /// Removes the oldest block, once `wait` has returned true for each of its events.
    pub fn take_oldest(
        &mut self,
        backend: &mut dyn Backend,
        wait: impl Fn(&mut dyn Backend, Event) -> Result<bool, Fault>,
    ) -> Result<Option<T>, Fault> {
        let Some((_, uses)) = self.0.front_mut() else { return Ok(None) };
        for using in uses.iter_mut() {
            let event = using.event(backend)?;
            if !wait(backend, event)? {
                return Ok(None);
            }
        }
        uses.iter().filter_map(|using| using.event).for_each(|event| backend.recycle(event));
        Ok(self.0.pop_front().map(|(block, _)| block))
    }
}
