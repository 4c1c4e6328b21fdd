//! Compares two outputs of llama-bench, llama-batched-bench or test-backend-ops.
//!
//! Data moves one way. `read` finds the records in a file, `measurement` says what each one measured, and `results`
//! holds them. `key` chooses the fields by which rows are matched, `comparison` pairs the rows, and `render` prints them.

mod comparison;
mod field;
mod key;
mod measurement;
mod model;
mod number;
mod read;
pub mod render;
mod results;
mod speed;
mod threshold;
mod tool;

pub use comparison::{Comparison, compare};
pub use read::{parse, read};
pub use results::Benchmark;
pub use threshold::Threshold;
