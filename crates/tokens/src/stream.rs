//! The texts, in an epoch's order, form one stream. It is cut into `rows` equal stretches, and each batch takes the
//! next window of every stretch.

use std::sync::Arc;

use crate::{Lengths, shuffle::Shuffle};

/// An epoch notes where one text in this many starts, and walks from there.
const MARK_EVERY: usize = 64;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ShapeError {
    #[error("length and batch_size must each be at least 1")]
    EmptyBatch,
    #[error(
        "the texts have {tokens} tokens, but one batch of {rows} rows of {window} needs {needed}, counting the \
         last target token. Lower length or batch_size, or give more text"
    )]
    TooFewTokens { tokens: u64, rows: u64, window: u64, needed: u128 },
}

/// The tokens `start..end` of one text. Never empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub text: usize,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone)]
pub struct TokenStream {
    lengths: Arc<Lengths>,
    window: u64,
    rows: u64,
}

impl TokenStream {
    pub fn new(lengths: Lengths, window: u64, rows: u64) -> Result<Self, ShapeError> {
        let needed = u128::from(window) * u128::from(rows) + 1;
        if needed == 1 {
            return Err(ShapeError::EmptyBatch);
        }
        if u128::from(lengths.total()) < needed {
            return Err(ShapeError::TooFewTokens { tokens: lengths.total(), rows, window, needed });
        }
        Ok(Self { lengths: Arc::new(lengths), window, rows })
    }

    /// The same in every epoch.
    pub fn batches(&self) -> u64 {
        (self.lengths.total() - 1) / (self.window * self.rows)
    }

    /// The tokens in a text, if there is such a text.
    pub fn length(&self, text: usize) -> Option<u64> {
        (text < self.lengths.count()).then(|| self.lengths.get(text))
    }

    /// With no seed, the texts keep their order.
    pub fn epoch(&self, seed: Option<u64>, number: u64) -> Epoch {
        let count = self.lengths.count();
        let shuffle = seed.map(|seed| Shuffle::new(count, seed, number));
        let mut epoch = Epoch { stream: self.clone(), shuffle, marks: Vec::with_capacity(count.div_ceil(MARK_EVERY)) };
        let mut position = 0u64;
        for place in 0..count {
            if place % MARK_EVERY == 0 {
                epoch.marks.push(position);
            }
            position = position.saturating_add(self.lengths.get(epoch.text_at(place)));
        }
        epoch
    }
}

pub struct Epoch {
    stream: TokenStream,
    shuffle: Option<Shuffle>,
    marks: Vec<u64>,
}

impl Epoch {
    /// Row after row, each with one token more than the window: the last target. `None` past the last batch.
    pub fn batch(&self, number: u64) -> Option<Vec<Span>> {
        let (TokenStream { window, rows, .. }, batches) = (&self.stream, self.stream.batches());
        (number < batches).then(|| {
            let mut spans = Vec::new();
            for row in 0..*rows {
                self.read((row * batches + number) * window, window + 1, &mut spans);
            }
            spans
        })
    }

    fn read(&self, position: u64, mut wanted: u64, spans: &mut Vec<Span>) {
        let mark = self.marks.partition_point(|&start| start <= position) - 1;
        let (mut place, mut to_skip) = (mark * MARK_EVERY, position - self.marks[mark]);
        while wanted > 0 {
            let text = self.text_at(place);
            let length = self.stream.lengths.get(text);
            let start = to_skip.min(length);
            let taken = wanted.min(length - start);
            if taken > 0 {
                spans.push(Span { text, start, end: start + taken });
            }
            (place, to_skip, wanted) = (place + 1, to_skip - start, wanted - taken);
        }
    }

    fn text_at(&self, place: usize) -> usize {
        self.shuffle.as_ref().map_or(place, |shuffle| shuffle.get(place))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_windows_of_the_joined_texts() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (longest, empty_share) = ([1, 3, 40, 300][random.usize(..4)], random.f32());
            let lengths: Vec<_> = (0..random.usize(..400))
                .map(|_| if random.f32() < empty_share { 0 } else { random.u64(..=longest) })
                .collect();
            let (window, rows, total) = (random.usize(1..20), random.usize(1..6), lengths.iter().sum::<u64>() as usize);
            let Ok(stream) = TokenStream::new(lengths.iter().copied().collect(), window as u64, rows as u64) else {
                assert!(total <= window * rows, "seed {seed}");
                continue;
            };
            let epoch = stream.epoch(random.bool().then_some(seed), random.u64(..));
            let order = (0..lengths.len()).map(|place| epoch.text_at(place));
            let joined: Vec<_> = order.flat_map(|text| (0..lengths[text]).map(move |at| (text, at))).collect();
            let batches = stream.batches() as usize;
            assert!((1..=window * rows).contains(&(total - batches * window * rows)), "seed {seed}");
            for number in 0..batches {
                let spans = epoch.batch(number as u64).unwrap();
                assert!(spans.iter().all(|span| span.start < span.end), "seed {seed}");
                let read = spans.iter().flat_map(|span| (span.start..span.end).map(|at| (span.text, at)));
                let expected = (0..rows).flat_map(|row| &joined[(row * batches + number) * window..][..=window]);
                assert!(read.eq(expected.copied()), "seed {seed}, batch {number}");
            }
            assert_eq!(epoch.batch(batches as u64), None);
        }
    }

    #[test]
    fn positions_go_past_32_bits() {
        let stream = TokenStream::new([1 << 40, (1 << 40) + 1].into_iter().collect(), 4, 1).unwrap();
        let spans = [Span { text: 0, start: (1 << 40) - 4, end: 1 << 40 }, Span { text: 1, start: 0, end: 1 }];
        assert_eq!(stream.epoch(None, 0).batch((1 << 38) - 1).unwrap(), spans);
    }

    #[test]
    fn impossible_shapes_are_refused() {
        let refusal = |window, rows| TokenStream::new([8].into_iter().collect(), window, rows).err();
        assert_eq!(refusal(0, 2), Some(ShapeError::EmptyBatch));
        assert_eq!(refusal(4, 2), Some(ShapeError::TooFewTokens { tokens: 8, rows: 2, window: 4, needed: 9 }));
        assert!(refusal(u64::MAX, u64::MAX).is_some() && refusal(7, 1).is_none());
    }
}
