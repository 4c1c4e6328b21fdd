//! The words that all other folders share. Nothing here does I/O or imports anything else of ours.

mod lever;
mod point;
mod policy;
pub mod routing;
mod row;
mod sample;
pub mod stats;
mod weight_type;
mod workload;

pub use lever::{Lever, Levers, Patch};
pub use point::{MAX_EXPERTS, MAX_TOKENS, Moe, Point, Routing};
pub use policy::{Policy, Strategy, TableScope};
pub use routing::Recorded;
pub use row::{Candidate, Kernel, MAX_J, Row, Rows, Setting, changed_widths, select};
pub use sample::{Audit, Batch, Check, Fault, Reading, Resources, Stage, is_default};
pub use weight_type::QuantType;
pub use workload::{Model, Op, Runs, Workload};
