//! The tests that need compilers or other trees of llama.cpp. `scripts/test.sh` installs those and runs these too.

mod amd;
mod build;
mod cuda;
mod merge;
mod patches;
mod resilience;
mod rust_table;
mod support;
mod trees;
mod verify;
