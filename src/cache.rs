//! The cache folder: where it is, and what its parts are called.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;

use crate::domain::QuantType;

/// The first file that we write into each folder of `trees/`.
pub const TREE_MARK: &str = ".mmq-tune-tree";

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
pub fn model_name(model: &str, ty: QuantType, layers: u32) -> String {
    format!("random-{model}-{ty}-{layers}-{}.gguf", env!("CARGO_PKG_VERSION"))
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
