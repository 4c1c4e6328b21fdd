//! Autotunes llama.cpp's quantized matmul (MMQ) GPU kernels.
//!
//! The product's interface is the `mmq-tune` command and its files. This library exists for that binary
//! and its tests, and promises nothing to other callers. `docs/architecture.md` explains the layout.
#![doc(hidden)]

mod arguments;
mod cache;
mod children;
pub mod cli;
pub mod compare;
pub mod compile;
mod digest;
pub mod domain;
pub mod emit;
mod files;
pub mod gpu;
mod heap;
pub mod journal;
pub mod levers;
mod markdown;
mod names;
pub mod optimize;
mod patterns;
pub mod refine;
mod shareable;
pub mod sweep;
pub mod tune;
mod turns;
pub mod upstream;
pub mod verify;
pub mod workload;

/// Tells the user on standard error, which may have been closed. People paste these lines into bug reports.
fn note(line: &str) {
    let line = shareable::without_credentials(line);
    _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes());
}
