//! The whole of llama.cpp that `verify` builds, and its copy in the cache.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use walkdir::{DirEntry, WalkDir};

use crate::digest::digest;
use crate::upstream::bundled;

const DRIVER: [(&str, &str); 7] = [
    ("mmq-tune/bench.h", include_str!("../../kernels/verify/bench.h")),
    ("mmq-tune/probe.h", include_str!("../../kernels/verify/probe.h")),
    ("mmq-tune/redirect.h", include_str!("../../kernels/verify/redirect.h")),
    ("mmq-tune/settings.h", include_str!("../../kernels/verify/settings.h")),
    ("mmq-tune/driver.cmake", include_str!("../../kernels/verify/driver.cmake")),
    ("mmq-tune/slowest-first.cmake", include_str!("../../kernels/verify/slowest-first.cmake")),
    ("mmq-tune/driver.cpp", include_str!("../../kernels/verify/driver.cpp")),
];

/// No source file is larger than this; models and the like are.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// llama.cpp has about 100 MB.
const MAX_TREE_BYTES: u64 = 1 << 30;

/// By path from llama.cpp's root.
#[derive(Clone)]
pub struct Sources(BTreeMap<String, Vec<u8>>);

/// What a copy in the cache is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyFor {
    Build,
    /// A variant brings its own files of kernels. To put another side's in place would have them all compiled again.
    Variants,
}

impl CopyFor {
    fn leaves_alone(self, path: &Path) -> bool {
        self == CopyFor::Variants && path.extension().is_some_and(|end| end == "cu" || end == "cuh") && path.exists()
    }
}

/// Not hidden, a model, or a folder of builds or packages.
fn is_source(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    let is_output = ["CMakeCache.txt", "pyvenv.cfg", "run.jsonl"].iter().any(|mark| entry.path().join(mark).exists());
    !(name.starts_with('.') || name.ends_with(".gguf") || name == "node_modules" || is_output || is_link_to_data(entry))
}

/// People link their folders of models into a checkout's root. Those of llama.cpp's code have a CMake file, or headers.
fn is_link_to_data(entry: &DirEntry) -> bool {
    let has_code = entry.path().join("CMakeLists.txt").exists()
        || ["cmake", "include", "vendor"].iter().any(|name| entry.file_name() == *name);
    entry.depth() == 1 && entry.path_is_symlink() && entry.file_type().is_dir() && !has_code
}

impl Sources {
    /// The checkout at `root`, or the bundled sources, with our driver.
    pub fn open(root: Option<&Path>) -> Result<Sources> {
        let mut files = root.map_or_else(bundled::llama, checkout)?;
        files.extend(DRIVER.map(|(path, text)| (path.to_owned(), text.into())));
        Ok(Sources(files))
    }

    /// These sources with files written, or with `None` removed.
    pub fn with(mut self, changes: BTreeMap<String, Option<String>>) -> Sources {
        self.0.retain(|path, _| !changes.contains_key(path));
        self.0.extend(changes.into_iter().filter_map(|(path, text)| Some((path, text?.into_bytes()))));
        self
    }

    pub fn has_llama_bench(&self) -> bool {
        self.0.contains_key("tools/llama-bench/CMakeLists.txt")
    }

    pub fn text(&self, path: &str) -> Option<Cow<'_, str>> {
        self.0.get(path).map(|content| String::from_utf8_lossy(content))
    }

    /// The paths that start with `folder`, without that start.
    pub fn names_in<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.keys().filter_map(move |path| path.strip_prefix(folder))
    }

    pub fn digest(&self) -> String {
        digest(self.0.iter().flat_map(|(path, content)| [path.as_bytes(), content]))
    }

    /// Makes `folder` hold these files. Those that it has already keep their times, and so are not built again.
    pub fn mirror(&self, folder: &Path, copy_for: CopyFor) -> Result<()> {
        for entry in WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file()) {
            let is_wanted = self.0.contains_key(&*entry.path().strip_prefix(folder)?.to_string_lossy());
            if !is_wanted && !copy_for.leaves_alone(entry.path()) {
                std::fs::remove_file(entry.path())?;
            }
        }
        for (name, content) in &self.0 {
            let path = folder.join(name);
            if !copy_for.leaves_alone(&path) && std::fs::read(&path).ok().as_ref() != Some(content) {
                std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
                crate::files::write_atomically(&path, content.as_slice())?;
            }
        }
        Ok(())
    }
}

fn checkout(root: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    ensure!(
        root.join("include/llama.h").is_file(),
        "{} has no include/llama.h, so it cannot run a model; pass a checkout of llama.cpp with --llama-cpp",
        root.display()
    );
    let (mut files, mut total) = (BTreeMap::new(), 0);
    let walk = WalkDir::new(root).follow_links(true).into_iter();
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || is_source(entry)) {
        let path = match entry {
            // A link that leads nowhere or in a circle, or a folder that has just been removed.
            Err(error) if error.path().is_some_and(|path| path.is_symlink() || !path.exists()) => continue,
            entry => entry.with_context(|| format!("cannot list {}", root.display()))?.into_path(),
        };
        let Some(file) = path.metadata().ok().filter(|file| file.is_file() && file.len() <= MAX_FILE_BYTES) else {
            continue;
        };
        total += file.len();
        ensure!(total <= MAX_TREE_BYTES, "{} holds over 1 GiB of small files; pass a clean clone", root.display());
        let content = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        files.insert(path.strip_prefix(root)?.to_string_lossy().into_owned(), content);
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn linked_folders_of_code_are_sources_and_those_of_data_are_not() {
        let (root, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::fs::write(elsewhere.path().join("llama.h"), "").unwrap();
        std::fs::create_dir(root.path().join("ggml")).unwrap();
        let links = [("include", elsewhere.path()), ("ggml/kernels", elsewhere.path()), ("models", elsewhere.path())];
        for (name, target) in links.into_iter().chain([("ggml/up", root.path()), ("ggml/gone", Path::new("gone"))]) {
            std::os::unix::fs::symlink(target, root.path().join(name)).unwrap();
        }
        assert!(checkout(root.path()).unwrap().keys().eq(["ggml/kernels/llama.h", "include/llama.h"]));
    }
}
