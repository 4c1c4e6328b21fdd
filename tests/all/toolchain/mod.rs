//! The tests that need compilers or other trees of llama.cpp. `scripts/test.sh` installs those and runs these too.

mod amd;
mod build;
mod cost;
mod cuda;
mod devices;
mod doctor;
mod fused;
mod generations;
mod host_compiler;
mod launches;
mod merge;
mod mmvq;
mod optimize;
mod patches;
mod reach;
mod refine;
mod rejections;
mod resilience;
mod rocm;
mod rust_table;
mod scope;
mod support;
mod trees;
mod verify;
