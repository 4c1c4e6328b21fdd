//! The measurements of one file. They are kept by column, which takes no more memory than the file did.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::field;
use super::measurement::{self, Measurement, Record};
use super::speed::Speed;
use super::tool::Tool;

// Rows may each bring fields of their own, so a file's size alone does not bound the table that they make.
const MAX_ROWS: usize = 1_000_000;
const MAX_FIELDS: usize = 256;
const MAX_CELLS: usize = 16_000_000;
const MAX_NAME_BYTES: usize = 100;

/// Markdown rounds a speed to two decimals.
const ROUNDING: f64 = 0.0051;

/// Everything that a file holds.
#[derive(Default)]
pub struct Benchmark {
    by_tool: BTreeMap<Tool, Results>,
}

/// One tool's rows, in the order of the file.
#[derive(Default)]
pub struct Results {
    columns: BTreeMap<String, Column>,
    pub speeds: Vec<Speed>,
    /// The commit of each row, as far as any is known. It is no setting, since two files are meant to differ in it.
    builds: Column,
}

/// One field's value in every row. A row that lacks the field has an empty value.
#[derive(Default)]
pub struct Column {
    /// The values, one after another.
    text: String,
    /// Where each row's value ends in `text`.
    ends: Vec<u32>,
}

static NO_RESULTS: Results =
    Results { columns: BTreeMap::new(), speeds: Vec::new(), builds: Column { text: String::new(), ends: Vec::new() } };

impl Benchmark {
    /// Adds what a record measured. One that no known tool prints is passed over.
    pub(super) fn add(&mut self, record: &Record) -> Result<()> {
        if let Some(tool) = Tool::that_prints(|name| record.contains_key(name)) {
            for measurement in measurement::measurements(tool, record)? {
                self.by_tool.entry(tool).or_default().push(&measurement)?;
            }
        }
        Ok(())
    }

    /// Adds the rows that the same file holds in another format, unless they are the rows that we have already.
    /// `llama-bench -o md -oe jsonl 2>&1` prints each row twice.
    pub(super) fn add_format(&mut self, other: Benchmark) -> Result<()> {
        for (tool, more) in other.by_tool {
            let results = self.by_tool.entry(tool).or_default();
            if results.speeds.is_empty() {
                *results = more;
            } else if !results.has_the_speeds_of(&more) {
                more.measurements().try_for_each(|measurement| results.push(&measurement))?;
            }
        }
        Ok(())
    }

    /// llama-bench's markdown names its commit once, below the rows that it has run.
    pub(super) fn name_build_of_latest_rows(&mut self, commit: &str) {
        if let Some(results) = self.by_tool.get_mut(&Tool::LlamaBench) {
            results.builds.fill(results.speeds.len(), commit);
        }
    }

    /// Where a tool names no model, a test that appears twice may be two models, and must stay two rows.
    pub(super) fn number_batched_runs(&mut self) {
        for (_, results) in self.by_tool.iter_mut().filter(|(tool, _)| tool.names_no_model()) {
            let runs = results.occurrences();
            results.columns.insert(field::RUN.to_owned(), runs);
        }
    }

    pub(super) fn tools(&self) -> impl Iterator<Item = Tool> {
        self.by_tool.keys().copied()
    }

    pub(super) fn of(&self, tool: Tool) -> &Results {
        self.by_tool.get(&tool).unwrap_or(&NO_RESULTS)
    }
}

impl Results {
    pub fn rows(&self) -> std::ops::Range<usize> {
        0..self.speeds.len()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.keys().map(String::as_str)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.get(name).or_else(|| self.columns.get(field::synonym(name)?))
    }

    /// A row's value of a field; empty if it has none.
    pub fn value(&self, name: &str, row: usize) -> &str {
        self.column(name).map_or("", |column| column.get(row))
    }

    pub fn values(&self, names: &[&str], row: usize) -> Vec<&str> {
        names.iter().map(|name| self.value(name, row)).collect()
    }

    /// `None` if the file does not say.
    pub fn build(&self, row: usize) -> Option<&str> {
        (row < self.builds.ends.len()).then(|| self.builds.get(row)).filter(|commit| !commit.is_empty())
    }

    /// A field in which two rows differ, if there is one.
    pub fn difference(&self, row: usize, other_row: usize) -> Option<&str> {
        let differing = self.columns.iter().find(|(_, column)| column.get(row) != column.get(other_row));
        differing.map(|(name, _)| name.as_str())
    }

    fn push(&mut self, measurement: &Measurement) -> Result<()> {
        for name in measurement.fields.keys() {
            if !self.columns.contains_key(*name) {
                self.add_column(name)?;
            }
        }
        let rows = self.speeds.len() + 1;
        ensure!(
            rows <= MAX_ROWS && rows * self.columns.len() <= MAX_CELLS,
            "there are more than {MAX_ROWS} rows or {MAX_CELLS} cells; compare the file in parts"
        );
        for (name, column) in &mut self.columns {
            column.push(measurement.fields.get(name.as_str()).map_or("", |value| value));
        }
        if !measurement.build.is_empty() {
            self.builds.fill(self.speeds.len(), "");
            self.builds.push(measurement.build);
        }
        self.speeds.push(measurement.speed);
        Ok(())
    }

    fn add_column(&mut self, name: &str) -> Result<()> {
        ensure!(self.columns.len() < MAX_FIELDS, "there are more than {MAX_FIELDS} fields; keep only the tool's own");
        ensure!(name.len() <= MAX_NAME_BYTES, "a field's name is over {MAX_NAME_BYTES} bytes; shorten `{name:.40}`");
        self.columns.insert(name.to_owned(), Column { text: String::new(), ends: vec![0; self.speeds.len()] });
        Ok(())
    }

    fn measurements(&self) -> impl Iterator<Item = Measurement<'_>> {
        self.rows().map(|row| Measurement {
            fields: self.names().map(|name| (name, self.value(name, row).into())).collect(),
            speed: self.speeds[row],
            build: self.build(row).unwrap_or_default(),
        })
    }

    fn has_the_speeds_of(&self, other: &Results) -> bool {
        self.speeds.len() == other.speeds.len()
            && self.speeds.iter().zip(&other.speeds).all(|(ours, theirs)| (ours.mean - theirs.mean).abs() < ROUNDING)
    }

    /// For each row, how many rows up to it have the same value in every field.
    fn occurrences(&self) -> Column {
        let names = self.names().collect_vec();
        let mut counts = HashMap::new();
        let mut occurrences = Column::default();
        for row in self.rows() {
            let count = counts.entry(self.values(&names, row)).or_insert(0u32);
            *count += 1;
            occurrences.push(&count.to_string());
        }
        occurrences
    }
}

impl Column {
    pub fn values(&self) -> impl Iterator<Item = &str> {
        (0..self.ends.len()).map(|row| self.get(row))
    }

    fn get(&self, row: usize) -> &str {
        let start = if row == 0 { 0 } else { self.ends[row - 1] };
        &self.text[start as usize..self.ends[row] as usize]
    }

    /// Gives `value` to each of the first `rows` that has none yet.
    fn fill(&mut self, rows: usize, value: &str) {
        (self.ends.len()..rows).for_each(|_| self.push(value));
    }

    fn push(&mut self, value: &str) {
        self.text.push_str(value);
        self.ends.push(self.text.len() as u32);
    }
}
