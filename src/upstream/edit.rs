//! Edits to a tree's kernel files, held apart from the tree.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};

use super::cpp;
use super::tree::{Tree, cuda_path};

/// `text` with CRLF line ends if `file` has them.
pub fn in_line_endings_of(file: &str, text: &str) -> String {
    if file.contains("\r\n") { text.replace('\n', "\r\n") } else { text.to_owned() }
}

/// Where in a file to look for an anchor.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    File,
    /// The body of the first function of this name.
    Function(&'a str),
    /// The body of the second: upstream defines the host's version first, then the device's.
    DeviceFunction(&'a str),
}

/// A tree with some files of its kernel folder changed or added.
#[derive(Clone)]
pub struct Edited<'a> {
    pub tree: &'a Tree,
    /// By name within the kernel folder.
    pub changed: BTreeMap<String, String>,
}

impl<'a> Edited<'a> {
    pub fn new(tree: &'a Tree) -> Edited<'a> {
        Edited { tree, changed: BTreeMap::new() }
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.changed.get(name).map_or_else(|| self.tree.cuda_file(name), |text| Ok(text))
    }

    pub fn write(&mut self, name: &str, text: String) {
        self.changed.insert(name.to_owned(), text);
    }

    /// The edited tree as a tree of its own.
    pub fn to_tree(&self) -> Result<Tree> {
        let mut files = self.tree.files.clone();
        files.extend(self.changed.iter().map(|(name, text)| (cuda_path(name), text.clone())));
        Tree::new(self.tree.root.clone(), &self.tree.prefix, files)
    }

    /// The last place in `scope`, outside comments, that reads `anchor`. A space in the anchor stands for
    /// any spacing, and `…` for any code short of a `;` or a brace.
    pub fn find(&self, name: &str, scope: Scope, anchor: &str) -> Result<Range<usize>> {
        let code = cpp::blank_comments(self.text(name)?);
        let body = |function: &str, from: usize| {
            let range = cpp::definition(&code[from..], function).map(|(_, body)| from + body.start..from + body.end);
            range.with_context(|| format!("{name} no longer defines `{function}` as expected"))
        };
        let within = match scope {
            Scope::File => 0..code.len(),
            Scope::Function(function) => body(function, 0)?,
            Scope::DeviceFunction(function) => body(function, body(function, 0)?.end)?,
        };
        let pattern = cpp::regex(&regex::escape(anchor).replace(' ', r"\s*").replace('…', "[^;{}]*?"));
        let found = pattern.find_iter(&code[within.clone()]).last();
        let found = found.with_context(|| format!("{name} no longer has `{anchor}` where expected"))?;
        Ok(within.start + found.start()..within.start + found.end())
    }

    pub fn has(&self, name: &str, scope: Scope, anchor: &str) -> bool {
        self.find(name, scope, anchor).is_ok()
    }

    /// The code at an anchor.
    pub fn quote(&self, name: &str, scope: Scope, anchor: &str) -> Result<String> {
        Ok(self.text(name)?[self.find(name, scope, anchor)?].to_owned())
    }

    pub fn replace(&mut self, name: &str, scope: Scope, anchor: &str, with: &str) -> Result<()> {
        self.splice(name, self.find(name, scope, anchor)?, with)
    }

    /// Inserts `lines` above the anchor's line, at its indent.
    pub fn insert_before(&mut self, name: &str, scope: Scope, anchor: &str, lines: &str) -> Result<()> {
        let (line, indent) = self.lines_at(name, scope, anchor)?;
        self.splice(name, line.start..line.start, &indented(lines, &indent))
    }

    /// Inserts `lines` below the anchor's last line, at its indent.
    pub fn insert_after(&mut self, name: &str, scope: Scope, anchor: &str, lines: &str) -> Result<()> {
        let (line, indent) = self.lines_at(name, scope, anchor)?;
        self.splice(name, line.end..line.end, &indented(lines, &indent))
    }

    /// Removes the anchor's lines.
    pub fn remove(&mut self, name: &str, scope: Scope, anchor: &str) -> Result<()> {
        self.splice(name, self.lines_at(name, scope, anchor)?.0, "")
    }

    fn lines_at(&self, name: &str, scope: Scope, anchor: &str) -> Result<(Range<usize>, String)> {
        let (text, found) = (self.text(name)?, self.find(name, scope, anchor)?);
        let start = text[..found.start].rfind('\n').map_or(0, |at| at + 1);
        let end = text[found.end..].find('\n').map_or(text.len(), |at| found.end + at + 1);
        Ok((start..end, text[start..].chars().take_while(|c| *c == ' ').collect()))
    }

    fn splice(&mut self, name: &str, range: Range<usize>, with: &str) -> Result<()> {
        let mut text = self.text(name)?.to_owned();
        text.replace_range(range, &in_line_endings_of(&text, with));
        self.write(name, text);
        Ok(())
    }
}

/// Directives and blank lines take no indent.
fn indented(lines: &str, indent: &str) -> String {
    let line = |line: &str| format!("{}{line}\n", if line.is_empty() || line.starts_with('#') { "" } else { indent });
    lines.split('\n').map(line).collect()
}
