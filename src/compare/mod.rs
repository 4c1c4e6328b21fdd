//! Compares two outputs of llama-bench or test-backend-ops.

mod measurement;
pub mod render;
mod tables;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use crate::domain::stats::{Estimate, Verdict, mean, t95};

pub use measurement::{Measurement, Tool, parse};

/// A full test-backend-ops run prints under a megabyte.
const MAX_BYTES: u64 = 64 << 20;

/// One side of a row. Higher is faster.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub mean: f64,
    /// The standard deviation and the number of samples, if there are several.
    pub spread: Option<(f64, usize)>,
}

pub struct Pair {
    pub key: Vec<String>,
    pub base: f64,
    pub new: f64,
    /// `None` if a side has one sample and no deviation.
    pub interval: Option<Estimate>,
}

pub struct Comparison {
    pub tool: Tool,
    /// The fields that tell the rows apart.
    pub columns: Vec<String>,
    pub pairs: Vec<Pair>,
    pub only_base: Vec<Vec<String>>,
    pub only_new: Vec<Vec<String>>,
}

impl Pair {
    pub fn speedup(&self) -> f64 {
        self.new / self.base
    }

    pub fn verdict(&self) -> Verdict {
        self.interval.map_or(Verdict::Unclear, Verdict::of)
    }
}

impl Comparison {
    pub fn geometric_mean(&self) -> f64 {
        mean(self.pairs.iter().map(|pair| pair.speedup().ln())).exp()
    }

    pub fn worst(&self) -> Option<&Pair> {
        self.pairs.iter().min_by(|a, b| a.speedup().total_cmp(&b.speedup()))
    }
}

/// `repetitions` stands for the number of samples where a format gives only their deviation.
pub fn read(path: &Path, repetitions: usize) -> Result<Vec<Measurement>> {
    let read = || {
        ensure!(path.metadata()?.len() <= MAX_BYTES, "it is larger than {MAX_BYTES} bytes");
        parse(&std::fs::read_to_string(path).context("it must be UTF-8 text")?, repetitions)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn compare(base: &[Measurement], new: &[Measurement]) -> Result<Comparison> {
    let Ok(tool) = base.iter().chain(new).map(|row| row.tool).all_equal_value() else {
        bail!("the files mix llama-bench and test-backend-ops results; compare each tool's output with its like");
    };
    // A setting that is fixed on each side is what is being compared, or does not matter.
    let varies = |side: &[Measurement], name: &str| !side.iter().map(|row| row.fields.get(name)).all_equal();
    let has = |side: &[Measurement], name: &str| side.iter().any(|row| row.fields.contains_key(name));
    let names = base.iter().chain(new).flat_map(|row| row.fields.keys()).unique();
    let mut columns = Vec::new();
    for name in
        names.filter(|name| tool.always_shown().contains(&name.as_str()) || varies(base, name) || varies(new, name))
    {
        if has(base, name) && has(new, name) {
            columns.push(name.clone());
        } else {
            ensure!(
                !varies(base, name) && !varies(new, name),
                "{name} varies in one file and is missing from the other; run both with the same settings"
            );
        }
    }
    columns.sort_by_key(|name| (measurement::column_order(name), name.clone()));

    let (base, mut new) = (pooled(base, &columns), pooled(new, &columns));
    let mut comparison = Comparison { tool, columns, pairs: Vec::new(), only_base: Vec::new(), only_new: Vec::new() };
    for (key, (_, base)) in base.into_iter().sorted_by_key(|(_, (first, _))| *first) {
        match new.remove(&key) {
            Some((_, new)) => {
                comparison.pairs.push(Pair { key, base: base.mean, new: new.mean, interval: interval(base, new) })
            }
            None => comparison.only_base.push(key),
        }
    }
    comparison.only_new = new.into_keys().collect();
    ensure!(
        !comparison.pairs.is_empty(),
        "the files have no row in common; run both with the same models and settings"
    );
    Ok(comparison)
}

/// Each key's first row number and speed. Repeated runs count as one sample each.
fn pooled(rows: &[Measurement], columns: &[String]) -> BTreeMap<Vec<String>, (usize, Speed)> {
    let key =
        |row: &Measurement| columns.iter().map(|name| row.fields.get(name).cloned().unwrap_or_default()).collect_vec();
    let pool = |runs: Vec<(usize, &Measurement)>| {
        let centre = mean(runs.iter().map(|(_, row)| row.speed.mean));
        let squares: f64 = runs.iter().map(|(_, row)| (row.speed.mean - centre).powi(2)).sum();
        let between = (runs.len() > 1).then(|| ((squares / (runs.len() - 1) as f64).sqrt(), runs.len()));
        (runs[0].0, Speed { mean: centre, spread: between.or(runs[0].1.speed.spread) })
    };
    rows.iter()
        .enumerate()
        .into_group_map_by(|(_, row)| key(row))
        .into_iter()
        .map(|(key, runs)| (key, pool(runs)))
        .collect()
}

/// Welch's 95% interval of the log of the ratio.
fn interval(base: Speed, new: Speed) -> Option<Estimate> {
    let variance = |speed: Speed| {
        speed.spread.map(|(deviation, count)| ((deviation / speed.mean).powi(2) / count as f64, count as f64))
    };
    let ((a, a_count), (b, b_count)) = (variance(base)?, variance(new)?);
    let freedom = (a + b).powi(2) / (a * a / (a_count - 1.0) + b * b / (b_count - 1.0));
    let (gain, half) = ((new.mean / base.mean).ln(), t95(freedom) * (a + b).sqrt());
    Some(Estimate { gain, low: gain - half, high: gain + half, samples: a_count.min(b_count) as usize })
}
