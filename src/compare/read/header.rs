//! The header of a tool's table, and what a row below it looks like.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use itertools::Itertools;
use regex::Regex;

use super::cells::is_title;
use crate::compare::field;
use crate::compare::number::MeanAndDeviation;
use crate::compare::tool::Tool;
use crate::patterns::regex;

const SPEED_COLUMNS: [&str; 4] = ["t/s", "avg_ts", "speed_pp", "flops"];

pub struct Header {
    pub tool: Tool,
    pub names: Vec<String>,
    /// It is markdown that ends with a bar, as each whole row then does.
    has_border: bool,
    speed_column: usize,
    /// The column of llama-bench's `-ot`, whose patterns are printed with their bars unescaped.
    pattern_column: Option<usize>,
    test_columns: Vec<TestColumn>,
}

/// A column that says which test a row is. Its values have a form that a log line's cells do not.
struct TestColumn {
    index: usize,
    has_its_form: fn(&str) -> bool,
}

/// A line's cells, lined up with a header as far as they can be.
pub struct Line {
    pub cells: Vec<String>,
    /// The bar or the quote that should close its last cell is missing.
    pub is_left_open: bool,
}

/// A quick test that spares most lines from being split.
pub fn may_be_header(line: &str) -> bool {
    static SPEED: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i-u)t/s|avg_ts|speed_pp|flops"));
    SPEED.is_match(line) && !super::sql::INSERT.is_match(line)
}

impl Header {
    /// `None` if the cells are not the header of a known tool.
    pub fn parse(line: &str, cells: &[String]) -> Result<Option<Header>> {
        let mut names = cells.iter().map(|title| field::name_of(title)).collect_vec();
        let mut has_border = ends_with_bar(line);
        // Text can stand outside a markdown header's borders, such as a time stamp before it or a remark after it.
        if has_border && !starts_with_bar(line) && cells.first().is_some_and(|cell| !is_title(cell)) {
            names.remove(0);
        } else if starts_with_bar(line) && !has_border && follows_last_column(&names) {
            names.pop();
            has_border = true;
        }
        let tool = Tool::that_prints(|wanted| names.iter().any(|name| name == wanted));
        let speed_column = names.iter().position(|name| SPEED_COLUMNS.contains(&name.as_str()));
        let (Some(tool), Some(speed_column)) = (tool, speed_column) else {
            return Ok(None);
        };
        if let Some(name) = names.iter().filter(|name| !name.is_empty()).duplicates().next() {
            bail!("two columns are called `{name:.80}`; keep one");
        }
        let pattern_column = names.iter().position(|name| name == "ot" || name == "tensor_buft_overrides");
        let test_columns = names.iter().enumerate().filter_map(|(index, name)| TestColumn::new(index, name)).collect();
        Ok(Some(Header { tool, names, has_border, speed_column, pattern_column, test_columns }))
    }

    pub fn width(&self) -> usize {
        self.names.len()
    }

    /// Where a markdown line has too many cells, drops log text outside its borders and rejoins an `-ot` pattern.
    pub fn line_up_markdown(&self, line: &str, mut cells: Vec<String>) -> Line {
        if self.has_border && !starts_with_bar(line) && cells.len() > self.width() {
            cells.remove(0);
        }
        let mut is_left_open = self.has_border && !ends_with_bar(line);
        if is_left_open && cells.len() > self.width() {
            cells.pop();
            is_left_open = false;
        }
        if let Some(first) = self.pattern_column.filter(|_| cells.len() > self.width()) {
            let pieces = first..=first + cells.len() - self.width();
            let pattern = cells[pieces.clone()].join("|");
            // llama-bench pads the bars between cells, and a pattern has no spaces.
            if !pattern.contains(" | ") {
                cells.splice(pieces, [pattern]);
            }
        }
        Line { cells, is_left_open }
    }

    /// Drops the empty cells that a spreadsheet adds at the end of a line.
    pub fn line_up_quoted(&self, line: &str, mut cells: Vec<String>) -> Line {
        while cells.len() > self.width() && cells.last().is_some_and(|cell| cell.trim().is_empty()) {
            cells.pop();
        }
        Line { cells, is_left_open: line.matches('"').count() % 2 == 1 }
    }

    /// The speed's cell, if there are as many cells as columns.
    pub fn speed_cell<'a>(&self, cells: &'a [String]) -> Option<&'a str> {
        (cells.len() == self.width()).then(|| cells[self.speed_column].trim())
    }

    /// Whether the last column is a speed or its deviation.
    pub fn ends_with_speed(&self) -> bool {
        self.speed_column + 1 == self.width() || self.names.last().is_some_and(|name| name == "stddev_ts")
    }

    /// Whether the cells say which test was run, where this table's rows say it.
    pub fn finds_test_in(&self, cells: &[String]) -> bool {
        let found = self.test_columns.iter().filter(|column| column.is_filled_in(cells)).count();
        // A full row with one bad value is still a row, and gets an error that names the value.
        let needed =
            if cells.len() == self.width() { self.test_columns.len().div_ceil(2) } else { self.test_columns.len() };
        found >= needed
    }

    /// Whether the cells have a speed in its column. A bare number counts only beside a test.
    pub fn finds_speed_in(&self, cells: &[String]) -> bool {
        self.speed_cell(cells).is_some_and(|cell| has_deviation(cell) || (is_count(cell) && self.finds_test_in(cells)))
    }

    /// Whether the cells are a large part of a llama-bench row, or its end, though not in their columns.
    pub fn finds_shifted_test_in(&self, cells: &[String]) -> bool {
        let is_large_part = 2 * cells.len() > self.width();
        cells.iter().any(|cell| is_test_name(cell))
            && (is_large_part || cells.last().is_some_and(|cell| has_deviation(cell)))
    }
}

impl TestColumn {
    fn new(index: usize, name: &str) -> Option<TestColumn> {
        let has_its_form = match name {
            field::TEST => is_test_name,
            field::OPERATION => is_operation,
            "n_prompt" | "n_gen" | "pp" | "tg" | "b" => is_count,
            _ => return None,
        };
        Some(TestColumn { index, has_its_form })
    }

    fn is_filled_in(&self, cells: &[String]) -> bool {
        cells.get(self.index).is_some_and(|cell| (self.has_its_form)(cell.trim()))
    }
}

pub fn has_deviation(cell: &str) -> bool {
    MeanAndDeviation::parse(cell.trim()).is_ok_and(|speed| speed.deviation.is_some())
}

fn starts_with_bar(line: &str) -> bool {
    line.trim_start().starts_with('|')
}

fn ends_with_bar(line: &str) -> bool {
    line.trim_end().ends_with('|')
}

/// Whether the last of `names` comes after the column that ends the tools' markdown tables.
fn follows_last_column(names: &[String]) -> bool {
    matches!(names, [.., before, _] if before == "t/s" || before == "s t/s")
}

fn is_test_name(cell: &str) -> bool {
    static NAME: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i-u)^[ *`]*(?:pp|tg) *[0-9][-+@ *`0-9dgpt]*$"));
    NAME.is_match(cell)
}

fn is_operation(cell: &str) -> bool {
    cell.starts_with(char::is_uppercase) && !cell.contains(|c: char| c.is_lowercase() || c == ' ')
}

fn is_count(cell: &str) -> bool {
    cell.starts_with(|c: char| c.is_ascii_digit()) && cell.chars().all(|c| c.is_ascii_digit() || ".,' ".contains(c))
}
