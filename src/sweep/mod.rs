//! Runs a sweep: joins the search to a compiler, a GPU and a journal, or to a recording.

mod audit;
mod audit_build;
mod carried;
pub mod conclude;
pub mod cost;
mod leaders;
mod live;
pub mod measured;
pub mod merged;
pub mod options;
pub mod plan;
pub mod policy;
pub mod progress;
mod recording;
pub mod replayed;
mod running;
mod searches;
pub mod stop;
pub mod stored;

pub use options::Options;
