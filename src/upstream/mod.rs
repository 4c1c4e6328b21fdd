//! All we know of llama.cpp's tree: finding it, its tables and selector, legal rows, and patches.

pub mod arch;
pub mod bundled;
pub mod checkout;
mod cpp;
pub mod dialect;
pub mod edit;
mod files;
pub mod lint;
pub mod patch;
mod resolver;
pub mod rules;
mod sources;
pub mod table;
pub mod target;
pub mod tree;
pub mod tuning;
pub mod types;

pub use arch::{Arch, Limits, Vendor};
pub use cpp::Program;
pub(crate) use cpp::regex;
pub use sources::Sources;
pub use target::Target;
pub use tree::Tree;
pub use tuning::Tuning;
pub use types::TypeInfo;
