//! Decides the shared table of one class: each row's setting, and which J there are.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::judge::{Judge, Voter};
use super::space;
use crate::domain::{Row, Rows, select};
use crate::upstream::rules;
use crate::upstream::tuning::{ClassTuning, stock_row};

/// Each proposal that confirmation rejects makes way for the next best, this many times.
pub const ATTEMPTS: usize = 6;

/// The weighted time of each usable row at each voter.
pub struct Costs(pub BTreeMap<u32, Vec<(Row, Vec<f64>)>>);

impl Costs {
    pub fn new(judge: &Judge, rows: BTreeMap<u32, Vec<Row>>, voters: &[Voter]) -> Costs {
        let cost =
            |row: Row, voter: &Voter| judge.cost(voter, judge.problem.candidate(judge.evidence, &voter.point, row));
        let costs = |row: Row| (row, voters.iter().map(|voter| cost(row, voter)).collect_vec());
        Costs(rows.into_iter().map(|(j, rows)| (j, rows.into_iter().map(costs).collect())).collect())
    }

    /// The rows of width `j` that none of these voters objects to, with their total.
    pub fn totals(&self, j: u32, voters: &[usize]) -> impl Iterator<Item = (Row, f64)> {
        let total = |costs: &[f64]| {
            voters.iter().try_fold(0.0, |sum, voter| Some(sum + costs[*voter]).filter(|sum| sum.is_finite()))
        };
        self.0.get(&j).into_iter().flatten().filter_map(move |(row, costs)| Some((*row, total(costs)?)))
    }
}

/// The indices of the voters that launch each of `widths`, given the columns that each is sized against.
pub fn assign(widths: &BTreeSet<u32>, columns: &[u32]) -> BTreeMap<u32, Vec<usize>> {
    let mut groups: BTreeMap<u32, Vec<usize>> = widths.iter().map(|j| (*j, Vec::new())).collect();
    for (index, columns) in columns.iter().enumerate() {
        select(widths.iter().copied(), *columns).into_iter().for_each(|j| groups.entry(j).or_default().push(index));
    }
    groups
}

struct Search<'a> {
    fallback: bool,
    stock: &'a Rows,
    voters: &'a [Voter],
    columns: Vec<u32>,
    costs: Costs,
    rejected_rows: BTreeSet<Row>,
    rejected_widths: BTreeSet<BTreeSet<u32>>,
}

pub fn decide(judge: &mut Judge, fallback: bool, voters: &[Voter]) -> Option<Rows> {
    let (problem, target) = (judge.problem, judge.problem.target);
    let mut search = Search {
        fallback,
        stock: target.stock(problem.ty, fallback),
        voters,
        columns: voters.iter().map(|voter| target.moe_width.of(&voter.point)).collect(),
        costs: Costs::new(judge, judge.usable_rows(fallback, true), voters),
        rejected_rows: BTreeSet::new(),
        rejected_widths: BTreeSet::new(),
    };
    search.note_refusals(judge);
    for _ in 0..ATTEMPTS {
        let rows = space::with_unfit_rows(problem, fallback, search.propose(judge)?);
        if rows == *search.stock || !rules::has_portable_row(&target.types[&problem.ty], &rows) {
            return None;
        }
        if search.prove(judge, &rows) {
            return Some(rows);
        }
    }
    None
}

impl Search<'_> {
    fn weight(&self, voters: impl IntoIterator<Item = usize>) -> f64 {
        voters.into_iter().map(|voter| self.voters[voter].weight).sum()
    }

    /// The best setting for each of `widths`, and the total time. Stock's setting keeps a row unless another gains enough.
    fn fill(&self, judge: &Judge, widths: &BTreeSet<u32>) -> Option<(Rows, f64)> {
        let (mut rows, mut total) = (Rows::new(), 0.0);
        for (j, voters) in assign(widths, &self.columns) {
            let stock =
                self.stock.get(&j).copied().filter(|setting| judge.problem.target.fits(judge.problem.ty, j, *setting));
            let cost = |setting| {
                let candidate = |voter: &Voter| {
                    judge.problem.candidate(judge.evidence, &voter.point, Row { fallback: self.fallback, j, setting })
                };
                voters
                    .iter()
                    .map(|voter| judge.cost(&self.voters[*voter], candidate(&self.voters[*voter])))
                    .sum::<f64>()
            };
            let kept = stock.map(|setting| (setting, cost(setting))).filter(|(_, cost)| cost.is_finite());
            let bar = kept.map_or(f64::INFINITY, |(_, cost)| cost).min(self.weight(voters.iter().copied()))
                * (-judge.min_gain()).exp();
            let others =
                self.costs.totals(j, &voters).filter(|(row, cost)| *cost < bar && !self.rejected_rows.contains(row));
            let (setting, cost) =
                others.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(row, cost)| (row.setting, cost)).or(kept)?;
            rows.insert(j, setting);
            total += cost;
        }
        Some((rows, total))
    }

    /// Starts from stock's J and makes the best move for as long as one gains enough on the points that it moves.
    fn propose(&self, judge: &Judge) -> Option<Rows> {
        let mut widths = space::stock_widths(judge.problem, self.fallback);
        let (mut rows, mut cost) = self.fill(judge, &widths)?;
        loop {
            let pick = |set: &BTreeSet<u32>, voter: usize| select(set.iter().copied(), self.columns[voter]);
            let tried = space::moves(judge.problem, self.fallback, &widths).into_iter().filter_map(|set| {
                let (rows, new_cost) = self.fill(judge, &set).filter(|_| !self.rejected_widths.contains(&set))?;
                let moved =
                    self.weight((0..self.voters.len()).filter(|voter| pick(&set, *voter) != pick(&widths, *voter)));
                let pays = moved > 0.0 && cost - new_cost > moved * (1.0 - (-judge.min_gain()).exp());
                (pays && space::widened_gap(judge.problem, self.fallback, &set).is_none())
                    .then_some((set, rows, new_cost))
            });
            match tried.min_by(|a, b| a.2.total_cmp(&b.2)) {
                Some(best) => (widths, rows, cost) = best,
                None => return Some(rows),
            }
        }
    }

    /// Each new setting must gain on its own, and so must the change of J as a whole.
    fn prove(&mut self, judge: &mut Judge, rows: &Rows) -> bool {
        let (stock, tuned) = (ClassTuning::default(), ClassTuning { table: Some(rows.clone()), ..Default::default() });
        let (target, fallback) = (judge.problem.target, self.fallback);
        let changed = rows.iter().filter(|(j, setting)| self.stock.get(j) != Some(setting)).map(|(&j, &setting)| Row {
            fallback,
            j,
            setting,
        });
        let widths: BTreeSet<u32> =
            rows.iter().filter(|(j, setting)| target.fits(judge.problem.ty, **j, **setting)).map(|(j, _)| *j).collect();
        let same_widths = widths == space::stock_widths(judge.problem, fallback);
        let of_widths = format!("J = {}{}", widths.iter().join(", "), if fallback { " (fallback)" } else { "" });

        let change = if same_widths { changed.clone().map(|row| row.describe()).join("; ") } else { of_widths.clone() };
        if !judge.loses_nothing(&change, &tuned, fallback, self.voters) {
            let at_fault = judge.refusals.last().and_then(|refusal| tuned.row(target, &refusal.point?));
            match at_fault.filter(|row| changed.clone().contains(row)) {
                Some(row) => self.rejected_rows.insert(row),
                None => self.rejected_widths.insert(widths),
            };
            return false;
        }
        let voters_where =
            |keep: &dyn Fn(&Voter) -> bool| self.voters.iter().filter(|voter| keep(voter)).copied().collect_vec();
        let unproven = |row: &Row| {
            !judge.gains(
                &row.describe(),
                &stock,
                &tuned,
                &voters_where(&|voter| tuned.row(target, &voter.point) == Some(*row)),
            )
        };
        let unproven = changed.filter(unproven).collect_vec();
        let j = |row: Option<Row>| row.map(|row| row.j);
        let moved = voters_where(&|voter| j(tuned.row(target, &voter.point)) != j(stock_row(target, &voter.point)));
        if !unproven.is_empty() {
            self.rejected_rows.extend(unproven);
            return false;
        }
        same_widths || judge.gains(&of_widths, &stock, &tuned, &moved) || !self.rejected_widths.insert(widths)
    }

    /// For each of stock's rows, notes the best setting that some point refused.
    fn note_refusals(&self, judge: &mut Judge) {
        for (j, voters) in assign(&space::stock_widths(judge.problem, self.fallback), &self.columns) {
            let choices =
                |row: Row| voters.iter().map(move |voter| (self.voters[*voter], crate::domain::Candidate::Row(row)));
            let rows = self.costs.0.get(&j).into_iter().flatten().map(|(row, _)| *row);
            let best =
                rows.filter_map(|row| Some((row, judge.tempting(choices(row))?.0))).max_by(|a, b| a.1.total_cmp(&b.1));
            if let Some((row, _)) = best {
                judge.note_if_refused(row.describe(), choices(row));
            }
        }
    }
}
