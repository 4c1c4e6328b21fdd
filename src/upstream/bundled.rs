//! The sources that `build.rs` embeds, by path.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Result;

/// What a sweep reads, from ggml's root.
pub fn kernels() -> Result<BTreeMap<String, String>> {
    let files = unpack(include_bytes!(concat!(env!("OUT_DIR"), "/ggml.tar.zst")))?;
    files.into_iter().map(|(path, content)| Ok((path, String::from_utf8(content)?))).collect()
}

/// What `verify` builds, from llama.cpp's root.
pub fn llama() -> Result<BTreeMap<String, Vec<u8>>> {
    unpack(include_bytes!(concat!(env!("OUT_DIR"), "/llama.tar.zst")))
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
