//! The end-to-end tests, as one binary. All but those in `toolchain` need only Rust and git.

mod apply;
mod archs;
mod cache;
mod check;
mod compare;
mod decision;
mod downloaded;
mod fit;
mod folders;
mod following;
mod generations;
mod journal;
mod knobs;
mod leaders;
mod limits;
mod manual;
mod merge;
mod models;
mod parsers;
mod plan;
mod replay;
mod rules;
mod rust_table;
mod secrets;
mod settings;
mod small_batches;
mod standing;
mod stored;
mod support;
#[cfg(feature = "hip")]
mod toolchain;
