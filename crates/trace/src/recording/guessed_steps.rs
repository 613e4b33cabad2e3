//! Finds the steps that the recorder guessed wrongly.
//!
//! Until an optimizer has stepped, a forward pass after a backward one is taken for a new step. Under gradient
//! accumulation it is none, but by the time that shows, it has been written.

use std::io::Read;

use super::{
    columns,
    frames::{self, Kind},
};
use crate::{Change, Phase};

/// Of unpacked events: about two million. A job that has no optimizer is not read through once more.
const LONGEST_SEARCH: usize = 16 << 20;

/// How many steps come before the first that an optimizer ends, given the file's frames. Damage is left to the reader.
pub fn wrongly_guessed_steps(mut source: impl Read) -> u64 {
    let (mut phase, mut guesses, mut answer, mut unpacked) = (Phase::Other, 0, None, 0);
    while answer.is_none()
        && let Ok(Some((kind, content, _))) = frames::next_frame(&mut source)
    {
        unpacked += content.len();
        if kind == Kind::Gap || unpacked > LONGEST_SEARCH {
            break;
        }
        if kind == Kind::Events {
            let _ = columns::decode(&content, |event| {
                match (event.change, phase) {
                    // A guess is written when the next forward pass starts, by which time the backward pass has ended.
                    (Change::Phase(Phase::Other), Phase::Backward) => {}
                    (Change::Phase(next), _) => phase = next,
                    (Change::Step, Phase::Backward) => guesses += 1,
                    (Change::Step, Phase::Optimizer) => answer = answer.or(Some(guesses)),
                    (Change::Step, _) => answer = answer.or(Some(0)),
                    _ => {}
                }
                Ok(())
            });
        }
    }
    answer.unwrap_or(0)
}
