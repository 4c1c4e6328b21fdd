//! The end-to-end tests, as one binary. `scripts/test.sh` installs what they need and runs them.

#[cfg(feature = "hip")]
mod amd;
mod apply;
mod build;
mod check;
mod compare;
mod decision;
mod journal;
mod manual;
mod merge;
mod parsers;
mod patches;
mod plan;
mod replay;
mod resilience;
mod support;
mod verify;
