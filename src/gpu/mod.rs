//! Everything that touches a GPU: finding devices, and the worker process that checks and times kernels.

mod abi;
mod allowance;
pub mod client;
mod cuda;
pub mod devices;
pub mod environment;
mod harness;
#[cfg(feature = "hip")]
mod hip;
pub mod lock;
mod process;
pub mod protocol;
mod runtime;
mod self_test;
mod sensors;
pub mod sysfs;
mod timer;
mod visibility;
pub mod worker;

pub use devices::Device;
pub use process::Process;
pub use visibility::{ONLY_DEVICE, Visibility};
