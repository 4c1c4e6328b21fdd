//! Finds a model that another program has downloaded, by the name that it has there. Nothing is downloaded here.

mod hugging_face;
mod ollama;

use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

/// The GGUF file, or its first part.
pub fn find(name: &str) -> Result<Option<PathBuf>> {
    hugging_face::find(name)?.map_or_else(|| ollama::find(name), |path| Ok(Some(path)))
}

/// Whether `name` has the form of such a name, and of none in our catalog.
pub fn could_be_name(name: &str) -> bool {
    name.contains([':', '/'])
}

/// The folders that [`find`] looks in, for a message.
pub fn places() -> String {
    let all = [hugging_face::hub_caches(), hugging_face::flat_caches(), ollama::stores()].concat();
    all.iter().unique().map(|folder| folder.display()).join(", ")
}

/// `rest` within the folder that an environment variable names.
fn within(variable: &str, rest: &str) -> Option<PathBuf> {
    let folder = PathBuf::from(std::env::var_os(variable).filter(|folder| !folder.is_empty())?);
    Some(if rest.is_empty() { folder } else { folder.join(rest) })
}

/// By name. A folder that cannot be read has none.
fn children(folder: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).sorted().collect()
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Both hubs take a name in any letter case.
fn child(folder: &Path, name: &str) -> Option<PathBuf> {
    children(folder).into_iter().find(|path| name_of(path).eq_ignore_ascii_case(name))
}
