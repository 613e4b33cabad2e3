//! Infers what a block is for, from when it was made and how long it lived.

use serde::Serialize;

use crate::{Change, Phase};

/// A batch lives through its own three phases and the next forward at most. This tells it from weights in a job that
/// has no steps, such as inference.
const PHASE_CHANGES_OF_AN_INPUT: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Weights,
    Gradients,
    OptimizerState,
    Activations,
    Temporaries,
    Inputs,
    Kept,
    /// This and the next are all that can be told apart, besides `Kept`, where phases are unknown.
    #[serde(rename = "lasting")]
    LongLived,
    #[serde(rename = "passing")]
    ShortLived,
}

/// How far the job has come.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stage {
    /// Steps ended.
    pub steps: u64,
    /// Changes of phase. This and `failures` are narrow, as every block keeps a copy, and they wrap.
    pub phase_changes: u32,
    pub failures: u8,
    pub phase: Phase,
}

impl Stage {
    pub fn advance(&mut self, change: &Change) {
        match *change {
            Change::Step => self.steps = self.steps.saturating_add(1),
            Change::Skipped(skipped) => self.steps = self.steps.saturating_add(skipped.steps),
            Change::Failure { .. } => self.failures = self.failures.wrapping_add(1),
            Change::Phase(phase) if phase != self.phase => {
                (self.phase, self.phase_changes) = (phase, self.phase_changes.wrapping_add(1))
            }
            _ => {}
        }
    }
}

impl Kind {
    pub(super) const ALL: [Self; 9] = [
        Self::Weights,
        Self::Gradients,
        Self::OptimizerState,
        Self::Activations,
        Self::Temporaries,
        Self::Inputs,
        Self::Kept,
        Self::LongLived,
        Self::ShortLived,
    ];

    /// `until` is the stage of its free, or else of the input's end.
    pub(super) fn of(made: Stage, until: Stage, was_freed: bool, has_phases: bool) -> Self {
        let steps_lived = until.steps - made.steps;
        // One step's end is not enough: a result that the next step replaces lives through one.
        let lasts = steps_lived >= 2;
        let is_early = made.steps == 0;
        if !has_phases {
            return match is_early {
                true if lasts || !was_freed => Self::LongLived,
                false if lasts => Self::Kept,
                _ => Self::ShortLived,
            };
        }
        // A failure unwinds its phase, and so frees early what was meant to outlive it.
        let outlives_phase = !was_freed || until.phase_changes != made.phase_changes || until.failures != made.failures;
        match made.phase {
            Phase::Other if is_early && lasts => Self::Weights,
            Phase::Other
                if is_early
                    && made.phase_changes == 0
                    && (!was_freed || until.phase_changes > PHASE_CHANGES_OF_AN_INPUT) =>
            {
                Self::Weights
            }
            Phase::Optimizer if steps_lived > 0 || !was_freed => Self::OptimizerState,
            Phase::Backward if outlives_phase && (is_early || !lasts) => Self::Gradients,
            _ if lasts => Self::Kept,
            Phase::Forward if outlives_phase => Self::Activations,
            Phase::Other => Self::Inputs,
            _ => Self::Temporaries,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights and buffers",
            Self::Gradients => "gradients",
            Self::OptimizerState => "optimizer state",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::Inputs => "inputs and other tensors",
            Self::Kept => "tensors kept across steps",
            Self::LongLived => "long-lived tensors",
            Self::ShortLived => "short-lived tensors",
        }
    }
}
