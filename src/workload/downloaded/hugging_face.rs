//! `org/repo:Q4_K_M`, as `llama-server -hf` takes it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::Itertools;
use walkdir::WalkDir;

use super::{child, children, name_of, within};
use crate::workload::matrices;

/// What llama.cpp takes, in this order, if the name has no tag.
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// In the names of GGUF files that come with a model, and are none.
const OTHER_FILES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];

/// A model's file, or its first part.
struct Found {
    path: PathBuf,
    /// Its path within the repository.
    name: String,
}

/// Those with a folder for each repository, which the hub's tools and today's llama.cpp share.
pub(super) fn hub_caches() -> Vec<PathBuf> {
    let places = [
        ("LLAMA_CACHE", ""),
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ];
    places.iter().filter_map(|(variable, rest)| within(variable, rest)).collect()
}

/// An older llama.cpp keeps `org_repo_file.gguf` in one of these.
pub(super) fn flat_caches() -> Vec<PathBuf> {
    let places = [("LLAMA_CACHE", ""), ("XDG_CACHE_HOME", "llama.cpp"), ("HOME", ".cache/llama.cpp")];
    places.iter().filter_map(|(variable, rest)| within(variable, rest)).collect()
}

pub(super) fn find(name: &str) -> Result<Option<PathBuf>> {
    let (repository, tag) = name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)));
    let repository =
        ["hf.co/", "huggingface.co/"].iter().find_map(|host| repository.strip_prefix(host)).unwrap_or(repository);
    if repository.matches('/').count() != 1 {
        return Ok(None);
    }
    let snapshots = hub_caches().into_iter().flat_map(|cache| snapshots(&cache, repository));
    let flat = flat_caches().into_iter().map(|cache| in_flat_cache(&cache, repository));
    let places = snapshots.map(|snapshot| in_snapshot(&snapshot)).chain(flat).collect_vec();

    // With no tag at all, a repository's only model is meant.
    let tags = tag.map_or(DEFAULT_TAGS.map(Some).into_iter().chain([None]).collect(), |tag| vec![Some(tag)]);
    for (tag, files) in tags.into_iter().cartesian_product(&places) {
        let fitting = files.iter().filter(|file| tag.is_none_or(|tag| has_tag(&file.name, tag))).collect_vec();
        match fitting[..] {
            [] => {}
            [only] => return Ok(Some(only.path.clone())),
            _ => bail!(
                "{name} could be any of {}; pass the path of one",
                fitting.iter().map(|file| file.path.display()).join(", ")
            ),
        }
    }
    Ok(None)
}

/// The one that the branch `main` is at comes first.
fn snapshots(cache: &Path, repository: &str) -> Vec<PathBuf> {
    let Some(folder) = child(cache, &format!("models--{}", repository.replace('/', "--"))) else { return Vec::new() };
    let main = crate::files::read_text(&folder.join("refs/main"), 1).unwrap_or_default();
    children(&folder.join("snapshots")).into_iter().sorted_by_key(|snapshot| name_of(snapshot) != main.trim()).collect()
}

fn in_snapshot(snapshot: &Path) -> Vec<Found> {
    let paths = WalkDir::new(snapshot).sort_by_file_name().into_iter().flatten().map(walkdir::DirEntry::into_path);
    let found = |path: PathBuf| Some(Found { name: path.strip_prefix(snapshot).ok()?.to_str()?.to_owned(), path });
    paths.filter(|path| is_model(path)).filter_map(found).collect()
}

fn in_flat_cache(cache: &Path, repository: &str) -> Vec<Found> {
    let start = repository.replace('/', "_").to_lowercase() + "_";
    let found = |path: PathBuf| Some(Found { name: name_of(&path).to_lowercase().strip_prefix(&start)?.into(), path });
    children(cache).into_iter().filter(|path| is_model(path)).filter_map(found).collect()
}

fn is_model(path: &Path) -> bool {
    let name = name_of(path).to_lowercase();
    let is_other = OTHER_FILES.iter().any(|word| name.starts_with(word) || name.contains(&format!("_{word}")));
    name.ends_with(".gguf") && !is_other && path.is_file() && matrices::parts(path)[0] == path
}

/// The tag must be a whole word, so that `F16` does not find `BF16`, nor `Q2_K` find `Q2_K_L`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_lowercase(), tag.to_lowercase());
    file.match_indices(&tag).any(|(at, _)| {
        (at == 0 || file[..at].ends_with(['-', '.', '/', '_'])) && file[at + tag.len()..].starts_with(['.', '-', '/'])
    })
}
