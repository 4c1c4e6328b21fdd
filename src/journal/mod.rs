//! The record of a run: a versioned, append-only file of JSON lines. All that a sweep writes is a function of it.

pub mod file;
pub mod merge;
pub mod record;
mod shard;
pub mod verification;

pub use file::{Journal, Run};
pub use record::{Card, Header, Job, Record};
pub use shard::Shard;
