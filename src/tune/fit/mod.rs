//! Fits one part's rules and rows to one type's samples.
//!
//! The fit is a local search. It goes through the slots of a tuning, sets each to its best option, and repeats until
//! nothing improves. "Best" is the least weighted time plus the price of the patch's lines. A point that would lose
//! is fined lightly at first, so that the search can find what gains most, and then ever more heavily, until conditions
//! or other rows have removed every loss.

mod moves;
pub mod score;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;

use super::judge::{Judge, Refusal, times};
use crate::domain::{Candidate, Choice, Rule, TypeTuning};
use crate::levers::Part;
use moves::{Moves, Slot};
use score::{Entry, Score, Scoreboard, Variants};

/// The fine for each point that objects, as a share of the part's time.
const FINES: [f64; 5] = [0.0005, 0.002, 0.008, 0.032, FORBIDDEN];
/// A fine that no gain makes up for.
const FORBIDDEN: f64 = 10.0;
/// The starts that look best are followed to their end.
const STARTS_FOLLOWED: usize = 3;
/// Each pass through the slots lowers the cost, and a few are enough.
const MOST_PASSES: usize = 6;

/// A part's rules, without the rows that go with them.
pub type PartRules = BTreeMap<Choice, Rule>;

/// A tuning that no point objects to.
#[derive(Clone)]
pub struct Fitted {
    pub tuning: TypeTuning,
    /// Its weighted time and its price.
    pub cost: f64,
}

pub struct Fitter<'a> {
    pub judges: &'a [Judge<'a>],
    pub part: &'a Part,
    /// What the earlier parts have decided.
    pub base: TypeTuning,
    pub board: Scoreboard<'a>,
    moves: Moves<'a>,
}

/// A tuning on the search's way, with what each entry runs under it and says of that.
#[derive(Clone)]
struct State {
    variants: Variants,
    at_entries: Vec<(Candidate, Score)>,
    price: f64,
}

impl State {
    fn is_accepted(&self) -> bool {
        self.at_entries.iter().all(|(_, score)| score.objections == 0.0)
    }

    fn cost(&self, fine: f64) -> f64 {
        self.price + self.at_entries.iter().map(|(_, score)| fined(*score, fine)).sum::<f64>()
    }

    /// `None` if a point objects.
    fn fitted(self) -> Option<Fitted> {
        self.is_accepted().then(|| Fitted { cost: self.cost(0.0), tuning: self.variants.whole })
    }
}

fn by_first_cost(a: &State, b: &State) -> Ordering {
    a.cost(FINES[0]).total_cmp(&b.cost(FINES[0]))
}

fn fined(score: Score, fine: f64) -> f64 {
    score.time + fine * score.objections
}

impl<'a> Fitter<'a> {
    pub fn new(judges: &'a [Judge<'a>], part: &'a Part, base: TypeTuning) -> Fitter<'a> {
        let board = Scoreboard::new(judges, part, &base);
        Fitter { judges, part, moves: Moves::new(judges, part, &base, &board), base, board }
    }

    /// The part left as stock has it.
    pub fn unchanged(&self) -> Fitted {
        Fitted { cost: self.state(self.base.clone()).cost(0.0), tuning: self.base.clone() }
    }

    pub fn fit(&self) -> Fitted {
        let slots = [self.moves.row_slots(), self.moves.rule_slots()].concat();
        let starts = self.best_starts();
        let (bold, cautious) =
            rayon::join(|| self.fit_boldly(&starts, &slots), || self.fit_cautiously(&starts, &slots));
        let ends = bold.into_iter().chain(cautious).chain([self.unchanged()]);
        ends.min_by(|a, b| a.cost.total_cmp(&b.cost)).unwrap_or_else(|| self.unchanged())
    }

    /// Own rows start with every J, which costs more than they end with. So each kind of start is followed.
    fn best_starts(&self) -> Vec<State> {
        let states: Vec<State> = self.starts().into_par_iter().map(|start| self.state(start)).collect();
        let kinds =
            states.into_iter().sorted_by(by_first_cost).into_group_map_by(|start| self.kind_of(&start.variants.whole));
        let in_order = kinds.into_iter().sorted_by(|a, b| a.0.cmp(&b.0));
        in_order.flat_map(|(_, starts)| starts.into_iter().take(STARTS_FOLLOWED)).collect()
    }

    /// Finds what gains most under the lightest fine, and only then removes the losses.
    fn fit_boldly(&self, starts: &[State], slots: &[Slot]) -> Vec<Fitted> {
        let settled: Vec<State> = starts.par_iter().map(|start| self.settle(start.clone(), slots, FINES[0])).collect();
        let distinct =
            settled.into_iter().sorted_by(by_first_cost).dedup_by(|a, b| a.variants.whole == b.variants.whole);
        let best = distinct.take(STARTS_FOLLOWED).collect_vec();
        best.into_par_iter().filter_map(|state| self.remove_objections(state, slots)).collect()
    }

    /// Forbids losses from the first step, starting with a row for every J. The bold way drops a row that only a probe
    /// needs, and may then find it cheaper to narrow the rule than to bring several rows back. It can lose a rule of
    /// another run in the same way.
    fn fit_cautiously(&self, starts: &[State], slots: &[Slot]) -> Vec<Fitted> {
        let is_carried = self.judges[0].case.problem.carried.is_some();
        let at_risk = starts.iter().filter(|start| is_carried || start.variants.whole.rows != self.base.rows);
        let best = at_risk.sorted_by(|a, b| by_first_cost(a, b)).take(STARTS_FOLLOWED).collect_vec();
        best.into_par_iter().filter_map(|start| self.settle(start.clone(), slots, FORBIDDEN).fitted()).collect()
    }

    fn starts(&self) -> Vec<TypeTuning> {
        if let Some(carried) = self.judges[0].case.carried(self.part, &self.base) {
            return Vec::from_iter((carried != self.base).then_some(carried));
        }
        let mut starts = self.moves.starts(&self.base);
        // Without a rule, only the shared table has anything to fit.
        starts.retain(|start| *start != self.base || self.part.rules.is_empty());
        starts
    }

    /// Whether `tuning` has rows of its own, and the choices that it has a rule for.
    fn kind_of(&self, tuning: &TypeTuning) -> (bool, Vec<Choice>) {
        (tuning.rows != self.base.rows, self.rules_of(tuning).into_keys().collect())
    }

    pub fn rules_of(&self, tuning: &TypeTuning) -> PartRules {
        let own = self.part.rules.iter().filter_map(|form| tuning.rules.get_key_value(&form.choice));
        own.map(|(choice, rule)| (*choice, rule.clone())).collect()
    }

    /// The best rows for `rules`, which another type has fitted, starting from those of `own`. `None` if a point objects.
    pub fn adopt(&self, rules: &PartRules, own: &TypeTuning) -> Option<Fitted> {
        let mut tuning = TypeTuning { rules: self.base.rules.clone(), rows: own.rows.clone() };
        tuning.rules.extend(rules.clone());
        if self.moves.widens_carried(&tuning) {
            return None;
        }
        if own.rows == self.base.rows {
            tuning = self.moves.with_best_rows(&tuning);
        }
        let slots = self.moves.row_slots();
        self.remove_objections(self.descend(self.state(tuning), &slots, FINES[0]), &slots)
    }

    /// Each change of `tuning` that must gain by itself, in words, and the tuning without it.
    pub fn changes(&self, tuning: &TypeTuning) -> Vec<(String, TypeTuning)> {
        self.moves.changes(tuning)
    }

    pub fn is_acceptable(&self, tuning: &TypeTuning) -> bool {
        self.moves.is_legal(tuning) && self.board.accepts(tuning)
    }

    /// For each slot, the option that would gain most on top of `tuning`, if it makes some point lose.
    pub fn refusals(&self, tuning: &TypeTuning) -> Vec<Refusal> {
        let mut refusals = Vec::new();
        for slot in [self.moves.rule_slots(), self.moves.row_slots()].concat() {
            let options = self
                .moves
                .options(tuning, slot)
                .into_iter()
                .map(|option| (self.board.difference(tuning, &option), option));
            let tempting = options.filter(|(difference, _)| difference.gain >= self.judges[0].min_gain());
            let Some((difference, option)) = tempting.max_by(|a, b| a.0.gain.total_cmp(&b.0.gain)) else { continue };
            if let (Some((point, loss)), Some(change)) = (difference.worst, self.moves.describe(&option, slot)) {
                let reason = format!("{} over the points that it changes, but {}", times(difference.gain), times(loss));
                refusals.push(Refusal { change, reason, point: Some(point) });
            }
        }
        refusals
    }

    fn state(&self, tuning: TypeTuning) -> State {
        let (price, variants) = (self.moves.price(&tuning), self.board.variants(tuning));
        State {
            at_entries: self.board.entries.iter().map(|entry| self.board.score_at(entry, &variants)).collect(),
            variants,
            price,
        }
    }

    /// Raises the fine until no point objects.
    fn remove_objections(&self, mut state: State, slots: &[Slot]) -> Option<Fitted> {
        for fine in &FINES[1..] {
            if !state.is_accepted() {
                state = self.settle(state, slots, *fine);
            }
        }
        state.fitted()
    }

    fn settle(&self, state: State, slots: &[Slot], fine: f64) -> State {
        self.descend(self.descend(state, &small_steps(slots), fine), slots, fine)
    }

    fn descend(&self, mut state: State, slots: &[Slot], fine: f64) -> State {
        for _ in 0..MOST_PASSES {
            let before = state.cost(fine);
            for slot in slots {
                if let Some(better) = self.best_option(&state, *slot, fine) {
                    state = better;
                }
            }
            if state.cost(fine) >= before {
                break;
            }
        }
        state
    }

    fn best_option(&self, state: &State, slot: Slot, fine: f64) -> Option<State> {
        /// Less than this is rounding.
        const LEAST_SAVING: f64 = 1e-9;
        let options =
            self.moves.options(&state.variants.whole, slot).into_iter().map(|option| self.board.variants(option));
        let savings = options.map(|option| (self.saving(state, &option, slot, fine), option.whole));
        let ranked = savings.filter(|(saving, _)| *saving > LEAST_SAVING).sorted_by(|a, b| b.0.total_cmp(&a.0));
        let best = ranked.map(|(_, option)| option).find(|option| self.moves.is_legal(option))?;
        Some(self.state(best)).filter(|better| better.cost(fine) < state.cost(fine))
    }

    /// What `option` costs less than `state`. Only the entries that a change of `slot` can touch are scored again.
    fn saving(&self, state: &State, option: &Variants, slot: Slot, fine: f64) -> f64 {
        let entries = self.board.entries.iter().zip(&state.at_entries);
        let touched =
            entries.filter(|(entry, (runs, _))| touches(slot, &state.variants.whole, &option.whole, entry, *runs));
        let of_entries =
            touched.map(|(entry, (_, score))| fined(*score, fine) - fined(self.board.score_at(entry, option).1, fine));
        state.price - self.moves.price(&option.whole) + of_entries.sum::<f64>()
    }
}

/// The slots that cannot drop a whole rule or table. Those get the first try at each fine: a drop ends all objections
/// in one step, where a few small steps would have kept most of the gain.
fn small_steps(slots: &[Slot]) -> Vec<Slot> {
    slots.iter().copied().filter(|slot| matches!(slot, Slot::Row(..) | Slot::Bound(..))).collect()
}

/// Whether going from `before` to `after`, which differ in `slot`, can change what `entry` runs.
fn touches(slot: Slot, before: &TypeTuning, after: &TypeTuning, entry: &Entry, runs: Candidate) -> bool {
    let (point, sms) = (&entry.point, entry.judge.case.space.sms());
    match slot {
        Slot::Value(choice) | Slot::Bound(choice, ..) => {
            before.value(choice, point, sms) != after.value(choice, point, sms)
        }
        Slot::Row(set, j) if set.fallback == point.shape.fallback() => {
            let has_row = |tuning: &TypeTuning| tuning.rows.get(&set).is_some_and(|rows| rows.contains_key(&j));
            // A J that comes takes points from any other. One that is there already has the points that it has.
            !has_row(before) || entry.as_launch(runs).row().is_some_and(|row| row.j == j)
        }
        Slot::Row(..) => false,
        Slot::Set(set) => set.fallback == point.shape.fallback(),
    }
}
