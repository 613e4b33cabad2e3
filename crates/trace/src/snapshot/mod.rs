//! Reads the pickles of `torch.cuda.memory._dump_snapshot()`.
//!
//! `pickle` turns the bytes into `values`, and `records` picks out what matters, so that the values can be dropped.
//! `history` works out what came before each device's first entry, and `events` plays them.

mod events;
mod history;
mod phases;
mod pickle;
mod records;
mod stacks;
mod values;

use self::{history::History, records::Annotation, stacks::Stacks};
use crate::{Details, Event, Source, TraceError, byte_reader::Stream};

/// How much of the first read goes to unpickling.
const LOADING_SHARE: f64 = 0.8;

/// Loaded by the first read, which can show progress.
pub struct Snapshot {
    unread: Option<Stream>,
    /// Or why there are none.
    contents: Result<Contents, String>,
}

struct Contents {
    histories: Vec<History>,
    annotations: Vec<Annotation>,
    stacks: Stacks,
}

impl Snapshot {
    pub fn new(stream: Stream) -> Result<Self, TraceError> {
        pickle::check_size(stream.gauge.file_bytes.unwrap_or(0))?;
        Ok(Self { unread: Some(stream), contents: Err(String::new()) })
    }
}

impl Source for Snapshot {
    fn read(&mut self, each: &mut dyn FnMut(&Event), progress: &mut dyn FnMut(f64)) -> Result<Details, TraceError> {
        let mut done = 0.0;
        if let Some(stream) = self.unread.take() {
            self.contents = pickle::load(stream, &mut |share| progress(share * LOADING_SHARE))
                .and_then(|pickle| records::extract(&pickle))
                .map_err(|error| error.to_string());
            done = LOADING_SHARE;
        }
        let contents = self.contents.as_ref().map_err(|message| TraceError::Refused(message.clone()))?;
        let details = events::play(contents, each, &mut |share| progress(done + share * (1.0 - done)))?;
        progress(1.0);
        Ok(details)
    }
}

fn past_limit(what: &str) -> TraceError {
    TraceError::Refused(format!("it {what}, which is past the limit for a snapshot. Check that it is one"))
}

/// The start of a text from the file, so that one long name cannot be copied many times over.
fn clipped(text: &str) -> &str {
    const MOST_CHARACTERS: usize = 512;
    text.char_indices().nth(MOST_CHARACTERS).map_or(text, |(end, _)| &text[..end])
}
