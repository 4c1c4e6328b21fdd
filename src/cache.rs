//! The cache folder: where it is, what it holds, and clearing it.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use etcetera::BaseStrategy;
use itertools::Itertools;
use walkdir::WalkDir;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    /// A sweep's compiled kernels, by architecture, sources and compiler.
    Modules,
    /// `verify`'s builds of llama.cpp.
    Builds,
    /// `verify`'s models with random weights.
    Models,
}

/// A cache in use, which cannot be cleared meanwhile.
pub struct Root {
    path: PathBuf,
    _lock: Option<File>,
}

pub struct Entry {
    pub path: PathBuf,
    pub bytes: u64,
    pub written: SystemTime,
}

/// The folder named, or the user's.
pub fn location(named: Option<&Path>) -> Result<PathBuf> {
    let default = || etcetera::choose_base_strategy().map(|base| base.cache_dir().join("mmq-tune"));
    let root = named
        .map_or_else(default, |path| Ok(path.to_owned()))
        .context("no home folder for the cache; pass --cache DIR")?;
    Ok(std::path::absolute(root)?)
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

/// What we have put into one part of the cache at `root`. Anything else there is the user's, and not listed.
pub fn entries(root: &Path, part: Part) -> Vec<Entry> {
    let ours = crate::upstream::regex(match part {
        Part::Modules | Part::Builds => r"^(sm_|gfx)[0-9a-z]+-[0-9a-f]{16}$",
        Part::Models => r"^random-.*\.(gguf|part)$",
    });
    let found = std::fs::read_dir(root.join(part.to_string())).into_iter().flatten().flatten();
    let entry = |path: PathBuf| {
        let files = WalkDir::new(&path).into_iter().flatten().filter_map(|entry| entry.metadata().ok()).collect_vec();
        let written = files.iter().filter_map(|file| file.modified().ok()).max().unwrap_or(SystemTime::UNIX_EPOCH);
        Entry { path, bytes: files.iter().map(|file| file.len()).sum(), written }
    };
    let found = found.filter(|entry| ours.is_match(&entry.file_name().to_string_lossy()));
    found.map(|entry| entry.path()).sorted().map(entry).collect()
}

/// Removes the entries of `parts`, and returns their bytes.
pub fn clear(root: &Path, parts: &[Part]) -> Result<u64> {
    let folder = File::open(root).ok();
    if let Some(Err(TryLockError::WouldBlock)) = folder.as_ref().map(File::try_lock) {
        bail!("another mmq-tune is using {}; wait for it to end", root.display());
    }
    let remove = |Entry { path, bytes, .. }: Entry| {
        let removed = if path.is_dir() { std::fs::remove_dir_all(&path) } else { std::fs::remove_file(&path) };
        removed.map(|()| bytes).with_context(|| format!("cannot remove {}", path.display()))
    };
    parts.iter().flat_map(|part| entries(root, *part)).map(remove).sum()
}
