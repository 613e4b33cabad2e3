//! The warnings that a job is spilling.

use std::time::{Duration, Instant};

use elbowroom_core::{Bytes, Counters, Device, GIB, Limits};

use crate::Explanation;

/// The least time between two warnings, even of growth.
const LEAST_GAP: Duration = Duration::from_secs(5);
/// The gap before saying that spilling goes on. It grows fourfold each time.
const FIRST_REMINDER: Duration = Duration::from_secs(60);

struct Last {
    at: Instant,
    peak: u64,
    lost: Duration,
}

pub struct SpillWarning {
    pub device: Device,
    pub is_first: bool,
    news: String,
    remedy: Option<String>,
}

impl SpillWarning {
    pub fn text(&self, explanation: Explanation) -> String {
        let Explanation { text, mut remedies } = explanation;
        if remedies.is_empty() {
            remedies.push("deleting what is no longer needed, such as an old model; a smaller batch".into());
        }
        remedies.extend(self.remedy.clone());
        format!("{}\n{text}Try: {}. To get an error instead, use --spill off.\n", self.news, remedies.join("; "))
    }
}

pub struct SpillWarnings {
    device: Device,
    last: Option<Last>,
    reminder: Duration,
    has_seen_a_step: bool,
}

impl SpillWarnings {
    pub fn new(device: Device) -> Self {
        Self { device, last: None, reminder: FIRST_REMINDER, has_seen_a_step: false }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// The warning to give now, if any, to a job that is spilling.
    pub fn due(&mut self, now: Instant, counters: &Counters, limits: Limits, step_ended: bool) -> Option<SpillWarning> {
        // The first warning comes with the first byte, so the size of a whole step follows without delay.
        let least_gap =
            if step_ended && !std::mem::replace(&mut self.has_seen_a_step, true) { Duration::ZERO } else { LEAST_GAP };
        let (peak, lost) = (counters.spilled.peak, counters.time_lost());
        let place = if self.device == Device::Cpu { "disk" } else { "host memory" };
        let news = match &self.last {
            None if peak == 0 => return None,
            None => format!(
                "is full, so spilling to {place} has started, with {} so far. Results do not change, but steps are \
                 slower{}",
                Bytes(peak),
                slowdown(counters),
            ),
            Some(last) => {
                let (gap, has_grown) = (now - last.at, peak >= 2 * last.peak);
                if gap < if has_grown { least_gap } else { self.reminder } {
                    return None;
                }
                self.reminder *= if has_grown { 1 } else { 4 };
                let slower = lost.saturating_sub(last.lost).min(gap);
                format!(
                    "is still spilling to {place}, and the peak {} {}. Spilling cost up to {:.1} s of the last {:.1} s",
                    if has_grown { "has grown to" } else { "is still" },
                    Bytes(peak),
                    (10.0 * slower.as_secs_f64()).ceil() / 10.0,
                    gap.as_secs_f64(),
                )
            }
        };
        let is_first = self.last.replace(Last { at: now, peak, lost }).is_none();
        let (device, live) = (self.device, Bytes(counters.all().live.current));
        let news = format!("elbowroom: warning: {device} {news}. {live} is live.");
        Some(SpillWarning { device, is_first, news, remedy: limits.budget.map(|_| "a larger budget".into()) })
    }
}

/// The bus cannot be timed during a capture, or with no page on the device.
fn slowdown(counters: &Counters) -> String {
    match counters.bus_time(2 * GIB) {
        Duration::ZERO => String::new(),
        time => format!(
            ": by about {:.0} ms for each GiB spilled, and much more if a matrix multiplication uses a spilled tensor",
            time.as_secs_f64() * 1e3
        ),
    }
}

#[cfg(test)]
mod tests {
    use elbowroom_core::MIB;

    use super::*;

    #[test]
    fn it_warns_at_the_start_on_growth_and_ever_more_rarely_after() {
        let (start, mut warnings, mut counters) =
            (Instant::now(), SpillWarnings::new(Device::Cuda(0)), Counters::default());
        let mut warned = Vec::new();
        for second in 0..2000 {
            counters.spilled.peak = if second < 2 { MIB } else { GIB };
            counters.spill_nanos = second * 250_000_000;
            let text = warnings.due(start + Duration::from_secs(second), &counters, Limits::default(), true);
            warned.extend(text.map(|text| (second, text.text(Explanation::default()))));
        }
        assert_eq!(warned.iter().map(|warning| warning.0).collect::<Vec<_>>(), [0, 5, 65, 305, 1265]);
        assert!(warned[0].1.contains("has started, with 1.0 MiB") && warned[0].1.contains("--spill off"));
        assert!(warned[2].1.contains("is still 1.00 GiB. Spilling cost up to 15.0 s of the last 60.0 s"));
    }

    fn first_warning(bus_bytes_per_second: u64, budget: u64) -> String {
        let mut counters = Counters::default();
        (counters.spilled.peak, counters.bus_bytes_per_second) = (MIB, bus_bytes_per_second);
        let limits = Limits { budget: Some(budget), ..Limits::default() };
        let warning = SpillWarnings::new(Device::Cpu).due(Instant::now(), &counters, limits, false);
        warning.unwrap().text(Explanation::default())
    }

    #[test]
    fn it_gives_a_cost_only_once_the_bus_is_timed() {
        assert!(first_warning(50 * GIB, GIB).contains("slower: by about 40 ms for each GiB"));
        assert!(first_warning(0, GIB).contains("steps are slower. "));
    }
}
