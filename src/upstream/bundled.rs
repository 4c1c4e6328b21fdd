//! The sources that `build.rs` embeds, by path.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, bail};

static LLAMA: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/llama.tar.zst"));

/// What a sweep reads, from ggml's root.
pub fn kernels() -> Result<BTreeMap<String, String>> {
    let files = unpack(include_bytes!(concat!(env!("OUT_DIR"), "/ggml.tar.zst")))?;
    files.into_iter().map(|(path, content)| Ok((path, String::from_utf8(content)?))).collect()
}

/// What `verify` builds, from llama.cpp's root.
pub fn llama() -> Result<BTreeMap<String, Vec<u8>>> {
    unpack(LLAMA)
}

/// One file of [`llama`].
pub fn llama_source(path: &str) -> Result<String> {
    for entry in tar::Archive::new(zstd::Decoder::new(LLAMA)?).entries()? {
        let entry = entry?;
        if *entry.path_bytes() == *path.as_bytes() {
            return Ok(std::io::read_to_string(entry)?);
        }
    }
    bail!("the bundled sources have no {path}")
}

fn unpack(archive: &[u8]) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(zstd::Decoder::new(archive)?).entries()? {
        let (mut entry, mut content) = (entry?, Vec::new());
        entry.read_to_end(&mut content)?;
        files.insert(entry.path()?.to_string_lossy().into_owned(), content);
    }
    Ok(files)
}
