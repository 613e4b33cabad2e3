//! The warnings that a job is spilling.

use std::time::{Duration, Instant};

use elbowroom_core::{Bytes, Counters, Device, GIB, Limits, StreamingFigures};

use crate::{
    Explanation,
    advice::{is_native, larger_budget, setting},
};

/// The least time between two warnings, even of growth.
const LEAST_GAP: Duration = Duration::from_secs(5);
/// The gap before saying that spilling goes on. It grows fourfold each time.
const FIRST_REMINDER: Duration = Duration::from_secs(60);

struct Last {
    at: Instant,
    counters: Counters,
}

pub struct SpillWarning {
    pub device: Device,
    pub is_first: bool,
    is_streaming: bool,
    news: String,
    remedy: Option<String>,
}

impl SpillWarning {
    pub fn text(&self, explanation: Explanation) -> String {
        let Explanation { text, mut remedies } = explanation;
        if self.is_streaming {
            remedies = vec!["a smaller or quantised model; deleting any model that is no longer needed".into()];
        } else if is_native() {
            remedies.push(format!("{}, to see which code allocates the memory", setting("record", Some("FILE"))));
        } else if remedies.is_empty() {
            remedies.push("elbowroom.holders(), to see what holds the memory now".into());
        }
        remedies.extend(self.remedy.clone());
        format!(
            "{}\n{text}Try: {}. To get an error instead, use {}.\n",
            self.news,
            remedies.join("; "),
            setting("spill", Some("off"))
        )
    }
}

pub struct SpillWarnings {
    device: Device,
    last: Option<Last>,
    reminder: Duration,
    has_seen_a_step: bool,
    has_described_streaming: bool,
    has_described_recomputing: bool,
}

impl SpillWarnings {
    pub fn new(device: Device) -> Self {
        let [has_seen_a_step, has_described_streaming, has_described_recomputing] = [false; 3];
        Self {
            device,
            last: None,
            reminder: FIRST_REMINDER,
            has_seen_a_step,
            has_described_streaming,
            has_described_recomputing,
        }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// The warning to give now, if any, to a job that is spilling. `excess` is how much too large its latest step is.
    pub fn due(
        &mut self,
        now: Instant,
        (counters, limits): (&Counters, Limits),
        streaming: Option<StreamingFigures>,
        (excess, step_ended): (u64, bool),
    ) -> Option<SpillWarning> {
        // The first warning comes with the first byte, so the size of a whole step follows without delay.
        let least_gap =
            if step_ended && !std::mem::replace(&mut self.has_seen_a_step, true) { Duration::ZERO } else { LEAST_GAP };
        let peak = counters.spilled.peak;
        // Two rounds show which weights are used.
        let streaming = streaming.filter(|figures| figures.rounds >= 2 && figures.off_device > 0);
        let place = if self.device == Device::Cpu { "disk" } else { "host memory" };
        let news = match &self.last {
            None if peak == 0 && (counters.dropped.peak == 0 || !step_ended) => return None,
            None if peak == 0 => {
                self.has_described_recomputing = true;
                let dropped = Bytes(counters.dropped.peak);
                format!("is full, so {dropped} of activations were dropped and computed again. Results do not change")
            }
            None => format!(
                "is full, so spilling to {place} has started, with {} so far. Results do not change, but {} \
                 slower{}",
                Bytes(peak),
                if is_native() { "work on that memory is" } else { "steps are" },
                slowdown(counters),
            ),
            Some(last) => {
                let (gap, has_grown) = (now - last.at, peak >= 2 * last.counters.spilled.peak);
                let is_recomputing = counters.recomputed_bytes > last.counters.recomputed_bytes;
                let is_news = match streaming {
                    Some(_) => !std::mem::replace(&mut self.has_described_streaming, true),
                    None => {
                        is_recomputing && step_ended && !std::mem::replace(&mut self.has_described_recomputing, true)
                    }
                };
                let spilled = counters.spilled.current;
                let excess = if is_native() { 0 } else { excess };
                if !is_news {
                    // An earlier step was too large, and the program has been told.
                    if excess == 0 && spilled == 0 && streaming.is_none() {
                        return None;
                    }
                    if gap < if has_grown { least_gap } else { self.reminder } {
                        return None;
                    }
                    self.reminder *= if has_grown { 1 } else { 4 };
                }
                let too_much = match excess {
                    0 => "the latest step is at the limit of what fits".into(),
                    _ => format!("the latest step needs {} more than fits", Bytes(excess)),
                };
                let what = match streaming {
                    Some(figures) => what_is_streamed(figures, place, counters),
                    None if is_recomputing => format!("is dropping activations and computing them again: {too_much}"),
                    None if excess > spilled => format!("is still spilling to {place}: {too_much}"),
                    None => format!("is still spilling to {place}: {} is there now", Bytes(spilled)),
                };
                format!("{what}. {}", cost(&last.counters, counters, streaming.is_some(), gap))
            }
        };
        let is_first = self.last.replace(Last { at: now, counters: *counters }).is_none();
        let (device, live) = (self.device, Bytes(counters.all().live.current));
        let news = format!("elbowroom: warning: {device} {news}. {live} is live.");
        Some(SpillWarning {
            device,
            is_first,
            is_streaming: streaming.is_some(),
            news,
            remedy: limits.budget.map(|_| larger_budget()),
        })
    }
}

fn what_is_streamed(figures: StreamingFigures, place: &str, counters: &Counters) -> String {
    let StreamingFigures { weight_bytes, off_device, in_use, unwatched, .. } = figures;
    let mut text = format!(
        "is streaming weights: {} of its {} of weights and other lasting tensors have moved to {place}",
        Bytes(off_device),
        Bytes(weight_bytes)
    );
    let time = counters.bus_time(in_use).as_secs_f64() * 1e3;
    text += &match in_use {
        0 => ", and those are not in use".into(),
        _ if time < 1.0 => format!(". A pass reads {} of them back", Bytes(in_use)),
        _ => format!(". A pass reads {} of them back, which takes at least {time:.0} ms", Bytes(in_use)),
    };
    if unwatched > 0 {
        text += &format!(
            ". {} cannot be fetched while other work runs, because an extension, a CUDA graph, a process group or a raw \
             pointer could change them unseen",
            Bytes(unwatched)
        );
    }
    text
}

/// A product that reads a spilled tensor in place is so slow that no bound short of the whole time is known.
fn cost(before: &Counters, after: &Counters, is_streaming: bool, gap: Duration) -> String {
    let seconds = (10.0 * after.time_lost().saturating_sub(before.time_lost()).min(gap).as_secs_f64()).ceil() / 10.0;
    let share = format!("{seconds:.1} s of the last {:.1} s", gap.as_secs_f64().max(seconds));
    match after.unstaged_bytes - before.unstaged_bytes {
        0 if after.recomputed_bytes > before.recomputed_bytes && after.overflow_bytes == before.overflow_bytes => {
            format!("Spilling and recomputing cost up to {share}")
        }
        0 if is_streaming || after.overflow_bytes == before.overflow_bytes => format!("Spilling cost up to {share}"),
        0 => format!("Copies took {share}, and any matrix product that read a spilled tensor was much slower"),
        bytes => format!(
            "Copies took {share}. Matrix products also read {} with no room for a copy, and were up to 100 times slower",
            Bytes(bytes)
        ),
    }
}

/// The bus cannot be timed during a capture, or with no page on the device.
fn slowdown(counters: &Counters) -> String {
    match counters.bus_time(GIB) {
        Duration::ZERO => String::new(),
        time => format!(": each GiB takes about {:.0} ms to copy, each way", time.as_secs_f64() * 1e3),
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
        for second in 0..9000 {
            counters.spilled.peak = if second < 2 { MIB } else { GIB };
            let excess = [GIB, 100 * MIB, 0][usize::from(second > 30) + usize::from(second > 1300)];
            counters.spill_nanos = second * 250_000_000;
            let text =
                warnings.due(start + Duration::from_secs(second), (&counters, Limits::default()), None, (excess, true));
            warned.extend(text.map(|text| (second, text.text(Explanation::default()))));
        }
        assert_eq!(warned.iter().map(|warning| warning.0).collect::<Vec<_>>(), [0, 5, 65, 305, 1265]);
        assert!(warned[0].1.contains("has started, with 1.0 MiB") && warned[0].1.contains("--spill off"));
        assert!(warned[2].1.contains("needs 100.0 MiB more than fits. Spilling cost up to 15.0 s of the last 60.0 s"));
    }

    #[test]
    fn a_step_that_only_stranded_memory_keeps_out_is_said_to_be_at_the_limit() {
        let (start, mut warnings) = (Instant::now(), SpillWarnings::new(Device::Cuda(0)));
        let mut counters = Counters::default();
        counters.spilled.peak = MIB;
        assert!(warnings.due(start, (&counters, Limits::default()), None, (0, false)).is_some());
        counters.recomputed_bytes = MIB;
        let warning = warnings.due(start + Duration::from_secs(1), (&counters, Limits::default()), None, (0, true));
        assert!(warning.unwrap().text(Explanation::default()).contains("the latest step is at the limit of what fits"));
    }

    #[test]
    fn it_says_once_what_is_streamed_and_gives_no_bound_that_it_does_not_know() {
        let (start, mut warnings) = (Instant::now(), SpillWarnings::new(Device::Cuda(0)));
        let mut counters = Counters::default();
        (counters.spilled.peak, counters.bus_bytes_per_second) = (4 * GIB, 50 * GIB);
        let mut text = |second, counters: &Counters, rounds, unwatched| {
            let figures =
                StreamingFigures { weight_bytes: 7 * GIB, off_device: 4 * GIB, in_use: 3 * GIB, unwatched, rounds };
            let due = warnings.due(
                start + Duration::from_secs(second),
                (counters, Limits::default()),
                Some(figures),
                (0, false),
            );
            due.map(|warning| warning.text(Explanation::default()))
        };
        assert!(text(0, &counters, 0, 0).is_some() && text(1, &counters, 1, 0).is_none());
        counters.staged_bytes = 25 * GIB;
        let streamed = text(2, &counters, 2, 0).unwrap();
        assert!(streamed.contains("4.00 GiB of its 7.00 GiB of weights") && streamed.contains("at least 60 ms"));
        assert!(streamed.contains("cost up to 0.5 s of the last 2.0 s") && text(3, &counters, 3, 0).is_none());
        assert!(streamed.contains("Try: a smaller or quantised model") && !streamed.contains("batch"));
        counters.unstaged_bytes = GIB;
        let slow = text(100, &counters, 9, GIB).unwrap();
        assert!(slow.contains("1.00 GiB cannot be fetched") && slow.contains("100 times") && !slow.contains("cost up"));
    }

    fn first_warning(bus_bytes_per_second: u64, budget: u64) -> String {
        let mut counters = Counters::default();
        (counters.spilled.peak, counters.bus_bytes_per_second) = (MIB, bus_bytes_per_second);
        let limits = Limits { budget: Some(budget), ..Limits::default() };
        let warning = SpillWarnings::new(Device::Cpu).due(Instant::now(), (&counters, limits), None, (0, false));
        warning.unwrap().text(Explanation::default())
    }

    #[test]
    fn it_gives_a_cost_only_once_the_bus_is_timed() {
        assert!(first_warning(50 * GIB, GIB).contains("slower: each GiB takes about 20 ms"));
        assert!(first_warning(0, GIB).contains("steps are slower. "));
    }
}
