//! The ways to change one set of rows of one type.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::board::{Board, Duty};
use super::price;
use crate::domain::stats::mean;
use crate::domain::{RowSet, RowTable, Rows, Setting, TypeTuning, changed_widths};
use crate::levers::RowSpace;

pub struct SetOptions<'a> {
    pub rows: RowSpace<'a>,
    stock: Rows,
    /// The settings that each J may take, the best first.
    settings: BTreeMap<u32, Vec<Setting>>,
}

/// One thing in a set that can be chosen in several ways.
#[derive(Clone, Copy)]
pub enum Slot {
    /// The setting of one J, or its absence.
    Row(u32),
    /// The whole set: back to stock, cut off above some J, or filled from some J on.
    Whole,
}

impl<'a> SetOptions<'a> {
    pub fn new(board: &Board<'a>, set: RowSet) -> SetOptions<'a> {
        let rows = RowSpace::new(board.case().space, board.ty(), set);
        SetOptions { stock: rows.stock(), settings: usable_settings(&rows, board), rows }
    }

    fn is_own_table(&self) -> bool {
        self.rows.set.table != RowTable::Shared
    }

    /// The widest first, and last the whole.
    pub fn slots(&self) -> Vec<Slot> {
        let widths = self.settings.keys().merge(self.stock.keys()).dedup().copied().collect_vec();
        widths.into_iter().rev().map(Slot::Row).chain([Slot::Whole]).collect()
    }

    /// The other ways to set `slot`. Some may not be legal.
    pub fn options(&self, tuning: &TypeTuning, slot: Slot) -> Vec<TypeTuning> {
        let mut options = match slot {
            Slot::Row(j) => self.rows_at(tuning, j),
            Slot::Whole => [self.cuts(tuning), self.fillings(tuning)].concat(),
        };
        options.retain(|option| option != tuning);
        options
    }

    /// `tuning` with the best row for every J, if this is a table of our own.
    pub fn filled(&self, mut tuning: TypeTuning) -> TypeTuning {
        for (j, settings) in self.settings.iter().filter(|_| self.is_own_table()) {
            let mut choices = settings.iter().map(|setting| self.with_row(&tuning, *j, Some(*setting)));
            tuning = choices.find(|with_row| self.rows.is_legal(with_row)).unwrap_or(tuning.clone());
        }
        tuning
    }

    pub fn price(&self, tuning: &TypeTuning) -> f64 {
        let rows = self.current(tuning);
        let of_setting =
            |j: u32| rows.get(&j).map_or(0.0, |setting| price::OCCUPANCY_STEP * f64::from(setting.occupancy));
        changed_widths(&self.stock, rows).map(|j| price::ROW + of_setting(j)).sum()
    }

    pub fn current<'t>(&'t self, tuning: &'t TypeTuning) -> &'t Rows {
        tuning.rows.get(&self.rows.set).unwrap_or(&self.stock)
    }

    fn with_rows(&self, tuning: &TypeTuning, rows: Rows) -> TypeTuning {
        tuning.with_rows(self.rows.set, &self.stock, rows)
    }

    fn with_row(&self, tuning: &TypeTuning, j: u32, setting: Option<Setting>) -> TypeTuning {
        tuning.with_row(self.rows.set, &self.stock, j, setting)
    }

    /// A stock row that is too large for this device stays, since others may still use it.
    fn may_drop(&self, j: u32) -> bool {
        !self.stock.contains_key(&j) || self.rows.stock_setting(j).is_some()
    }

    fn rows_at(&self, tuning: &TypeTuning, j: u32) -> Vec<TypeTuning> {
        let settings = self.settings.get(&j).into_iter().flatten().copied().map(Some);
        let options = [self.stock.get(&j).copied()].into_iter().chain(self.may_drop(j).then_some(None)).chain(settings);
        options.unique().map(|setting| self.with_row(tuning, j, setting)).collect()
    }

    fn cuts(&self, tuning: &TypeTuning) -> Vec<TypeTuning> {
        let current = self.current(tuning);
        let widest = current.keys().copied().filter(|j| self.may_drop(*j)).max().unwrap_or(0);
        let up_to = |last: u32| {
            current.iter().filter(|(j, _)| **j <= last || !self.may_drop(**j)).map(|(j, row)| (*j, *row)).collect()
        };
        let cut = current.keys().filter(|j| (widest / 2..widest).contains(*j)).map(|last| up_to(*last));
        [self.stock.clone()].into_iter().chain(cut).map(|rows| self.with_rows(tuning, rows)).collect()
    }

    /// A table of our own with the best row for each J that it lacks, from some J on. One new row alone would also
    /// take the points that a still wider one suits.
    fn fillings(&self, tuning: &TypeTuning) -> Vec<TypeTuning> {
        let current = self.current(tuning);
        if !self.is_own_table() || current.is_empty() {
            return Vec::new();
        }
        let lacking = self.settings.iter().filter(|(j, _)| !current.contains_key(j));
        let best = lacking.filter_map(|(j, settings)| Some((*j, *settings.first()?))).collect_vec();
        let filled = |first: usize| current.clone().into_iter().chain(best[first..].iter().copied()).collect();
        (0..best.len()).map(|first| self.with_rows(tuning, filled(first))).collect()
    }

    /// Each change that must gain by itself, in words, and the tuning without it. A table of our own is one change.
    /// In the shared one, each new row is, and all dropped rows together are.
    pub fn changes(&self, tuning: &TypeTuning) -> Vec<(String, TypeTuning)> {
        let Some(rows) = tuning.rows.get(&self.rows.set) else { return Vec::new() };
        if self.is_own_table() {
            return vec![(self.describe(tuning, Slot::Whole), self.with_rows(tuning, Rows::new()))];
        }
        let new_rows = changed_widths(&self.stock, rows).filter(|j| rows.contains_key(j));
        let mut changes = new_rows
            .map(|j| (self.describe(tuning, Slot::Row(j)), self.with_row(tuning, j, self.stock.get(&j).copied())))
            .collect_vec();
        let none_dropped: Rows = self.stock.iter().chain(rows).map(|(j, setting)| (*j, *setting)).collect();
        if none_dropped != *rows {
            changes.push((self.describe(tuning, Slot::Whole), self.with_rows(tuning, none_dropped)));
        }
        changes
    }

    /// What `tuning` has in `slot`, in words.
    pub fn describe(&self, tuning: &TypeTuning, slot: Slot) -> String {
        let (rows, RowSet { table, fallback }) = (self.current(tuning), self.rows.set);
        if let Slot::Row(j) = slot
            && let Some(setting) = rows.get(&j)
        {
            let prefix = if table == RowTable::Moe { "MoE, " } else { "" };
            return format!("{prefix}{}", self.rows.kernel(j, *setting).describe());
        }
        format!("{table} rows{} at J = {}", if fallback { " (fallback)" } else { "" }, rows.keys().join(", "))
    }
}

/// The settings that have been timed on at least half as many points as any other of their J, the fastest first.
/// That leaves out the losers of a race, which ran on a few scouts alone.
fn usable_settings(rows: &RowSpace, board: &Board) -> BTreeMap<u32, Vec<Setting>> {
    struct Timed {
        setting: Setting,
        points: usize,
        gain: f64,
    }
    let is_sound = |kernel| board.judges.iter().all(|judge| judge.case.objection(kernel).is_none());
    let mut by_j: BTreeMap<u32, Vec<Timed>> = BTreeMap::new();
    for &kernel in board.case().evidence.built.keys().filter(|kernel| rows.may_hold(**kernel) && is_sound(**kernel)) {
        let Some(row) = kernel.row() else { continue };
        let reached = board
            .entries
            .iter()
            .filter(|entry| entry.duty == Duty::Fit && entry.point.shape.fallback() == row.fallback);
        let gains = reached.filter_map(|entry| entry.outlook(entry.as_candidate(kernel)).gain()).collect_vec();
        if !gains.is_empty() {
            by_j.entry(row.j).or_default().push(Timed { setting: row.setting, points: gains.len(), gain: mean(gains) });
        }
    }
    let ranked = by_j.into_iter().map(|(j, mut timed)| {
        let is_stock = |one: &Timed| {
            rows.stock_setting(j).is_some_and(|stock| rows.kernel(j, stock) == rows.kernel(j, one.setting))
        };
        let most = timed.iter().filter(|one| !is_stock(one)).map(|one| one.points).max().unwrap_or(0);
        timed.retain(|one| 2 * one.points >= most || is_stock(one));
        timed.sort_by(|a, b| b.gain.total_cmp(&a.gain));
        (j, timed.into_iter().map(|one| one.setting).collect())
    });
    ranked.collect()
}
