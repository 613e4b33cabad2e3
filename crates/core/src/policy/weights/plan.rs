//! Chooses which weights are off the device: the least used first, and among equals evenly along the order of use, so
//! that fetching each one overlaps the work on those before it.

use crate::Address;

/// Weights count as used equally if their heat, plus `HEAT_OFFSET`, is within this factor. The offset covers the one
/// use by which those that this pass has reached are ahead of the others.
const HEAT_TOLERANCE: f64 = 1.6;
const HEAT_OFFSET: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub address: Address,
    pub bytes: u64,
    pub spilled: u64,
    pub heat: f64,
    /// Its place in the order of use.
    pub rank: (u64, u64),
}

impl Candidate {
    pub fn is_off(&self) -> bool {
        self.spilled > self.bytes / 2
    }
}

/// Returns those that should be off the device, coldest first, and the others. At least `wanted` bytes are off. A weight
/// stays where it is unless the spilled bytes before it differ from an even share by more than `slack`.
pub fn choose(mut candidates: Vec<Candidate>, wanted: u64, slack: u64) -> (Vec<Candidate>, Vec<Candidate>) {
    candidates.sort_by(|one, other| one.heat.total_cmp(&other.heat));
    let mut sum = 0;
    let is_boundary = |candidate: &&Candidate| {
        sum += candidate.bytes;
        sum >= wanted
    };
    let Some(heat) = candidates.iter().find(is_boundary).map(|boundary| boundary.heat + HEAT_OFFSET) else {
        return (candidates, Vec::new());
    };
    let below = |limit: f64| candidates.partition_point(|candidate| candidate.heat + HEAT_OFFSET < limit);
    let (colder, not_hotter) = (below(heat / HEAT_TOLERANCE), below(heat * HEAT_TOLERANCE));
    let mut on = candidates.split_off(not_hotter);
    let (mut equals, mut off) = (candidates.split_off(colder), candidates);
    equals.sort_by_key(|candidate| candidate.rank);

    let total = |some: &[Candidate]| some.iter().map(|candidate| candidate.bytes).sum::<u64>();
    let share = wanted.saturating_sub(total(&off)) as f64 / total(&equals).max(1) as f64;
    let (mut owed, mut staying) = (0.0, Vec::new());
    for candidate in equals {
        let bytes = candidate.bytes as f64;
        owed += share * bytes;
        let threshold = bytes / 2.0 + if candidate.is_off() { -(slack as f64) } else { slack as f64 };
        if owed >= threshold {
            // Its first and last pages may have to stay, for its neighbours.
            owed -= if candidate.is_off() { candidate.spilled as f64 } else { bytes };
            off.push(candidate);
        } else {
            staying.push(candidate);
        }
    }
    // What is still owed comes from all over the order, and first from weights that need not move for it.
    let mut staying = Vec::from_iter(staying.into_iter().enumerate());
    staying.sort_by_key(|(at, candidate)| (!candidate.is_off(), at.reverse_bits()));
    for (_, candidate) in staying {
        if owed > 0.0 { &mut off } else { &mut on }.push(candidate);
        owed -= candidate.bytes as f64;
    }
    (off, on)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(first: u64, heat: f64, is_off: impl Fn(u64) -> bool) -> impl Iterator<Item = Candidate> {
        let spilled = move |layer| if is_off(layer) { 10 } else { 0 };
        (0..100).map(move |layer| Candidate {
            address: first + layer,
            bytes: 10,
            spilled: spilled(layer),
            heat,
            rank: (layer, 0),
        })
    }

    fn off(candidates: impl Iterator<Item = Candidate>, wanted: u64) -> Vec<Address> {
        let mut off = Vec::from_iter(choose(candidates.collect(), wanted, 20).0.iter().map(|each| each.address));
        off.sort_unstable();
        off
    }

    #[test]
    fn the_spilled_end_of_a_model_is_spread_out_and_then_stays() {
        let spread = off(model(0, 3.0, |layer| layer >= 60), 400);
        let in_each_fifth = (0..5).map(|part| spread.iter().filter(|&&layer| layer / 20 == part).count());
        assert!(spread.len() == 40 && in_each_fifth.into_iter().all(|count| (6..=11).contains(&count)), "{spread:?}");
        let again = off(model(0, 3.0, |layer| spread.contains(&layer)), 400);
        assert!(again.iter().filter(|layer| !spread.contains(layer)).count() <= 2, "{spread:?} {again:?}");
    }

    #[test]
    fn a_model_that_is_used_less_leaves_first() {
        let both = || model(0, 16.0, |_| true).chain(model(100, 2.0, |_| false));
        assert!(off(both(), 700).iter().all(|&address| address >= 100));
        assert_eq!(off(both(), 1300).iter().filter(|&&address| address >= 100).count(), 100);
        assert_eq!(off(both(), 5000).len(), 200);
    }
}
