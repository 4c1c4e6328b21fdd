//! The words that all other folders share. Nothing here does I/O or imports anything else of ours.

mod block;
mod candidate;
mod change;
mod cost;
mod lever;
mod numbers;
mod point;
mod policy;
pub mod routing;
mod row;
mod rule;
mod sample;
mod shape;
pub mod stats;
mod tuning;
mod weight_type;
mod width;
mod workload;

pub use block::{Block, MAX_SMALL_N, mmvq_can_fuse};
pub use candidate::{Candidate, Kernel, Pick};
pub use change::{Change, Changes};
pub use cost::BuildCost;
pub use lever::{LeverName, Levers, Patch};
pub use numbers::{Numbers, Tag};
pub use point::{MAX_TOKENS, Point};
pub use policy::{Policy, Strategy, TableScope};
pub use routing::{Recorded, Routing};
pub use row::{MAX_J, Row, Rows, Setting, StreamK, changed_widths, select};
pub use rule::{Comparison, Condition, MAX_EXTRA_MEBIBYTES, Quantity, Rule, Value};
pub use sample::{Audit, Batch, Check, Draw, Fault, Observation, Reading, Resources, Stage, is_default};
pub use shape::{Activations, Experts, Family, MAX_EXPERTS, Op, Shape};
pub use tuning::{KnobName, RowSet, RowTable, SharedRule, Tuning, TypeTuning, shared_rules};
pub use weight_type::QuantType;
pub use width::{Narrowing, Width};
pub use workload::{Counted, Model, Role, Runs, Workload};
