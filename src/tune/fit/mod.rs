//! Fits one part to the samples of all types: the least weighted time, plus a price for each line of the patch.
//!
//! A part's knobs and rows depend on each other. So the fit starts from several guesses, and from each it fits them in
//! turn, each given the others.

pub mod board;
mod matrix;
mod price;
mod refused;
mod row_sets;
mod rows;
mod rules;

use itertools::Itertools;
use rayon::prelude::*;

use crate::domain::{RowTable, SharedRule, Tuning, TypeTuning, shared_rules};
use crate::levers::{Part, RuleForm};
use board::Board;
use rows::RowFit;

/// To follow a start with rows takes long, so only those that look best are followed.
const STARTS_WITH_ROWS: usize = 3;

pub struct Fitter<'a> {
    pub part: &'a Part,
    /// These two have one item for each type.
    pub boards: &'a [Board<'a>],
    rows: Vec<RowFit<'a>>,
}

impl<'a> Fitter<'a> {
    pub fn new(part: &'a Part, boards: &'a [Board<'a>]) -> Fitter<'a> {
        Fitter { part, boards, rows: boards.par_iter().map(|board| RowFit::new(board, part.rows)).collect() }
    }

    /// Every type with the part as stock has it.
    pub fn unchanged(&self) -> Tuning {
        self.boards.iter().map(|board| (board.ty(), board.base.clone())).collect()
    }

    /// No point objects to it.
    pub fn fit(&self) -> Tuning {
        let mut ends = vec![self.unchanged()];
        if self.part.rows.is_some() {
            ends.push(self.without_objections(self.fit_rules(self.unchanged())));
        }
        ends.par_extend(self.starts().into_par_iter().map(|start| self.follow(start)));
        let costs: Vec<f64> = ends.par_iter().map(|end| self.cost(end)).collect();
        ends.swap_remove(costs.into_iter().position_min_by(f64::total_cmp).unwrap_or(0))
    }

    /// Each gives every type the same values, wherever they can hold, and a row for every J.
    fn starts(&self) -> Vec<Tuning> {
        if self.boards.iter().any(|board| board.case().problem.carried.is_some()) {
            return vec![
                self.for_each_type(|board, _| board.case().carried(self.part, &board.base).unwrap_or_default()),
            ];
        }
        // Without rows, the last knob is the first thing that is fitted, and so needs no guess.
        let guessed = self.part.forms.len() - usize::from(self.part.rows.is_none());
        let mut starts = vec![self.for_each_type(|board, rows| rows.filled(&board.base))];
        for form in &self.part.forms[..guessed] {
            let with_each_value = starts.iter().cartesian_product(&form.values).map(|(start, value)| {
                self.for_each_type(|board, _| {
                    let rule = form.types.contains(&board.ty()).then(|| form.widest(*value));
                    start[&board.ty()].with_rules(form.knob.name, Vec::from_iter(rule))
                })
            });
            starts.extend(with_each_value.collect_vec());
        }
        if self.part.rows.is_none() {
            return starts;
        }
        let bold_cost =
            |start: &Tuning| self.rows.iter().zip(self.of_boards(start)).map(|(rows, own)| rows.bold_cost(own)).sum();
        let with_costs: Vec<(f64, Tuning)> = starts.into_par_iter().map(|start| (bold_cost(&start), start)).collect();
        with_costs
            .into_iter()
            .sorted_by(|(a, _), (b, _)| a.total_cmp(b))
            .take(STARTS_WITH_ROWS)
            .map(|(_, start)| start)
            .collect()
    }

    fn follow(&self, start: Tuning) -> Tuning {
        let mut tuning = self.for_each_type(|board, rows| rows.boldest(&start[&board.ty()]));
        // A second pass lets what was fitted first react to the rest. A third seldom changes anything.
        if self.part.forms.len() + usize::from(self.part.rows.is_some()) > 1 {
            tuning = self.fit_rows_for_the_commonest_rules(&self.fit_rules(tuning));
        }
        self.without_objections(self.fit_rules(tuning))
    }

    /// The last knob first.
    fn fit_rules(&self, mut tuning: Tuning) -> Tuning {
        for form in self.part.forms.iter().rev() {
            let (able, unable): (Vec<&Board>, Vec<&Board>) =
                self.boards.iter().partition(|board| self.may_have_rule(form, board, &tuning));
            for board in unable {
                tuning.insert(board.ty(), tuning[&board.ty()].with_rules(form.knob.name, Vec::new()));
            }
            tuning = rules::refit(self.part, form, &able, tuning);
        }
        tuning
    }

    fn may_have_rule(&self, form: &RuleForm, board: &Board, tuning: &Tuning) -> bool {
        form.types.contains(&board.ty()) && !self.lacks_fused_rows(&tuning[&board.ty()])
    }

    /// Where its rule holds, a patched tree fuses whether or not it has a row for that.
    fn lacks_fused_rows(&self, tuning: &TypeTuning) -> bool {
        self.part.rows == Some(RowTable::Fused) && tuning.rows.keys().all(|set| set.table != RowTable::Fused)
    }

    /// A type whose first rows let it have no rule gets rows that suit the rule of most others, and so a second try.
    fn fit_rows_for_the_commonest_rules(&self, tuning: &Tuning) -> Tuning {
        let commonest =
            |form: &RuleForm| shared_rules(tuning, form.knob.name).into_iter().max_by_key(|one| one.types.len());
        let commonest = self.part.forms.iter().map(commonest).collect_vec();
        self.for_each_type(|board, rows| {
            let own = &tuning[&board.ty()];
            let mut with_rules = own.clone();
            for (form, shared) in self.part.forms.iter().zip(&commonest) {
                if let Some(SharedRule { rule, .. }) = shared {
                    with_rules.rules.entry(form.knob.name).or_insert_with(|| vec![rule.clone()]);
                }
            }
            let fitted = rows.safest(&with_rules).map_or(own.rows.clone(), |fitted| fitted.rows);
            TypeTuning { rules: own.rules.clone(), rows: fitted }
        })
    }

    /// Each type with its best rows for its rules, or unchanged if a point objects to all.
    fn without_objections(&self, tuning: Tuning) -> Tuning {
        self.for_each_type(|board, rows| {
            rows.safest(&tuning[&board.ty()]).map_or(board.base.clone(), |own| self.tidied(own))
        })
    }

    /// Without rules that must have rows and have none.
    pub fn tidied(&self, tuning: TypeTuning) -> TypeTuning {
        if self.lacks_fused_rows(&tuning) { self.part.removed_from(&tuning) } else { tuning }
    }

    fn cost(&self, tuning: &Tuning) -> f64 {
        let mut cost = 0.0;
        for (board, rows) in self.boards.iter().zip(&self.rows) {
            cost += board.score(&tuning[&board.ty()]).strict_cost() + rows.price(&tuning[&board.ty()]);
        }
        for form in &self.part.forms {
            let seen_types = (form.knob.site.sees)(self.boards[0].case().space.target).len();
            for SharedRule { rule, types } in shared_rules(tuning, form.knob.name) {
                cost += price::of_rule(
                    price::free_conditions(form, &rule.when),
                    price::named_types(types.len(), seen_types),
                );
            }
        }
        let mut tables = tuning.values().flat_map(|own| own.rows.keys()).map(|set| set.table);
        let has_own_table = tables.any(|table| table != RowTable::Shared && Some(table) == self.part.rows);
        cost + if has_own_table { price::OWN_TABLE } else { 0.0 }
    }

    /// Each change to the rows of the type at `index` that must gain by itself, in words, and its tuning without that.
    pub fn row_changes(&self, index: usize, tuning: &TypeTuning) -> Vec<(String, TypeTuning)> {
        let changes = self.rows[index].sets.iter().flat_map(|set| set.changes(tuning));
        changes.map(|(words, without)| (words, self.tidied(without))).collect()
    }

    pub fn is_acceptable(&self, index: usize, tuning: &TypeTuning) -> bool {
        self.rows[index].is_legal(tuning) && self.boards[index].score(tuning).objections == 0
    }

    fn of_boards<'t>(&self, tuning: &'t Tuning) -> impl Iterator<Item = &'t TypeTuning> {
        self.boards.iter().map(|board| &tuning[&board.ty()])
    }

    fn for_each_type(&self, tuning_of: impl Fn(&Board, &RowFit) -> TypeTuning + Sync) -> Tuning {
        self.boards.par_iter().zip(&self.rows).map(|(board, rows)| (board.ty(), tuning_of(board, rows))).collect()
    }
}
