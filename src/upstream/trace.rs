//! A trace: code that one of our patches has put into a tree, written down as data so that it can be taken out again.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::anchor::{Anchor, as_regex};
use super::cpp::blank_comments;
use super::edit::Edited;

/// The patterns are an [`Anchor`]'s. Every match is taken out, and there need be none.
#[derive(Clone, Copy)]
pub enum Trace<'a> {
    /// The lines from a match to the end of its statement, its block or its `#if`.
    Statement(&'a str),
    /// The same, with the comment and the `template` line above.
    Definition(&'a str),
    /// A match, and upstream's code in its place. There, `$1` is what the first `…` has matched.
    Piece(&'a str, &'a str),
}

impl Edited<'_> {
    /// A tree that lacks `file` has no traces in it.
    pub fn take_out(&mut self, file: &str, traces: &[Trace]) -> Result<()> {
        for trace in traces {
            let (Trace::Statement(pattern) | Trace::Definition(pattern) | Trace::Piece(pattern, _)) = trace;
            let (text, regex) = (self.text(file).unwrap_or_default().to_owned(), as_regex(pattern));
            let code = blank_comments(&text);
            for found in regex.captures_iter(&code).collect_vec().into_iter().rev() {
                let range = found.get_match().range();
                match trace {
                    Trace::Statement(_) => self.remove_lines(file, range.start..end_of_statement(&code, range))?,
                    Trace::Definition(_) => {
                        self.remove_lines(file, start_of_heading(&text, range.start)..end_of_statement(&code, range))?;
                    }
                    Trace::Piece(_, stock) => {
                        let group = |number: usize| found.get(number).map_or("", |group| &text[group.range()]);
                        let filled_in = stock.replace("$1", group(1));
                        self.splice(file, range, &filled_in.replace("\r\n", "\n"))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Inserts `lines` below the statement or the block that the anchor is part of.
    pub fn insert_after_statement(&mut self, anchor: Anchor, lines: &str) -> Result<()> {
        let code = blank_comments(self.text(anchor.file)?);
        let end = end_of_line(&code, end_of_statement(&code, self.find(anchor)?));
        self.splice(anchor.file, end..end, &format!("{lines}\n"))
    }

    /// Removes the lines that `range` touches, and the blank line that has set them off.
    pub fn remove_lines(&mut self, file: &str, range: Range<usize>) -> Result<()> {
        let text = self.text(file)?;
        // An earlier removal has then taken lines of this one.
        ensure!(text.get(range.clone()).is_some(), "{file} has two of its statements within each other");
        let (start, mut end) = (start_of_line(text, range.start), end_of_line(text, range.end));
        let line_above = text[start_of_line(text, start.saturating_sub(1))..start].trim();
        if text[end..end_of_line(text, end)].trim().is_empty() && (line_above.is_empty() || line_above.ends_with('{')) {
            end = end_of_line(text, end);
        }
        self.splice(file, start..end, "")
    }
}

fn start_of_line(text: &str, at: usize) -> usize {
    text[..at].rfind('\n').map_or(0, |end| end + 1)
}

/// After its line feed.
fn end_of_line(text: &str, at: usize) -> usize {
    text[at..].find('\n').map_or(text.len(), |end| at + end + 1)
}

fn start_of_heading(text: &str, at: usize) -> usize {
    let start = start_of_line(text, at);
    let is_heading = |line: &&str| ["//", "template"].iter().any(|word| line.trim_start().starts_with(word));
    start - text[..start].split_inclusive('\n').rev().take_while(is_heading).map(str::len).sum::<usize>()
}

/// An offset in the last line of what starts with `found`.
fn end_of_statement(code: &str, found: Range<usize>) -> usize {
    let (rest, mut depth) = (&code[found.start..], 0);
    let end = if rest.starts_with("#if") {
        rest.match_indices('#').map(|(at, _)| at).find(|at| {
            depth += i32::from(rest[*at..].starts_with("#if")) - i32::from(rest[*at..].starts_with("#endif"));
            depth == 0
        })
    } else if rest.starts_with('#') {
        None
    } else {
        let ends = rest.char_indices().find(|&(at, c)| {
            depth += i32::from(matches!(c, '(' | '{')) - i32::from(matches!(c, ')' | '}'));
            depth == 0 && matches!(c, ';' | '}') && at + 1 >= found.len()
        });
        ends.map(|(at, _)| at)
    };
    found.start + end.unwrap_or(found.len() - 1)
}
