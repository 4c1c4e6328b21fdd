//! The record of a run: a versioned, append-only file of JSON lines. All that a sweep writes is a function of it.

pub mod file;
pub mod merge;
pub mod record;
pub mod replay;
mod shard;
pub mod verification;

pub use file::{Journal, Run};
pub use record::{Batch, Card, Fault, Header, Job, Record, Stage};
pub use shard::Shard;
