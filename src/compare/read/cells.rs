//! Splits a line of a table into its cells.

use std::io::{Cursor, SeekFrom};

use anyhow::Result;

use crate::compare::measurement::Record;

#[derive(Clone, Copy, PartialEq)]
pub enum Delimiter {
    /// Markdown.
    Bar = b'|' as isize,
    /// A table pasted from a web page or a spreadsheet.
    Tab = b'\t' as isize,
    Comma = b',' as isize,
    /// CSV from a spreadsheet in a country that writes a decimal comma.
    Semicolon = b';' as isize,
}

/// Splits lines by the rules of CSV, each by itself, so that a stray quote in a log line cannot swallow the rows below.
pub struct QuotedSplitter {
    /// Building a reader takes far longer than reading a line, so one is kept and rewound.
    reader: csv::Reader<Cursor<String>>,
}

impl QuotedSplitter {
    pub fn new(delimiter: u8, quote: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(delimiter).quote(quote);
        QuotedSplitter { reader: builder.from_reader(Cursor::default()) }
    }

    pub fn split(&mut self, line: &str) -> Result<Vec<String>> {
        line.clone_into(self.reader.get_mut().get_mut());
        self.reader.seek_raw(SeekFrom::Start(0), csv::Position::new())?;
        let mut cells = csv::StringRecord::new();
        self.reader.read_record(&mut cells)?;
        Ok(cells.iter().map(str::to_owned).collect())
    }
}

/// The cells of a markdown line, with their padding. A bar at either end starts no cell, and `\|` is a bar in a cell.
pub fn split_at_bars(line: &str) -> Vec<String> {
    let line = line.trim();
    let mut cells: Vec<String> = Vec::new();
    for piece in line.strip_prefix('|').unwrap_or(line).split_terminator('|') {
        match cells.last_mut().filter(|cell| cell.ends_with('\\')) {
            Some(cell) => {
                cell.pop();
                cell.extend(["|", piece]);
            }
            None => cells.push(piece.to_owned()),
        }
    }
    cells
}

/// Whether a line is the `| --- | --: |` below a markdown header.
pub fn is_rule(line: &str) -> bool {
    line.split_once('|').is_some_and(|(_, rest)| rest.contains('-') && rest.chars().all(|c| "|-: \t\n".contains(c)))
}

/// Whether a cell could be a column's title, as a number or the start of a log line could not.
pub fn is_title(cell: &str) -> bool {
    cell.trim_start_matches([' ', '*', '`']).starts_with(char::is_alphabetic) && !cell.contains(':')
}

pub fn record<'a>(names: &'a [String], cells: &'a [String]) -> Record<'a> {
    names.iter().zip(cells).map(|(name, cell)| (name.as_str(), cell.trim())).collect()
}
