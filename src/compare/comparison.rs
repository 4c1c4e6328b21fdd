//! Pairs the rows of two files.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::field::BUILD;
use super::key;
use super::results::{Benchmark, Results};
use super::speed::{self, Speed};
use super::tool::Tool;
use crate::domain::stats::{Estimate, Verdict, mean};

/// A row's values of its section's `columns`.
pub type Key<'a> = Vec<&'a str>;

/// At least one of its sections has a pair.
pub struct Comparison<'a> {
    pub sections: Vec<Section<'a>>,
}

/// The rows of one tool.
pub struct Section<'a> {
    pub tool: Tool,
    /// The fields that tell the rows apart.
    pub columns: Vec<&'a str>,
    pub pairs: Vec<Pair<'a>>,
    pub only_base: Vec<Key<'a>>,
    pub only_new: Vec<Key<'a>>,
}

/// A row that both files have.
pub struct Pair<'a> {
    pub key: Key<'a>,
    pub base: f64,
    pub new: f64,
    /// `None` if a side has one sample and no deviation.
    pub interval: Option<Estimate>,
    /// The interval rests on a number of repetitions that a file does not state.
    pub uses_repetitions: bool,
    /// A file has the row more than once, and its speed is the mean.
    pub is_repeated: bool,
}

/// The rows of one file that have the same key.
struct Runs {
    first_row: usize,
    /// The first of them that names its commit.
    row_with_build: Option<usize>,
    speeds: Vec<Speed>,
}

/// `repetitions` stands for the number of samples where a format gives only their deviation.
pub fn compare<'a>(base: &'a Benchmark, new: &'a Benchmark, repetitions: u32) -> Result<Comparison<'a>> {
    let tools = base.tools().merge(new.tools()).dedup();
    let sections: Vec<Section> =
        tools.map(|tool| Section::new(tool, base.of(tool), new.of(tool), repetitions)).try_collect()?;
    if sections.iter().all(|section| section.pairs.is_empty()) {
        bail!(why_nothing_matches(&sections));
    }
    Ok(Comparison { sections })
}

fn why_nothing_matches(sections: &[Section]) -> String {
    for section in sections {
        if let (Some(base), Some(new)) = (section.only_base.first(), section.only_new.first()) {
            return format!(
                "the files have no row in common: one has `{:.200}` and the other `{:.200}`; run both with the same models and settings",
                describe(base),
                describe(new)
            );
        }
    }
    let tools = sections.iter().map(|section| section.tool).join(" and ");
    format!("the files mix {tools} results; compare each tool's output with its like")
}

/// A key as it stands in a sentence.
pub fn describe(key: &[&str]) -> String {
    key.iter().filter(|value| !value.is_empty()).join(", ")
}

impl<'a> Comparison<'a> {
    pub fn pairs(&self) -> impl Iterator<Item = &Pair<'a>> {
        self.sections.iter().flat_map(|section| &section.pairs)
    }
}

impl<'a> Section<'a> {
    fn new(tool: Tool, base: &'a Results, new: &'a Results, repetitions: u32) -> Result<Self> {
        let columns = key::fields(tool, base, new)?;
        let base_rows = in_file_order(group_by_key(base, &columns)?);
        let mut unpaired = group_by_key(new, &columns)?;
        let mut pairs = Vec::new();
        let mut only_base = Vec::new();
        for (key, base_runs) in base_rows {
            match unpaired.remove(&key) {
                Some(new_runs) => pairs.push(Pair::new(key, &base_runs, &new_runs, repetitions)),
                None => only_base.push(key),
            }
        }
        let only_new = in_file_order(unpaired).map(|(key, _)| key).collect();
        Ok(Section { tool, columns, pairs, only_base, only_new })
    }
}

/// Fails rather than average two rows of different builds, or that differ in a field which the other file lacks.
fn group_by_key<'a>(results: &'a Results, columns: &[&str]) -> Result<HashMap<Key<'a>, Runs>> {
    let mut groups = HashMap::new();
    for row in results.rows() {
        let runs = groups.entry(results.values(columns, row)).or_insert_with(|| Runs {
            first_row: row,
            row_with_build: None,
            speeds: Vec::with_capacity(1),
        });
        if let Some(name) = results.difference(runs.first_row, row) {
            bail!(key::varies_on_one_side(name));
        }
        if let Some(build) = results.build(row) {
            let first = results.build(*runs.row_with_build.get_or_insert(row)).unwrap_or(build);
            // git abbreviates a commit to more or fewer digits.
            ensure!(
                first.starts_with(build) || build.starts_with(first),
                "one file has `{:.200}` from two builds, whose {BUILD} is {first:.40} and {build:.40}; give each build a file of its own",
                describe(&results.values(columns, row))
            );
        }
        runs.speeds.push(results.speeds[row]);
    }
    Ok(groups)
}

fn in_file_order(groups: HashMap<Key<'_>, Runs>) -> impl Iterator<Item = (Key<'_>, Runs)> {
    groups.into_iter().sorted_unstable_by_key(|(_, runs)| runs.first_row)
}

impl<'a> Pair<'a> {
    fn new(key: Key<'a>, base_runs: &Runs, new_runs: &Runs, repetitions: u32) -> Self {
        let base = Speed::of_runs(&base_runs.speeds);
        let new = Speed::of_runs(&new_runs.speeds);
        let interval = speed::interval(base, new, repetitions);
        Pair {
            key,
            base: base.mean,
            new: new.mean,
            interval,
            uses_repetitions: interval.is_some() && (base.needs_repetitions() || new.needs_repetitions()),
            is_repeated: base_runs.speeds.len() > 1 || new_runs.speeds.len() > 1,
        }
    }

    pub fn speedup(&self) -> f64 {
        self.new / self.base
    }

    /// The lower end of the speedup's interval.
    pub fn low(&self) -> Option<f64> {
        self.interval.map(|interval| interval.low.exp())
    }

    /// The upper end of the speedup's interval.
    pub fn high(&self) -> Option<f64> {
        self.interval.map(|interval| interval.high.exp())
    }

    pub fn verdict(&self) -> Verdict {
        self.interval.map_or(Verdict::Unclear, Verdict::of)
    }
}

pub fn geometric_mean<'a>(pairs: impl IntoIterator<Item = &'a Pair<'a>>) -> f64 {
    mean(pairs.into_iter().map(|pair| pair.speedup().ln())).exp()
}

pub fn worst<'a>(pairs: impl IntoIterator<Item = &'a Pair<'a>>) -> Option<&'a Pair<'a>> {
    pairs.into_iter().min_by(|a, b| a.speedup().total_cmp(&b.speedup()))
}
