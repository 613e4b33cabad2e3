//! The second pass: takes stock of the live blocks at each chosen moment.

use std::cmp::Reverse;

use super::{
    AddressMap, At, Breakdown, Kind, Moment, Point, Reason, Share, Span,
    breakdown::{Grouping, by_site},
    first_pass::Survey,
    kind::Stage,
    schedule::{Appointment, schedule},
};
use crate::{Change, Event, Gauges, Phase, Site, SiteId, levels::saturate};

const SHARES_AT_THE_PEAK: usize = 20;
const SHARES_ELSEWHERE: usize = 10;

#[derive(Clone, Copy)]
struct Birth {
    stage: Stage,
    address: u64,
    site: SiteId,
    /// The index of the first moment that can see the block.
    moment: u32,
}

/// Bytes and blocks of each kind.
type KindTotals = [(i128, i64); Kind::ALL.len()];

#[derive(Default)]
pub(super) struct DeviceStock {
    pub moments: Vec<Moment>,
    pub whole_peak: Breakdown,
    /// Every point near the peak.
    pub close_up: Vec<Point>,
    pub kept_per_step: u64,
    pub kept_by_line: Vec<Share>,
}

pub(super) struct Stock {
    pub devices: Vec<DeviceStock>,
    pub phases: Vec<Span<Phase>>,
}

#[derive(Default)]
struct DeviceCensus {
    gauges: Gauges<Birth>,
    stock: DeviceStock,
    /// A kind is known only once the block's life is over, so it is booked then: in at the first moment that saw the
    /// block, and out at the first that did not.
    kind_changes: Vec<KindTotals>,
}

pub(super) struct Census<'a> {
    survey: &'a Survey,
    lines: Grouping<'a>,
    modules: Grouping<'a>,
    appointments: Vec<Appointment>,
    devices: Vec<DeviceCensus>,
    /// How many events either side of a peak are kept unthinned.
    close_up_reach: u64,
    now: At,
    stage: Stage,
    turns: u64,
    phase_start: At,
    phases: Vec<Span<Phase>>,
}

impl<'a> Census<'a> {
    pub fn new(survey: &'a Survey, sites: &'a [Site]) -> Self {
        Self {
            survey,
            lines: Grouping::by_line(sites),
            modules: Grouping::by_module(sites),
            appointments: schedule(survey),
            devices: survey.devices.iter().map(|_| DeviceCensus::default()).collect(),
            close_up_reach: survey.resolution.split(survey.devices.len()).stretches as u64 / 4,
            now: At::default(),
            stage: Stage::default(),
            turns: 0,
            phase_start: At::default(),
            phases: Vec::new(),
        }
    }

    pub fn see(&mut self, event: &Event) {
        // A running job may have added to its recording since the first pass.
        if self.now.event == self.survey.now.event {
            return;
        }
        self.now = At { event: self.now.event + 1, nanos: event.nanos.max(self.now.nanos) };
        match event.change {
            Change::Phase(phase) if phase != self.stage.phase => {
                self.end_phase();
                self.turns += 1;
            }
            Change::Skipped(_) => self.end_phase(),
            Change::Step if self.now.event == self.survey.last_step_event => self.find_kept(),
            Change::Alloc { address, site, .. } => self.apply(event, address, site),
            Change::Free { .. } | Change::Reserved(_) | Change::Spilled(_) => self.apply(event, 0, 0),
            _ => {}
        }
        self.stage.advance(&event.change);
        while let Some(appointment) = self.appointments.pop_if(|next| next.event == self.now.event) {
            self.take_stock(appointment);
        }
    }

    pub fn finish(mut self) -> Stock {
        self.end_phase();
        let has_phases = self.survey.turns > 0;
        let devices = self.devices.into_iter().map(|device| device.finish(self.stage, has_phases)).collect();
        Stock { devices, phases: self.phases }
    }

    fn apply(&mut self, event: &Event, address: u64, site: SiteId) {
        let Some(index) = self.survey.devices.iter().position(|each| each.device == event.device) else { return };
        let device = &mut self.devices[index];
        let birth = Birth { stage: self.stage, address, site, moment: device.stock.moments.len() as u32 };
        if let Some((bytes, born)) = device.gauges.apply(&event.change, || birth)
            && born.moment < birth.moment
        {
            let kind = Kind::of(born.stage, self.stage, true, self.survey.turns > 0);
            book(&mut device.kind_changes, kind, bytes, born.moment);
        }
        if self.now.event.abs_diff(self.survey.devices[index].peak.event) <= self.close_up_reach {
            device.stock.close_up.push(Point { at: self.now, levels: device.gauges.levels() });
        }
    }

    fn end_phase(&mut self) {
        let reach = self.survey.resolution.stretches as u64 / 4;
        let peak = self.survey.devices.first().map_or(0, |main| main.peak.turns);
        let is_shown = [0, peak, self.survey.turns].iter().any(|turns| turns.abs_diff(self.turns) <= reach);
        if is_shown && self.stage.phase != Phase::Other && self.phases.len() as u64 <= 4 * reach + 2 {
            self.phases.push(Span { from: self.phase_start, to: self.now, what: self.stage.phase });
        }
        self.phase_start = self.now;
    }

    /// At the last step's end, finds what was made after the warm-up and before that step.
    fn find_kept(&mut self) {
        let middle = (self.stage.steps / 4).max(1)..self.stage.steps;
        for DeviceCensus { gauges, stock, .. } in &mut self.devices {
            let kept = || gauges.blocks().filter(|(_, born)| middle.contains(&born.stage.steps));
            let total = saturate(kept().map(|&(bytes, _)| u128::from(bytes)).sum());
            stock.kept_per_step = total / middle.end.saturating_sub(middle.start).max(1);
            let tallies = by_site(kept().map(|&(bytes, born)| (born.site, bytes)));
            stock.kept_by_line = self.lines.shares(&tallies, SHARES_ELSEWHERE);
        }
    }

    fn take_stock(&mut self, Appointment { device, reason, .. }: Appointment) {
        let DeviceCensus { gauges, stock, kind_changes } = &mut self.devices[device];
        let tallies = by_site(gauges.blocks().map(|&(bytes, born)| (born.site, bytes)));
        let breakdown = |most| Breakdown {
            by_line: self.lines.shares(&tallies, most),
            by_module: self.modules.shares(&tallies, most),
            by_kind: Vec::new(),
        };
        if reason == Reason::Peak {
            stock.whole_peak = breakdown(usize::MAX);
        }
        let levels = gauges.levels();
        let idle_bytes = match self.survey.devices[device].has_reserved {
            true => levels.reserved_bytes.saturating_add(levels.spilled_bytes).saturating_sub(levels.live_bytes),
            false => levels.live_bytes / 4,
        };
        let placed = gauges.blocks().filter(|(_, born)| born.address != 0).map(|&(bytes, born)| (born.address, bytes));
        stock.moments.push(Moment {
            reason,
            at: self.now,
            step: self.stage.steps.saturating_add(1),
            phase: self.stage.phase,
            levels,
            blocks: gauges.blocks().len() as u64,
            breakdown: breakdown(if reason == Reason::Peak { SHARES_AT_THE_PEAK } else { SHARES_ELSEWHERE }),
            map: AddressMap::new(placed.collect(), idle_bytes),
        });
        kind_changes.resize(stock.moments.len() + 1, KindTotals::default());
    }
}

impl DeviceCensus {
    fn finish(self, end: Stage, has_phases: bool) -> DeviceStock {
        let Self { gauges, mut stock, mut kind_changes } = self;
        for &(bytes, born) in gauges.blocks().filter(|(_, born)| (born.moment as usize) < stock.moments.len()) {
            book(&mut kind_changes, Kind::of(born.stage, end, false, has_phases), bytes, born.moment);
        }
        let mut totals = KindTotals::default();
        for (moment, changes) in stock.moments.iter_mut().zip(kind_changes) {
            for (total, change) in totals.iter_mut().zip(changes) {
                *total = (total.0 + change.0, total.1 + change.1);
            }
            moment.breakdown.by_kind = kind_shares(totals);
            if moment.reason == Reason::Peak {
                stock.whole_peak.by_kind = moment.breakdown.by_kind.clone();
            }
        }
        stock
    }
}

/// Counts a block in every moment from `first` to the latest.
fn book(changes: &mut [KindTotals], kind: Kind, bytes: u64, first: u32) {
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
