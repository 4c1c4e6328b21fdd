//! Edits to a tree's kernel files, held apart from the tree.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::Anchor;
use super::tree::{Tree, cuda_path};

/// `text` with CRLF line ends if `file` has them.
pub fn in_line_endings_of(file: &str, text: &str) -> String {
    if file.contains("\r\n") { text.replace('\n', "\r\n") } else { text.to_owned() }
}

/// A tree with some files of its kernel folder changed, added or removed.
#[derive(Clone)]
pub struct Edited<'a> {
    pub tree: &'a Tree,
    /// By name within the kernel folder.
    pub changed: BTreeMap<String, String>,
    pub removed: BTreeSet<String>,
}

impl<'a> Edited<'a> {
    pub fn new(tree: &'a Tree) -> Edited<'a> {
        Edited { tree, changed: BTreeMap::new(), removed: BTreeSet::new() }
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        ensure!(!self.removed.contains(name), "{name} was removed");
        self.changed.get(name).map_or_else(|| self.tree.cuda_file(name), |text| Ok(text))
    }

    pub fn write(&mut self, name: &str, text: String) {
        self.removed.remove(name);
        self.changed.insert(name.to_owned(), text);
    }

    pub fn remove_file(&mut self, name: &str) {
        self.changed.remove(name);
        self.removed.extend(self.tree.cuda_file(name).is_ok().then(|| name.to_owned()));
    }

    /// Leaves in `changed` only the files that differ from the tree's.
    pub fn forget_the_unchanged(&mut self) {
        self.changed.retain(|name, text| self.tree.cuda_file(name).ok() != Some(text));
    }

    /// Of the files in the kernel folder.
    pub fn names(&self) -> Vec<String> {
        let folder = cuda_path("");
        let of_tree = self.tree.files.keys().filter_map(|path| path.strip_prefix(&folder));
        let all = of_tree.merge(self.changed.keys().map(String::as_str)).dedup();
        all.filter(|name| !self.removed.contains(*name)).map(str::to_owned).collect()
    }

    /// The edited tree as a tree of its own.
    pub fn to_tree(&self) -> Result<Tree> {
        let mut files = self.tree.files.clone();
        files.extend(self.changed.iter().map(|(name, text)| (cuda_path(name), text.clone())));
        self.removed.iter().for_each(|name| _ = files.remove(&cuda_path(name)));
        Ok(Tree { commit: self.tree.commit.clone(), ..Tree::new(self.tree.root.clone(), &self.tree.prefix, files)? })
    }

    pub fn find(&self, anchor: Anchor) -> Result<Range<usize>> {
        anchor.find(self.text(anchor.file)?)
    }

    pub fn has(&self, anchor: Anchor) -> bool {
        self.find(anchor).is_ok()
    }

    /// The code at an anchor.
    pub fn quote(&self, anchor: Anchor) -> Result<String> {
        Ok(self.text(anchor.file)?[self.find(anchor)?].to_owned())
    }

    pub fn replace(&mut self, anchor: Anchor, with: &str) -> Result<()> {
        self.splice(anchor.file, self.find(anchor)?, with)
    }

    /// Inserts `lines` above the anchor's line, at its indent.
    pub fn insert_before(&mut self, anchor: Anchor, lines: &str) -> Result<()> {
        let (line, indent) = self.lines_at(anchor)?;
        self.splice(anchor.file, line.start..line.start, &indented(lines, &indent))
    }

    /// Inserts `lines` below the anchor's last line, at its indent.
    pub fn insert_after(&mut self, anchor: Anchor, lines: &str) -> Result<()> {
        let (line, indent) = self.lines_at(anchor)?;
        self.splice(anchor.file, line.end..line.end, &indented(lines, &indent))
    }

    /// Inserts `lines` as the first of the block that the anchor opens.
    pub fn insert_inside(&mut self, anchor: Anchor, lines: &str) -> Result<()> {
        self.insert_after(anchor, indented(lines, "    ").strip_suffix('\n').unwrap_or_default())
    }

    /// Removes the anchor's lines.
    pub fn remove(&mut self, anchor: Anchor) -> Result<()> {
        self.splice(anchor.file, self.lines_at(anchor)?.0, "")
    }

    /// Makes `line` the first of a file.
    pub fn prepend(&mut self, name: &str, line: &str) -> Result<()> {
        let text = format!("{line}\n{}", self.text(name)?.trim_start_matches('\u{feff}'));
        self.write(name, text);
        Ok(())
    }

    fn lines_at(&self, anchor: Anchor) -> Result<(Range<usize>, String)> {
        let (text, found) = (self.text(anchor.file)?, self.find(anchor)?);
        let start = text[..found.start].rfind('\n').map_or(0, |at| at + 1);
        let end = text[found.end..].find('\n').map_or(text.len(), |at| found.end + at + 1);
        Ok((start..end, text[start..].chars().take_while(|c| *c == ' ').collect()))
    }

    pub fn splice(&mut self, name: &str, range: Range<usize>, with: &str) -> Result<()> {
        let mut text = self.text(name)?.to_owned();
        text.replace_range(range, &in_line_endings_of(&text, with));
        self.write(name, text);
        Ok(())
    }
}

/// Directives and blank lines take no indent.
pub fn indented(lines: &str, indent: &str) -> String {
    let line = |line: &str| format!("{}{line}\n", if line.is_empty() || line.starts_with('#') { "" } else { indent });
    lines.split('\n').map(line).collect()
}
