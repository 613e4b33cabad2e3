//! Bounds on what a snapshot may hold, since the file may be damaged or hostile.

use crate::TraceError;

pub fn past_limit(what: &str) -> TraceError {
    TraceError::Refused(format!("it {what}, which is over the limit for a snapshot. Check that it is a snapshot"))
}

/// The start of a text from the file, so that one long name cannot be copied many times over.
pub fn clipped(text: &str) -> &str {
    const MOST_CHARACTERS: usize = 512;
    text.char_indices().nth(MOST_CHARACTERS).map_or(text, |(end, _)| &text[..end])
}
