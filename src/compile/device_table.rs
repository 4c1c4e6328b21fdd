//! Checks that a tree's host code and device code give an AMD architecture the same table.
//!
//! The host sorts architectures by ranges of numbers, and the device by lists of names. One that is newer than the tree
//! can fall into a range and into no list. Its kernels would then be launched with another table's sizes.

use anyhow::{Result, ensure};

use super::{Compiler, run, strings};
use crate::patterns::regex;
use crate::upstream::{Target, Tree, Vendor};

/// The headers that define the architectures' macros, then the one that picks a table by them.
const HEADERS: [&str; 3] = ["vendors/hip.h", "common.cuh", "mmq.cuh"];

pub fn check_device_table(compiler: &dyn Compiler, tree: &Tree, target: &Target) -> Result<()> {
    if target.arch.vendor() != Vendor::Amd {
        return Ok(());
    }
    // A tree that is written otherwise is left to the audit of stock, which finds the same fault on the GPU.
    let Some(device) = device_function(compiler, tree, target)? else { return Ok(()) };
    let host = &target.tables[0].function;
    ensure!(
        device == *host,
        "{} does not support {}: its host code takes the rows of `{host}`, and its device code those of `{device}`; \
         pass a newer llama.cpp with --llama-cpp",
        tree.name(),
        target.arch
    );
    Ok(())
}

/// The table's function that is left in the device's `ggml_cuda_mmq_get_config` after preprocessing.
fn device_function(compiler: &dyn Compiler, tree: &Tree, target: &Target) -> Result<Option<String>> {
    let headers: String = HEADERS.iter().flat_map(|name| tree.cuda_file(name)).flat_map(|text| [text, "\n"]).collect();
    let folder = crate::children::scratch()?;
    // Without their includes, this takes milliseconds.
    std::fs::write(
        folder.path().join("headers.cpp"),
        &*regex(r"(?m)^[ \t]*#\s*(include|error).*").replace_all(&headers, ""),
    )?;
    let cpu = format!("-mcpu={}", target.arch);
    let flags = ["--target=amdgcn-amd-amdhsa", &cpu, "-nogpulib", "-DGGML_USE_HIP", "-w", "-E", "-P", "headers.cpp"];
    let code = run(compiler.path(), folder.path(), &strings(&flags)).unwrap_or_default();
    let lookup =
        regex(r"__device__ \w+ ggml_cuda_mmq_get_config\([^)]*\)\s*\{\s*return (ggml_cuda_mmq_get_config_\w+)\(");
    Ok(lookup.captures(&code).map(|found| found[1].to_owned()))
}
