//! The state of a simulated GPU: pages, mappings, contents, and the order of work on its streams.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ops::Range,
    time::Duration,
};

use elbowroom_core::{Address, Event, Page, Stream, Tier};

/// A place in a stream's work: the stream's handle, and how many kernels it had been given.
pub type Moment = (u64, u64);

pub(super) const STAGING_STREAM: Stream = Stream::new(u64::MAX - 2);

/// For each stream, how many of its kernels are known to come first.
pub(super) type Clock = HashMap<u64, u64>;

fn advance(clock: &mut Clock, to: &Clock) {
    for (&stream, &count) in to {
        let known = clock.entry(stream).or_default();
        *known = count.max(*known);
    }
}

/// A part of a page with one value in it, and the kernels that have used it.
#[derive(Clone)]
pub(super) struct Patch {
    range: Range<u64>,
    value: u64,
    written: Moment,
    reads: Vec<Moment>,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

pub(super) struct Mapping {
    pub(super) page: Page,
    /// Once granted, how many of the peers were known by then.
    pub(super) granted: Option<usize>,
    pub(super) users: Clock,
}

/// The device's side, through which a test launches kernels, lets them finish and makes calls fail.
#[derive(Default)]
pub struct SimulatedDevice {
    /// Bytes that no process holds, by tier.
    pub available: [u64; 2],
    /// The numbers of the fallible calls that fail, counted by `calls`.
    pub failing: Range<u64>,
    /// Failures look like exhausted memory, not like a broken driver.
    pub fail_as_exhausted: bool,
    pub calls: u64,
    pub copies_giving_way: u64,
    /// How often it has been asked what memory is available, which is slow on a real device.
    pub memory_queries: u64,
    /// What each call adds to the clock.
    pub call_time: Duration,
    /// What it takes to make one MiB of spill pages.
    pub spill_time_per_mib: Duration,
    /// The rest of the clock: waits for spill pages, and what a test adds for its own work.
    pub other_time: Duration,
    /// If it is set, kernels and copies take time on their streams, which `elapsed` adds up.
    pub bus_bytes_per_second: Option<f64>,
    /// Other processes use the bus too, so that measuring it gives a lower speed.
    pub others_on_the_bus: u64,
    /// The time of the next kernel, and when each earlier one ends.
    pub next_kernel_time: Duration,
    ends: HashMap<Moment, Duration>,
    /// When the host last came back from `work_on_host`, and what mapping a page takes it.
    host_time: Duration,
    pub map_time: Duration,
    pub(super) time_marks: Vec<Duration>,
    /// Each ordered spill page, with the time at which it is ready. They are made one after the other.
    pub(super) ordered: VecDeque<(Option<Page>, Duration)>,
    /// Asking about streams or waiting on them is a breach while this is set.
    pub capturing: bool,
    /// The driver has no call that marks all of the device's work.
    pub lacks_record_all: bool,
    /// A kernel that will not end, like a collective whose peer is not ready. Blocking on it is a breach.
    pub stalled: Option<Moment>,
    pub(super) reservation: Range<Address>,
    /// How many addresses each page is mapped at.
    pub(super) pages: HashMap<u64, u32>,
    pub(super) mappings: BTreeMap<Address, Mapping>,
    pub(super) streams: HashMap<u64, Clock>,
    /// All the work of this device's own streams, and what they wait for.
    pub(super) queued: Clock,
    pub(super) peers: Vec<i32>,
    pub(super) finished: Clock,
    pub(super) events: HashMap<Event, Clock>,
    last_id: u64,
    /// What has been written to each page.
    pub(super) contents: HashMap<u64, Vec<Patch>>,
}

impl SimulatedDevice {
    /// Queues a kernel that uses `range`.
    pub fn launch(&mut self, stream: Stream, range: Range<Address>) -> Moment {
        let start = self.streams.get(&stream.handle).map(|clock| self.end_of(clock)).unwrap_or_default();
        let end = start.max(self.host_elapsed()) + std::mem::take(&mut self.next_kernel_time);
        let count = self.streams.entry(stream.handle).or_default().entry(stream.handle).or_default();
        *count += 1;
        let moment = (stream.handle, *count);
        self.ends.extend(self.bus_bytes_per_second.map(|_| (moment, end)));
        if stream.device == 0 {
            self.queued.insert(moment.0, moment.1);
        }
        for at in self.mapped_over(range) {
            self.mappings.get_mut(&at).expect("just listed").users.insert(moment.0, moment.1);
        }
        moment
    }

    /// Queues a kernel that writes `value` all over `range`. Panics unless it comes after every earlier use.
    pub fn write(&mut self, stream: Stream, range: Range<Address>, value: u64) {
        let moment = self.launch(stream, range.clone());
        for (page, part) in self.physical(range) {
            let mut kept = vec![Patch { range: part.clone(), value, written: moment, reads: Vec::new() }];
            for old in self.contents.remove(&page.handle).unwrap_or_default() {
                let is_ordered = || old.reads.iter().chain([&old.written]).all(|&used| self.follows(stream, used));
                assert!(overlap(&old.range, &part).is_empty() || is_ordered(), "overwritten under a running kernel");
                let rests =
                    [old.range.start..old.range.end.min(part.start), old.range.start.max(part.end)..old.range.end];
                kept.extend(
                    rests.into_iter().filter(|rest| !rest.is_empty()).map(|range| Patch { range, ..old.clone() }),
                );
            }
            self.contents.insert(page.handle, kept);
        }
    }

    /// Queues a kernel that reads `range`, and says whether it finds `value` in every byte.
    pub fn holds(&mut self, stream: Stream, range: Range<Address>, value: u64) -> bool {
        let matching = self.read(stream, range.clone()).into_iter().filter(|(_, found)| *found == value);
        matching.map(|(part, _)| part.end - part.start).sum::<u64>() == range.end - range.start
    }

    /// The values in `range`, by offset into it. Panics unless the read comes after their writes.
    pub(super) fn read(&mut self, stream: Stream, range: Range<Address>) -> Vec<(Range<u64>, u64)> {
        let moment = self.launch(stream, range.clone());
        let (mut found, mut offset) = (Vec::new(), 0);
        for (page, part) in self.physical(range) {
            let mut patches = self.contents.remove(&page.handle).unwrap_or_default();
            for patch in &mut patches {
                let common = overlap(&patch.range, &part);
                if !common.is_empty() {
                    assert!(self.follows(stream, patch.written), "read before it was written");
                    // A copy that is made ahead is thrown away if its source is written meanwhile.
                    patch.reads.extend((stream != STAGING_STREAM).then_some(moment));
                    found.push((offset + common.start - part.start..offset + common.end - part.start, patch.value));
                }
            }
            self.contents.insert(page.handle, patches);
            offset += part.end - part.start;
        }
        found
    }

    /// Holds `stream` until the work now queued on `earlier` is done.
    pub fn order_after(&mut self, stream: Stream, earlier: Stream) {
        let work = self.streams.get(&earlier.handle).cloned().unwrap_or_default();
        self.hold(stream, &work);
    }

    pub(super) fn hold(&mut self, stream: Stream, work: &Clock) {
        advance(self.streams.entry(stream.handle).or_default(), work);
        if stream.device == 0 {
            advance(&mut self.queued, work);
        }
    }

    /// Blocks the caller until `work` is done.
    pub(super) fn finish(&mut self, work: &Clock) {
        assert!(!self.has_stalled(work), "blocked behind a kernel that will not end");
        advance(&mut self.finished, work);
    }

    pub(super) fn has_stalled(&self, work: &Clock) -> bool {
        self.stalled.is_some_and(|(stream, kernel)| work.get(&stream).is_some_and(|&count| count >= kernel))
    }

    /// Lets a stream's queued work, and all that it waits for, finish.
    pub fn drain(&mut self, stream: Stream) {
        advance(&mut self.finished, self.streams.entry(stream.handle).or_default());
    }

    /// Whether a kernel launched on `stream` now would run after `moment`.
    pub fn follows(&self, stream: Stream, moment: Moment) -> bool {
        let reaches = |clock: &Clock| clock.get(&moment.0).is_some_and(|&count| count >= moment.1);
        reaches(&self.finished) || self.streams.get(&stream.handle).is_some_and(reaches)
    }

    /// The physical memory under `range`, as pages and offsets into them.
    pub fn physical(&self, range: Range<Address>) -> Vec<(Page, Range<u64>)> {
        let part = |at: Address| {
            let page = self.mappings[&at].page;
            (page, range.start.saturating_sub(at)..page.bytes.min(range.end - at))
        };
        self.mapped_over(range.clone()).into_iter().map(part).collect()
    }

    /// Whether another device's kernels may use `range`.
    pub fn is_open_to(&self, peer: i32, range: Range<Address>) -> bool {
        let admits =
            |at| self.mappings[at].granted.is_some_and(|known| self.peers.iter().take(known).any(|&it| it == peer));
        self.mapped_over(range).iter().all(admits)
    }

    /// When the work that has been queued on a stream ends.
    pub fn elapsed(&self, stream: Stream) -> Duration {
        self.host_elapsed().max(self.streams.get(&stream.handle).map(|it| self.end_of(it)).unwrap_or_default())
    }

    /// The host takes time only to wait, and in `work_on_host`.
    pub fn host_elapsed(&self) -> Duration {
        self.host_time.max(self.end_of(&self.finished))
    }

    /// Lets time pass, and with it the kernels that end meanwhile.
    pub fn work_on_host(&mut self, time: Duration) {
        self.host_time = self.host_elapsed() + time;
        for &stream in self.streams.keys() {
            let finished = self.finished.entry(stream).or_default();
            while self.ends.get(&(stream, *finished + 1)).is_some_and(|&end| end <= self.host_time) {
                *finished += 1;
            }
        }
    }

    /// What it takes to read `range` once, for its part on spill pages.
    pub fn bus_time(&self, range: Range<Address>) -> Duration {
        let Some(speed) = self.bus_bytes_per_second else { return Duration::ZERO };
        let spilled = self.physical(range).into_iter().filter(|(page, _)| page.tier == Tier::Spill);
        Duration::from_secs_f64(spilled.map(|(_, part)| part.end - part.start).sum::<u64>() as f64 / speed)
    }

    fn end_of(&self, work: &Clock) -> Duration {
        let ends = work.iter().filter_map(|(&stream, &count)| self.ends.get(&(stream, count)));
        ends.max().copied().unwrap_or_default()
    }

    /// How many pages, mappings and events exist.
    pub fn resources(&self) -> [usize; 3] {
        [self.pages.len(), self.mappings.len(), self.events.len()]
    }

    fn mapped_over(&self, range: Range<Address>) -> Vec<Address> {
        let mut at = self.mappings.range(..=range.start).next_back().map_or(range.start, |(&at, _)| at);
        let mut starts = Vec::new();
        while at < range.end {
            let mapping =
                self.mappings.get(&at).filter(|mapping| mapping.granted.is_some()).expect("use of an unmapped address");
            starts.push(at);
            at += mapping.page.bytes;
        }
        starts
    }

    pub(super) fn has_finished(&self, clock: &Clock) -> bool {
        clock.iter().all(|(stream, count)| self.finished.get(stream).is_some_and(|finished| finished >= count))
    }

    pub(super) fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
