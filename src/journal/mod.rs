//! The record of a run: a versioned, append-only file of JSON lines. All that a sweep writes is a function of it.

pub mod cost;
mod earlier;
pub mod earlier_changes;
pub mod file;
pub mod merge;
pub mod record;
pub mod refinement;
mod run;
mod shard;
pub mod uses;
pub mod verification;

pub use file::Journal;
pub use record::{Card, Header, Job, Record};
pub use run::Run;
pub use shard::Shard;
