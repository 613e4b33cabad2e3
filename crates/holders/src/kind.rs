//! What a tensor is used for.

use serde::{Serialize, Serializer};

/// Where tensors of several kinds share a block, it takes the last of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Other,
    Activations,
    Input,
    OptimizerState,
    Gradients,
    Parameters,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Other => "other",
            Self::Activations => "activations",
            Self::Input => "input",
            Self::OptimizerState => "optimizer state",
            Self::Gradients => "gradients",
            Self::Parameters => "parameters",
        }
    }

    pub fn is_of_a_model(self) -> bool {
        self >= Self::OptimizerState
    }
}

impl Serialize for Kind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
