//! Tells what we wrote into the cache from what is the user's, and removes only the former.

use std::fs::{DirEntry, File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use regex::Regex;
use walkdir::WalkDir;

use crate::cache::{self, Part, TREE_MARK, TREE_STORE};
use crate::files;
use crate::patterns::regex;
use crate::workload::catalog;

// The names that this and every earlier version write. Whatever has another name is the user's.

/// A folder of `modules/` or `builds/`: an architecture and a hash.
static KEYED_FOLDER: LazyLock<Regex> = LazyLock::new(|| regex(r"^(sm_|gfx)[0-9a-z]+-[0-9a-f]{16}$"));
/// A built file, the key that names it, or either while it is being written.
static MODULE_FILE: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^([0-9a-f]{16}\.(so|o)|.+-[0-9a-f]{16}\.json|\.tmp[0-9A-Za-z]{6})$"));
/// The copy of a module that an audit loads.
static AUDITED_COPY: LazyLock<Regex> = LazyLock::new(|| regex(r"^mmq-tune-[0-9A-Za-z]{6}\.so$"));
static COMMIT: LazyLock<Regex> = LazyLock::new(|| regex(r"^[0-9a-f]{40}$"));
/// Earlier versions unpacked a commit under such a name.
static PARTIAL_TREE: LazyLock<Regex> = LazyLock::new(|| regex(r"^\.tmp[0-9A-Za-z]{6}$"));
/// Earlier versions gave a row's key a hash so short that a date could pass for it.
static ROW_KEY: LazyLock<Regex> = LazyLock::new(|| regex(r"^.+-[0-9a-f]{8}\.json$"));
static BUILD_FILE: LazyLock<Regex> = LazyLock::new(|| regex(r"^(lock|build\.log)$"));
static BUILD_FOLDER: LazyLock<Regex> = LazyLock::new(|| regex(r"^(source|build|staged|[0-9a-f]{16})$"));
/// A [`crate::cache::model_name`], with more after it while the file is being written.
static MODEL: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"^random-(?<model>.+)-[A-Za-z]\w*-[0-9]+(x[0-9]+)?-[0-9]+\.[0-9]+\.[0-9]+\.gguf(\.[0-9A-Za-z]{6}\.part)?$")
});
/// Earlier versions did not name a model until it was whole.
static UNNAMED_PARTIAL_MODEL: LazyLock<Regex> = LazyLock::new(|| regex(r"^random-[0-9A-Za-z]{6}\.part$"));
/// Our models start with these three keys: the architecture, no tokenizer, and the size of the vocabulary.
static MODEL_HEADER: LazyLock<Regex> = LazyLock::new(|| {
    regex(r"(?s)^GGUF.{28}general\.architecture.+tokenizer\.ggml\.model.{12}none.+\.vocab_size\x04\x00{3}")
});

pub struct Entry {
    pub path: PathBuf,
    pub bytes: u64,
    pub written: SystemTime,
    /// `path` itself, or if that is a folder, what we wrote into it.
    ours: Vec<PathBuf>,
}

/// What we have put into one part of the cache at `root`. Anything else there is the user's, and not listed.
pub fn entries(root: &Path, part: Part) -> Vec<Entry> {
    let found = children(&root.join(part.to_string())).into_iter();
    found.filter_map(|child| Entry::new(child.path(), our_paths(&child, part)?)).collect()
}

/// Removes the entries of `parts`, and returns their bytes.
pub fn clear(root: &Path, parts: &[Part]) -> Result<u64> {
    let folder = File::open(root).ok();
    if let Some(Err(TryLockError::WouldBlock)) = folder.as_ref().map(File::try_lock) {
        bail!("another mmq-tune is using {}; wait for it to end", root.display());
    }
    parts.iter().flat_map(|part| entries(root, *part)).map(Entry::remove).sum()
}

impl Entry {
    /// `None` for a folder that has only the user's files.
    fn new(path: PathBuf, ours: Vec<PathBuf>) -> Option<Entry> {
        if ours.is_empty() && !children(&path).is_empty() {
            return None;
        }
        let files = ours.iter().flat_map(WalkDir::new).flatten().flat_map(|file| file.metadata()).collect_vec();
        let written = files.iter().flat_map(|file| file.modified()).max().unwrap_or(SystemTime::UNIX_EPOCH);
        Some(Entry { path, bytes: files.iter().map(|file| file.len()).sum(), written, ours })
    }

    fn remove(self) -> Result<u64> {
        // A build's lock shows that the rest is ours, so it goes last.
        for path in self.ours.iter().sorted_by_key(|path| path.ends_with("lock")) {
            let removed = if path.is_dir() { std::fs::remove_dir_all(path) } else { std::fs::remove_file(path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        // This fails for a folder that the user has put something into, which then stays.
        _ = std::fs::remove_dir(&self.path);
        Ok(self.bytes)
    }
}

/// What we wrote of one child of a part's folder. `None` if the child itself is not ours.
fn our_paths(child: &DirEntry, part: Part) -> Option<Vec<PathBuf>> {
    let is_ours = match part {
        Part::Models => return is_model(child).then(|| vec![child.path()]),
        Part::Trees => return is_tree(child).then(|| vec![child.path()]),
        Part::Modules => is_module_file,
        Part::Builds => is_build_output,
    };
    let is_keyed = is_folder_named(child, &KEYED_FOLDER);
    is_keyed.then(|| children(&child.path()).into_iter().filter(is_ours).map(|own| own.path()).collect())
}

/// A copy of a tree has our mark too, so the name and the content must be as we wrote them.
fn is_tree(child: &DirEntry) -> bool {
    let Ok(mark) = std::fs::read_to_string(child.path().join(TREE_MARK)) else { return false };
    if is_folder_named(child, &COMMIT) {
        return mark.is_empty() || cache::tree_digest(&child.path()).is_ok_and(|digest| digest == mark);
    }
    is_folder_named(child, &PARTIAL_TREE) || (child.file_name() == TREE_STORE && !child.path().is_symlink())
}

fn is_module_file(child: &DirEntry) -> bool {
    [&MODULE_FILE, &AUDITED_COPY, &files::STAGED_NAME].iter().any(|name| is_file_named(child, name))
        || (is_file_named(child, &ROW_KEY) && start_of(child).starts_with(r#"{"file":"#))
}

/// The first thing that `verify` writes into its folder is `lock`.
fn is_build_output(child: &DirEntry) -> bool {
    child.path().with_file_name("lock").is_file()
        && (is_file_named(child, &BUILD_FILE) || is_folder_named(child, &BUILD_FOLDER))
}

/// A name like ours is not enough: it must name a model of the catalog, or the file must start as ours do.
fn is_model(child: &DirEntry) -> bool {
    let name = child.file_name().to_string_lossy().into_owned();
    let is_in_catalog = MODEL.captures(&name).is_some_and(|parts| catalog::MODELS.contains_key(&parts["model"]));
    (is_file_named(child, &MODEL) || is_file_named(child, &UNNAMED_PARTIAL_MODEL))
        && (is_in_catalog || MODEL_HEADER.is_match(&start_of(child)))
}

/// By name. A folder that cannot be read has none.
fn children(folder: &Path) -> Vec<DirEntry> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().sorted_by_key(DirEntry::file_name).collect()
}

/// A symlink is neither a file nor a folder here, since we make none.
fn is_file_named(child: &DirEntry, name: &Regex) -> bool {
    child.file_type().is_ok_and(|kind| kind.is_file()) && name.is_match(&child.file_name().to_string_lossy())
}

fn is_folder_named(child: &DirEntry, name: &Regex) -> bool {
    child.file_type().is_ok_and(|kind| kind.is_dir()) && name.is_match(&child.file_name().to_string_lossy())
}

/// The first bytes of a file, with `?` for each that is not ASCII. A file that cannot be read has none.
fn start_of(file: &DirEntry) -> String {
    let mut start = Vec::new();
    _ = File::open(file.path()).and_then(|file| file.take(256).read_to_end(&mut start));
    start.into_iter().map(|byte| if byte.is_ascii() { char::from(byte) } else { '?' }).collect()
}
