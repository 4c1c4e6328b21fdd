//! Reading a file of bounded size, writing one whole or not at all, and `~` in a path.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result, ensure};
use regex::Regex;
use tempfile::NamedTempFile;

use crate::patterns::regex;

/// The name that [`stage`] gives a file.
pub static STAGED_NAME: LazyLock<Regex> = LazyLock::new(|| regex(r"^\.mmq-tune-[0-9A-Za-z]{6}\.part$"));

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

/// Writes `content` beside `path`, ready to take its place. The file is locked for as long as it is open.
pub fn stage(path: &Path, mut content: impl Read) -> Result<NamedTempFile> {
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    remove_abandoned(folder);
    let mut write = || -> std::io::Result<NamedTempFile> {
        let mut file = create_locked(folder)?;
        std::io::copy(&mut content, &mut file)?;
        Ok(file)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn create_locked(folder: &Path) -> std::io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".mmq-tune-").suffix(".part").append(true).permissions(std::fs::Permissions::from_mode(0o666));
    loop {
        let file = builder.tempfile_in(folder)?;
        // Not every cluster's file system can lock. Nothing is taken for abandoned there.
        _ = file.as_file().lock();
        // Until it was locked, another command could take it for abandoned.
        if file.path().exists() {
            return Ok(file);
        }
    }
}

/// Removes the staged files that killed commands have left in `folder`, the first time that we write there.
fn remove_abandoned(folder: &Path) {
    static TIDIED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if !crate::turns::lock(&TIDIED).insert(folder.to_owned()) {
        return;
    }
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| STAGED_NAME.is_match(&entry.file_name().to_string_lossy())) {
        let file = File::options().append(true).open(entry.path());
        if let Some(_locked) = file.ok().filter(|file| file.try_lock().is_ok()) {
            _ = std::fs::remove_file(entry.path());
        }
    }
}

/// A reader sees the old file or the new, never a part.
pub fn write_atomically(path: &Path, content: impl Read) -> Result<()> {
    stage(path, content)?.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
