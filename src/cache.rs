//! The cache folder: where it is, and what its parts are called.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;

use crate::digest;

/// A file in each folder that we write into `trees/`. In a commit's, it has the [`tree_digest`], or in those of
/// earlier releases nothing.
pub const TREE_MARK: &str = ".mmq-tune-tree";
/// The bare repository in `trees/` that commits are fetched into.
pub const TREE_STORE: &str = "mmq-tune.git";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    /// A sweep's compiled kernels, by architecture, sources and compiler.
    Modules,
    /// `verify`'s builds of llama.cpp.
    Builds,
    /// `verify`'s models with random weights.
    Models,
    /// The commits that `--llama-cpp` has fetched.
    Trees,
}

/// A cache in use, which cannot be cleared meanwhile.
pub struct Root {
    path: PathBuf,
    _lock: Option<File>,
}

/// The folder named, or that of `MMQ_TUNE_CACHE`, or the user's.
pub fn location(named: Option<&Path>) -> Result<PathBuf> {
    let from_environment = std::env::var_os("MMQ_TUNE_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let named = named.or(from_environment.as_deref());
    let default = || etcetera::choose_base_strategy().map(|base| base.cache_dir().join("mmq-tune"));
    let root = named
        .map_or_else(default, |path| Ok(path.to_owned()))
        .context("no home folder for the cache; pass --cache DIR")?;
    Ok(std::path::absolute(root)?)
}

/// The file name of a model of the catalog with random weights.
pub fn model_name(model: &str, weights: &str, layers: u32, vocabulary: u32) -> String {
    format!("random-{model}-{weights}-{layers}x{vocabulary}-{}.gguf", env!("CARGO_PKG_VERSION"))
}

/// A hash of the names and contents of a fetched tree's files, which tells whether anyone has changed them.
pub fn tree_digest(folder: &Path) -> Result<String> {
    let mut parts = Vec::new();
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let entry = entry?;
        let name = entry.path().strip_prefix(folder)?;
        if name != Path::new(TREE_MARK) {
            parts.push(name.display().to_string());
            parts.extend(entry.file_type().is_file().then(|| digest::of_file(entry.path())).transpose()?);
        }
    }
    Ok(digest::digest(parts))
}

impl Root {
    pub fn open(named: Option<&Path>) -> Result<Root> {
        let path = location(named)?;
        std::fs::create_dir_all(&path)
            .with_context(|| format!("cannot create the cache {}; pass --cache DIR", path.display()))?;
        // Not every cluster's file system can lock.
        let lock = File::open(&path).ok().filter(|folder| folder.lock_shared().is_ok());
        Ok(Root { path, _lock: lock })
    }

    pub fn folder(&self, part: Part) -> PathBuf {
        self.path.join(part.to_string())
    }
}
