//! Holds a fitted part against the confirmation samples, and asks for those that are missing.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::fit::Fitter;
use super::fit::board::{Board, Difference, screened_gain};
use super::judge::{Mode, Need, Outlook, Refusal, times};
use super::probes;
use crate::domain::stats::{self, Estimate, Term};
use crate::domain::{Patch, QuantType, SharedRule, Tuning, TypeTuning, shared_rules};

/// A change must clear half the minimum gain by this many standard errors. A sweep makes hundreds of
/// such tests, and all of them together should pass a change of no effect less than once in a hundred sweeps.
const GAIN_ERRORS: f64 = 3.5;

/// To confirm this many takes about as long as to fit again.
const FEW_POINTS: usize = 32;

/// What is left of a part's tuning, and what that is waiting for.
pub struct Proof<'a> {
    fitter: &'a Fitter<'a>,
    pub tuning: Tuning,
    pub needs: BTreeSet<Need>,
    pub refusals: Vec<(QuantType, Refusal)>,
}

/// What fresh samples say of a change's gain.
enum Verdict {
    Enough,
    /// More samples of these could tell.
    Open(Vec<Need>),
    TooLittle(Estimate),
}

/// A rule must gain on all its types together, and a row on its own type. No point of any type may lose.
pub fn prove<'a>(fitter: &'a Fitter, tuning: Tuning) -> Proof<'a> {
    let mut proof = Proof { fitter, tuning, needs: BTreeSet::new(), refusals: Vec::new() };
    while proof.drop_a_rule() || proof.drop_rows() || proof.drop_all_if_no_gain() || proof.drop_losing_types() {
        // They were for a tuning that is no more.
        proof.needs.clear();
    }
    fitter.boards.iter().for_each(|board| proof.ask_for_probes(board));
    proof
}

impl Proof<'_> {
    /// Takes out the first rule that does not gain enough by itself, unless the others need it.
    fn drop_a_rule(&mut self) -> bool {
        for form in self.fitter.part.forms.iter().rev() {
            for SharedRule { rule, types } in shared_rules(&self.tuning, form.knob.name) {
                let without =
                    types.iter().map(|ty| (*ty, self.tuning[ty].without_rule(form.knob.name, &rule))).collect();
                if self.drop_unless_it_gains(without, &form.knob.describe(&rule)) {
                    return true;
                }
            }
        }
        false
    }

    /// The same for one change to the rows of each type.
    fn drop_rows(&mut self) -> bool {
        let mut has_dropped = false;
        for (index, ty) in self.fitter.boards.iter().map(Board::ty).enumerate() {
            let mut changes = self.fitter.row_changes(index, &self.tuning[&ty]).into_iter();
            has_dropped |= changes.any(|(change, without)| self.drop_unless_it_gains([(ty, without)].into(), &change));
        }
        has_dropped
    }

    /// Changes that need each other stay one by one, and must still gain together.
    fn drop_all_if_no_gain(&mut self) -> bool {
        let mut unchanged = self.fitter.unchanged();
        unchanged.retain(|ty, base| *base != self.tuning[ty]);
        !unchanged.is_empty() && self.drop_unless_it_gains(unchanged, &self.describe())
    }

    /// `without` has the types that a change is for, as they would be without it.
    fn drop_unless_it_gains(&mut self, without: Tuning, change: &str) -> bool {
        let fitter = self.fitter;
        let own = || {
            fitter
                .boards
                .iter()
                .enumerate()
                .filter_map(|(index, board)| Some((index, board, without.get(&board.ty())?)))
        };
        let differences =
            own().flat_map(|(_, board, before)| board.differences(before, &self.tuning[&board.ty()])).collect_vec();
        if self.gains(&differences, change) || !own().all(|(index, _, before)| fitter.is_acceptable(index, before)) {
            return false;
        }
        self.tuning.extend(without);
        true
    }

    fn gains(&mut self, differences: &[Difference], change: &str) -> bool {
        let (screened, least) = (screened_gain(differences), self.fitter.boards[0].judges[0].min_gain());
        if screened.is_nan() || screened < least {
            return false;
        }
        match confirmed_gain(differences, least) {
            Verdict::Enough => true,
            Verdict::Open(needs) => {
                self.needs.extend(needs);
                true
            }
            Verdict::TooLittle(Estimate { gain, low, high, .. }) => {
                let reason =
                    format!("{} on fresh samples ({} to {}) is no clear gain", times(gain), times(low), times(high));
                let ty = differences[0].entry.point.shape.ty;
                self.refusals.push((ty, Refusal { change: change.to_owned(), reason, point: None }));
                false
            }
        }
    }

    /// A type keeps stock unless every point accepts the part, whichever of the other patches are applied with it.
    fn drop_losing_types(&mut self) -> bool {
        let mut has_dropped = false;
        for board in self.fitter.boards {
            if let Err(refusal) = self.check_every_subset(board) {
                self.refusals.push((board.ty(), refusal));
                self.tuning.insert(board.ty(), board.base.clone());
                has_dropped = true;
            }
        }
        has_dropped
    }

    fn check_every_subset(&mut self, board: &Board) -> Result<(), Refusal> {
        let tuning = &self.tuning[&board.ty()];
        for patches in subsets_with_any(&self.fitter.part.patches(), tuning) {
            for Difference { entry, after, .. } in board.differences(&board.base.only(&patches), &tuning.only(&patches))
            {
                if !entry.accepts(after) {
                    let reason =
                        format!("with {} applied, it {}", patches.iter().join(" and "), describe(entry.outlook(after)));
                    return Err(Refusal { change: self.describe(), reason, point: Some(entry.point) });
                }
                let need = entry.need(after);
                self.needs.extend((entry.asks_to_confirm(after) && entry.judge.wants_samples(need)).then_some(need));
            }
        }
        Ok(())
    }

    /// Once measured, a probe can object like any other point.
    fn ask_for_probes(&mut self, board: &Board) {
        let (judge, tuning, patch) = (&board.judges[0], &self.tuning[&board.ty()], self.fitter.part.patches()[0]);
        if judge.mode == Mode::Final || *tuning == board.base {
            return;
        }
        let mut needs = probes::of_thresholds(&judge.case, self.fitter.part, tuning);
        if Patch::OF_MMQ.contains(&patch) {
            for patches in [tuning.patches(), vec![patch]].into_iter().dedup() {
                needs.extend(probes::of_swaps(&judge.case, &board.base.only(&patches), &tuning.only(&patches)));
            }
        }
        self.needs.extend(needs.into_iter().filter(|need| judge.wants_samples(*need)));
    }

    /// All of the part, in words.
    fn describe(&self) -> String {
        let Fitter { part, .. } = self.fitter;
        let of_knobs = part.forms.iter().flat_map(|form| {
            shared_rules(&self.tuning, form.knob.name).into_iter().map(|shared| form.knob.describe(&shared.rule))
        });
        of_knobs.chain(part.rows.map(|table| format!("the {table} rows"))).join("; ")
    }
}

pub fn is_clear_gain(gain: Estimate, least: f64) -> bool {
    gain.gain >= least && gain.gain - GAIN_ERRORS * gain.standard_error() > least / 2.0
}

/// The sets of the tuning's patches that have any of `wanted` among them.
fn subsets_with_any(wanted: &[Patch], tuning: &TypeTuning) -> Vec<Vec<Patch>> {
    tuning.patches().into_iter().powerset().filter(|patches| patches.iter().any(|one| wanted.contains(one))).collect()
}

fn describe(outlook: Outlook) -> String {
    match outlook {
        Outlook::Loss(gain) | Outlook::Gain(gain) => format!("runs at {}", times(gain)),
        Outlook::Untimed | Outlook::OnlyScreened(_) | Outlook::Unproven => "has no confirmation samples".into(),
        Outlook::Unusable => "cannot be used".into(),
    }
}

/// A point at which either side lacks confirmation counts as gaining nothing. So screening never proves a change.
fn confirmed_gain(differences: &[Difference], least: f64) -> Verdict {
    let (mut terms, mut missing_after, mut missing_before, mut more) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let weighted = differences.iter().filter(|one| one.entry.weight > 0.0);
    for &Difference { entry, before, after } in weighted.sorted_by(|a, b| b.entry.weight.total_cmp(&a.entry.weight)) {
        let (judge, old, new) = (entry.judge, entry.need(before), entry.need(after));
        let is_missing = |need: &Need| judge.confirmed(*need).is_none() && judge.may_sample(*need);
        missing_after.extend(Some(new).filter(is_missing));
        missing_before.extend(Some(old).filter(is_missing));
        more.extend(judge.may_sample(new).then_some(new));
        let (before, after) = judge.confirmed(old).zip(judge.confirmed(new)).unwrap_or_default();
        terms.push(Term { time: entry.weight, before, after });
    }
    let gain = stats::combined(&terms);
    let error = gain.standard_error();
    if !missing_after.is_empty() {
        // Those samples may overturn the change, and what it replaces then needs none.
        Verdict::Open(missing_after)
    } else if is_clear_gain(gain, least) {
        Verdict::Enough
    } else if !missing_before.is_empty() {
        // The heaviest few points often settle it.
        missing_before.truncate(FEW_POINTS.max(missing_before.len() / 3));
        Verdict::Open(missing_before)
    } else if gain.gain + error >= least && !more.is_empty() {
        Verdict::Open(more)
    } else {
        Verdict::TooLittle(gain)
    }
}
