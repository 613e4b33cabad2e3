//! The name of a device, as torch writes it.

use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Device {
    Cpu,
    Cuda(i32),
}

impl Device {
    /// From the shim's number for it, which is negative for the CPU.
    pub fn at(index: i32) -> Self {
        if index < 0 { Self::Cpu } else { Self::Cuda(index) }
    }

    pub fn index(self) -> i32 {
        match self {
            Self::Cpu => -1,
            Self::Cuda(index) => index,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
