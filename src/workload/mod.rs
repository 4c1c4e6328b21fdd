//! What to tune for: specs, models, GGUF headers and imatrix files, turned into a workload.

pub mod assemble;
pub mod catalog;
mod downloaded;
mod file_kind;
pub mod first_layers;
pub mod gguf;
mod grid;
pub mod imatrix;
pub mod llama_sources;
pub mod matrices;
pub mod mix;
pub mod model_file;
pub mod new_header;
pub mod shape;
pub mod spec;
pub mod type_names;
pub mod ubatch;
