//! The errors that a front end turns into its own.

use elbowroom_core::{Device, Fault};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("elbowroom: on {device}, {fault}")]
pub struct DeviceFault {
    pub device: Device,
    pub fault: Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AllocError {
    /// With the whole message for the user.
    #[error("{0}")]
    OutOfMemory(String),
    #[error(transparent)]
    Fault(#[from] DeviceFault),
}
