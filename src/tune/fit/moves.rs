//! The small changes by which a fit goes from one tuning to the next, and what each line of a patch costs.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::score::{Duty, Scoreboard};
use crate::domain::{
    Choice, Comparison, Quantity, RowSet, RowTable, Rows, Rule, Setting, TypeTuning, Value, changed_widths,
};
use crate::levers::{Bound, Part, RowSpace, RuleForm};
use crate::tune::judge::{Judge, Outlook};

// Each is the share of a part's time that a rule, a condition or a row must save to be worth a maintainer's reading.
const RULE_PRICE: f64 = 0.003;
const CONDITION_PRICE: f64 = 0.003;
/// A row of our own tables is also one more kernel in every build for this GPU.
const OWN_ROW_PRICE: f64 = 0.002;
/// A changed row of the shared table is held to `--min-gain` on its own points instead.
const SHARED_ROW_PRICE: f64 = 0.0001;
/// Of two thresholds that gain the same, this makes the more cautious win.
const STEP_PRICE: f64 = 1e-7;
/// Beside those that are required.
const MOST_CONDITIONS: usize = 3;

/// One thing in a tuning that can be set in several ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slot {
    /// The value of a rule, or its absence.
    Value(Choice),
    Bound(Choice, Quantity, Comparison),
    /// The setting of one J, or its absence.
    Row(RowSet, u32),
    /// A whole set: back to stock, cut off above some J, or filled from some J on.
    Set(RowSet),
}

struct Limit {
    bound: Bound,
    /// Those of the bound's values that may be used.
    values: Vec<u32>,
}

struct RuleMoves<'a> {
    form: &'a RuleForm,
    limits: Vec<Limit>,
}

struct SetMoves<'a> {
    rows: RowSpace<'a>,
    stock: Rows,
    /// The settings that each J may take, the best first.
    settings: BTreeMap<u32, Vec<Setting>>,
}

pub struct Moves<'a> {
    rules: Vec<RuleMoves<'a>>,
    sets: Vec<SetMoves<'a>>,
    /// A table of our own brings new files, and must gain as much as any change must.
    own_table_price: f64,
    /// What another run has decided, if only that is tried.
    carried: Option<TypeTuning>,
}

impl<'a> Moves<'a> {
    pub fn new(judges: &'a [Judge<'a>], part: &'a Part, base: &TypeTuning, board: &Scoreboard) -> Moves<'a> {
        let case = judges[0].case;
        let rules = part.rules.iter().map(|form| {
            let limit = |bound: &Bound| Limit { bound: *bound, values: usable_values(form, bound, base, board) };
            RuleMoves { form, limits: form.bounds.iter().map(limit).collect() }
        });
        let sets = part.rows.into_iter().flat_map(RowTable::sets).map(|set| {
            let rows = RowSpace::new(case.space, case.problem.ty, set);
            SetMoves { stock: rows.stock(), settings: usable_settings(&rows, judges, board), rows }
        });
        Moves {
            rules: rules.collect(),
            sets: sets.collect(),
            own_table_price: judges[0].min_gain(),
            carried: case.carried(part, base),
        }
    }

    pub fn rule_slots(&self) -> Vec<Slot> {
        let mut slots = Vec::new();
        for RuleMoves { form, limits } in &self.rules {
            slots.extend(
                limits.iter().map(|limit| Slot::Bound(form.choice, limit.bound.quantity, limit.bound.comparison)),
            );
            slots.push(Slot::Value(form.choice));
        }
        slots
    }

    pub fn row_slots(&self) -> Vec<Slot> {
        let mut slots = Vec::new();
        for SetMoves { rows, stock, settings } in &self.sets {
            let widths: BTreeSet<u32> = settings.keys().chain(stock.keys()).copied().collect();
            slots.extend(widths.into_iter().rev().map(|j| Slot::Row(rows.set, j)));
            slots.push(Slot::Set(rows.set));
        }
        slots
    }

    /// The tunings that a fit starts from: `base` with each combination of values, and with and without own rows.
    pub fn starts(&self, base: &TypeTuning) -> Vec<TypeTuning> {
        let mut starts = vec![base.clone()];
        for rule in &self.rules {
            let with_each_value = starts
                .iter()
                .cartesian_product(&rule.form.values)
                .filter_map(|(start, value)| Some(with_rule(start, rule.form.choice, Some(rule.widest(*value)?))));
            starts.extend(with_each_value.collect_vec());
        }
        let with_rows = starts.iter().skip(1).map(|start| self.with_best_rows(start)).collect_vec();
        starts.into_iter().chain(with_rows).dedup().collect()
    }

    /// `tuning` with a row for every J in each table of our own.
    pub fn with_best_rows(&self, tuning: &TypeTuning) -> TypeTuning {
        let mut tuning = tuning.clone();
        for set in self.sets.iter().filter(|set| set.rows.set.table != RowTable::Shared) {
            for (j, settings) in &set.settings {
                let mut choices = settings.iter().map(|setting| set.with_row(&tuning, *j, Some(*setting)));
                tuning = choices.find(|with_row| set.rows.is_legal(with_row)).unwrap_or(tuning.clone());
            }
        }
        tuning
    }

    /// The other ways to set `slot`. Some may not be legal.
    pub fn options(&self, tuning: &TypeTuning, slot: Slot) -> Vec<TypeTuning> {
        let mut options = match slot {
            Slot::Value(choice) => self.rule(choice).values(tuning),
            Slot::Bound(choice, quantity, comparison) => self.rule(choice).bounds(tuning, quantity, comparison),
            Slot::Row(set, j) => self.set(set).rows_at(tuning, j),
            Slot::Set(set) => [self.set(set).cuts(tuning), self.set(set).fillings(tuning)].concat(),
        };
        options.retain(|option| option != tuning);
        options
    }

    pub fn is_legal(&self, tuning: &TypeTuning) -> bool {
        self.sets.iter().all(|set| set.rows.is_legal(tuning)) && !self.widens_carried(tuning)
    }

    /// A carried rule is timed only where it holds, so nothing would show a loss beyond that.
    pub fn widens_carried(&self, tuning: &TypeTuning) -> bool {
        let Some(carried) = &self.carried else { return false };
        let mut own = self.rules.iter().filter_map(|rule| tuning.rules.get_key_value(&rule.form.choice));
        own.any(|(choice, rule)| !carried.rules.get(choice).is_some_and(|widest| rule.lies_within(widest)))
    }

    pub fn price(&self, tuning: &TypeTuning) -> f64 {
        let rules: f64 = self.rules.iter().map(|rule| rule.price(tuning)).sum();
        let (mut rows, mut has_own_table) = (0.0, false);
        for set in &self.sets {
            let Some(tuned) = tuning.rows.get(&set.rows.set) else { continue };
            let is_own = set.rows.set.table != RowTable::Shared;
            rows += changed_widths(&set.stock, tuned).count() as f64
                * if is_own { OWN_ROW_PRICE } else { SHARED_ROW_PRICE };
            has_own_table |= is_own;
        }
        rules + rows + if has_own_table { self.own_table_price } else { 0.0 }
    }

    /// Each change that must gain by itself, in words, and the tuning without it.
    pub fn changes(&self, tuning: &TypeTuning) -> Vec<(String, TypeTuning)> {
        let mut changes = Vec::new();
        for choice in self.rules.iter().rev().map(|rule| rule.form.choice) {
            changes
                .extend(tuning.rules.get(&choice).map(|rule| (choice.describe(rule), with_rule(tuning, choice, None))));
        }
        changes.into_iter().chain(self.sets.iter().flat_map(|set| set.changes(tuning))).collect()
    }

    /// What `tuning` has in `slot`, in words.
    pub fn describe(&self, tuning: &TypeTuning, slot: Slot) -> Option<String> {
        match slot {
            Slot::Value(choice) | Slot::Bound(choice, ..) => Some(choice.describe(tuning.rules.get(&choice)?)),
            Slot::Row(set, j) => Some(self.set(set).describe_row(tuning, j)),
            Slot::Set(set) => Some(self.set(set).describe_widths(tuning)),
        }
    }

    fn rule(&self, choice: Choice) -> &RuleMoves<'a> {
        self.rules.iter().find(|rule| rule.form.choice == choice).expect("slots are made from these rules")
    }

    fn set(&self, set: RowSet) -> &SetMoves<'a> {
        self.sets.iter().find(|own| own.rows.set == set).expect("slots are made from these sets")
    }
}

pub fn with_rule(tuning: &TypeTuning, choice: Choice, rule: Option<Rule>) -> TypeTuning {
    let mut tuning = tuning.clone();
    tuning.rules.remove(&choice);
    tuning.rules.extend(rule.map(|rule| (choice, rule)));
    tuning
}

impl RuleMoves<'_> {
    /// `None` if a threshold has no value that may be used.
    fn widest(&self, value: Value) -> Option<Rule> {
        let mut required = self.limits.iter().filter(|limit| limit.bound.is_required);
        required.try_fold(Rule::always(value), |rule, Limit { bound, values }| {
            Some(rule.with_bound(bound.quantity, bound.comparison, Some(*values.last()?)))
        })
    }

    fn values(&self, tuning: &TypeTuning) -> Vec<TypeTuning> {
        let present = tuning.rules.get(&self.form.choice);
        let with_value =
            |value: &Value| present.map(|rule| Rule { value: *value, ..rule.clone() }).or(self.widest(*value));
        let rules = [None].into_iter().chain(self.form.values.iter().map(with_value));
        rules.map(|rule| with_rule(tuning, self.form.choice, rule)).collect()
    }

    fn bounds(&self, tuning: &TypeTuning, quantity: Quantity, comparison: Comparison) -> Vec<TypeTuning> {
        let limit =
            self.limits.iter().find(|limit| (limit.bound.quantity, limit.bound.comparison) == (quantity, comparison));
        let (Some(rule), Some(limit)) = (tuning.rules.get(&self.form.choice), limit) else { return Vec::new() };
        let bounds = limit.values.iter().copied().map(Some).chain((!limit.bound.is_required).then_some(None));
        bounds
            .map(|bound| rule.clone().with_bound(quantity, comparison, bound))
            .filter(|rule| self.conditions(rule) <= MOST_CONDITIONS && !rule.names_one_value(quantity))
            .map(|rule| with_rule(tuning, self.form.choice, Some(rule)))
            .collect()
    }

    fn conditions(&self, rule: &Rule) -> usize {
        rule.when.len() - self.limits.iter().filter(|limit| limit.bound.is_required).count()
    }

    fn price(&self, tuning: &TypeTuning) -> f64 {
        let Some(rule) = tuning.rules.get(&self.form.choice) else { return 0.0 };
        let steps = self.limits.iter().filter_map(|Limit { bound, values }| {
            values.iter().position(|value| Some(*value) == rule.bound(bound.quantity, bound.comparison))
        });
        RULE_PRICE + CONDITION_PRICE * self.conditions(rule) as f64 + STEP_PRICE * steps.sum::<usize>() as f64
    }
}

impl SetMoves<'_> {
    fn current<'t>(&'t self, tuning: &'t TypeTuning) -> &'t Rows {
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
        if self.rows.set.table == RowTable::Shared || current.is_empty() {
            return Vec::new();
        }
        let lacking = self.settings.iter().filter(|(j, _)| !current.contains_key(j));
        let best = lacking.filter_map(|(j, settings)| Some((*j, *settings.first()?))).collect_vec();
        let filled = |first: usize| current.clone().into_iter().chain(best[first..].iter().copied()).collect();
        (0..best.len()).map(|first| self.with_rows(tuning, filled(first))).collect()
    }

    /// A table of our own is one change. In the shared one, each new row is, and all dropped rows together are.
    fn changes(&self, tuning: &TypeTuning) -> Vec<(String, TypeTuning)> {
        let Some(rows) = tuning.rows.get(&self.rows.set) else { return Vec::new() };
        if self.rows.set.table != RowTable::Shared {
            return vec![(self.describe_widths(tuning), self.with_rows(tuning, Rows::new()))];
        }
        let new_rows = changed_widths(&self.stock, rows).filter(|j| rows.contains_key(j));
        let mut changes = new_rows
            .map(|j| (self.describe_row(tuning, j), self.with_row(tuning, j, self.stock.get(&j).copied())))
            .collect_vec();
        let none_dropped: Rows = self.stock.iter().chain(rows).map(|(j, setting)| (*j, *setting)).collect();
        if none_dropped != *rows {
            changes.push((self.describe_widths(tuning), self.with_rows(tuning, none_dropped)));
        }
        changes
    }

    fn prefix(&self) -> &'static str {
        if self.rows.set.table == RowTable::Moe { "MoE, " } else { "" }
    }

    fn describe_row(&self, tuning: &TypeTuning, j: u32) -> String {
        match self.current(tuning).get(&j) {
            Some(setting) => format!("{}{}", self.prefix(), self.rows.kernel(j, *setting).describe()),
            None => self.describe_widths(tuning),
        }
    }

    fn describe_widths(&self, tuning: &TypeTuning) -> String {
        let RowSet { table, fallback } = self.rows.set;
        let remark = if fallback { " (fallback)" } else { "" };
        format!("{table} rows{remark} at J = {}", self.current(tuning).keys().join(", "))
    }
}

/// A threshold may lie only at an n at which every shape that it is fitted on has been measured, or is one that the
/// rule cannot change there.
fn usable_values(form: &RuleForm, bound: &Bound, base: &TypeTuning, board: &Scoreboard) -> Vec<u32> {
    let widest = form.values.iter().map(|value| with_rule(base, form.choice, Some(form.widest(*value)))).collect_vec();
    let fitted =
        board.entries.iter().filter(|entry| entry.duty == Duty::Fit).unique_by(|entry| entry.point.shape).collect_vec();
    let is_measured = |n: &u32| {
        fitted.iter().all(|entry| {
            let (case, point) = (entry.judge.case, entry.point.shape.at(*n));
            let launch = |tuning: &TypeTuning| case.space.launch(tuning, &point, case.pick(&point));
            case.evidence.pick(&point).is_some()
                || !case.problem.may_probe(&point)
                || widest.iter().all(|tuning| launch(tuning) == launch(base))
        })
    };
    let is_threshold_of_n = bound.is_required && bound.quantity == Quantity::N;
    bound.values.iter().copied().filter(|value| !is_threshold_of_n || is_measured(value)).collect()
}

/// The settings that have been timed on at least half as many points as any other of their J, the fastest first.
/// That leaves out the losers of a race, which ran on a few scouts alone.
fn usable_settings(rows: &RowSpace, judges: &[Judge], board: &Scoreboard) -> BTreeMap<u32, Vec<Setting>> {
    struct Timed {
        setting: Setting,
        points: usize,
        gain: f64,
    }
    let mut by_j: BTreeMap<u32, Vec<Timed>> = BTreeMap::new();
    for &kernel in judges[0].case.evidence.built.keys().filter(|kernel| rows.may_hold(**kernel)) {
        let Some(row) = kernel.row().filter(|_| judges.iter().all(|judge| judge.case.objection(kernel).is_none()))
        else {
            continue;
        };
        let reached = board
            .entries
            .iter()
            .filter(|entry| entry.duty == Duty::Fit && entry.point.shape.fallback() == row.fallback);
        let gains = reached.filter_map(|entry| match entry.outlook(entry.as_candidate(kernel)) {
            Outlook::Gain(gain) | Outlook::OnlyScreened(gain) | Outlook::Loss(gain) => Some(gain),
            Outlook::Untimed | Outlook::Unproven | Outlook::Unusable => None,
        });
        let gains = gains.collect_vec();
        if !gains.is_empty() {
            let gain = gains.iter().sum::<f64>() / gains.len() as f64;
            by_j.entry(row.j).or_default().push(Timed { setting: row.setting, points: gains.len(), gain });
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
