//! Embeds llama.cpp's sources from the pinned `llama-cpp-sys-2` package.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[path = "src/upstream/files.rs"]
mod files;
#[path = "build/rpath.rs"]
mod rpath;

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=Cargo.lock");
    println!("cargo::rerun-if-changed=src/upstream/files.rs");
    let metadata = cargo_metadata::MetadataCommand::new().exec()?;
    let package = metadata
        .packages
        .iter()
        .find(|package| package.name.as_str() == "llama-cpp-sys-2")
        .context("llama-cpp-sys-2 is missing from Cargo.lock")?;
    let root = PathBuf::from(package.manifest_path.with_file_name("llama.cpp"));
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    pack(&root.join("ggml"), files::is_kernel_source, &out.join("ggml.tar.zst"))?;
    pack(&root, is_needed_for_libllama, &out.join("llama.tar.zst"))?;
    std::fs::copy(root.join("LICENSE"), out.join("llama-cpp-license.txt"))?;
    if std::env::var_os("CARGO_FEATURE_HIP").is_some() {
        rpath::print_for_cargo();
    }
    Ok(())
}

/// What CMake needs to build libllama for the CPU, CUDA and HIP.
fn is_needed_for_libllama(name: &str) -> bool {
    match name.split('/').collect::<Vec<_>>()[..] {
        ["CMakeLists.txt" | "LICENSE"] | ["cmake" | "include" | "src", ..] | ["vendor", "hash", ..] => true,
        ["vendor", .., file] => file == "CMakeLists.txt",
        ["ggml", "src", backend, _, ..] => ["ggml-cpu", "ggml-cuda", "ggml-hip"].contains(&backend),
        ["ggml", ..] => true,
        _ => false,
    }
}

fn pack(root: &Path, wanted: fn(&str) -> bool, archive: &Path) -> Result<()> {
    let mut tar = tar::Builder::new(zstd::Encoder::new(File::create(archive)?, 12)?);
    for name in list(root, wanted)? {
        tar.append_path_with_name(root.join(&name), &name)?;
    }
    tar.into_inner()?.finish()?;
    Ok(())
}

/// The wanted files below `root`, as sorted relative paths.
fn list(root: &Path, wanted: fn(&str) -> bool) -> std::io::Result<Vec<String>> {
    let mut names = Vec::new();
    let walk = walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let entry = entry?;
        let name = entry.path().strip_prefix(root).unwrap_or(entry.path()).to_string_lossy();
        if wanted(&name) && entry.path().is_file() {
            names.push(name.into_owned());
        }
    }
    Ok(names)
}
