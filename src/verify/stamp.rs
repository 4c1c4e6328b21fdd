//! What a verification belongs to. An earlier one counts only while these stamps are the same.

use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::{Options, Programs, Timing};
use crate::digest::{self, digest};
use crate::gpu::Device;

/// How the variables start by which llama.cpp, the GPU's runtime and its BLAS change what they run.
const RUNTIME_VARIABLES: [&str; 6] = ["GGML_", "LLAMA_ARG_", "CUBLAS_", "ROCBLAS_", "HIPBLASLT_", "HSA_"];

/// Of the builds, the card and the environment. The programs themselves are hashed, so every build option counts.
pub fn of_builds(builds: &[&Programs], device: &Device) -> Result<String> {
    let Device { name, arch_name, pci, driver, memory_bytes, limits, .. } = device;
    let card = format!("{name} {arch_name} {pci} {driver} {memory_bytes} {limits:?}");
    let variables = std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let variables = variables.filter(|line| RUNTIME_VARIABLES.iter().any(|start| line.starts_with(start))).sorted();
    let builds: Vec<String> = builds.iter().map(|build| of_folder(&build.folder)).try_collect()?;
    Ok(digest(builds.into_iter().chain([card]).chain(variables)))
}

/// Of the user's settings and the tests.
pub(super) fn of_tests(options: &Options, timing: &Timing) -> String {
    let Timing { ubatches, prompt, generate, rounds, repetitions, deep } = timing;
    let Options { settings, tolerance, .. } = options;
    digest([format!("{settings:?} {tolerance:?} {ubatches:?} {prompt:?} {generate} {rounds} {repetitions} {deep:?}")])
}

/// A build's folder is named after its whole tree.
fn of_folder(folder: &Path) -> Result<String> {
    let mut parts = vec![folder.file_name().unwrap_or_default().display().to_string()];
    for entry in walkdir::WalkDir::new(folder).max_depth(1).sort_by_file_name() {
        let entry = entry.with_context(|| format!("cannot list {}", folder.display()))?;
        if entry.file_type().is_file() {
            let path = entry.path();
            parts.push(digest::of_file(path).with_context(|| format!("cannot read {}", path.display()))?);
        }
    }
    Ok(digest(parts))
}
