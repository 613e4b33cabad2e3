//! Says which spans of which texts make each batch of a token stream. It sees only the texts' lengths, and keeps about
//! a byte for each, so that the index stays small beside even very short texts.
#![forbid(unsafe_code)]

mod lengths;
mod shuffle;
mod stream;

pub use lengths::Lengths;
pub use stream::{Epoch, ShapeError, Span, TokenStream};
