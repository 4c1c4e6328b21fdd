//! Fits one type's rows, with its rules as they are.
//!
//! This is a local search: it goes through the slots, sets each to its best option, and repeats until nothing
//! improves. A point that objects is fined lightly at first, so that the search can find what gains most, and then
//! ever more heavily, until other rows have removed every loss.

use std::sync::Arc;

use itertools::{Itertools, izip};

use super::board::{Board, Both, Runs, Score};
use super::price::FORBIDDEN;
use super::row_sets::{SetOptions, Slot};
use crate::domain::{RowTable, TypeTuning};
use crate::levers::Route;

/// The fine for each point that objects, as a share of the time of all points that the rows can reach.
const LIGHTEST_FINE: f64 = 0.0005;
const RISING_FINES: [f64; 3] = [0.002, 0.008, 0.032];
/// Each pass through the slots lowers the cost, and a few are enough.
const MOST_PASSES: usize = 6;
/// Less than this is rounding.
const LEAST_SAVING: f64 = 1e-9;

pub struct RowFit<'a> {
    board: &'a Board<'a>,
    pub sets: Vec<SetOptions<'a>>,
    /// On one card.
    time_in_reach: f64,
}

/// A tuning on the search's way.
struct State {
    tuning: TypeTuning,
    /// These three have one item for each entry. No row changes a route.
    routes: Arc<[Both<Route>]>,
    runs: Vec<Runs>,
    scores: Vec<Score>,
}

impl State {
    fn is_accepted(&self) -> bool {
        self.scores.iter().all(|score| score.objections == 0)
    }
}

impl<'a> RowFit<'a> {
    /// Without a table there is nothing to fit, and every tuning stays as it is.
    pub fn new(board: &'a Board<'a>, table: Option<RowTable>) -> RowFit<'a> {
        let sets = table.into_iter().flat_map(RowTable::sets).map(|set| SetOptions::new(board, set)).collect();
        let of_all_cards: f64 = board.entries.iter().map(|entry| entry.weight).sum();
        RowFit { board, sets, time_in_reach: of_all_cards / board.judges.len() as f64 }
    }

    /// `tuning` with a row for every J in each table of our own.
    pub fn filled(&self, tuning: &TypeTuning) -> TypeTuning {
        self.sets.iter().fold(tuning.clone(), |tuning, set| set.filled(tuning))
    }

    /// What it costs where a loss is a small matter.
    pub fn bold_cost(&self, tuning: &TypeTuning) -> f64 {
        self.board.score(tuning).cost(LIGHTEST_FINE * self.time_in_reach) + self.price(tuning)
    }

    /// The rows that gain most, though a few points may object.
    pub fn boldest(&self, tuning: &TypeTuning) -> TypeTuning {
        self.settle(self.state(tuning), LIGHTEST_FINE * self.time_in_reach).tuning
    }

    /// The best rows that no point objects to, if there are any.
    pub fn safest(&self, tuning: &TypeTuning) -> Option<TypeTuning> {
        // The bold way drops a row that only a probe needs, and may not find back to it. The cautious way keeps it.
        let (bold, cautious) = rayon::join(
            || self.remove_objections(self.state(tuning)),
            || self.settle(self.state(&self.filled(tuning)), FORBIDDEN),
        );
        let accepted = [bold, cautious].into_iter().filter(State::is_accepted);
        accepted.min_by(|a, b| self.cost(a, 0.0).total_cmp(&self.cost(b, 0.0))).map(|state| state.tuning)
    }

    pub fn price(&self, tuning: &TypeTuning) -> f64 {
        self.sets.iter().map(|set| set.price(tuning)).sum()
    }

    pub fn is_legal(&self, tuning: &TypeTuning) -> bool {
        self.sets.iter().all(|set| set.rows.is_legal(tuning))
    }

    fn cost(&self, state: &State, fine: f64) -> f64 {
        state.scores.iter().map(|score| score.cost(fine)).sum::<f64>() + self.price(&state.tuning)
    }

    fn state(&self, tuning: &TypeTuning) -> State {
        let (entries, tunings) = (&self.board.entries, self.board.both(tuning.clone()));
        let routes = entries.iter().map(|entry| Both {
            with_all_patches: entry.route(&tunings.with_all_patches),
            alone: entry.route(&tunings.alone),
        });
        self.state_on(routes.collect(), tuning)
    }

    fn state_on(&self, routes: Arc<[Both<Route>]>, tuning: &TypeTuning) -> State {
        let (entries, tunings) = (&self.board.entries, self.board.both(tuning.clone()));
        let runs = entries.iter().zip(&*routes).map(|(entry, own)| entry.runs_on(own, &tunings)).collect_vec();
        let scores = entries.iter().zip(&runs).map(|(entry, runs)| self.board.score_at(entry, *runs)).collect();
        State { tuning: tuning.clone(), routes, runs, scores }
    }

    fn remove_objections(&self, mut state: State) -> State {
        for fine in RISING_FINES.map(|share| share * self.time_in_reach).into_iter().chain([FORBIDDEN]) {
            state = self.settle(state, fine);
            if state.is_accepted() {
                break;
            }
        }
        state
    }

    /// Single rows get the first try. To drop a whole set ends all objections in one step, where a few small steps
    /// would have kept most of the gain.
    fn settle(&self, state: State, fine: f64) -> State {
        let by_single_rows = self.descend(state, fine, |slot| matches!(slot, Slot::Row(_)));
        self.descend(by_single_rows, fine, |_| true)
    }

    fn descend(&self, mut state: State, fine: f64, is_tried: fn(&Slot) -> bool) -> State {
        for _ in 0..MOST_PASSES {
            let before = self.cost(&state, fine);
            for set in &self.sets {
                for slot in set.slots().into_iter().filter(is_tried) {
                    let better = self
                        .best_option(&state, set, slot, fine)
                        .map(|option| self.state_on(state.routes.clone(), &option));
                    state = better.filter(|better| self.cost(better, fine) < self.cost(&state, fine)).unwrap_or(state);
                }
            }
            if self.cost(&state, fine) >= before {
                break;
            }
        }
        state
    }

    fn best_option(&self, state: &State, set: &SetOptions, slot: Slot, fine: f64) -> Option<TypeTuning> {
        let options = set.options(&state.tuning, slot).into_iter();
        let savings = options.map(|option| (self.saving(state, &option, set, slot, fine), option));
        let paying = savings.filter(|(saving, _)| *saving > LEAST_SAVING);
        let best_first = paying.sorted_by(|(a, _), (b, _)| b.total_cmp(a));
        best_first.map(|(_, option)| option).find(|option| self.is_legal(option))
    }

    /// What `option` costs less than `state`. Only the entries that a change of `slot` can touch are scored again.
    fn saving(&self, state: &State, option: &TypeTuning, set: &SetOptions, slot: Slot, fine: f64) -> f64 {
        // A J that comes takes points from any other. One that is there already has the points that it has.
        let only_j = match slot {
            Slot::Row(j) if state.tuning.rows.get(&set.rows.set).is_some_and(|rows| rows.contains_key(&j)) => Some(j),
            _ => None,
        };
        let (tunings, mut saving) = (self.board.both(option.clone()), self.price(&state.tuning) - self.price(option));
        for (entry, routes, runs, score) in izip!(&self.board.entries, &*state.routes, &state.runs, &state.scores) {
            let launched = [runs.with_all_patches, runs.alone].map(|one| entry.as_launch(one).row().map(|row| row.j));
            if entry.point.shape.fallback() != set.rows.set.fallback
                || (only_j.is_some() && !launched.contains(&only_j))
            {
                continue;
            }
            let after = entry.runs_on(routes, &tunings);
            if after != *runs {
                saving += score.cost(fine) - self.board.score_at(entry, after).cost(fine);
            }
        }
        saving
    }
}
