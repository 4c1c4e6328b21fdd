//! Writing a file so that a reader sees the old one or the new, never a part.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// Writes `content` beside `path`, ready to take its place.
pub fn stage(path: &Path, mut content: impl Read) -> Result<NamedTempFile> {
    let mut write = || -> std::io::Result<NamedTempFile> {
        let permissions = std::fs::Permissions::from_mode(0o666);
        let mut file =
            tempfile::Builder::new().permissions(permissions).tempfile_in(path.parent().unwrap_or(Path::new(".")))?;
        std::io::copy(&mut content, &mut file)?;
        Ok(file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_atomically(path: &Path, content: impl Read) -> Result<()> {
    stage(path, content)?.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
