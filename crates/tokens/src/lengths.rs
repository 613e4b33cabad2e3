//! The lengths of the texts, each in as few bits as the longest of its neighbours needs.

/// As many as a word has bits, so a group takes one word for each bit of its width.
const GROUP: usize = u64::BITS as usize;

pub struct Lengths {
    words: Vec<u64>,
    /// Where each group starts in `words`, and where the last one ends.
    bounds: Vec<usize>,
    count: usize,
    total: u64,
}

impl Lengths {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Saturates at `u64::MAX`.
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn get(&self, text: usize) -> u64 {
        debug_assert!(text < self.count);
        let words = &self.words[self.bounds[text / GROUP]..self.bounds[text / GROUP + 1]];
        if words.is_empty() {
            return 0;
        }
        let bit = text % GROUP * words.len();
        let word = |at: usize| u128::from(words.get(at).copied().unwrap_or(0));
        let pair = word(bit / GROUP) | word(bit / GROUP + 1) << GROUP;
        (pair >> (bit % GROUP)) as u64 & u64::MAX >> (GROUP - words.len())
    }

    fn push_group(&mut self, group: &[u64]) {
        let width = GROUP - group.iter().fold(0, |all, length| all | length).leading_zeros() as usize;
        let mut packed = [0; GROUP + 1];
        for (at, &length) in group.iter().enumerate() {
            let bit = at * width;
            let pair = u128::from(length) << (bit % GROUP);
            packed[bit / GROUP] |= pair as u64;
            packed[bit / GROUP + 1] |= (pair >> GROUP) as u64;
            self.total = self.total.saturating_add(length);
        }
        self.words.extend(&packed[..width]);
        self.bounds.push(self.words.len());
        self.count += group.len();
    }
}

impl FromIterator<u64> for Lengths {
    fn from_iter<I: IntoIterator<Item = u64>>(source: I) -> Self {
        let mut lengths = Self { words: Vec::new(), bounds: vec![0], count: 0, total: 0 };
        let mut source = source.into_iter().fuse().peekable();
        while source.peek().is_some() {
            lengths.push_group(&source.by_ref().take(GROUP).collect::<Vec<_>>());
        }
        lengths.words.shrink_to_fit();
        lengths.bounds.shrink_to_fit();
        lengths
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_of_every_width_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for width in 0..=64 {
            let largest = ((1u128 << width) - 1) as u64;
            let plain: Vec<_> = (0..random.usize(..300)).map(|_| random.u64(..=largest)).collect();
            let lengths: Lengths = plain.iter().copied().collect();
            assert_eq!((0..lengths.count()).map(|text| lengths.get(text)).collect::<Vec<_>>(), plain);
            assert_eq!(lengths.total(), plain.iter().fold(0u64, |sum, &length| sum.saturating_add(length)));
        }
    }

    #[test]
    fn one_long_text_widens_only_its_own_group() {
        let lengths: Lengths = (0..6400).map(|text| if text == 77 { 1 << 39 } else { 20 }).collect();
        assert_eq!(lengths.words.len(), 99 * 5 + 40);
    }
}
