//! The journal's file in a run's folder, and appending to it.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail};

use super::{Record, Run};
use crate::files;
use crate::turns::lock;

pub const FILE_NAME: &str = "run.jsonl";
/// A journal that its owner has compressed, to commit it. We only read it: new records go to a plain copy.
const COMPRESSED_NAME: &str = "run.jsonl.zst";

/// The file that holds the journal of `folder`, or would hold it.
pub fn in_folder(folder: &Path) -> PathBuf {
    let (plain, compressed) = (folder.join(FILE_NAME), folder.join(COMPRESSED_NAME));
    let has_plain = plain.metadata().is_ok_and(|file| file.len() > 0);
    if !has_plain && compressed.exists() { compressed } else { plain }
}

/// A journal open for appending. It locks its folder against other sweeps.
pub struct Journal {
    path: PathBuf,
    file: Mutex<File>,
}

impl Journal {
    /// Opens or creates the folder's journal, and returns what it holds. Nothing is written yet.
    pub fn lock(folder: &Path) -> Result<(Journal, Option<Run>)> {
        let path = folder.join(FILE_NAME);
        let open = || {
            std::fs::create_dir_all(folder)
                .and_then(|()| File::options().read(true).append(true).create(true).open(&path))
        };
        let file =
            open().with_context(|| format!("cannot write {}; choose another folder with --out", path.display()))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(
                "another mmq-tune is writing to {}; wait for it, or choose another folder with --out",
                folder.display()
            );
        }
        let run = if in_folder(folder) == path {
            Run::read(&file).with_context(|| format!("cannot resume from {}", path.display()))?
        } else {
            Some(Run::open(folder)?)
        };
        Ok((Journal { path, file: Mutex::new(file) }, run))
    }

    /// Cuts the file back to `kept`, which [`Journal::lock`] returned, or to nothing.
    pub fn keep(&self, kept: Option<&Run>) -> Result<()> {
        let is_empty = lock(&self.file).metadata()?.len() == 0;
        if let Some(compressed) = kept.filter(|_| is_empty) {
            return self.replace(compressed);
        }
        let mut file = lock(&self.file);
        let (length, mut last) = (kept.map_or(0, |run| run.length), [b'\n']);
        file.set_len(length)?;
        file.read_at(&mut last, length.saturating_sub(1))?;
        Ok(file.write_all(if last == [b'\n'] { b"" } else { b"\n" })?)
    }

    /// Writes `run` in today's format in place of the file, whole or not at all.
    pub fn replace(&self, run: &Run) -> Result<()> {
        let staged = files::stage(&self.path, run.to_text()?.as_bytes())?;
        let file = File::options().read(true).append(true).open(staged.path())?;
        // A file system that has no locks did not lock the old file either.
        _ = file.try_lock();
        staged.persist(&self.path).with_context(|| format!("cannot write {}", self.path.display()))?;
        *lock(&self.file) = file;
        Ok(())
    }

    /// A record is written whole or not at all, so that a full disk leaves no torn line between others.
    pub fn append(&self, record: &Record) -> Result<()> {
        let line = record.to_line()?;
        let mut file = lock(&self.file);
        let length = file.metadata()?.len();
        let written = file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(length));
        written.with_context(|| {
            format!("cannot write {}; free some space and run the same command to resume", self.path.display())
        })
    }
}
