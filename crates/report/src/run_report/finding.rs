//! One finding of a report: what the figures mean, and what to do about it.

use elbowroom_trace::{HolderRecord, analysis::At};
use serde::Serialize;

use super::inputs::InputDevice;

/// In the order in which they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Topic {
    Comparison,
    Failure,
    CutShort,
    Peak,
    Growth,
    Surge,
    Spilling,
    Collections,
    Waste,
    Ranks,
}

#[derive(Clone, Serialize)]
pub(super) struct Finding<'a> {
    pub topic: Topic,
    pub text: String,
    /// How much memory it is about, if that can be said.
    pub size_bytes: Option<u64>,
    /// A phrase that can follow "Try:".
    pub remedy: Option<String>,
    /// The event whose moment shows it.
    pub event: Option<u64>,
    /// The error that the job was given.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub message: &'a str,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub holders: &'a [HolderRecord],
    #[serde(skip)]
    pub input_device: Option<InputDevice<'a>>,
}

impl Finding<'_> {
    pub fn new(topic: Topic, text: String) -> Self {
        Self { topic, text, size_bytes: None, remedy: None, event: None, message: "", holders: &[], input_device: None }
    }

    pub fn size(self, bytes: u64) -> Self {
        Self { size_bytes: Some(bytes), ..self }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub fn at(self, at: At) -> Self {
        Self { event: Some(at.event), ..self }
    }
}
