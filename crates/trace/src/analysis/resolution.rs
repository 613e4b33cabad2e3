//! How much of the input an analysis keeps.

/// How much to keep of one input. Its devices share it.
#[derive(Clone, Copy, Debug)]
pub struct Resolution {
    /// Stretches of the timeline, each of which keeps its extremes.
    pub(super) stretches: usize,
    pub(super) moments: usize,
}

impl Resolution {
    /// A share that keeps a report of this many inputs about as small as a report of one.
    pub fn among(inputs: usize) -> Self {
        Self { stretches: 8192, moments: 400 }.split(inputs)
    }

    pub(super) fn split(self, ways: usize) -> Self {
        let ways = ways.max(1);
        Self { stretches: (self.stretches / ways).max(64), moments: (self.moments / ways).max(4) }
    }
}

/// Shortens a name or a message. They come from the input, and may be of any length.
pub(super) fn clip(text: &str, most_characters: usize) -> String {
    match text.char_indices().nth(most_characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
