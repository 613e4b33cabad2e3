//! Writes a recording as the job runs, and thins it when it reaches its size limit.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use elbowroom_core::Device;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{
    columns,
    frames::{Kind, frame, signature},
    json_frames::{Gap, Header},
    locking::{claim, lock},
};
use crate::{Change, Event, Phase, Site, SiteId, Skipped};

pub const SMALLEST_LIMIT: u64 = 1 << 16;
/// The file is kept or dropped in spans of this part of the limit.
const SPANS: u64 = 16;
const MOST_GAPS: usize = 64;
const LONGEST_CHUNK: u64 = 1 << 16;

/// A stretch of the file that starts with the whole state, and so can be read without what came before.
struct Span {
    /// `None` once it has been dropped.
    bytes: Option<Range<u64>>,
    summary: Gap,
}

#[derive(Default)]
struct State {
    /// Each live block's allocation.
    blocks: FxHashMap<u64, Change>,
    live: u64,
    reserved: u64,
    spilled: u64,
}

pub struct RecordingWriter {
    path: PathBuf,
    file: File,
    length: u64,
    limit: u64,
    header: Header,
    sites: BTreeMap<SiteId, Site>,
    spans: Vec<Span>,
    devices: BTreeMap<Device, State>,
    phase: Phase,
}

fn json(kind: Kind, value: &impl Serialize) -> io::Result<Vec<u8>> {
    frame(kind, &serde_json::to_vec(value)?)
}

impl Drop for RecordingWriter {
    /// A forked worker that outlives the recording would otherwise keep the lock.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl RecordingWriter {
    pub fn create(path: &Path, header: Header, limit: u64) -> io::Result<Self> {
        let file = claim(path)?;
        if file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        let (sites, spans, devices, phase) = Default::default();
        let path = fs::canonicalize(path)?;
        let mut writer = Self { path, file, length: 0, limit, header, sites, spans, devices, phase };
        writer.append(&[signature(), json(Kind::Header, &writer.header)?].concat())?;
        Ok(writer)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// For a process that turns out to be a rank.
    pub fn rename(&mut self, path: &Path) -> io::Result<()> {
        if self.file.metadata()?.is_file() {
            let _claimed = claim(path)?;
            fs::rename(&self.path, path)?;
            self.path = path.to_owned();
        }
        Ok(())
    }

    pub fn set_header(&mut self, header: &Header) -> io::Result<()> {
        if self.header == *header {
            return Ok(());
        }
        self.header = header.clone();
        self.append(&json(Kind::Header, &self.header)?)
    }

    /// A site may be defined again, and before or after the events that name it.
    pub fn define(&mut self, sites: Vec<(SiteId, Site)>) -> io::Result<()> {
        if !sites.is_empty() {
            self.append(&json(Kind::Sites, &sites)?)?;
            self.sites.extend(sites);
        }
        Ok(())
    }

    /// A free of a block that was never seen is dropped, and so is a second allocation of one.
    pub fn write(&mut self, mut events: &[Event]) -> io::Result<()> {
        let span_bytes = self.limit / SPANS;
        while let Some(first) = events.first() {
            if self
                .spans
                .last()
                .and_then(|span| span.bytes.as_ref())
                .is_none_or(|span| span.end - span.start >= span_bytes)
            {
                self.start_span(first.nanos)?;
            }
            let chunk;
            (chunk, events) = events.split_at(events.len().min((span_bytes / 8).clamp(1, LONGEST_CHUNK) as usize));
            let chunk: Vec<_> = chunk.iter().filter(|event| self.follow(event)).cloned().collect();
            self.append(&frame(Kind::Events, &columns::encode(&chunk))?)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.append(&frame(Kind::End, &[])?)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.length += bytes.len() as u64;
        self.spans.last_mut().and_then(|span| span.bytes.as_mut()).into_iter().for_each(|span| span.end = self.length);
        Ok(())
    }

    /// Returns whether the event is to be written.
    fn follow(&mut self, event: &Event) -> bool {
        let state = self.devices.entry(event.device).or_default();
        let summary = &mut self.spans.last_mut().expect("a span is open").summary.devices;
        match event.change {
            Change::Alloc { id, .. } if state.blocks.contains_key(&id) => return false,
            Change::Alloc { id, bytes, .. } => {
                state.blocks.insert(id, event.change.clone());
                state.live += bytes;
            }
            Change::Free { id } => match state.blocks.remove(&id) {
                Some(Change::Alloc { bytes, .. }) => state.live -= bytes,
                _ => return false,
            },
            Change::Reserved(bytes) => state.reserved = bytes,
            Change::Spilled(bytes) => state.spilled = bytes,
            Change::Phase(phase) => self.phase = phase,
            _ => {}
        }
        let steps = u64::from(event.change == Change::Step);
        absorb(summary.entry(event.device.index()).or_default(), &Skipped { events: 1, steps, ..state.levels() });
        true
    }

    fn start_span(&mut self, nanos: u64) -> io::Result<()> {
        let mut events = Vec::new();
        for (&device, state) in &self.devices {
            let mut blocks: Vec<_> = state.blocks.iter().collect();
            blocks.sort_unstable_by_key(|block| block.0);
            let levels = [Change::Phase(self.phase), Change::Reserved(state.reserved), Change::Spilled(state.spilled)];
            let changes = levels.into_iter().chain(blocks.into_iter().map(|block| block.1.clone()));
            events.extend(changes.map(|change| Event { nanos, device, change }));
        }
        let state = frame(Kind::State, &columns::encode(&events))?;
        if self.length + state.len() as u64 + 2 * self.limit / SPANS > self.limit && self.file.metadata()?.is_file() {
            self.thin()?;
        }
        let devices = self.devices.iter().map(|(device, state)| (device.index(), state.levels())).collect();
        self.spans.push(Span { bytes: Some(self.length..self.length), summary: Gap { nanos, devices } });
        self.append(&state)
    }

    /// Keeps the first span, the one with the peak and the last two. The new file replaces the old one whole.
    fn thin(&mut self) -> io::Result<()> {
        let peak_of =
            |span: &Span| span.summary.devices.iter().map(|(&index, own)| (index >= 0, own.peak_live_bytes)).max();
        let peak = (0..self.spans.len()).rev().max_by_key(|&at| peak_of(&self.spans[at]));
        let tail = self.spans.len().saturating_sub(2);
        let dropped = self.spans.iter_mut().enumerate().take(tail).skip(1).filter(|(at, _)| Some(*at) != peak);
        if dropped.filter_map(|(_, span)| span.bytes.take()).count() == 0 {
            return Ok(());
        }
        self.merge_gaps();
        let mut new =
            tempfile::Builder::new().prefix(".elbowroom-").tempfile_in(self.path.parent().unwrap_or(Path::new(".")))?;
        new.as_file().set_permissions(self.file.metadata()?.permissions())?;
        lock(new.as_file())?;
        new.write_all(&signature())?;
        let mut ranges = Vec::new();
        for span in &self.spans {
            let start = new.stream_position()?;
            match &span.bytes {
                None => new.write_all(&json(Kind::Gap, &span.summary)?)?,
                Some(bytes) => {
                    self.file.seek(SeekFrom::Start(bytes.start))?;
                    io::copy(&mut (&self.file).take(bytes.end - bytes.start), &mut new)?;
                }
            }
            ranges.push(start..new.stream_position()?);
        }
        new.write_all(&json(Kind::Header, &self.header)?)?;
        new.write_all(&json(Kind::Sites, &Vec::from_iter(&self.sites))?)?;
        self.length = new.stream_position()?;
        self.file = new.persist(&self.path)?;
        self.spans.iter_mut().zip(ranges).for_each(|(span, range)| span.bytes = span.bytes.is_some().then_some(range));
        Ok(())
    }

    /// Joins the shortest neighbours, so that what is left of the run's outline stays even.
    fn merge_gaps(&mut self) {
        let most = MOST_GAPS.min((self.limit >> 12) as usize);
        while self.spans.len() > most {
            let events = |at: usize| self.spans[at].summary.devices.values().map(|own| own.events).sum::<u64>();
            let pairs = (1..self.spans.len())
                .filter(|&at| self.spans[at - 1].bytes.is_none() && self.spans[at].bytes.is_none());
            let Some(at) = pairs.min_by_key(|&at| events(at - 1) + events(at)) else { return };
            for (index, own) in self.spans.remove(at).summary.devices {
                absorb(self.spans[at - 1].summary.devices.entry(index).or_default(), &own);
            }
        }
    }
}

impl State {
    fn levels(&self) -> Skipped {
        let (peak_live_bytes, peak_reserved_bytes, peak_spilled_bytes) = (self.live, self.reserved, self.spilled);
        Skipped { events: 0, steps: 0, peak_live_bytes, peak_reserved_bytes, peak_spilled_bytes }
    }
}

fn absorb(total: &mut Skipped, part: &Skipped) {
    *total = Skipped {
        events: total.events + part.events,
        steps: total.steps + part.steps,
        peak_live_bytes: total.peak_live_bytes.max(part.peak_live_bytes),
        peak_reserved_bytes: total.peak_reserved_bytes.max(part.peak_reserved_bytes),
        peak_spilled_bytes: total.peak_spilled_bytes.max(part.peak_spilled_bytes),
    };
}
