//! The outputs that a new decision replaces: what changes, and a copy of them where anything would be lost.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;

use super::{Conclusion, Outputs, PatchSet, csv, read};
use crate::domain::Patch;
use crate::journal::{Run, file};
use crate::{files, note};

/// A point counts as slower if it keeps less than this share of its speed.
const SLOWER_BELOW: f64 = 0.95;

/// The run that a folder held when its outputs were written.
pub struct Earlier {
    /// Its header, and what `verify` and `cost` have measured.
    measured: Run,
    compressed_journal: Vec<u8>,
    /// Whether `emit` could write the folder's patches again.
    is_decided_again: bool,
}

/// What tells one row of `results.csv` from another.
#[derive(Deserialize, PartialEq, Eq, Hash)]
struct PointColumns {
    op: String,
    #[serde(rename = "type")]
    ty: String,
    m: u32,
    k: u32,
    n: u32,
    experts: u32,
    used: u32,
    routing: String,
    b: String,
}

#[derive(Deserialize)]
struct SpeedupColumn {
    speedup: f64,
}

impl Earlier {
    pub fn new(run: &Run, is_decided_again: bool) -> Result<Earlier> {
        let mut measured = Run::new(run.header.clone());
        (measured.verifications, measured.costs) = (run.verifications.clone(), run.costs.clone());
        Ok(Earlier { measured, compressed_journal: run.compressed()?, is_decided_again })
    }

    /// `patches` are the folder's, and `outputs` are about to replace them.
    pub(super) fn give_way(self, patches: &BTreeMap<Patch, String>, now: &Conclusion, outputs: &Outputs) -> Result<()> {
        let dropped = dropped_measurements(PatchSet::new(&self.measured, patches), now.patch_set());
        let mut lines = changed_patches(patches, &now.patches);
        lines.extend(slower_points(outputs));
        lines.extend(dropped.iter().map(|what| format!("{what} is of the earlier patches, and leaves the report")));
        note(&format!("The patches in {} change:\n  {}", outputs.folder.display(), lines.join("\n  ")));
        if !self.is_decided_again || !dropped.is_empty() {
            let copy = self.copy_aside(outputs)?;
            note(&format!("The earlier outputs are kept in {}, which `apply` and `verify` take.", copy.display()));
        }
        Ok(())
    }

    /// Makes a run folder of its own, `earlier-N`, within the folder.
    fn copy_aside(&self, Outputs { folder, found, .. }: &Outputs) -> Result<PathBuf> {
        let mut places = (1..).map(|number: u32| folder.join(format!("earlier-{number}")));
        let copy = places.find(|place| place.symlink_metadata().is_err()).context("no name is free")?;
        let fill = || -> Result<()> {
            std::fs::create_dir(&copy)?;
            files::write_atomically(&copy.join(file::COMPRESSED_NAME), self.compressed_journal.as_slice())?;
            found
                .ours
                .iter()
                .try_for_each(|name| files::write_atomically(&copy.join(name), File::open(folder.join(name))?))
        };
        fill().with_context(|| format!("cannot keep the earlier outputs in {}", copy.display()))?;
        Ok(copy)
    }
}

fn changed_patches(before: &BTreeMap<Patch, String>, now: &BTreeMap<Patch, String>) -> Vec<String> {
    let what_happens = |patch: &Patch| match (before.get(patch), now.get(patch)) {
        (None, _) => Some("new"),
        (_, None) => Some("removed"),
        (before, now) if before != now => Some("rewritten"),
        _ => None,
    };
    let all = before.keys().merge(now.keys()).dedup();
    let by_kind = all.filter_map(|patch| Some((what_happens(patch)?, patch.file_name()))).into_group_map();
    by_kind.into_iter().sorted().map(|(kind, names)| format!("{kind}: {}", names.join(", "))).collect()
}

/// What the earlier report had from `verify` and `cost`, and the new one has not.
fn dropped_measurements(before: PatchSet, now: PatchSet) -> Vec<String> {
    let (verified, costs) = (now.verified(), now.costs());
    let models = before.verified().into_iter().filter(|one| !verified.contains(one)).map(|one| &one.model).unique();
    let patches = before.costs().into_iter().filter(|one| !costs.contains(one)).map(|one| one.patch.file_name());
    let lists =
        [("the verification of", models.format(", ").to_string()), ("the cost of", patches.format(", ").to_string())];
    lists.into_iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what} {names}")).collect()
}

/// Holds the new `results.csv` against the folder's. `None` if that has none of the same points.
fn slower_points(Outputs { folder, files, .. }: &Outputs) -> Option<String> {
    let name = csv::file_name("results", 0);
    let before = speedups(&read(&folder.join(&name)).ok()?)?;
    let now = speedups(&files.iter().find(|(other, _)| *other == name)?.1)?;
    let ratios = before.iter().filter_map(|(point, before)| Some(now.get(point)? / before)).collect_vec();
    let worst = ratios.iter().copied().reduce(f64::min)?;
    Some(format!(
        "{} of {} points lose over {:.0}% against the earlier patches; the worst runs at {worst:.2}x",
        ratios.iter().filter(|ratio| **ratio < SLOWER_BELOW).count(),
        ratios.len(),
        100.0 * (1.0 - SLOWER_BELOW)
    ))
}

fn speedups(results: &str) -> Option<HashMap<PointColumns, f64>> {
    let mut reader = ::csv::Reader::from_reader(results.as_bytes());
    let titles = reader.headers().ok()?.clone();
    let of_row = |row: ::csv::StringRecord| {
        let SpeedupColumn { speedup } = row.deserialize(Some(&titles)).ok()?;
        Some((row.deserialize(Some(&titles)).ok()?, speedup))
    };
    reader.into_records().map(|row| of_row(row.ok()?)).collect()
}
