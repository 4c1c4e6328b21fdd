//! Finds a model that another program has downloaded, by the name that it has there. Nothing is downloaded here.

mod flat_cache;
mod hugging_face;
mod ollama;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

/// One look through the stores, and why it may have missed the model.
#[derive(Default)]
pub struct Search {
    /// Each folder that is there and cannot be read, with the system's reason.
    unreadable: BTreeMap<PathBuf, String>,
    /// The files that fit the name and were not taken, each with the reason.
    passed_over: Vec<String>,
}

impl Search {
    /// The GGUF file, or its first part.
    pub fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        match hugging_face::find(name, self)? {
            Some(path) => Ok(Some(path)),
            None => ollama::find(name, self),
        }
    }

    /// Which stores could not be looked in, and what to do about it.
    pub fn unreadable(&self) -> Option<String> {
        let folders = self.unreadable.iter().map(|(folder, why)| format!("{} ({why})", folder.display())).join(", ");
        (!folders.is_empty()).then(|| {
            format!("{folders} cannot be read; get access to it, as by joining the group `ollama`, or pass a copy of the file")
        })
    }

    pub fn passed_over(&self) -> Option<String> {
        (!self.passed_over.is_empty()).then(|| self.passed_over.iter().unique().join("; "))
    }

    /// By name. A folder that is not there has none.
    fn children(&mut self, folder: &Path) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(folder).and_then(|entries| entries.map_ok(|entry| entry.path()).collect());
        let paths: Vec<PathBuf> = self.readable(folder, entries).unwrap_or_default();
        paths.into_iter().sorted().collect()
    }

    /// Both hubs take a name in any letter case.
    fn child(&mut self, folder: &Path, name: &str) -> Option<PathBuf> {
        self.children(folder).into_iter().find(|path| name_of(path).eq_ignore_ascii_case(name))
    }

    /// Whether it is a file, or a link to one.
    fn is_file(&mut self, path: &Path) -> bool {
        self.readable(path, path.metadata()).is_some_and(|file| file.is_file())
    }

    fn readable<T>(&mut self, path: &Path, read: std::io::Result<T>) -> Option<T> {
        if let Some(error) = read.as_ref().err().filter(|error| error.kind() != ErrorKind::NotFound) {
            self.unreadable.insert(path.to_owned(), error.to_string());
        }
        read.ok()
    }
}

/// Whether `name` has the form of such a name, and of none in our catalog.
pub fn could_be_name(name: &str) -> bool {
    name.contains([':', '/'])
}

/// The folders that a [`Search`] looks in, for a message.
pub fn places() -> String {
    let all = [hugging_face::hub_caches(), flat_cache::folders(), ollama::stores()].concat();
    all.iter().unique().map(|folder| folder.display()).join(", ")
}

/// `rest` within the folder that an environment variable names.
fn within(variable: &str, rest: &str) -> Option<PathBuf> {
    let folder = PathBuf::from(std::env::var_os(variable).filter(|folder| !folder.is_empty())?);
    Some(if rest.is_empty() { folder } else { folder.join(rest) })
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
