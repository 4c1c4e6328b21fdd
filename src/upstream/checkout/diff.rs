//! Reads a patch file, and applies it to files in memory or takes it back.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use itertools::Itertools;
use serde_with::{DeserializeFromStr, SerializeDisplay};
use strum::VariantArray;

use super::Files;
use super::line_ends::LineEnds;
use crate::upstream::files::is_kernel_source;
use crate::upstream::tree::{CUDA_DIR, cuda_path};

/// A patch in git's format.
#[derive(Clone, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct PatchFile {
    pub text: String,
    pub diffs: Vec<FileDiff>,
}

/// What a patch does to one file.
#[derive(Clone, PartialEq)]
pub struct FileDiff {
    /// Below ggml's root.
    pub path: String,
    pub adds_file: bool,
    removes_file: bool,
    hunks: Vec<Hunk>,
}

/// One stretch of changed lines with the unchanged lines around it.
#[derive(Clone, PartialEq)]
struct Hunk {
    /// The `@@` line.
    header: String,
    lines: String,
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Back,
}

impl FromStr for PatchFile {
    type Err = Error;

    fn from_str(text: &str) -> Result<PatchFile> {
        let diffs: Vec<FileDiff> = sections(text, "diff --git ").into_iter().map(FileDiff::parse).try_collect()?;
        ensure!(!diffs.is_empty(), "it names no file");
        Ok(PatchFile { text: text.to_owned(), diffs })
    }
}

impl fmt::Display for PatchFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl PatchFile {
    /// On an error, `files` may have a part of the patch.
    pub fn apply(&self, files: &mut Files) -> Result<()> {
        for diff in &self.diffs {
            let text = diff.applied_to(files)?;
            if diff.removes_file {
                files.remove(&diff.path);
            } else {
                files.insert(diff.path.clone(), text);
            }
        }
        Ok(())
    }

    /// Takes the whole patch out of `files`. If that cannot be done, it changes nothing and returns false.
    pub fn take_back(&self, files: &mut Files) -> bool {
        let mut without = files.clone();
        let is_whole = self.diffs.iter().all(|diff| diff.take_back(&mut without));
        if is_whole {
            *files = without;
        }
        is_whole
    }
}

impl FileDiff {
    fn parse(section: String) -> Result<FileDiff> {
        let title = section.lines().next().unwrap_or_default();
        let path = title.rsplit_once(&format!("{CUDA_DIR}/")).map(|(_, name)| cuda_path(name));
        let path = path.filter(|path| is_kernel_source(path));
        let path = path.with_context(|| format!("`{title}` names no source file in {CUDA_DIR}"))?;
        let hunks: Vec<Hunk> = sections(&section, "@@ ").into_iter().map(Hunk::parse).try_collect()?;
        ensure!(!hunks.is_empty(), "it has no changes for {path}");
        let (adds_file, removes_file) =
            (section.contains("\nnew file mode "), section.contains("\ndeleted file mode "));
        Ok(FileDiff { path, adds_file, removes_file, hunks })
    }

    /// The file's text with this diff. An added file gets the line ends of `mmq.cuh`, which every tree has.
    pub fn applied_to(&self, files: &Files) -> Result<String> {
        let name = self.path.trim_start_matches(&cuda_path(""));
        if self.adds_file {
            ensure!(!files.contains_key(&self.path), "{name} is in its way");
            let line_ends = files.get(&cuda_path("mmq.cuh")).map_or(LineEnds::Lf, |text| LineEnds::of(text));
            return self.added_file().map(|text| line_ends.convert(&text)).context("it is damaged");
        }
        let text = files.get(&self.path).with_context(|| format!("{name} is missing"))?;
        let edited = self.edit(text, Direction::Forward).filter(|rest| !self.removes_file || rest.is_empty());
        edited.with_context(|| format!("{name} has changed where the patch edits it"))
    }

    /// Takes this diff out of `files`. If that cannot be done, it changes nothing and returns false.
    pub fn take_back(&self, files: &mut Files) -> bool {
        if self.removes_file {
            let restored = self.edit("", Direction::Back).filter(|_| !files.contains_key(&self.path));
            return restored.map(|text| files.insert(self.path.clone(), text)).is_some();
        }
        let Some(text) = files.get(&self.path) else { return false };
        if self.adds_file {
            let is_ours = self.added_file().is_some_and(|added| LineEnds::are_all_that_differs(&added, text));
            if is_ours {
                files.remove(&self.path);
            }
            return is_ours;
        }
        let Some(without) = self.edit(text, Direction::Back) else { return false };
        files.insert(self.path.clone(), without);
        true
    }

    pub fn is_applied_in(&self, files: &Files) -> bool {
        let only_this_file = files.get_key_value(&self.path).map(|(path, text)| (path.clone(), text.clone()));
        self.take_back(&mut Files::from_iter(only_this_file))
    }

    /// Whether `text` has at least one of the hunks applied.
    pub fn has_a_hunk_in(&self, text: &str) -> bool {
        self.hunks.iter().any(|hunk| hunk.edit(text, Direction::Back).is_some())
    }

    pub fn added_lines(&self) -> impl Iterator<Item = &str> {
        self.lines().filter_map(|line| line.strip_prefix('+'))
    }

    /// The number of lines added or removed.
    pub fn size(&self) -> usize {
        self.lines().filter(|line| line.starts_with(['+', '-'])).count()
    }

    fn lines(&self) -> impl Iterator<Item = &str> {
        self.hunks.iter().flat_map(|hunk| hunk.lines.lines())
    }

    fn added_file(&self) -> Option<String> {
        self.edit("", Direction::Forward)
    }

    fn edit(&self, text: &str, direction: Direction) -> Option<String> {
        self.hunks.iter().try_fold(text.to_owned(), |text, hunk| hunk.edit(&text, direction))
    }
}

impl Hunk {
    fn parse(section: String) -> Result<Hunk> {
        diffy::Patch::from_str(&section)?;
        let (header, lines) = section.split_once('\n').context("a hunk has no lines")?;
        Ok(Hunk { header: header.to_owned(), lines: lines.to_owned() })
    }

    /// The hunk takes the line ends that `text` has at its place, and no other line of `text` changes.
    fn edit(&self, text: &str, direction: Direction) -> Option<String> {
        let converted = LineEnds::VARIANTS.iter().map(|line_ends| self.lines_with(*line_ends));
        std::iter::once(self.lines.clone()).chain(converted).find_map(|lines| {
            let hunk = format!("{}\n{lines}", self.header);
            let patch = diffy::Patch::from_str(&hunk).ok()?;
            match direction {
                Direction::Forward => diffy::apply(text, &patch).ok(),
                Direction::Back => diffy::apply(text, &patch.reverse()).ok(),
            }
        })
    }

    /// The line above `\ No newline at end of file` has no end in the file, so it gets no CR.
    fn lines_with(&self, line_ends: LineEnds) -> String {
        line_ends.convert(&self.lines).replace("\r\n\\", "\n\\")
    }
}

/// Cuts `text` before each line that begins with `start`. What comes before the first is dropped.
fn sections(text: &str, start: &str) -> Vec<String> {
    let mut sections: Vec<String> = Vec::new();
    for line in text.split_inclusive('\n') {
        if line.starts_with(start) {
            sections.push(String::new());
        }
        if let Some(section) = sections.last_mut() {
            section.push_str(line);
        }
    }
    if let Some(last) = sections.last_mut().filter(|last| !last.ends_with('\n')) {
        last.push('\n');
    }
    sections
}
