//! Finds the largest batch that fits, from the peaks of a few trials.

use crate::MIB;

/// Enough where memory is linear in the batch.
const USUAL_TRIALS: u32 = 6;
/// Two rather than one, which batch normalisation refuses.
const FIRST: u64 = 2;
/// How far to reach while the peaks show no slope.
const LEAP: u64 = 8;
/// A guess at the parts of pages that a full device strands.
const STRANDED: u64 = 4 * MIB;

pub struct BatchSearch {
    largest: u64,
    /// The batches that fitted, in rising order, each with the bytes it left unused.
    fitted: Vec<(u64, u64)>,
    /// The smallest batch that did not fit.
    failed: Option<u64>,
    trials: u32,
    failures: u32,
}

impl BatchSearch {
    pub fn new(largest: u64) -> Self {
        Self { largest, fitted: Vec::new(), failed: None, trials: 0, failures: 0 }
    }

    /// The largest batch that has fitted, or 0.
    pub fn best(&self) -> u64 {
        self.fitted.last().map_or(0, |&(batch, _)| batch)
    }

    /// `unused` is what the trial's peak left of the device, or `None` if it did not fit.
    pub fn note(&mut self, batch: u64, unused: Option<u64>) {
        self.trials += 1;
        match unused {
            Some(unused) => self.fitted.push((batch, unused)),
            None => (self.failed, self.failures) = (Some(batch), self.failures + 1),
        }
    }

    /// The next batch to try, or `None` when `best` is the answer.
    pub fn next_trial(&self) -> Option<u64> {
        let (low, high) = (self.best(), self.failed.unwrap_or(self.largest.saturating_add(1)));
        // With tiny samples, the last hundredth depends on where pages happen to end, and is not worth more trials.
        if high - low <= 1 || (self.trials >= USUAL_TRIALS && high - low <= low / 100) {
            return None;
        }
        let middle = if high / 4 > low { low.max(1).saturating_mul(high).isqrt() } else { low.midpoint(high) };
        let guess = match (self.line(), self.failed) {
            (None, None) => (low.saturating_mul(LEAP)).max(FIRST),
            (None, Some(_)) => middle,
            (Some((predicted, _)), _) if predicted < high => predicted,
            (Some(_), None) => self.largest,
            // The line said that `high` would fit, so either pages are stranded or memory is not linear.
            (Some((predicted, per_sample)), Some(_)) => {
                let back = ((STRANDED as f64 / per_sample) as u64).max(1) << (self.failures - 1).min(32);
                let is_close = predicted - high <= back && self.failures <= 3;
                high.checked_sub(back).filter(|&batch| batch > low && is_close).unwrap_or(middle)
            }
        };
        Some(guess.clamp(low + 1, high - 1))
    }

    /// The batch that would leave nothing unused, and the bytes per sample, from the last two that fitted.
    fn line(&self) -> Option<(u64, f64)> {
        let &[(small, more_unused), (large, unused)] = self.fitted.last_chunk()?;
        let (bytes, samples) = (more_unused.checked_sub(unused).filter(|&bytes| bytes > 0)?, large - small);
        let further = u128::from(unused) * u128::from(samples) / u128::from(bytes);
        Some((large.saturating_add(further.try_into().unwrap_or(u64::MAX)), bytes as f64 / samples as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GIB;

    fn search(peak: impl Fn(u64) -> u64, stranded: u64) -> (u64, u32) {
        let mut search = BatchSearch::new(1 << 30);
        while let Some(batch) = search.next_trial() {
            search.note(batch, GIB.checked_sub(peak(batch)).filter(|&unused| unused >= stranded));
        }
        (search.best(), search.trials)
    }

    #[test]
    fn linear_memory_takes_six_trials_at_most() {
        for per_sample in [100, 4096, 300_000, MIB, 7 * MIB, 70 * MIB, 200 * MIB, 600 * MIB, 2 * GIB] {
            for stranded in [0, MIB, 3 * MIB] {
                let (best, trials) = search(|batch| 100 * MIB + batch * per_sample, stranded);
                let exact = (GIB - 100 * MIB - stranded) / per_sample;
                let allowed = if stranded == 0 || per_sample >= MIB { 0 } else { exact / 100 };
                assert!(
                    trials <= 6 && exact - best <= allowed,
                    "{per_sample} {stranded}: {best} of {exact} in {trials}"
                );
            }
        }
    }

    #[test]
    fn other_shapes_are_still_found() {
        assert_eq!(search(|batch| batch.saturating_pow(2).saturating_mul(MIB / 4), 0).0, 64);
        assert_eq!(search(|batch| (batch * 10 * MIB).max(900 * MIB), 0).0, 102);
        assert_eq!(search(|_| MIB, 0).0, 1 << 30);
    }
}
