//! All we know of llama.cpp's tree: finding it, its tables and selector, legal rows, and patches.

pub mod arch;
pub mod checkout;
mod cpp;
pub mod edit;
mod files;
pub mod lint;
pub mod patch;
pub mod row;
pub mod rules;
pub mod table;
pub mod target;
pub mod tree;
pub mod tuning;
pub mod types;

pub use arch::{Arch, Limits, Vendor};
pub use cpp::Program;
pub(crate) use cpp::regex;
pub use row::{Candidate, Kernel, Row, Rows, Setting};
pub use target::Target;
pub use tree::Tree;
pub use tuning::{Lever, Levers, Tuning};
pub use types::{QuantType, TypeInfo};
