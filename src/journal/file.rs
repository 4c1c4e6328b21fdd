//! The journal's file in a run's folder: finding it, locking it, and appending to it.

use std::fs::{File, TryLockError};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};

use super::{Record, Run};
use crate::files;
use crate::turns::lock;

pub const FILE_NAME: &str = "run.jsonl";
/// A journal that its owner has compressed, to commit it. We only read it: new records go to a plain copy.
pub const COMPRESSED_NAME: &str = "run.jsonl.zst";

/// The file that holds a journal in `folder`, or would hold one. Where there are two, [`newest`] chooses.
pub fn in_folder(folder: &Path) -> PathBuf {
    let (plain, compressed) = (folder.join(FILE_NAME), folder.join(COMPRESSED_NAME));
    let has_plain = plain.metadata().is_ok_and(|file| file.len() > 0);
    if !has_plain && compressed.exists() { compressed } else { plain }
}

/// Whether a run has been written to `folder`. An empty journal is only a lock.
pub fn has_journal(folder: &Path) -> bool {
    in_folder(folder).metadata().is_ok_and(|file| file.len() > 0)
}

/// The run of a folder that has a compressed journal.
pub(super) struct Newest {
    pub run: Run,
    is_compressed: bool,
}

/// `None` if the folder has no compressed journal. Of two journals, the one that went on from the other counts.
pub(super) fn newest(folder: &Path) -> Result<Option<Newest>> {
    let path = folder.join(COMPRESSED_NAME);
    if !path.exists() {
        return Ok(None);
    }
    if in_folder(folder) == path {
        return Ok(Some(Newest { run: Run::open_file(&path)?, is_compressed: true }));
    }
    let plain = Run::open_file(&folder.join(FILE_NAME))?;
    let compressed = Run::open_file(&path).with_context(|| {
        format!("cannot tell which of two journals counts; if it is {FILE_NAME}, move the other away")
    })?;
    if compressed.is_continued_by(&plain) {
        return Ok(Some(Newest { run: plain, is_compressed: false }));
    }
    ensure!(
        plain.is_continued_by(&compressed),
        "{} has two different runs, in {FILE_NAME} and {COMPRESSED_NAME}; move away the one that its patches are not from",
        folder.display()
    );
    Ok(Some(Newest { run: compressed, is_compressed: true }))
}

/// The text of a journal, which ends in an error once it is longer than a journal can be.
pub struct Text {
    input: std::io::Take<Box<dyn Read>>,
    max_bytes: u64,
}

impl Text {
    const MAX_BYTES: u64 = 512 << 20;
    /// Samples are noise, and compress about 7 times. Only the start of a journal, with no samples yet, does far better.
    const MAX_COMPRESSION: u64 = 100;
    const ANY_COMPRESSION_UP_TO: u64 = 16 << 20;

    /// `file` is open at `path`, whose name says if it is compressed.
    pub fn of(path: &Path, file: File) -> Result<Text> {
        let stored = file.metadata()?.len();
        ensure!(stored <= Text::MAX_BYTES, Text::too_long(Text::MAX_BYTES));
        let (input, max_bytes): (Box<dyn Read>, u64) = if path.extension().is_some_and(|end| end == "zst") {
            let max_bytes = (stored * Text::MAX_COMPRESSION).clamp(Text::ANY_COMPRESSION_UP_TO, Text::MAX_BYTES);
            (Box::new(zstd::Decoder::new(file)?), max_bytes)
        } else {
            (Box::new(file), Text::MAX_BYTES)
        };
        Ok(Text { input: input.take(max_bytes + 1), max_bytes })
    }

    fn too_long(max_bytes: u64) -> String {
        let remedy = if max_bytes < Text::MAX_BYTES {
            " for a compressed file of its size; if it really is a journal, unpack it with `zstd -d`"
        } else {
            "; pass the journal of a sweep, or sweep fewer points"
        };
        format!("its text is larger than the limit of {} MiB{remedy}", max_bytes >> 20)
    }
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.input.read(buffer)?;
        if self.input.limit() == 0 { Err(std::io::Error::other(Text::too_long(self.max_bytes))) } else { Ok(count) }
    }
}

/// A journal open for appending. It locks its folder against other commands that write there.
pub struct Journal {
    folder: PathBuf,
    path: PathBuf,
    file: Mutex<File>,
    /// The folder's run is in the compressed journal alone, so far.
    is_behind: AtomicBool,
}

impl Journal {
    /// Takes the folder's lock alone, for a command that writes only outputs. The journal may be read-only.
    pub fn lock_outputs(folder: &Path) -> Result<Journal> {
        let path = folder.join(FILE_NAME);
        Journal::take(folder, open_to_append(folder).or_else(|error| File::open(path).map_err(|_| error))?)
    }

    fn take(folder: &Path, file: File) -> Result<Journal> {
        let path = folder.join(FILE_NAME);
        let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // The last holder may have replaced or removed the file since we opened it.
        let inode = file.metadata()?.ino();
        ensure!(
            !is_held && path.metadata().is_ok_and(|now| now.ino() == inode),
            "another mmq-tune is writing to {}; wait for it, or choose another folder with --out",
            folder.display()
        );
        Ok(Journal { folder: folder.to_owned(), path, file: Mutex::new(file), is_behind: false.into() })
    }

    /// Opens or creates the folder's journal, and returns what it holds. Nothing is written yet.
    pub fn lock(folder: &Path) -> Result<(Journal, Option<Run>)> {
        let journal = Journal::take(folder, open_to_append(folder)?)?;
        let path = &journal.path;
        if let Some(Newest { run, is_compressed }) = newest(folder)? {
            journal.is_behind.store(is_compressed, Ordering::Relaxed);
            return Ok((journal, Some(run)));
        }
        let file = lock(&journal.file).try_clone()?;
        let run = Text::of(path, file).and_then(Run::read);
        let run = run.with_context(|| format!("cannot resume from {}", path.display()))?;
        Ok((journal, run))
    }

    /// Copies the folder's run to `run-N.jsonl`, before it is replaced. A compressed journal gives way by itself.
    pub fn copy_aside(&self) -> Result<()> {
        if self.is_behind.load(Ordering::Relaxed) {
            return Ok(());
        }
        let aside = self.free_name("jsonl")?;
        files::write_atomically(&aside, File::open(&self.path)?)?;
        crate::note(&format!("the earlier journal is now {}", aside.display()));
        Ok(())
    }

    /// Renames a compressed journal that `next`, the folder's run from now on, does not go on from.
    fn move_other_run_aside(&self, next: Option<&Run>) -> Result<()> {
        let path = self.folder.join(COMPRESSED_NAME);
        let is_continued = |next: &Run| Run::open_file(&path).is_ok_and(|run| run.is_continued_by(next));
        if path.exists() && !next.is_some_and(is_continued) {
            let aside = self.free_name("jsonl.zst")?;
            std::fs::rename(&path, &aside).with_context(|| format!("cannot write {}", aside.display()))?;
            crate::note(&format!("the earlier {COMPRESSED_NAME} is now {}", aside.display()));
        }
        Ok(())
    }

    fn free_name(&self, ending: &str) -> Result<PathBuf> {
        let mut names = (1..).map(|number: u32| self.folder.join(format!("run-{number}.{ending}")));
        names.find(|path| path.symlink_metadata().is_err()).context("no name is free")
    }

    /// Cuts the file back to `kept`, which [`Journal::lock`] returned, or to nothing.
    pub fn keep(&self, kept: Option<&Run>) -> Result<()> {
        match kept {
            Some(run) if self.is_behind.load(Ordering::Relaxed) => return self.replace(run),
            Some(_) => {}
            None => self.move_other_run_aside(None)?,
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
        self.move_other_run_aside(Some(run))?;
        // The lock of the staged file becomes the folder's.
        let file = staged.persist(&self.path).with_context(|| format!("cannot write {}", self.path.display()))?;
        *lock(&self.file) = file;
        self.is_behind.store(false, Ordering::Relaxed);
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

/// A file that was only a lock is not left behind.
impl Drop for Journal {
    fn drop(&mut self) {
        if self.path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
            _ = std::fs::remove_file(&self.path);
        }
    }
}

fn open_to_append(folder: &Path) -> Result<File> {
    let path = folder.join(FILE_NAME);
    std::fs::create_dir_all(folder)
        .and_then(|()| File::options().read(true).append(true).create(true).open(&path))
        .with_context(|| format!("cannot write {}; choose another folder with --out", path.display()))
}
