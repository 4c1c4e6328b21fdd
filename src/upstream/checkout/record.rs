//! The record that `apply` keeps in a checkout, so that it needs no run folder to take its patches out again.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Files;
use super::diff::PatchFile;
use crate::domain::Patch;
use crate::upstream::{Arch, Tree};

/// In ggml's root, which is the same whether the user names llama.cpp or the ggml inside it.
const FOLDER: &str = ".mmq-tune-applied";
const RECORD: &str = "record.json";
/// The next record, until it is whole.
const STAGED: &str = "record.json.new";
/// Keeps the folder out of the user's commits and stashes.
const GITIGNORE: &str = ".gitignore";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The patches that may be in the checkout, in the order in which they went in.
    pub patches: Vec<Entry>,
    /// The files that a command is writing, below ggml's root. After a kill, they may have staged copies.
    pub writing: Vec<String>,
}

/// A patch that may be in a checkout.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub patch: Patch,
    pub file: PatchFile,
    /// The text in the run folder, if the patch was written again to lie on those of another generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original: Option<String>,
    /// `None` for a patch that is known only from the run folder.
    pub origin: Option<Origin>,
    /// The lines, trimmed, that the edited files did not have before. They tell a patch that someone has edited
    /// from one that is gone.
    pub new_lines: BTreeSet<String>,
}

/// What a run's patches are for. Patches of one origin replace each other; those of two can only be stacked.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub arch: Arch,
    /// The further generations of a merged run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<Arch>,
    /// [`crate::upstream::Sources::fingerprint`] of the measured sources.
    pub fingerprint: String,
}

impl Origin {
    pub fn archs(&self) -> Vec<Arch> {
        [vec![self.arch], self.others.clone()].concat()
    }
}

impl Entry {
    pub fn unrecorded(patch: Patch, text: &str) -> Result<Entry> {
        let file = text.parse();
        let file =
            file.with_context(|| format!("{} is damaged; `mmq-tune emit` writes it again", patch.file_name()))?;
        Ok(Entry { patch, file, original: None, origin: None, new_lines: BTreeSet::new() })
    }

    /// This patch as it goes into the record of a checkout whose files were `before`.
    pub fn recorded(self, origin: &Origin, before: &Files) -> Entry {
        let edited = self.file.diffs.iter().filter_map(|diff| before.get(&diff.path));
        let old_lines: BTreeSet<&str> = edited.flat_map(|text| text.lines()).map(str::trim).collect();
        let added = self.file.diffs.iter().flat_map(|diff| diff.added_lines()).map(str::trim);
        let new_lines = added.filter(|line| !old_lines.contains(line)).map(str::to_owned).collect();
        Entry { origin: Some(origin.clone()), new_lines, ..self }
    }

    /// The same patch with another text, for a checkout whose files are `before`.
    pub fn rewritten_as(&self, text: &str, before: &Files) -> Result<Entry> {
        let original = Some(self.text_in_run().to_owned()).filter(|original| original != text);
        let entry = Entry { original, ..Entry::unrecorded(self.patch, text)? };
        Ok(self.origin.iter().fold(entry, |entry, origin| entry.recorded(origin, before)))
    }

    /// As the run folder has it.
    pub fn as_in_run(&self, before: &Files) -> Result<Entry> {
        self.original.as_ref().map_or_else(|| Ok(self.clone()), |original| self.rewritten_as(original, before))
    }

    fn text_in_run(&self) -> &str {
        self.original.as_ref().unwrap_or(&self.file.text)
    }

    pub fn is_recorded(&self) -> bool {
        self.origin.is_some()
    }

    /// Whether this is a patch of the run with that origin, in any version.
    pub fn is_from(&self, origin: &Origin) -> bool {
        self.origin.as_ref().is_none_or(|own| own == origin)
    }

    pub fn is_same_patch(&self, other: &Entry) -> bool {
        self.patch == other.patch && self.text_in_run() == other.text_in_run()
    }
}

impl Record {
    /// Empty if `tree` has none.
    pub fn read(tree: &Tree) -> Result<Record> {
        let Some(folder) = folder_in(tree) else { return Ok(Record::default()) };
        let path = folder.join(RECORD);
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Record::default()),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        serde_json::from_slice(&bytes).with_context(|| {
            format!(
                "{} is damaged, or from a newer mmq-tune; without it, `apply` goes by the run folder, so remove it",
                path.display()
            )
        })
    }

    /// Replaces the record of `tree` in one step. An empty record leaves nothing behind.
    pub fn save(&self, tree: &Tree) -> Result<()> {
        let folder = folder_in(tree).context("the bundled sources cannot be changed")?;
        let saved = if *self == Record::default() { remove(&folder) } else { self.write(&folder) };
        saved.with_context(|| format!("cannot write {}", folder.display()))
    }

    /// Removes what a kill in the middle of [`Record::save`] has left.
    pub fn tidy(tree: &Tree) -> Result<()> {
        let Some(folder) = folder_in(tree) else { return Ok(()) };
        let tidied = if folder.join(RECORD).exists() { remove_file(&folder.join(STAGED)) } else { remove(&folder) };
        tidied.with_context(|| format!("cannot write {}", folder.display()))
    }

    fn write(&self, folder: &Path) -> std::io::Result<()> {
        std::fs::create_dir_all(folder)?;
        if !std::fs::read(folder.join(GITIGNORE)).is_ok_and(|text| text == b"*\n") {
            std::fs::write(folder.join(GITIGNORE), "*\n")?;
        }
        let mut file = std::fs::File::create(folder.join(STAGED))?;
        file.write_all(&serde_json::to_vec_pretty(self)?)?;
        file.sync_all()?;
        std::fs::rename(folder.join(STAGED), folder.join(RECORD))
    }
}

fn folder_in(tree: &Tree) -> Option<PathBuf> {
    Some(tree.root.as_ref()?.join(&tree.prefix).join(FOLDER))
}

/// The folder stays if the user has put something into it.
fn remove(folder: &Path) -> std::io::Result<()> {
    for name in [RECORD, STAGED, GITIGNORE] {
        remove_file(&folder.join(name))?;
    }
    _ = std::fs::remove_dir(folder);
    Ok(())
}

fn remove_file(path: &Path) -> std::io::Result<()> {
    if path.exists() { std::fs::remove_file(path) } else { Ok(()) }
}
