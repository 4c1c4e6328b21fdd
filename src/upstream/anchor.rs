//! An anchor: a place in upstream's code that we read or edit, written down as data.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::cpp;
use crate::patterns::regex;

/// Where in a file an anchor lies.
#[derive(Clone, Copy, Debug)]
enum Scope<'a> {
    File,
    /// The body of the first function of this name.
    Function(&'a str),
    /// The body of the second. Upstream defines some functions once for the host and once for the device.
    SecondFunction(&'a str),
    /// The brace that closes the first function of this name.
    EndOf(&'a str),
}

/// In a pattern, a space stands for any spacing, `…` for any code short of a `;` or a brace, and `@` for the subject.
/// Comments never match.
#[derive(Clone, Copy, Debug)]
pub struct Anchor<'a> {
    /// Within the folder of GPU kernels.
    pub file: &'a str,
    scope: Scope<'a>,
    pattern: &'a str,
    /// How often the pattern must match, and which of the matches is meant, from 1.
    matches: usize,
    meant: usize,
    subject: &'a str,
}

/// A pattern as an [`Anchor`] reads it. Each `…` is a group.
pub fn as_regex(pattern: &str) -> Regex {
    regex(&regex::escape(pattern).replace(' ', r"\s*").replace('…', "([^;{}]*?)"))
}

impl<'a> Anchor<'a> {
    pub const fn in_file(file: &'a str, pattern: &'a str) -> Anchor<'a> {
        Anchor { file, scope: Scope::File, pattern, matches: 1, meant: 1, subject: "" }
    }

    pub const fn in_function(file: &'a str, function: &'a str, pattern: &'a str) -> Anchor<'a> {
        Anchor { scope: Scope::Function(function), ..Anchor::in_file(file, pattern) }
    }

    pub const fn in_second_function(file: &'a str, function: &'a str, pattern: &'a str) -> Anchor<'a> {
        Anchor { scope: Scope::SecondFunction(function), ..Anchor::in_file(file, pattern) }
    }

    pub const fn end_of(file: &'a str, function: &'a str) -> Anchor<'a> {
        Anchor { scope: Scope::EndOf(function), ..Anchor::in_file(file, "}") }
    }

    /// The pattern matches `matches` times, and this one of them is meant.
    pub const fn nth(self, meant: usize, matches: usize) -> Anchor<'a> {
        Anchor { meant, matches, ..self }
    }

    /// Fills in `@`, in the pattern and in the function's name.
    pub fn about(self, subject: &'a str) -> Anchor<'a> {
        Anchor { subject, ..self }
    }
}

impl Anchor<'_> {
    /// Its place in `text`, which is the content of its file.
    pub fn find(&self, text: &str) -> Result<Range<usize>> {
        let (file, pattern) = (self.file, self.pattern.replace('@', self.subject));
        let code = cpp::blank_comments(text);
        let within = self.scope_in(&code)?;
        let regex = as_regex(&pattern);
        let found: Vec<Range<usize>> = regex.find_iter(&code[within.clone()]).map(|found| found.range()).collect();
        let place = match self.scope {
            Scope::File => String::new(),
            Scope::Function(name) | Scope::SecondFunction(name) | Scope::EndOf(name) => {
                format!(" in `{}`", name.replace('@', self.subject))
            }
        };
        ensure!(!found.is_empty(), "{file} no longer has `{pattern}`{place}");
        ensure!(
            found.len() == self.matches,
            "{file} has `{pattern}`{place} {} times, not {}",
            found.len(),
            self.matches
        );
        let meant = &found[self.meant - 1];
        Ok(within.start + meant.start..within.start + meant.end)
    }

    fn scope_in(&self, code: &str) -> Result<Range<usize>> {
        Ok(match self.scope {
            Scope::File => 0..code.len(),
            Scope::Function(name) => self.body(code, name, 0)?,
            Scope::SecondFunction(name) => self.body(code, name, self.body(code, name, 0)?.end)?,
            Scope::EndOf(name) => {
                let end = self.body(code, name, 0)?.end;
                end..end + 1
            }
        })
    }

    /// The body of the first function `name` that starts after `from`.
    fn body(&self, code: &str, name: &str, from: usize) -> Result<Range<usize>> {
        let name = name.replace('@', self.subject);
        let (_, body) = cpp::definition(&code[from..], &name)
            .with_context(|| format!("{} no longer defines `{name}` as expected", self.file))?;
        Ok(from + body.start..from + body.end)
    }
}
