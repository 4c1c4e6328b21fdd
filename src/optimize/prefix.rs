//! The folder that llama.cpp's programs are installed into. It may also hold files of the user's, which stay.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::script::Script;
use super::served::Wishes;
use crate::verify::INSTALLED;
use crate::{children, digest, files};

/// Lists what we have installed, so that a later run replaces only that.
const RECORD: &str = ".mmq-tune-installed";
/// The models and their command lines, which may have a key in them.
const WISHES: &str = ".mmq-tune-models";
const FOR_THE_OWNER: u32 = 0o700;
const FOR_ALL: u32 = 0o755;
/// How the names of llama.cpp's libraries start.
const LIBRARIES: [&str; 3] = ["libggml", "libllama", "libmtmd"];

/// A file by its name and its content.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Known {
    name: String,
    hash: String,
}

impl Known {
    fn of(folder: &Path, name: &str) -> Result<Known> {
        let path = folder.join(name);
        let hash = digest::of_file(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Known { name: name.to_owned(), hash })
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).sorted().collect()
}

pub struct Prefix {
    pub folder: PathBuf,
    /// Held from the moment that the folder exists.
    lock: Option<File>,
}

impl Prefix {
    /// Refuses a folder that the programs cannot go into, and writes nothing.
    pub fn new(folder: &Path) -> Result<Prefix> {
        let mut prefix = Prefix { folder: std::path::absolute(folder)?, lock: None };
        let existing = prefix.folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
        ensure!(
            existing.is_dir() && rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).is_ok(),
            "{} is no folder that you may write to; name another with --prefix",
            existing.display()
        );
        if prefix.folder.exists() {
            prefix.take_lock()?;
        }
        let is_of_llama_cpp =
            |name: &String| INSTALLED.contains(&name.as_str()) || LIBRARIES.iter().any(|start| name.starts_with(start));
        prefix.check_room(names_in(&prefix.folder).into_iter().filter(is_of_llama_cpp))?;
        Ok(prefix)
    }

    fn take_lock(&mut self) -> Result<()> {
        let folder = File::open(&self.folder).with_context(|| format!("cannot open {}", self.folder.display()))?;
        let is_taken = matches!(folder.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_taken, "another mmq-tune is working on {}; wait for it to end", self.folder.display());
        self.lock = Some(folder);
        Ok(())
    }

    pub fn create(&mut self) -> Result<()> {
        if self.lock.is_none() {
            std::fs::create_dir_all(&self.folder)
                .with_context(|| format!("cannot create {}", self.folder.display()))?;
            self.take_lock()?;
            ensure!(
                self.wishes()?.is_none(),
                "another mmq-tune has just made {}; run this again",
                self.folder.display()
            );
        }
        Ok(())
    }

    /// Fails if a file of the user's has one of `names`.
    pub fn check_room(&self, names: impl Iterator<Item = String>) -> Result<()> {
        self.refuse_users_files(names, &self.ours()?)
    }

    /// `None` if no run has come so far.
    pub fn wishes(&self) -> Result<Option<Wishes>> {
        let path = self.folder.join(WISHES);
        let read = || files::read_text(&path, 16).and_then(|text| Wishes::parse(&text));
        path.exists()
            .then(read)
            .transpose()
            .with_context(|| format!("cannot read {}; name another --prefix", path.display()))
    }

    pub fn keep_wishes(&self, wishes: &Wishes) -> Result<()> {
        let path = self.folder.join(WISHES);
        write_as(&path, serde_json::to_vec_pretty(wishes)?.as_slice(), 0o600)
    }

    /// The recorded files that are still as we wrote them.
    fn ours(&self) -> Result<BTreeSet<Known>> {
        let path = self.folder.join(RECORD);
        if !path.exists() {
            return Ok(BTreeSet::new());
        }
        let read = || -> Result<BTreeSet<Known>> { Ok(serde_json::from_str(&files::read_text(&path, 1)?)?) };
        let recorded = read().with_context(|| format!("cannot read {}; name another --prefix", path.display()))?;
        let present = names_in(&self.folder).into_iter().filter(|name| recorded.iter().any(|file| file.name == *name));
        Ok(present
            .filter_map(|name| Known::of(&self.folder, &name).ok())
            .filter(|file| recorded.contains(file))
            .collect())
    }

    fn refuse_users_files(&self, names: impl Iterator<Item = String>, ours: &BTreeSet<Known>) -> Result<()> {
        let is_users = |name: &String| {
            self.folder.join(name).symlink_metadata().is_ok() && ours.iter().all(|file| file.name != *name)
        };
        let users = names.filter(is_users).join(", ");
        ensure!(
            users.is_empty(),
            "{} has {users}, which mmq-tune did not put there; move that, or name another folder with --prefix",
            self.folder.display()
        );
        Ok(())
    }

    fn record(&self, files: &BTreeSet<Known>) -> Result<()> {
        files::write_atomically(&self.folder.join(RECORD), serde_json::to_vec(files)?.as_slice())
    }

    /// Copies the programs and the libraries of a build, each of which finds the others in its own folder, and writes `scripts`.
    pub fn install(&self, build: &Path, scripts: &[Script]) -> Result<()> {
        let is_wanted =
            |name: &String| INSTALLED.contains(&name.as_str()) || (name.starts_with("lib") && name.contains(".so"));
        let written = children::scratch()?;
        for Script { name, text, has_secret } in scripts {
            write_as(&written.path().join(name), text.as_bytes(), if *has_secret { FOR_THE_OWNER } else { FOR_ALL })?;
        }
        let names = names_in(build).into_iter().filter(is_wanted).chain(names_in(written.path())).collect_vec();
        let folder_of =
            |name: &str| if scripts.iter().any(|script| script.name == name) { written.path() } else { build };
        let new: BTreeSet<Known> = names.iter().map(|name| Known::of(folder_of(name), name)).try_collect()?;
        let old = self.ours()?;
        self.refuse_users_files(names.iter().cloned(), &old)?;

        // Both are on record meanwhile, so that an install that was interrupted can be made again.
        self.record(&old.union(&new).cloned().collect())?;
        let mut first_with_hash: BTreeMap<&str, PathBuf> = BTreeMap::new();
        for file in &new {
            let path = self.folder.join(&file.name);
            if !old.contains(file) {
                place(&folder_of(&file.name).join(&file.name), &path, first_with_hash.get(file.hash.as_str()))?;
            }
            first_with_hash.entry(&file.hash).or_insert(path);
        }
        for file in old.iter().filter(|file| !names.contains(&file.name)) {
            std::fs::remove_file(self.folder.join(&file.name))?;
        }
        self.record(&new)
    }

    /// Starts a program as the user will, with none of our library paths.
    pub fn check_starts(&self, program: &str, gpu: &crate::gpu::Visibility) -> Result<()> {
        let path = self.folder.join(program);
        let output = children::command(&path)?.arg("--version").env(&gpu.variable, &gpu.value).output();
        let output = output.with_context(|| format!("cannot run {}", path.display()))?;
        ensure!(
            output.status.success(),
            "{} is installed, but does not start; if it lacks a library of the GPU's toolkit, add that folder to LD_LIBRARY_PATH:\n{}",
            path.display(),
            String::from_utf8_lossy(&output.stderr).lines().tail(4).join("\n")
        );
        Ok(())
    }
}

/// A library has up to three names, which share one copy. A program that is running keeps its old file.
fn place(source: &Path, path: &Path, same: Option<&PathBuf>) -> Result<()> {
    if let Some(same) = same {
        _ = std::fs::remove_file(path);
        if std::fs::hard_link(same, path).is_ok() {
            return Ok(());
        }
    }
    write_as(path, File::open(source)?, source.metadata()?.permissions().mode())
}

/// The file has its `mode` before it has any content.
fn write_as(path: &Path, mut content: impl std::io::Read, mode: u32) -> Result<()> {
    let mut staged = files::stage(path, std::io::empty())?;
    staged.as_file().set_permissions(Permissions::from_mode(mode))?;
    let written = std::io::copy(&mut content, &mut staged).and_then(|_| staged.as_file().sync_all());
    written
        .and_then(|()| Ok(staged.persist(path).map(drop)?))
        .with_context(|| format!("cannot write {}", path.display()))
}
