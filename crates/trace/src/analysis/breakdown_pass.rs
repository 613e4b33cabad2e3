//! The second pass: breaks the live blocks down by line, module and kind at each chosen moment.

use std::cmp::Reverse;

use elbowroom_holders::one_off;

use super::{
    AddressMap, At, Breakdown, Kind, Moment, Point, Reason, Share, Span,
    breakdown::{Grouping, by_site},
    first_pass::FirstPass,
    kind::Stage,
    schedule::{ScheduledMoment, schedule},
};
use crate::{Change, Event, LevelTracker, Phase, Site, SiteId, levels::saturate};

const SHARES_AT_THE_PEAK: usize = 20;
const SHARES_ELSEWHERE: usize = 10;

/// When and where a block was allocated.
#[derive(Clone, Copy)]
struct Allocation {
    stage: Stage,
    address: u64,
    site: SiteId,
    /// The index of the first moment that can see the block.
    moment: u32,
}

/// Bytes and blocks of each kind.
type KindTotals = [(i128, i64); Kind::ALL.len()];

#[derive(Default)]
pub(super) struct DeviceBreakdowns {
    pub moments: Vec<Moment>,
    pub whole_peak: Breakdown,
    /// Every point near the peak.
    pub close_up: Vec<Point>,
    pub kept_per_step: u64,
    pub kept_by_line: Vec<Share>,
}

pub(super) struct Breakdowns {
    pub devices: Vec<DeviceBreakdowns>,
    pub phases: Vec<Span<Phase>>,
}

#[derive(Default)]
struct DeviceState {
    tracker: LevelTracker<Allocation>,
    breakdowns: DeviceBreakdowns,
    /// A kind is known only once the block's life is over, so it is counted then: added at the first moment that saw
    /// the block, and subtracted at the first that did not.
    kind_changes: Vec<KindTotals>,
}

pub(super) struct BreakdownPass<'a> {
    first_pass: &'a FirstPass,
    lines: Grouping<'a>,
    modules: Grouping<'a>,
    schedule: Vec<ScheduledMoment>,
    devices: Vec<DeviceState>,
    /// How many events either side of a peak are kept unthinned.
    close_up_reach: u64,
    now: At,
    stage: Stage,
    phase_changes: u64,
    phase_start: At,
    phases: Vec<Span<Phase>>,
}

impl<'a> BreakdownPass<'a> {
    pub fn new(first_pass: &'a FirstPass, sites: &'a [Site]) -> Self {
        Self {
            first_pass,
            lines: Grouping::by_line(sites),
            modules: Grouping::by_module(sites),
            schedule: schedule(first_pass),
            devices: first_pass.devices.iter().map(|_| DeviceState::default()).collect(),
            close_up_reach: first_pass.resolution.split(first_pass.devices.len()).stretches as u64 / 4,
            now: At::default(),
            stage: Stage::default(),
            phase_changes: 0,
            phase_start: At::default(),
            phases: Vec::new(),
        }
    }

    pub fn see(&mut self, event: &Event) {
        // A running job may have added to its recording since the first pass.
        if self.now.event == self.first_pass.now.event {
            return;
        }
        self.now = At { event: self.now.event + 1, nanos: event.nanos.max(self.now.nanos) };
        match event.change {
            Change::Phase(phase) if phase != self.stage.phase => {
                self.end_phase();
                self.phase_changes += 1;
            }
            Change::Skipped(_) => self.end_phase(),
            Change::Step if self.now.event == self.first_pass.last_step_event => self.find_kept(),
            Change::Alloc { address, site, .. } => self.apply(event, address, site),
            Change::Free { .. } | Change::Reserved(_) | Change::Spilled(_) => self.apply(event, 0, 0),
            _ => {}
        }
        self.stage.advance(&event.change);
        while let Some(moment) = self.schedule.pop_if(|next| next.event == self.now.event) {
            self.add_moment(moment);
        }
    }

    pub fn finish(mut self) -> Breakdowns {
        self.end_phase();
        let has_phases = self.first_pass.phase_changes > 0;
        let devices = self.devices.into_iter().map(|device| device.finish(self.stage, has_phases)).collect();
        Breakdowns { devices, phases: self.phases }
    }

    fn apply(&mut self, event: &Event, address: u64, site: SiteId) {
        let Some(index) = self.first_pass.devices.iter().position(|each| each.device == event.device) else { return };
        let device = &mut self.devices[index];
        let allocation =
            Allocation { stage: self.stage, address, site, moment: device.breakdowns.moments.len() as u32 };
        if let Some((bytes, made)) = device.tracker.apply(&event.change, || allocation)
            && made.moment < allocation.moment
        {
            let kind = Kind::of(made.stage, self.stage, true, self.first_pass.phase_changes > 0);
            count_block(&mut device.kind_changes, kind, bytes, made.moment);
        }
        if self.now.event.abs_diff(self.first_pass.devices[index].peak.event) <= self.close_up_reach {
            device.breakdowns.close_up.push(Point { at: self.now, levels: device.tracker.levels() });
        }
    }

    fn end_phase(&mut self) {
        let reach = self.first_pass.resolution.stretches as u64 / 4;
        let peak = self.first_pass.devices.first().map_or(0, |main| main.peak.phase_changes);
        let is_shown = [0, peak, self.first_pass.phase_changes]
            .iter()
            .any(|phase_changes| phase_changes.abs_diff(self.phase_changes) <= reach);
        if is_shown && self.stage.phase != Phase::Other && self.phases.len() as u64 <= 4 * reach + 2 {
            self.phases.push(Span { from: self.phase_start, to: self.now, what: self.stage.phase });
        }
        self.phase_start = self.now;
    }

    /// At the last step's end, finds what was made after the warm-up and before that step.
    fn find_kept(&mut self) {
        let middle = (self.stage.steps / 4).max(1)..self.stage.steps;
        for (DeviceState { tracker, breakdowns, .. }, seen) in self.devices.iter_mut().zip(&self.first_pass.devices) {
            let kept = || tracker.blocks().filter(|(_, made)| middle.contains(&made.stage.steps));
            let left_out = one_off(kept().map(|&(bytes, _)| bytes));
            let repeated = kept().enumerate().filter(|&(at, _)| Some(at) != left_out);
            let total = saturate(repeated.map(|(_, &(bytes, _))| u128::from(bytes)).sum());
            breakdowns.kept_per_step = total / middle.end.saturating_sub(middle.start).max(1);
            // A block much larger than all that the run has grown by is not the cause of the growth.
            let grown = seen.steps.growth(breakdowns.kept_per_step).saturating_mul(self.stage.steps);
            let causes = kept().filter(|(bytes, _)| bytes / 2 <= grown);
            let tallies = by_site(causes.map(|&(bytes, made)| (made.site, bytes)));
            breakdowns.kept_by_line = self.lines.shares(&tallies, SHARES_ELSEWHERE);
        }
    }

    fn add_moment(&mut self, ScheduledMoment { device, reason, .. }: ScheduledMoment) {
        let DeviceState { tracker, breakdowns, kind_changes } = &mut self.devices[device];
        let tallies = by_site(tracker.blocks().map(|&(bytes, made)| (made.site, bytes)));
        let breakdown = |most| Breakdown {
            by_line: self.lines.shares(&tallies, most),
            by_module: self.modules.shares(&tallies, most),
            by_kind: Vec::new(),
        };
        if reason == Reason::Peak {
            breakdowns.whole_peak = breakdown(usize::MAX);
        }
        let levels = tracker.levels();
        let idle_bytes = match self.first_pass.devices[device].has_reserved {
            true => levels.reserved_bytes.saturating_add(levels.spilled_bytes).saturating_sub(levels.live_bytes),
            false => levels.live_bytes / 4,
        };
        let placed = tracker.blocks().filter(|(_, made)| made.address != 0).map(|&(bytes, made)| (made.address, bytes));
        breakdowns.moments.push(Moment {
            reason,
            at: self.now,
            step: self.stage.steps.saturating_add(1),
            phase: self.stage.phase,
            levels,
            blocks: tracker.blocks().len() as u64,
            breakdown: breakdown(if reason == Reason::Peak { SHARES_AT_THE_PEAK } else { SHARES_ELSEWHERE }),
            map: AddressMap::new(placed.collect(), idle_bytes),
        });
        kind_changes.resize(breakdowns.moments.len() + 1, KindTotals::default());
    }
}

impl DeviceState {
    fn finish(self, end: Stage, has_phases: bool) -> DeviceBreakdowns {
        let Self { tracker, mut breakdowns, mut kind_changes } = self;
        for &(bytes, made) in tracker.blocks().filter(|(_, made)| (made.moment as usize) < breakdowns.moments.len()) {
            count_block(&mut kind_changes, Kind::of(made.stage, end, false, has_phases), bytes, made.moment);
        }
        let mut totals = KindTotals::default();
        for (moment, changes) in breakdowns.moments.iter_mut().zip(kind_changes) {
            for (total, change) in totals.iter_mut().zip(changes) {
                *total = (total.0 + change.0, total.1 + change.1);
            }
            moment.breakdown.by_kind = kind_shares(totals);
            if moment.reason == Reason::Peak {
                breakdowns.whole_peak.by_kind = moment.breakdown.by_kind.clone();
            }
        }
        breakdowns
    }
}

/// Counts a block in every moment from `first` to the latest.
fn count_block(changes: &mut [KindTotals], kind: Kind, bytes: u64, first: u32) {
    for (moment, sign) in [(first as usize, 1), (changes.len() - 1, -1)] {
        let (total, blocks) = &mut changes[moment][kind as usize];
        *total += i128::from(sign) * i128::from(bytes);
        *blocks += sign;
    }
}

fn kind_shares(totals: KindTotals) -> Vec<Share> {
    let share = |(kind, (bytes, blocks)): (Kind, (i128, i64))| Share {
        name: Some(kind.name().into()),
        live_bytes: saturate(bytes as u128),
        blocks: blocks as u64,
        kind: Some(kind),
        ..Share::default()
    };
    let mut shares: Vec<_> = Kind::ALL.into_iter().zip(totals).map(share).filter(|share| share.blocks > 0).collect();
    shares.sort_by_key(|share| Reverse(share.live_bytes));
    shares
}
