//! Puts a run's patches into a checkout and takes them out again. Nothing else writes to a user's tree.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::Tree;
use super::tree::cuda_path;
use crate::domain::Patch;
use crate::files;

/// A tree's files, by path below ggml's root.
type Files = BTreeMap<String, String>;

/// A checkout, as the tree without the run's patches and the set of those that it has.
pub struct Checkout<'a> {
    tree: &'a Tree,
    patches: &'a BTreeMap<Patch, String>,
    unpatched: Files,
    pub applied: BTreeSet<Patch>,
}

/// `files` with a patch file applied, or taken back.
fn patched(files: &Files, patch: &str, reverse: bool) -> Result<Files> {
    let mut files = files.clone();
    for section in format!("\n{patch}").split("\ndiff --git ").skip(1) {
        let text = format!("{}\n", section.strip_suffix('\n').unwrap_or(section));
        let (names, body) = text.split_once("\n--- ").context("it is damaged; `mmq-tune emit` writes it again")?;
        let name = names.lines().next().and_then(|line| line.rsplit('/').next()).unwrap_or_default();
        let (path, is_new) = (cuda_path(name), names.contains("new file mode"));
        let body = format!("--- {body}");
        let diff = diffy::Patch::from_str(&body).context("it is damaged; `mmq-tune emit` writes it again")?;

        let before = files.remove(&path);
        ensure!(
            before.is_none() == (is_new && !reverse),
            "{name} {}",
            if before.is_some() { "is in its way" } else { "is missing" }
        );
        let after = diffy::apply(&before.unwrap_or_default(), &if reverse { diff.reverse() } else { diff });
        let after = after.ok().filter(|text| !(is_new && reverse) || text.is_empty());
        let after = after.with_context(|| format!("{name} has changed where the patch edits it"))?;
        if !(is_new && reverse) {
            files.insert(path, after);
        }
    }
    Ok(files)
}

impl<'a> Checkout<'a> {
    pub fn new(tree: &'a Tree, patches: &'a BTreeMap<Patch, String>) -> Checkout<'a> {
        let (mut unpatched, mut applied) = (tree.files.clone(), BTreeSet::new());
        for (patch, text) in patches.iter().rev() {
            if let Ok(files) = patched(&unpatched, text, true) {
                unpatched = files;
                applied.insert(*patch);
            }
        }
        Checkout { tree, patches, unpatched, applied }
    }

    /// The tree without the run's patches.
    pub fn unpatched(&self) -> Result<Tree> {
        Tree::new(self.tree.root.clone(), &self.tree.prefix, self.unpatched.clone())
    }

    /// The files to write, or with `None` to remove, so that exactly `wanted` are applied.
    pub fn changes(&self, wanted: &BTreeSet<Patch>) -> Result<BTreeMap<String, Option<String>>> {
        let mut files = self.unpatched.clone();
        for patch in wanted {
            files = patched(&files, &self.patches[patch], false)
                .with_context(|| format!("{} does not apply", patch.file_name()))?;
        }
        let differing =
            files.keys().merge(self.tree.files.keys()).filter(|path| files.get(*path) != self.tree.files.get(*path));
        Ok(differing.map(|path| (format!("{}{path}", self.tree.prefix), files.get(path).cloned())).collect())
    }
}

/// Every file is written beside its place before any takes it, so that a full disk changes nothing.
pub fn write(root: &Path, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
    let mut staged = Vec::new();
    for (path, text) in changes {
        let path = root.join(path);
        let file = text.as_ref().map(|text| files::stage(&path, text.as_bytes())).transpose()?;
        if let (Some(file), Ok(old)) = (&file, path.metadata()) {
            file.as_file().set_permissions(old.permissions())?;
        }
        staged.push((path, file));
    }
    for (path, file) in staged {
        let done = file.map_or_else(
            || std::fs::remove_file(&path),
            |file| file.persist(&path).map(drop).map_err(|error| error.error),
        );
        done.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
