//! Reading a file of bounded size, writing one whole or not at all, and `~` in a path.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// Counts the bytes as they come, since a pipe or a device has no size to ask for.
pub fn read_bytes(path: &Path, max_mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take((max_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_mib << 20, "it is larger than the limit of {max_mib} MiB; check the path");
    Ok(bytes)
}

/// UTF-8, or what a byte order mark says.
pub fn read_text(path: &Path, max_mib: u64) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path, max_mib)?).0.into_owned())
}

/// `path` with a leading `~` as the home folder. No shell does that in a spec or after `--out=`.
pub fn expand_home(path: &Path) -> Result<PathBuf> {
    if let Ok(rest) = path.strip_prefix("~") {
        let home =
            etcetera::home_dir().context("there is no home folder for `~`; set HOME, or write the whole path")?;
        return Ok(home.join(rest));
    }
    let text = path.to_string_lossy();
    if let Some((user, _)) = text.split_once('/').filter(|(first, _)| first.starts_with('~')) {
        ensure!(Path::new(user).exists(), "only a shell knows where `{user}` is; write the whole path");
    }
    Ok(path.to_owned())
}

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

/// A reader sees the old file or the new, never a part.
pub fn write_atomically(path: &Path, content: impl Read) -> Result<()> {
    stage(path, content)?.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
