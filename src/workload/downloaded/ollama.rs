//! `qwen3:30b`, as `ollama run` takes it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{child, children, name_of, within};

const MODEL_LAYER: &str = "application/vnd.ollama.image.model";

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

/// The user's own, and that of the service which Ollama's installer sets up.
pub(super) fn stores() -> Vec<PathBuf> {
    let of_service = PathBuf::from("/usr/share/ollama/.ollama/models");
    [within("OLLAMA_MODELS", ""), within("HOME", ".ollama/models"), Some(of_service)].into_iter().flatten().collect()
}

pub(super) fn find(name: &str) -> Result<Option<PathBuf>> {
    let found = stores().into_iter().find_map(|store| Some((manifest(&store, name)?, store)));
    let Some((manifest, store)) = found else { return Ok(None) };
    let read = || -> Result<PathBuf> {
        let Manifest { layers } = serde_json::from_str(&crate::files::read_text(&manifest, 1)?)?;
        let layer =
            layers.into_iter().find(|layer| layer.media_type == MODEL_LAYER).context("it names no GGUF file")?;
        Ok(store.join("blobs").join(layer.digest.replace([':', '/'], "-")))
    };
    read().map(Some).with_context(|| format!("cannot read Ollama's {}; pull {name} again", manifest.display()))
}

/// A whole name is `host/owner/model:tag`. Without a host, that of any host will do.
fn manifest(store: &Path, name: &str) -> Option<PathBuf> {
    let (path, tag) = name.rsplit_once(':').unwrap_or((name, "latest"));
    let mut parts = path.rsplitn(3, '/');
    let (model, owner, host) = (parts.next()?, parts.next().unwrap_or("library"), parts.next());
    let mut hosts = children(&store.join("manifests"));
    hosts.retain(|folder| host.is_none_or(|host| name_of(folder).eq_ignore_ascii_case(host)));
    hosts.into_iter().find_map(|host| [owner, model, tag].iter().try_fold(host, |folder, name| child(&folder, name)))
}
