//! Chooses which weights are off the device: the least used first, and among equals in proportion to the work around
//! them, so that fetching each one overlaps the work before it.
//!
//! The bus is a bucket that work fills, up to what the ring holds, and that each fetch draws on. The weights are chosen
//! at the slowest rate of filling that pays for enough of them.

use crate::Address;

/// Weights count as used equally if their heat, plus `HEAT_OFFSET`, is within this factor. The offset covers the one
/// use by which those that this pass has reached are ahead of the others.
const HEAT_TOLERANCE: f64 = 1.6;
const HEAT_OFFSET: f64 = 2.0;
/// Exchanging two weights takes about as long as fetching one this many times.
const FETCHES_PER_MOVE: f64 = 5.0;
const SEARCH_STEPS: u32 = 24;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub address: Address,
    pub bytes: u64,
    pub spilled: u64,
    pub heat: f64,
    /// The work before each use.
    pub lead: f64,
    /// Its place in the order of use.
    pub rank: (u64, u64),
    /// It would need a larger ring, so it leaves only after its equals.
    pub is_oversized: bool,
}

impl Candidate {
    pub fn is_off(&self) -> bool {
        self.spilled > self.bytes / 2
    }
}

#[derive(Default)]
pub struct Choice {
    /// Those that matter most come first, so that the list can be cut short.
    pub off: Vec<Candidate>,
    pub on: Vec<Candidate>,
    /// The bytes that are off the device although colder ones could be.
    pub too_hot: u64,
    /// How many more bytes operators wait for now than they would with this choice.
    pub late: u64,
}

/// At least `wanted` bytes are to be off the device. Unless weights `may_return`, those that are off stay off.
pub fn choose(mut candidates: Vec<Candidate>, wanted: u64, depth: u64, may_return: bool) -> Choice {
    let is_fixed = |candidate: &Candidate| !may_return && candidate.is_off();
    let total = |some: &[Candidate]| some.iter().map(|candidate| candidate.bytes).sum::<u64>();
    candidates.sort_by(|one, other| one.heat.total_cmp(&other.heat));
    let mut sum: u64 = candidates.iter().filter(|each| is_fixed(each)).map(|each| each.spilled).sum();
    let is_boundary = |candidate: &&Candidate| {
        sum += if is_fixed(candidate) { 0 } else { candidate.bytes };
        sum >= wanted && !is_fixed(candidate)
    };
    let Some(heat) = candidates.iter().find(is_boundary).map(|boundary| boundary.heat + HEAT_OFFSET) else {
        return Choice { off: candidates, ..Choice::default() };
    };
    let below = |limit: f64| candidates.partition_point(|candidate| candidate.heat + HEAT_OFFSET < limit);
    let (colder, not_hotter) = (below(heat / HEAT_TOLERANCE), below(heat * HEAT_TOLERANCE));
    let (fixed, mut on): (Vec<_>, Vec<_>) = candidates.split_off(not_hotter).into_iter().partition(is_fixed);
    let (mut equals, mut off) = (candidates.split_off(colder), candidates);
    off.extend(fixed);
    equals.sort_by_key(|candidate| candidate.rank);

    let is_too_hot = |each: &Candidate| each.heat + HEAT_OFFSET >= heat + FETCHES_PER_MOVE;
    let too_hot = on.iter().filter(|each| is_too_hot(each)).map(|each| each.spilled).sum();
    let bucket = Bucket { weights: &equals, depth: depth as f64, may_return };
    let (chosen, rate) = bucket.cheapest(wanted.saturating_sub(total(&off)));
    let still_late = bucket.unpaid(rate, |at| if chosen[at] { equals[at].bytes } else { 0 });
    let late = bucket.unpaid(rate, |at| equals[at].spilled).saturating_sub(still_late);
    let mut places = Vec::from_iter(0..equals.len());
    places.sort_by_key(|&at| (!equals[at].is_off(), at.reverse_bits()));
    places.into_iter().for_each(|at| if chosen[at] { &mut off } else { &mut on }.push(equals[at]));
    Choice { off, on, too_hot, late }
}

struct Bucket<'a> {
    /// In the order of use.
    weights: &'a [Candidate],
    depth: f64,
    may_return: bool,
}

impl Bucket<'_> {
    /// Which weights are off, and the rate in bytes for each unit of work.
    fn cheapest(&self, wanted: u64) -> (Vec<bool>, f64) {
        let gain = |each: &Candidate| if each.is_off() { each.spilled } else { each.bytes };
        let total = |chosen: &[bool]| -> u64 {
            self.weights.iter().zip(chosen).filter(|pair| *pair.1).map(|pair| gain(pair.0)).sum()
        };
        let work: f64 = self.weights.iter().map(|weight| weight.lead).sum();
        // Much faster rates only favour small weights, as the bucket is always full.
        let (mut slow, mut fast) = (0.0, 4.0 * wanted as f64 / work.max(1.0));
        for _ in 0..SEARCH_STEPS {
            let rate = f64::midpoint(slow, fast);
            *(if total(&self.affordable(rate)) >= wanted { &mut fast } else { &mut slow }) = rate;
        }
        let mut chosen = self.affordable(fast);
        // The rest comes from all over the order.
        let mut others = Vec::from_iter((0..chosen.len()).filter(|&at| !chosen[at]));
        others.sort_by_key(|&at| (self.weights[at].is_oversized, !self.weights[at].is_off(), at.reverse_bits()));
        let mut sum = total(&chosen);
        for at in others {
            chosen[at] = sum < wanted;
            sum += gain(&self.weights[at]);
        }
        (chosen, fast)
    }

    fn affordable(&self, rate: f64) -> Vec<bool> {
        let mut level = self.depth / 4.0;
        let pay = |weight: &Candidate| {
            let bytes = weight.bytes as f64;
            level = (level + rate * weight.lead).min(self.depth.max(bytes));
            // A weight that is off the device already is preferred, as it need not move.
            let reserve = if weight.is_off() { 0.0 } else { (self.depth - bytes).clamp(0.0, self.depth / 4.0) };
            let is_off = (weight.is_off() && !self.may_return) || (!weight.is_oversized && level >= bytes + reserve);
            level = if is_off { (level - bytes).max(0.0) } else { level };
            is_off
        };
        self.weights.iter().map(pay).collect()
    }

    /// The bytes that operators would wait for.
    fn unpaid(&self, rate: f64, spilled: impl Fn(usize) -> u64) -> u64 {
        let (mut level, mut unpaid) = (self.depth / 4.0, 0.0);
        for (at, weight) in self.weights.iter().enumerate() {
            level = (level + rate * weight.lead).min(self.depth) - spilled(at) as f64;
            (unpaid, level) = (unpaid - level.min(0.0), level.max(0.0));
        }
        unpaid as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(first: u64, heat: f64, is_off: impl Fn(u64) -> bool) -> impl Iterator<Item = Candidate> {
        (0..100).map(move |layer| Candidate {
            address: first + layer,
            bytes: 10,
            spilled: if is_off(layer) { 10 } else { 0 },
            heat,
            lead: 1.0,
            rank: (layer, 0),
            is_oversized: false,
        })
    }

    /// With the misplaced bytes.
    fn off(candidates: impl Iterator<Item = Candidate>, wanted: u64, may_return: bool) -> (Vec<Address>, u64) {
        let choice = choose(candidates.collect(), wanted, 40, may_return);
        (choice.off.iter().map(|each| each.address).collect(), choice.too_hot + choice.late)
    }

    fn in_each_fifth(layers: &[Address]) -> Vec<usize> {
        (0..5).map(|part| layers.iter().filter(|&&layer| layer / 20 == part).count()).collect()
    }

    #[test]
    fn the_spilled_end_of_a_model_is_spread_out_and_then_stays() {
        let (spread, misplaced) = off(model(0, 3.0, |layer| layer >= 60), 400, true);
        assert!(in_each_fifth(&spread).iter().all(|count| (7..=9).contains(count)), "{spread:?}");
        assert!(spread.len() == 40 && misplaced > 200, "{misplaced}");
        assert_eq!(off(model(0, 3.0, |layer| spread.contains(&layer)), 400, true).1, 0);
    }

    #[test]
    fn more_leaves_where_there_is_more_work_to_hide_it() {
        let uneven =
            model(0, 3.0, |_| false).map(|it| Candidate { lead: if it.address < 40 { 1.0 } else { 3.0 }, ..it });
        assert_eq!(in_each_fifth(&off(uneven, 550, true).0), [5, 5, 15, 15, 15]);
    }

    #[test]
    fn a_plan_that_only_adds_fills_in_where_nothing_is_off() {
        let (layers, _) = off(model(0, 3.0, |layer| layer >= 60), 700, false);
        assert_eq!(in_each_fifth(&layers), [10, 10, 10, 20, 20]);
    }

    #[test]
    fn a_model_that_is_used_less_leaves_first() {
        let both = || model(0, 16.0, |_| true).chain(model(100, 2.0, |_| false));
        let (layers, misplaced) = off(both(), 700, true);
        assert!(layers.iter().all(|&address| address >= 100) && misplaced == 1000);
        assert_eq!(off(both(), 1300, true).0.iter().filter(|&&address| address >= 100).count(), 100);
        assert_eq!(off(both(), 5000, true).0.len(), 200);
    }
}
