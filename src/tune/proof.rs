//! Holds a fitted part against the confirmation samples, and asks for those that are missing.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::fit::Fitter;
use super::fit::score::Entry;
use super::judge::{Mode, Need, Outlook, Refusal, times};
use super::probes;
use crate::domain::stats::{self, Estimate, Term};
use crate::domain::{Patch, TypeTuning};

/// A change must clear half the minimum gain by this many standard errors. A sweep makes hundreds of
/// such tests, and all of them together should pass a change of no effect less than once in a hundred sweeps.
const GAIN_ERRORS: f64 = 3.5;

/// What is left of a part's tuning, and what that is waiting for.
pub struct Proof {
    pub tuning: TypeTuning,
    pub needs: BTreeSet<Need>,
    pub refusals: Vec<Refusal>,
}

/// What fresh samples say of a change's gain.
enum Verdict {
    Enough,
    /// More samples of these could tell.
    Open(Vec<Need>),
    TooLittle(Estimate),
}

pub fn prove(fitter: &Fitter, tuning: TypeTuning) -> Proof {
    let mut proof = Proof { tuning, needs: BTreeSet::new(), refusals: Vec::new() };
    while proof.drop_a_change(fitter) {}
    if proof.tuning == fitter.base {
        return proof;
    }
    let description = fitter.changes(&proof.tuning).into_iter().map(|(change, _)| change).join("; ");
    let holds = proof.gains(fitter, &fitter.base, &description) && proof.loses_nothing(fitter, &description);
    if holds {
        proof.ask_for_probes(fitter);
        return proof;
    }
    Proof { tuning: fitter.base.clone(), needs: BTreeSet::new(), ..proof }
}

impl Proof {
    /// Takes out the first change that does not gain enough by itself, unless the others need it.
    fn drop_a_change(&mut self, fitter: &Fitter) -> bool {
        for (change, without) in fitter.changes(&self.tuning) {
            if !self.gains(fitter, &without, &change) && fitter.is_acceptable(&without) {
                self.tuning = without;
                self.needs.clear();
                return true;
            }
        }
        false
    }

    /// Whether the tuning gains enough over `before`, on the points at which they differ.
    fn gains(&mut self, fitter: &Fitter, before: &TypeTuning, change: &str) -> bool {
        let screened = fitter.board.difference(before, &self.tuning).gain;
        if screened.is_nan() || screened < fitter.judges[0].min_gain() {
            return false;
        }
        match confirmed_gain(fitter, before, &self.tuning) {
            Verdict::Enough => true,
            Verdict::Open(needs) => {
                self.needs.extend(needs);
                true
            }
            Verdict::TooLittle(Estimate { gain, low, high, .. }) => {
                let reason =
                    format!("{} on fresh samples ({} to {}) is no clear gain", times(gain), times(low), times(high));
                self.refusals.push(Refusal { change: change.to_owned(), reason, point: None });
                false
            }
        }
    }

    /// Whether every point accepts the part, whichever of the other patches are applied with it.
    fn loses_nothing(&mut self, fitter: &Fitter, change: &str) -> bool {
        for patches in subsets_with(fitter.part.patch, &self.tuning) {
            let (before, after) = (fitter.base.only(&patches), self.tuning.only(&patches));
            for entry in &fitter.board.entries {
                let candidate = entry.candidate(&after);
                if candidate == entry.candidate(&before) {
                    continue;
                }
                let outlook = entry.outlook(candidate);
                if !entry.accepts(candidate, outlook) {
                    let reason = format!("with {} applied, it {}", patches.iter().join(" and "), describe(outlook));
                    self.refusals.push(Refusal { change: change.to_owned(), reason, point: Some(entry.point) });
                    return false;
                }
                let need = entry.need(candidate);
                self.needs.extend((entry.must_confirm(candidate) && entry.judge.wants_samples(need)).then_some(need));
            }
        }
        true
    }

    /// Once measured, a probe can object like any other point.
    fn ask_for_probes(&mut self, fitter: &Fitter) {
        let judge = &fitter.judges[0];
        if judge.mode == Mode::Final {
            return;
        }
        let mut needs = probes::of_thresholds(&judge.case, fitter.part, &self.tuning);
        if Patch::OF_MMQ.contains(&fitter.part.patch) {
            for patches in [self.tuning.patches(), vec![fitter.part.patch]].into_iter().dedup() {
                needs.extend(probes::of_swaps(&judge.case, &fitter.base.only(&patches), &self.tuning.only(&patches)));
            }
        }
        self.needs.extend(needs.into_iter().filter(|need| judge.wants_samples(*need)));
    }
}

pub fn is_clear_gain(gain: Estimate, least: f64) -> bool {
    gain.gain >= least && gain.gain - GAIN_ERRORS * gain.standard_error() > least / 2.0
}

/// The sets of the tuning's patches that have `patch` among them.
fn subsets_with(patch: Patch, tuning: &TypeTuning) -> Vec<Vec<Patch>> {
    tuning.patches().into_iter().powerset().filter(|patches| patches.contains(&patch)).collect()
}

fn describe(outlook: Outlook) -> String {
    match outlook {
        Outlook::Loss(gain) | Outlook::Gain(gain) => format!("runs at {}", times(gain)),
        Outlook::Untimed | Outlook::OnlyScreened(_) | Outlook::Unproven => "has no confirmation samples".into(),
        Outlook::Unusable => "cannot be used".into(),
    }
}

/// A point at which either side lacks confirmation counts as gaining nothing. So screening never proves a change.
fn confirmed_gain(fitter: &Fitter, before: &TypeTuning, after: &TypeTuning) -> Verdict {
    let differs = |entry: &&Entry| entry.weight > 0.0 && entry.candidate(before) != entry.candidate(after);
    let (mut terms, mut missing_after, mut missing_before, mut more) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for entry in fitter.board.entries.iter().filter(differs) {
        let (judge, old, new) = (entry.judge, entry.need(entry.candidate(before)), entry.need(entry.candidate(after)));
        let is_missing = |need: &Need| judge.confirmed(*need).is_none() && judge.may_sample(*need);
        missing_after.extend(Some(new).filter(is_missing));
        missing_before.extend(Some(old).filter(is_missing));
        more.extend(judge.may_sample(new).then_some(new));
        let (before, after) = judge.confirmed(old).zip(judge.confirmed(new)).unwrap_or_default();
        terms.push(Term { time: entry.weight, before, after });
    }
    let (gain, least) = (stats::combined(&terms), fitter.judges[0].min_gain());
    let error = gain.standard_error();
    if !missing_after.is_empty() {
        // Those samples may overturn the change, and what it replaces then needs none.
        Verdict::Open(missing_after)
    } else if is_clear_gain(gain, least) {
        Verdict::Enough
    } else if !missing_before.is_empty() {
        Verdict::Open(missing_before)
    } else if gain.gain + error >= least && !more.is_empty() {
        Verdict::Open(more)
    } else {
        Verdict::TooLittle(gain)
    }
}
