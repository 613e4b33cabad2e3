//! The devices that the process has used, and the limits that they share.

mod backends;
mod config;
mod managed;
mod registry;

pub use backends::{OpenedBackend, open_real_backend};
pub use config::Config;
pub use managed::{DeviceGuard, ManagedDevice};
pub use registry::DeviceRegistry;
pub(crate) use registry::{AllLocked, DeviceListener};
