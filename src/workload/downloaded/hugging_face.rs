//! `org/repo:Q4_K_M`, as `llama-server -hf` takes it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use itertools::Itertools;
use walkdir::WalkDir;

use super::{Search, flat_cache, name_of, within};
use crate::workload::file_kind::FileKind;
use crate::workload::matrices;

/// What llama.cpp takes, in this order, if the name has no tag.
const DEFAULT_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// How the GGUF files that come with a model are usually named.
const OTHER_FILES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];

/// A GGUF file of a repository.
pub(super) struct Found {
    pub path: PathBuf,
    /// Its path within the repository, in lower case.
    pub name: String,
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

pub(super) fn find(name: &str, search: &mut Search) -> Result<Option<PathBuf>> {
    let (repository, tag) = name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)));
    let repository =
        ["hf.co/", "huggingface.co/"].iter().find_map(|host| repository.strip_prefix(host)).unwrap_or(repository);
    if repository.matches('/').count() != 1 {
        return Ok(None);
    }
    let mut places = Vec::new();
    for cache in hub_caches() {
        for snapshot in snapshots(&cache, repository, search) {
            places.push(in_snapshot(&snapshot, search));
        }
    }
    places.extend(flat_cache::folders().iter().map(|cache| flat_cache::files(cache, repository, search)));

    // With no tag at all, a repository's only model is meant.
    let tags = tag.map_or(DEFAULT_TAGS.map(Some).into_iter().chain([None]).collect(), |tag| vec![Some(tag)]);
    for (tag, files) in tags.into_iter().cartesian_product(&places) {
        let tagged = files.iter().filter(|file| tag.is_none_or(|tag| has_tag(&file.name, tag)));
        let fitting = tagged.filter(|file| is_model(file, search)).collect_vec();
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
fn snapshots(cache: &Path, repository: &str, search: &mut Search) -> Vec<PathBuf> {
    let Some(folder) = search.child(cache, &format!("models--{}", repository.replace('/', "--"))) else {
        return Vec::new();
    };
    let main = crate::files::read_text(&folder.join("refs/main"), 1).unwrap_or_default();
    let snapshots = search.children(&folder.join("snapshots")).into_iter();
    snapshots.sorted_by_key(|snapshot| name_of(snapshot) != main.trim()).collect()
}

fn in_snapshot(snapshot: &Path, search: &mut Search) -> Vec<Found> {
    let mut found = Vec::new();
    for entry in WalkDir::new(snapshot).sort_by_file_name() {
        let place =
            entry.as_ref().map_or_else(|error| error.path().unwrap_or(snapshot), |entry| entry.path()).to_owned();
        let name = place.strip_prefix(snapshot).unwrap_or(&place).to_string_lossy().to_lowercase();
        if search.readable(&place, entry.map_err(Into::into)).is_some() && name.ends_with(".gguf") {
            found.push(Found { name, path: place });
        }
    }
    found
}

/// Whether it is a main model, or its first part. Names mislead, so one counts only where the header says nothing.
fn is_model(Found { path, name }: &Found, search: &mut Search) -> bool {
    if !search.is_file(path) || matrices::parts(path)[0] != *path {
        return false;
    }
    let header = matrices::whole_header(path).ok();
    let is_described = header.as_ref().is_some_and(|header| header.architecture().is_some());
    let is_named_otherwise = |part: &str| OTHER_FILES.iter().any(|word| part.starts_with(word));
    let is_model = match header.as_ref().map(FileKind::of) {
        None | Some(FileKind::Model | FileKind::NoMatrices) if !is_described => {
            !name.split(['/', '_', '.']).any(is_named_otherwise)
        }
        kind => kind == Some(FileKind::Model),
    };
    if !is_model {
        search.passed_over.push(format!("{} is no main model", path.display()));
    }
    is_model
}

/// The tag must be a whole word, so that `F16` does not find `BF16`, nor `Q2_K` find `Q2_K_L`.
fn has_tag(file: &str, tag: &str) -> bool {
    let (file, tag) = (file.to_lowercase(), tag.to_lowercase());
    file.match_indices(&tag).any(|(at, _)| {
        (at == 0 || file[..at].ends_with(['-', '.', '/', '_'])) && file[at + tag.len()..].starts_with(['.', '-', '/'])
    })
}
