//! All we know of llama.cpp's tree: finding it, reading its C++ and its tables, legal rows, anchors, edits and diffs.

pub mod anchor;
pub mod arch;
mod arch_name;
pub mod bundled;
pub mod callers;
pub mod checkout;
pub mod cpp;
pub mod dialect;
pub mod diff;
pub mod edit;
mod files;
mod includes;
pub mod launches;
pub mod legal;
pub mod lint;
mod repository;
mod resolver;
pub mod small_batches;
mod sources;
pub mod table;
pub mod target;
pub mod trace;
pub mod tree;
pub mod types;

pub use anchor::Anchor;
pub use arch::{Arch, Limits, Vendor};
pub use cpp::Program;
pub(crate) use cpp::blank_comments;
pub use repository::{Commit, Repository};
pub use resolver::HAS_BF16;
pub use sources::Sources;
pub use target::Target;
pub use tree::Tree;
pub use types::TypeInfo;
