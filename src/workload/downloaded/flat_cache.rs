//! The cache of an older llama.cpp, which keeps the file `a/b.gguf` of `org/repo` as `org_repo_a_b.gguf`.
//!
//! Repositories have underscores too, so `org_Llama-3_1-70B_x.gguf` starts as a file of `org/Llama-3` would.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;

use super::hugging_face::Found;
use super::{Search, name_of, within};
use crate::patterns::regex;

/// A type's or a mix's name, such as `q4_k_m`, and the underscore after it where it names a folder.
static QUANTIZATION: LazyLock<Regex> = LazyLock::new(|| regex(r"_?([it]?q[0-9](_(k|[01]|nl|x*[sml]))+|mxfp4_moe)_?"));

pub fn folders() -> Vec<PathBuf> {
    let places = [("LLAMA_CACHE", ""), ("XDG_CACHE_HOME", "llama.cpp"), ("HOME", ".cache/llama.cpp")];
    places.iter().filter_map(|(variable, rest)| within(variable, rest)).collect()
}

/// The GGUF files in `cache` that are of `repository`.
pub fn files(cache: &Path, repository: &str, search: &mut Search) -> Vec<Found> {
    let (repository, paths) = (repository.to_lowercase(), search.children(cache));
    let (start, listed) = (repository.replace('/', "_") + "_", listed_files(&paths, &repository));
    let mut found = Vec::new();
    for path in paths {
        let file_name = name_of(&path).to_lowercase();
        let Some(name) = file_name.strip_prefix(&start).filter(|name| name.ends_with(".gguf")) else { continue };
        if listed.iter().any(|listed| listed == name) || is_plainly_a_file_of(&repository, name) {
            found.push(Found { name: name.to_owned(), path });
        } else {
            search.passed_over.push(format!("{} may be of another repository", path.display()));
        }
    }
    found
}

/// The files that llama.cpp has noted for `repository`, in its `manifest=org=repo=tag.json`.
fn listed_files(paths: &[PathBuf], repository: &str) -> Vec<String> {
    let start = format!("manifest={}=", repository.replace('/', "="));
    let listed = |manifest: &PathBuf| {
        let manifest: serde_json::Value = serde_json::from_str(&crate::files::read_text(manifest, 1).ok()?).ok()?;
        Some(manifest["ggufFile"]["rfilename"].as_str()?.to_lowercase().replace('/', "_"))
    };
    paths.iter().filter(|path| name_of(path).to_lowercase().starts_with(&start)).filter_map(listed).collect()
}

/// Whether no underscore in `name` can be the end of a longer repository's name. Those of a quantization cannot,
/// nor those of the repository's own name, which its files repeat.
fn is_plainly_a_file_of(repository: &str, name: &str) -> bool {
    let model = repository.rsplit('/').next().unwrap_or_default().trim_end_matches("gguf").trim_end_matches(['-', '_']);
    let without_model = if model.contains('_') { name.replace(model, "") } else { name.to_owned() };
    !name.contains("gguf_") && !QUANTIZATION.replace_all(&without_model, "").contains('_')
}
