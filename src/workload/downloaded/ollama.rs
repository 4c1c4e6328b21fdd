//! `qwen3:30b`, as `ollama run` takes it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::Deserialize;

use super::{Search, name_of, within};
use crate::workload::file_kind::FileKind;
use crate::workload::matrices;

const MODEL_LAYER: &str = "application/vnd.ollama.image.model";
/// The folders of a store that have the manifests. Ollama looks in the newer one first.
const LAYOUTS: [&str; 2] = ["manifests-v2", "manifests"];
/// Two names of Ollama's own registry.
const OWN_HOSTS: [&str; 2] = ["ollama.com", "registry.ollama.ai"];
/// The runner whose files are sure to load in llama.cpp.
const LLAMA_CPP: &str = "llamacpp";
/// The stores of the service that Ollama's installer sets up, and of the one that Arch Linux does.
const OF_SERVICES: [&str; 3] =
    ["/usr/share/ollama/.ollama/models", "/var/lib/ollama", "/var/lib/ollama/.ollama/models"];

/// A model's layers, a list of such manifests by runner, or in a list the digest of one.
#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
    manifests: Option<Vec<Manifest>>,
    digest: Option<String>,
    #[serde(default)]
    runner: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// A whole name is `host/owner/model:tag`.
struct Name<'a> {
    host: Option<&'a str>,
    owner: &'a str,
    model: &'a str,
    tag: &'a str,
}

/// A manifest's file, and where it was found.
struct Stored {
    path: PathBuf,
    store: PathBuf,
    host: String,
}

/// The user's own come first.
pub(super) fn stores() -> Vec<PathBuf> {
    let own = [within("OLLAMA_MODELS", ""), within("HOME", ".ollama/models")];
    own.into_iter().flatten().chain(OF_SERVICES.map(PathBuf::from)).collect()
}

pub(super) fn find(name: &str, search: &mut Search) -> Result<Option<PathBuf>> {
    let wanted = Name::parse(name);
    let all = stores().into_iter().flat_map(|store| manifests(store, &wanted, search)).collect_vec();
    let of_host = all.iter().find(|found| is_same_host(&found.host, wanted.host.unwrap_or(OWN_HOSTS[0])));
    // Another registry's model may stand in only if Ollama's own is known not to be there.
    let may_take_any_host = wanted.host.is_none() && search.unreadable.is_empty();
    let Stored { path, store, .. } = match (of_host, &all[..]) {
        (Some(found), _) => found,
        (None, [first, ..]) if may_take_any_host && all.iter().all(|other| other.host == first.host) => first,
        (None, others) => {
            let describe = |other: &Stored| format!("{} is of the registry {}", other.path.display(), other.host);
            search.passed_over.extend(others.iter().map(describe));
            return Ok(None);
        }
    };
    let file = Manifest::read(path).and_then(|manifest| manifest.model_file(store));
    file.map(Some).with_context(|| format!("cannot read Ollama's {}; pull {name} again", path.display()))
}

fn is_same_host(one: &str, other: &str) -> bool {
    let is_own = |host: &str| OWN_HOSTS.iter().any(|own| own.eq_ignore_ascii_case(host));
    one.eq_ignore_ascii_case(other) || (is_own(one) && is_own(other))
}

/// Those of every host in one store.
fn manifests(store: PathBuf, name: &Name, search: &mut Search) -> Vec<Stored> {
    let mut found = Vec::new();
    for layout in LAYOUTS {
        for folder in search.children(&store.join(layout)).into_iter().filter(|path| !path.is_file()) {
            let host = name_of(&folder).to_lowercase().replace("%3a", ":");
            let path =
                [name.owner, name.model, name.tag].iter().try_fold(folder, |folder, name| search.child(&folder, name));
            found.extend(path.filter(|path| search.is_file(path)).map(|path| Stored {
                path,
                store: store.clone(),
                host,
            }));
        }
    }
    found
}

fn blob(store: &Path, digest: &str) -> PathBuf {
    store.join("blobs").join(digest.replace([':', '/'], "-"))
}

impl Name<'_> {
    fn parse(name: &str) -> Name<'_> {
        // A host may have a port.
        let (path, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let mut parts = path.rsplitn(3, '/');
        let (model, owner) = (parts.next().unwrap_or_default(), parts.next().unwrap_or("library"));
        Name { host: parts.next(), owner, model, tag }
    }
}

impl Manifest {
    fn read(path: &Path) -> Result<Manifest> {
        Ok(serde_json::from_str(&crate::files::read_text(path, 1)?)?)
    }

    /// Of a list, only the manifests of some runners may have been pulled.
    fn model_file(self, store: &Path) -> Result<PathBuf> {
        let Some(list) = self.manifests else {
            return main_model(self.layers.unwrap_or_default(), store).context("it names no GGUF file");
        };
        let runners = list.iter().map(|entry| entry.runner.clone()).join(", ");
        for entry in list.into_iter().sorted_by_key(|entry| !entry.runner.eq_ignore_ascii_case(LLAMA_CPP)) {
            let referred = || Manifest::read(&blob(store, &entry.digest?)).ok()?.layers;
            let layers = entry.layers.filter(|layers| !layers.is_empty()).or_else(referred);
            if let Some(file) = main_model(layers.unwrap_or_default(), store).filter(|file| file.exists()) {
                return Ok(file);
            }
        }
        bail!("no GGUF file has been pulled for any of its runners ({runners})")
    }
}

/// A manifest may list a draft or a projector as a model too.
fn main_model(layers: Vec<Layer>, store: &Path) -> Option<PathBuf> {
    let files = layers.iter().filter(|layer| layer.media_type == MODEL_LAYER).map(|layer| blob(store, &layer.digest));
    files
        .find_or_first(|file| matrices::whole_header(file).is_ok_and(|header| FileKind::of(&header) == FileKind::Model))
}
