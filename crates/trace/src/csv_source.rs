//! A CSV trace as a source of events.

use std::path::{Path, PathBuf};

use elbowroom_core::Device;
use rustc_hash::FxHashMap;

use crate::{Action, Change, CsvTrace, Details, Event, Row, Site, Source, TraceError, event::MOST_LIVE_BYTES};

pub struct CsvSource {
    path: PathBuf,
    is_pipe: bool,
    unread: Option<CsvTrace>,
}

impl CsvSource {
    pub fn new(path: &Path, trace: CsvTrace) -> Self {
        Self { path: path.to_owned(), is_pipe: trace.read_progress().file_bytes.is_none(), unread: Some(trace) }
    }
}

impl Source for CsvSource {
    fn read(&mut self, each: &mut dyn FnMut(&Event), progress: &mut dyn FnMut(f64)) -> Result<Details, TraceError> {
        let trace = match self.unread.take() {
            Some(trace) => trace,
            None if self.is_pipe => {
                return Err(TraceError::Refused("it is a pipe, and must be read twice. Save it to a file".into()));
            }
            None => CsvTrace::open(&self.path)?,
        };
        let (mut live, mut live_bytes) = (FxHashMap::default(), 0);
        for row in trace.with_progress(progress) {
            let Row { line, action } = row?;
            let bad_row = |problem| TraceError::BadRow { line, problem };
            let change = match action {
                Action::Alloc { id, bytes, stream } => {
                    if live.insert(id, bytes).is_some() {
                        return Err(TraceError::allocated_twice(line, id));
                    }
                    live_bytes = bytes.saturating_add(live_bytes);
                    if live_bytes > MOST_LIVE_BYTES {
                        return Err(bad_row("over 1 EiB is live, which no device holds; check the bytes".into()));
                    }
                    Change::Alloc { id, bytes, address: 0, stream, site: 0 }
                }
                Action::Free { id } => {
                    live_bytes -= live.remove(&id).ok_or_else(|| TraceError::not_live(line, id))?;
                    Change::Free { id }
                }
                Action::Step => Change::Step,
            };
            each(&Event { nanos: 0, device: Device::Cuda(0), change });
        }
        progress(1.0);
        Ok(Details { sites: vec![Site::default()], ..Details::default() })
    }
}
