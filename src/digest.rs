//! The hash behind cache keys and the fingerprints in a journal.

use std::fs::File;
use std::path::Path;

/// A short hash of several texts.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&part.as_ref().len().to_le_bytes()).update(part.as_ref());
    }
    short(&hasher)
}

/// The [`digest`] of a file's content, which is never in memory as a whole.
pub fn of_file(path: &Path) -> std::io::Result<String> {
    let file = File::open(path)?;
    Ok(short(blake3::Hasher::new().update(&file.metadata()?.len().to_le_bytes()).update_reader(file)?))
}

fn short(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..16].to_owned()
}
