//! Knows when a copy of a weight would come after every write to it, so that the copy may be made ahead or used again.
//!
//! A read proves nothing: a program may read while another stream writes, throw that result away, and read again later.

use super::operator::Caller;
use crate::{Allocator, Event, Fault, Stream};

/// What may still be writing to one weight.
#[derive(Clone, Copy, Default)]
pub struct LastWrite {
    /// Its number among all writes.
    number: u64,
    /// The stream of every write that may not have ended, if they share one.
    stream: Option<Stream>,
    pointer: Pointer,
}

/// Who has taken the address for a call that may not have been queued yet.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pointer {
    #[default]
    Nobody,
    Thread(u64),
    Several,
}

#[derive(Default)]
pub struct Writes {
    count: u64,
    /// Writes up to this number have ended.
    ended: u64,
    /// Marks all the work that the device had after that many writes.
    fence: Option<(Event, u64)>,
}

impl Writes {
    /// For a block that anything may have been writing to.
    pub fn unknown(&mut self) -> LastWrite {
        self.count += 1;
        LastWrite { number: self.count, ..LastWrite::default() }
    }

    /// Follows an operator that has queued a write on `stream`.
    pub fn note(&mut self, last: &mut LastWrite, stream: Stream) {
        let is_only_stream = last.number <= self.ended || last.stream == Some(stream);
        *last = LastWrite { stream: is_only_stream.then_some(stream), pointer: last.pointer, ..self.unknown() };
    }

    pub fn note_pointer(last: &mut LastWrite, thread: u64) {
        let is_only_thread = [Pointer::Nobody, Pointer::Thread(thread)].contains(&last.pointer);
        last.pointer = if is_only_thread { Pointer::Thread(thread) } else { Pointer::Several };
    }

    /// Whether a copy that follows the work now queued on `stream` comes after the last write.
    pub fn is_settled(&self, last: LastWrite, stream: Stream) -> bool {
        last.pointer == Pointer::Nobody && (last.number <= self.ended || last.stream == Some(stream))
    }

    /// The same for a caller that is about to read the weight. If not, it starts to find out when that will be so.
    pub fn settle(&mut self, last: &mut LastWrite, caller: Caller, allocator: &mut Allocator) -> Result<bool, Fault> {
        // The thread has come back from the call for which it took the address.
        if last.pointer == Pointer::Thread(caller.thread) {
            *last = self.unknown();
        }
        if !self.is_settled(*last, caller.stream) && last.pointer == Pointer::Nobody {
            self.poll(allocator)?;
            if self.fence.is_none() && !self.is_settled(*last, caller.stream) {
                self.fence = allocator.backend().record_all()?.map(|event| (event, self.count));
                // An older driver cannot mark all work.
                if self.fence.is_none() && allocator.drain()? {
                    self.ended = self.count;
                }
                self.poll(allocator)?;
            }
        }
        Ok(self.is_settled(*last, caller.stream))
    }

    /// No graph may be being captured.
    pub fn poll(&mut self, allocator: &mut Allocator) -> Result<(), Fault> {
        if let Some((event, count)) = self.fence
            && allocator.backend().is_done(event)?
        {
            self.ended = count;
            self.drop_fence(allocator);
        }
        Ok(())
    }

    pub fn drop_fence(&mut self, allocator: &mut Allocator) {
        self.fence.take().into_iter().for_each(|(event, _)| allocator.backend().recycle(event));
    }
}
