//! How good a tuning is, over the points that one part can change.

use crate::domain::{Candidate, Family, Kernel, Patch, Pick, Point, RowTable, TypeTuning};
use crate::levers::Part;
use crate::tune::judge::{Judge, Need, Outlook};

/// What a point asks of a candidate that is to run there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// Rules are fitted on it: the candidate must have been screened, and must be confirmed.
    Fit,
    /// The candidate must be confirmed.
    Prove,
    /// It is no point of the workload, but has been measured for some reason. A loss there counts like any other, and
    /// another kernel must be confirmed. Another row need not: the probes see to those.
    Veto,
}

/// One point on one card.
pub struct Entry<'a> {
    pub judge: &'a Judge<'a>,
    pub point: Point,
    pub stock: Pick,
    /// The weights add up to 1 over the entries that the earlier parts leave to this one.
    pub weight: f64,
    pub duty: Duty,
    /// It is a point of the user's models.
    is_reported: bool,
    stock_launch: Candidate,
    /// What the earlier parts have it run, which is not this part's to answer for.
    inherited: Candidate,
    /// The same, with only this part's patch applied.
    inherited_alone: Candidate,
    /// Of the candidates that have been tried here. A fit asks for them many thousand times.
    outlooks: Vec<(Candidate, Outlook)>,
}

impl Entry<'_> {
    pub fn candidate(&self, tuning: &TypeTuning) -> Candidate {
        self.as_candidate(self.judge.case.space.launch(tuning, &self.point, self.stock))
    }

    /// What stock launches is timed under the name of stock.
    pub fn as_candidate(&self, launch: Candidate) -> Candidate {
        if launch == self.stock_launch { Candidate::Stock } else { launch }
    }

    pub fn as_launch(&self, candidate: Candidate) -> Candidate {
        if candidate == Candidate::Stock { self.stock_launch } else { candidate }
    }

    pub fn need(&self, candidate: Candidate) -> Need {
        Need { point: self.point, candidate }
    }

    pub fn outlook(&self, candidate: Candidate) -> Outlook {
        let known = self.outlooks.iter().find(|(tried, _)| *tried == candidate);
        known.map_or_else(|| self.judge.outlook(self.need(candidate), self.stock), |(_, outlook)| *outlook)
    }

    pub fn must_confirm(&self, candidate: Candidate) -> bool {
        self.duty != Duty::Veto || self.is_other_kernel(candidate)
    }

    /// Whether `part` still reaches it, now that an earlier part may have handed it to another kernel.
    fn is_left_to(&self, part: &Part) -> bool {
        let handed_to = self.inherited.kernel().filter(|kernel| *kernel != self.stock.kernel);
        handed_to.is_none_or(|kernel| (part.reaches)(&self.point, self.judge.case.space.pick_with(&self.point, kernel)))
    }

    /// Whether some row of the same J has run here.
    fn has_tried_j_of(&self, candidate: Candidate) -> bool {
        let j_of = |candidate: Candidate| candidate.row().map(|row| row.j);
        j_of(candidate).is_some() && self.outlooks.iter().any(|(tried, _)| j_of(*tried) == j_of(candidate))
    }

    fn is_stock_dense_row(&self, candidate: Candidate) -> bool {
        self.point.family() == Family::Dense
            && self.judge.case.space.stock_kernel(self.point.shape.ty, candidate) == Some(candidate)
    }

    fn is_other_kernel(&self, candidate: Candidate) -> bool {
        candidate.kernel().is_some_and(|kernel| kernel != self.stock.kernel)
    }

    /// Whether `candidate` may run here, once it has been confirmed.
    pub fn accepts(&self, candidate: Candidate, outlook: Outlook) -> bool {
        match outlook {
            Outlook::Gain(_) | Outlook::Untimed => true,
            // A row was picked from many by its screening on the models' points, which so flatters it. A kernel was
            // not, nor a narrower one of upstream's dense rows.
            Outlook::OnlyScreened(_) => {
                !self.is_reported || self.is_other_kernel(candidate) || self.is_stock_dense_row(candidate)
            }
            Outlook::Unproven => !self.must_confirm(candidate),
            Outlook::Loss(_) | Outlook::Unusable => false,
        }
    }

    /// Its weighted time, with stock's as 1. BLAS is charged its margin where it takes over from another kernel.
    fn time(&self, candidate: Candidate, outlook: Outlook) -> f64 {
        let gain = match outlook {
            _ if self.weight == 0.0 => return 0.0,
            Outlook::Gain(gain) | Outlook::OnlyScreened(gain) | Outlook::Loss(gain) => gain,
            Outlook::Untimed | Outlook::Unproven | Outlook::Unusable => 0.0,
        };
        let takes_over = matches!(candidate, Candidate::Blas(_)) && self.stock.kernel != Kernel::Blas;
        let margin = if takes_over { self.judge.case.space.policy.blas_margin / 100.0 } else { 0.0 };
        self.weight * (-gain).exp() * (1.0 + margin)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The weighted time, in which stock takes 1 at each entry.
    pub time: f64,
    /// The entries that do not accept it, per card.
    pub objections: f64,
}

/// What going from one tuning to another does to the points at which they differ, by screening.
pub struct Difference {
    /// NaN if they differ at no point that has a weight.
    pub gain: f64,
    /// The point that loses most, if any loses more than is allowed, and its gain.
    pub worst: Option<(Point, f64)>,
}

/// A tuning, and what remains of it when only the patch being fitted is applied.
#[derive(Clone)]
pub struct Variants {
    pub whole: TypeTuning,
    alone: Option<TypeTuning>,
}

pub struct Scoreboard<'a> {
    pub entries: Vec<Entry<'a>>,
    cards: usize,
    patch: Patch,
    /// Such a table may take settings that were screened for the shared one, and so at other points.
    has_own_table: bool,
}

impl<'a> Scoreboard<'a> {
    /// `judges` are one type's, a card each. The cards have an equal say.
    pub fn new(judges: &'a [Judge<'a>], part: &Part, base: &TypeTuning) -> Scoreboard<'a> {
        let mut entries: Vec<Entry> = judges.iter().flat_map(|judge| entries_of(judge, part, base)).collect();
        let total: f64 = entries.iter().filter(|entry| entry.is_left_to(part)).map(|entry| entry.weight).sum();
        entries.iter_mut().filter(|_| total > 0.0).for_each(|entry| entry.weight /= total);
        let has_own_table = part.rows.is_some_and(|table| table != RowTable::Shared);
        Scoreboard { entries, cards: judges.len(), patch: part.patch, has_own_table }
    }

    pub fn variants(&self, whole: TypeTuning) -> Variants {
        Variants { alone: Some(whole.only(&[self.patch])).filter(|alone| *alone != whole), whole }
    }

    /// A user may apply the patch alone, so an entry must accept that too.
    pub fn score_at(&self, entry: &Entry, variants: &Variants) -> (Candidate, Score) {
        let candidate = entry.candidate(&variants.whole);
        let outlook = entry.outlook(candidate);
        let is_worth_a_try = self.has_own_table && entry.has_tried_j_of(candidate);
        let is_unscreened = entry.duty == Duty::Fit && outlook == Outlook::Untimed && !is_worth_a_try;
        let alone = variants.alone.as_ref().map(|alone| entry.candidate(alone)).filter(|alone| *alone != candidate);
        let accepted = (candidate == entry.inherited || (entry.accepts(candidate, outlook) && !is_unscreened))
            && alone.is_none_or(|alone| alone == entry.inherited_alone || entry.accepts(alone, entry.outlook(alone)));
        let objections = if accepted { 0.0 } else { 1.0 / self.cards as f64 };
        (candidate, Score { time: entry.time(candidate, outlook), objections })
    }

    pub fn accepts(&self, tuning: &TypeTuning) -> bool {
        let variants = self.variants(tuning.clone());
        self.entries.iter().all(|entry| self.score_at(entry, &variants).1.objections == 0.0)
    }

    pub fn difference(&self, before: &TypeTuning, after: &TypeTuning) -> Difference {
        let (mut old_time, mut new_time, mut worst) = (0.0, 0.0, None::<(Point, f64)>);
        for entry in &self.entries {
            let (old, new) = (entry.candidate(before), entry.candidate(after));
            if old == new {
                continue;
            }
            old_time += entry.time(old, entry.outlook(old));
            new_time += entry.time(new, entry.outlook(new));
            if let Outlook::Loss(gain) = entry.outlook(new)
                && worst.is_none_or(|(_, lowest)| gain < lowest)
            {
                worst = Some((entry.point, gain));
            }
        }
        Difference { gain: f64::ln(old_time / new_time), worst }
    }
}

/// The measured points of the workload's shapes that `part` reaches.
fn entries_of<'a>(judge: &'a Judge<'a>, part: &Part, base: &TypeTuning) -> Vec<Entry<'a>> {
    let base_alone = base.only(&[part.patch]);
    let (problem, evidence) = (judge.case.problem, judge.case.evidence);
    let weights = problem.weights(evidence, part);
    let mut entries = Vec::new();
    for (&point, at) in evidence.points.iter().filter(|(point, _)| problem.shapes.contains(&point.shape)) {
        let Some(stock) = evidence.pick(&point).filter(|stock| (part.reaches)(&point, *stock)) else { continue };
        let weight = weights.get(&point).copied().unwrap_or(0.0);
        let duty = match problem.points.contains(&point) {
            _ if weight > 0.0 => Duty::Fit,
            true => Duty::Prove,
            false => Duty::Veto,
        };
        let tried = [Candidate::Stock].into_iter().chain(at.trials.keys().copied());
        entries.push(Entry {
            judge,
            point,
            stock,
            weight,
            duty,
            is_reported: problem.reported.contains(&point),
            inherited: judge.case.space.candidate(base, &point, stock),
            inherited_alone: judge.case.space.candidate(&base_alone, &point, stock),
            stock_launch: judge.case.space.launch(&TypeTuning::STOCK, &point, stock),
            outlooks: tried.map(|candidate| (candidate, judge.outlook(Need { point, candidate }, stock))).collect(),
        });
    }
    entries
}
