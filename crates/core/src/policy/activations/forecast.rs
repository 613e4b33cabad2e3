//! Predicts a pass's live bytes from an earlier one. A pass is a forward and its backward, with tensors saved at the
//! numbered points of the first and read back at those of the second.

/// A profile this many passes old gives way to a smaller one.
const LIFETIME: u32 = 64;

/// A forecast is settled once the reference had done this fraction of its growth.
const SETTLING: u64 = 24;

/// Whether two passes seem to have had the same shapes.
pub fn is_the_same_peak(one: u64, other: u64) -> bool {
    one.abs_diff(other) <= other / 200
}

/// Live bytes through one pass.
#[derive(Default)]
struct Profile {
    at_saves: Vec<u64>,
    /// For each read, live bytes then, and their peak from then until the next read or, once complete, the end.
    at_reads: Vec<(u64, u64)>,
    forward_peak: u64,
    peak: u64,
    age: u32,
    /// If its first points were not seen, the live bytes at its start.
    partial_from: Option<u64>,
    /// The live bytes at its first points are estimates, so they cannot tell the size of another pass.
    is_rough: bool,
}

impl Profile {
    fn growth(&self) -> u64 {
        self.peak.saturating_sub(self.start())
    }

    fn start(&self) -> u64 {
        self.partial_from.or(self.at_saves.first().copied()).unwrap_or(0)
    }
}

#[derive(Default)]
pub struct Forecast {
    current: Profile,
    /// The largest recent pass: its proportions are the closest to those of a pass that does not fit.
    reference: Option<Profile>,
    /// The peak of the last pass, which is all that is known when none has been profiled.
    last_peak: u64,
    /// The size of the current pass, as a multiple of the reference.
    scale: f64,
    is_settled: bool,
}

impl Forecast {
    /// Bounds the memory of a program that saves and never runs a backward.
    const MOST_POINTS: usize = 1 << 20;

    pub fn is_at_start(&self) -> bool {
        self.current.at_saves.is_empty()
    }

    pub fn last_peak(&self) -> u64 {
        self.last_peak
    }

    /// Whether the last save's forecast rests on enough of the pass to be within a few percent.
    pub fn is_settled(&self) -> bool {
        self.is_settled
    }

    /// For a pass that is under way already. It began with `base` bytes live, and `peak` is expected, or 0.
    pub fn join_pass(&mut self, base: u64, peak: u64) {
        (self.current, self.reference) = (Profile { partial_from: Some(base), ..Profile::default() }, None);
        self.last_peak = peak;
    }

    /// For a save of a compiled region. The first time, a region is followed only from some way in.
    pub fn note_region(&mut self) {
        self.current.is_rough = self.reference.is_none();
    }

    pub fn is_rough(&self) -> bool {
        self.current.is_rough
    }

    /// Notes a save, and returns the peak expected of this pass. `peak` is that since the last call.
    pub fn save(&mut self, live: u64, peak: u64) -> u64 {
        self.is_settled = false;
        if !self.is_at_start() {
            self.note_peak(peak);
        }
        // What the backward itself saves, as checkpointing does, is soon read again.
        if !self.current.at_reads.is_empty() && !self.is_at_start() {
            return live;
        }
        if self.current.at_saves.len() < Self::MOST_POINTS {
            self.current.at_saves.push(live);
        }
        let Some(reference) = &self.reference else { return self.last_peak.max(live) };
        let Some(&then) = reference.at_saves.get(self.current.at_saves.len() - 1) else { return live };
        let grown = live.saturating_sub(self.current.at_saves[0]);
        let grown_then = then.saturating_sub(reference.at_saves[0]);
        // The first few tensors say little about the size of the pass.
        if grown_then <= reference.growth() / 128 {
            return live;
        }
        self.scale = if reference.is_rough { 1.0 } else { grown as f64 / grown_then as f64 };
        self.is_settled = grown_then > reference.growth() / SETTLING;
        live + self.scaled(reference.peak.saturating_sub(then))
    }

    /// Notes a read, and returns the peak expected from here on.
    pub fn read(&mut self, live: u64, peak: u64) -> u64 {
        self.note_peak(peak);
        if self.current.at_reads.len() < Self::MOST_POINTS {
            self.current.at_reads.push((live, live));
        }
        let point = self.current.at_reads.len() - 1;
        let known = self.reference.as_ref().and_then(|reference| reference.at_reads.get(point));
        live + known.map_or(0, |&(then, later_peak)| self.scaled(later_peak - then))
    }

    /// How far this pass has raised the live bytes.
    pub fn growth(&self) -> u64 {
        self.current.growth()
    }

    /// The point that the next read starts, as an index into `peaks`.
    pub fn next_point(&self) -> usize {
        self.current.at_reads.len() + 1
    }

    /// The pass's peak before its first read, and then that after each. `peak` is that since the last call.
    pub fn peaks(&mut self, peak: u64) -> Vec<u64> {
        self.note_peak(peak);
        [self.current.forward_peak].into_iter().chain(self.current.at_reads.iter().map(|read| read.1)).collect()
    }

    /// `peak` is that since the last call, and `whole_peak` that since the last pass.
    pub fn end_pass(&mut self, peak: u64, whole_peak: u64) {
        self.note_peak(peak);
        (self.last_peak, self.scale, self.is_settled) = (whole_peak, 1.0, false);
        let mut ended = std::mem::take(&mut self.current);
        if ended.at_saves.is_empty() || ended.partial_from.is_some() {
            return;
        }
        let mut later_peak = 0;
        for (_, peak) in ended.at_reads.iter_mut().rev() {
            later_peak = later_peak.max(*peak);
            *peak = later_peak;
        }
        match &mut self.reference {
            Some(it) if it.growth() > ended.growth() && it.age < LIFETIME && !it.is_rough => it.age += 1,
            _ => self.reference = Some(ended),
        }
    }

    fn note_peak(&mut self, peak: u64) {
        self.current.peak = self.current.peak.max(peak);
        let part = self.current.at_reads.last_mut().map_or(&mut self.current.forward_peak, |read| &mut read.1);
        *part = peak.max(*part);
    }

    fn scaled(&self, bytes: u64) -> u64 {
        (bytes as f64 * self.scale.min(64.0)) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten layers save `size` each on top of 1000, and the backward starts with a surge of three more.
    fn pass(forecast: &mut Forecast, size: u64) -> (Vec<u64>, Vec<u64>) {
        let live = |layers: u64| 1000 + layers * size;
        let saves = (1..=10).map(|layer| forecast.save(live(layer), live(layer))).collect();
        let peak_before = |layer| if layer == 9 { live(13) } else { live(layer) };
        let reads = (1..=10).rev().map(|layer| forecast.read(live(layer), peak_before(layer))).collect();
        forecast.end_pass(live(1), live(13));
        (saves, reads)
    }

    #[test]
    fn it_scales_the_largest_pass_to_the_current_one() {
        let mut forecast = Forecast::default();
        pass(&mut forecast, 100);
        pass(&mut forecast, 10);
        let (saves, reads) = pass(&mut forecast, 200);
        assert!(saves[1..].iter().all(|&peak| peak == 3600), "{saves:?}");
        assert_eq!(reads[..3], [3600, 2800, 2600]);
    }

    #[test]
    fn a_rough_profile_is_not_scaled_and_soon_gives_way() {
        let mut forecast = Forecast::default();
        forecast.note_region();
        pass(&mut forecast, 110);
        forecast.note_region();
        assert_eq!(pass(&mut forecast, 100).0[1], 1200 + 11 * 110);
        assert_eq!(pass(&mut forecast, 200).0[1], 3600);
    }
}
