//! Markdown, CSV, and tables as they paste from a web page or a spreadsheet.
//!
//! Log lines and blank lines stand between the rows of real output, so neither ends a table. Only another header does,
//! and each line until then is judged by what it holds.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::MAX_RECORD_BYTES;
use super::batched::Preamble;
use super::cells::{self, Delimiter, QuotedSplitter};
use super::header::{Header, Line, has_deviation, may_be_header};
use crate::compare::results::Benchmark;
use crate::patterns::regex;

/// What a spreadsheet's last row is called.
const TOTALS: [&str; 5] = ["total", "totals", "sum", "average", "mean"];

/// The last line of llama-bench's markdown, such as `build: 1a2b3c4 (7000)`.
static BUILD_LINE: LazyLock<Regex> = LazyLock::new(|| regex(r"(?-u)\bbuild: ([0-9a-f]{3,40}) \([0-9]+\)"));

/// A line of the file that is not blank.
#[derive(Clone, Copy)]
struct SourceLine<'a> {
    number: usize,
    /// With its line end, if it has one.
    text: &'a str,
}

struct Reader<'a> {
    delimiter: Delimiter,
    splitter: QuotedSplitter,
    preamble: Preamble<'a>,
    table: Option<Table>,
    benchmark: Benchmark,
}

/// The table that is being read.
struct Table {
    header: Header,
    /// False between a markdown header and its rule, where a log line would pass for another table's header.
    has_begun: bool,
    /// The first cell of the latest row. A broken line that starts with it was a row too.
    latest_start: Option<String>,
    /// The width of another program's table that has begun since that row.
    foreign_width: Option<usize>,
}

pub fn read(text: &str, delimiter: Delimiter) -> Result<Benchmark> {
    let mut reader = Reader {
        delimiter,
        splitter: QuotedSplitter::new(delimiter as u8, b'"'),
        preamble: Preamble::default(),
        table: None,
        benchmark: Benchmark::default(),
    };
    let numbered = text.split_inclusive('\n').zip(1..).map(|(text, number)| SourceLine { number, text });
    let mut lines = numbered.filter(|line| !line.text.trim().is_empty()).peekable();
    while let Some(line) = lines.next() {
        let next_line = lines.peek().map_or("", |next| next.text);
        reader.read_line(line, next_line)?;
    }
    Ok(reader.benchmark)
}

impl<'a> Reader<'a> {
    fn read_line(&mut self, source: SourceLine<'a>, next_line: &str) -> Result<()> {
        let SourceLine { number, text } = source;
        self.preamble.read_line(text);
        if let Some(found) = BUILD_LINE.captures(text) {
            self.benchmark.name_build_of_latest_rows(&found[1]);
        }
        if text.len() > MAX_RECORD_BYTES || !text.contains(char::from(self.delimiter as u8)) {
            return Ok(());
        }
        if may_be_header(text) {
            let header = Header::parse(text, &self.split(text)?).with_context(|| format!("in line {number}"))?;
            if let Some(header) = header {
                self.table = Some(Table {
                    header,
                    has_begun: self.delimiter != Delimiter::Bar,
                    latest_start: None,
                    foreign_width: None,
                });
                return Ok(());
            }
        }
        if let Some(table) = self.table.take() {
            self.table = self.continue_table(table, source, next_line)?;
        }
        Ok(())
    }

    fn split(&mut self, line: &str) -> Result<Vec<String>> {
        if self.delimiter == Delimiter::Bar { Ok(cells::split_at_bars(line)) } else { self.splitter.split(line) }
    }

    /// Reads a line below a header. Returns the table, unless the line ends it.
    fn continue_table(&mut self, mut table: Table, source: SourceLine, next_line: &str) -> Result<Option<Table>> {
        let cells = self.split(source.text)?;
        let line = match self.delimiter {
            Delimiter::Bar => table.header.line_up_markdown(source.text, cells),
            _ => table.header.line_up_quoted(source.text, cells),
        };
        let width = line.cells.len();
        if table.has_begun && self.is_foreign_header(&table.header, &line.cells, next_line) {
            // The rows of a table as wide as ours could not be told from ours.
            if width == table.header.width() {
                return Ok(None);
            }
            table.foreign_width = Some(width);
        } else if table.foreign_width != Some(width)
            && (table.has_row(&line.cells) || self.is_split_row(&table.header, &line))
        {
            ensure_whole(&table.header, &line, source)?;
            self.add_row(&table.header, &line.cells).with_context(|| format!("in line {}", source.number))?;
            table.latest_start = line.cells.first().map(|cell| cell.trim().to_owned()).filter(|cell| !cell.is_empty());
            table.foreign_width = None;
        }
        table.has_begun |= table.latest_start.is_some() || cells::is_rule(source.text);
        Ok(Some(table))
    }

    fn is_foreign_header(&self, header: &Header, cells: &[String], next_line: &str) -> bool {
        if self.delimiter != Delimiter::Bar {
            return cells.iter().all(|cell| cells::is_title(cell)) && !header.finds_test_in(cells);
        }
        // People also put a rule between groups of rows, so what stands above one may be a row or a padded log line.
        let filled = cells.iter().filter(|cell| !cell.trim().is_empty()).count();
        cells::is_rule(next_line) && 2 * filled > cells.len() && !header.finds_speed_in(cells)
    }

    /// Whether a line is the larger part of a row that has a line break between its quotes.
    fn is_split_row(&self, header: &Header, line: &Line) -> bool {
        self.delimiter != Delimiter::Bar && line.is_left_open && 2 * line.cells.len() > header.width()
    }

    fn add_row(&mut self, header: &Header, cells: &[String]) -> Result<()> {
        let mut record = cells::record(&header.names, cells);
        if header.tool.names_no_model() {
            self.preamble.add_to(&mut record);
        }
        self.benchmark.add(&record)
    }
}

impl Table {
    /// Whether the cells are one of its rows, whole or broken, and not a log line, a rule or a total.
    fn has_row(&self, cells: &[String]) -> bool {
        let start = cells.first().map_or("", |cell| cell.trim());
        if TOTALS.iter().any(|total| start.eq_ignore_ascii_case(total)) {
            return false;
        }
        if self.header.finds_test_in(cells) {
            return true;
        }
        match self.header.speed_cell(cells) {
            Some("") => false,
            Some(speed) if has_deviation(speed) => true,
            _ => self.latest_start.as_deref() == Some(start) || self.header.finds_shifted_test_in(cells),
        }
    }
}

fn ensure_whole(header: &Header, line: &Line, source: SourceLine) -> Result<()> {
    static TWO_DECIMALS: LazyLock<Regex> = LazyLock::new(|| regex(r"\.[0-9]{2,}$"));
    let SourceLine { number, text } = source;
    ensure!(
        line.cells.len() == header.width(),
        "line {number} has {} cells and its header {}, so it is cut short or has other text in it; complete or delete it",
        line.cells.len(),
        header.width()
    );
    ensure!(!line.is_left_open, "line {number} is cut short in its last cell; complete or delete it");
    // With no bar, quote or line end after it, only its decimals show that a number is whole.
    let ends_in_number = text.ends_with(|c: char| c.is_ascii_digit() || c == '.');
    ensure!(
        !(ends_in_number && header.ends_with_speed()) || TWO_DECIMALS.is_match(text),
        "line {number} may be cut short in its last number; if it is whole, add a line end after it"
    );
    Ok(())
}
