//! A git repository as the source of a tree: naming one, and fetching a commit of it into the cache.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use regex::Regex;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::cache::{self, Part, Root, TREE_MARK, TREE_STORE};
use crate::patterns::regex;
use crate::{files, shareable};

const UPSTREAM: &str = "https://github.com/ggml-org/llama.cpp";

/// `master`, or one of upstream's tags.
static UPSTREAM_REF: LazyLock<Regex> = LazyLock::new(|| regex(r"^(master|b[0-9]+|v[0-9]+(\.[0-9]+)*)$"));
/// The part of a URL before its path: `https://host/` or `git@host:`. An `@` there belongs to the user's name.
static HOST: LazyLock<Regex> = LazyLock::new(|| regex(r"^([a-z][a-z+]*://[^/]*/|[\w.-]+@[\w.-]+:)"));
static PASSWORD: LazyLock<Regex> = LazyLock::new(|| regex(r"^https?://[^/]*:[^/]*@"));
static COMMIT_ID: LazyLock<Regex> = LazyLock::new(|| regex(r"^[0-9a-f]{40}$"));

/// How the name of a folder in the store starts while a commit is written into it.
const UNPACKING: &str = "unpacking-";

/// Set inside a git hook, these would send our commands to the user's own repository.
const OTHER_REPOSITORY: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"];

/// What the user names: `URL`, `URL@REF`, or one of upstream's refs alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    pub url: String,
    /// A branch, a tag or a commit. `HEAD` is the repository's default branch.
    #[serde(rename = "ref")]
    pub reference: String,
}

/// What a [`Repository`] stood for when it was fetched.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    #[serde(flatten)]
    pub repository: Repository,
    pub id: String,
}

fn is_bare_repository(path: &Path) -> bool {
    path.join("HEAD").is_file() && path.join("objects").is_dir()
}

impl Repository {
    /// `None` for a folder of sources, whose name may well be `master`, and for whatever names no repository.
    pub fn named(argument: &Path) -> Option<Repository> {
        let text = argument.to_str().filter(|_| !argument.exists() || is_bare_repository(argument))?;
        if UPSTREAM_REF.is_match(text) {
            return Some(Repository { url: UPSTREAM.into(), reference: text.into() });
        }
        let host_end = HOST.find(text).map(|host| host.end());
        let at = text.rfind('@').filter(|at| *at >= host_end.unwrap_or(0) && !argument.exists());
        let (url, reference) = at.map_or((text, "HEAD"), |at| (&text[..at], &text[at + 1..]));
        let url = match host_end {
            Some(_) => url.to_owned(),
            None if Path::new(url).is_dir() => std::path::absolute(url).ok()?.to_str()?.to_owned(),
            None => return None,
        };
        Some(Repository { url, reference: reference.to_owned() })
    }

    /// As a journal has it, with no credentials. Those are used only by the command that is given them.
    pub fn shareable(&self) -> Repository {
        Repository { url: shareable::without_ssh_login(&shareable::restorable(&self.url)), ..self.clone() }
    }

    /// Fetches the commit that it stands for now, and returns that with the folder of its files.
    pub fn fetch(&self, cache: &Root) -> Result<(Commit, PathBuf)> {
        let (id, folder) = fetch(&self.url, &self.reference, cache)?;
        Ok((Commit { repository: self.clone(), id }, folder))
    }
}

impl Commit {
    pub fn shareable(&self) -> Commit {
        Commit { repository: self.repository.shareable(), id: self.id.clone() }
    }

    /// The folder of its files. They are fetched again if the cache has lost them.
    pub fn folder(&self, cache: &Root) -> Result<PathBuf> {
        ensure!(COMMIT_ID.is_match(&self.id), "`{}` is no commit's hash", self.id);
        Ok(fetch(&shareable::restored(&self.repository.url), &self.id, cache)?.1)
    }
}

impl std::fmt::Display for Commit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "commit {} of {}", self.id, shareable::text(&self.repository.url))
    }
}

/// The hash of `reference`, and the folder in the cache that is named after it.
fn fetch(url: &str, reference: &str, cache: &Root) -> Result<(String, PathBuf)> {
    ensure!(!PASSWORD.is_match(url), "other users can read a password on a command line; use a git credential helper");
    ensure!(
        !reference.is_empty() && !reference.starts_with(['-', '+']) && !reference.contains([':', '*']),
        "`{reference}` is no branch, tag or commit; write URL@REF"
    );
    let trees = cache.folder(Part::Trees);
    let is_cached = |id: &str| COMMIT_ID.is_match(id) && trees.join(id).join(TREE_MARK).exists();
    if is_cached(reference) {
        return Ok((reference.to_owned(), trees.join(reference)));
    }
    let store = Store::open(&trees)?;
    crate::note(&format!("fetching {reference} of {url}"));
    let id = store.fetch(url, reference).with_context(|| {
        format!("cannot fetch {reference} of {url}; mend what git names, or pass a checkout with --llama-cpp")
    })?;
    if !is_cached(&id) {
        store.unpack(&id, &trees).with_context(|| format!("cannot write {}", trees.join(&id).display()))?;
    }
    let folder = trees.join(&id);
    Ok((id, folder))
}

/// A bare repository with every commit that has been fetched, so that the next fetch brings only what is new.
struct Store {
    folder: PathBuf,
    _lock: File,
}

impl Store {
    fn open(trees: &Path) -> Result<Store> {
        let folder = trees.join(TREE_STORE);
        let lock = std::fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join(TREE_MARK)))
            .with_context(|| format!("cannot write {}; pass --cache DIR", folder.display()))?;
        // Not every cluster's file system can lock.
        let is_alone = lock.lock().is_ok();
        let store = Store { folder, _lock: lock };
        if is_alone {
            store.remove_leftovers().with_context(|| format!("cannot tidy {}; delete it", store.folder.display()))?;
        }
        run(store.git().args(["init", "--quiet", "--bare"]))?;
        Ok(store)
    }

    /// Removes what a killed command has left: git's locks, which would block every fetch, and half-written files.
    fn remove_leftovers(&self) -> Result<()> {
        let entries: Vec<_> = WalkDir::new(&self.folder).min_depth(1).into_iter().try_collect()?;
        // A folder's files come before it.
        for entry in entries.iter().rev() {
            let name = entry.file_name().to_string_lossy();
            if entry.file_type().is_file() && (name.ends_with(".lock") || name.starts_with("tmp_")) {
                std::fs::remove_file(entry.path())?;
            } else if entry.depth() == 1 && name.starts_with(UNPACKING) {
                std::fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(())
    }

    /// It stays in our process group, unlike other children, because git may ask for a password on the terminal.
    fn git(&self) -> Command {
        let mut git = Command::new("git");
        for name in OTHER_REPOSITORY {
            git.env_remove(name);
        }
        git.arg("--git-dir").arg(&self.folder).args(["-c", "core.autocrlf=false", "-c", "gc.auto=0"]);
        git
    }

    fn fetch(&self, url: &str, reference: &str) -> Result<String> {
        run(self.git().args(["fetch", "--quiet", "--depth=1", "--no-tags", "--", url, reference]))?;
        let id = run(self.git().args(["rev-parse", "--verify", "FETCH_HEAD^{commit}"]))?;
        run(self.git().args(["update-ref", &format!("refs/fetched/{id}"), &id]))?;
        Ok(id)
    }

    /// Writes a commit's files into a folder of `trees`, whole or not at all. No hook runs.
    fn unpack(&self, id: &str, trees: &Path) -> Result<()> {
        let staged = tempfile::Builder::new().prefix(UNPACKING).tempdir_in(&self.folder)?;
        run(self.git().args(["read-tree", id]))?;
        run(self.git().arg("--work-tree").arg(staged.path()).args(["checkout-index", "--all"]))?;
        let digest = cache::tree_digest(staged.path())?;
        files::write_atomically(&staged.path().join(TREE_MARK), digest.as_bytes())?;
        Ok(std::fs::rename(staged.path(), trees.join(id))?)
    }
}

/// What git prints, without its last newline.
fn run(git: &mut Command) -> Result<String> {
    let output = git.output().context("cannot run git; install it and put it on PATH")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "git says: {}", complaint.lines().take(2).join(" "));
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}
