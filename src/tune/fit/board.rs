//! One type's points that a part can change, and how good a tuning is on them.

use super::price::FORBIDDEN;
use crate::domain::{Candidate, Family, Kernel, Patch, Pick, Point, QuantType, RowTable, TypeTuning};
use crate::levers::{Part, Route};
use crate::tune::judge::{Case, Judge, Need, Outlook};

/// What a point asks of a candidate that is to run there. A measured loss counts at any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// It has a weight: the candidate must have been screened, and must be confirmed.
    Fit,
    /// It is a check or a guard: the candidate must be confirmed.
    Check,
    /// It is a shape of the workload at another n. Another kernel must be confirmed. Another row need not: the probes
    /// see to those.
    Probe,
    /// It was drawn for some earlier tuning. The candidate is confirmed where that can still be done.
    Drawn,
}

/// One point on one card.
pub struct Entry<'a> {
    pub judge: &'a Judge<'a>,
    pub point: Point,
    pub stock: Pick,
    pub weight: f64,
    pub duty: Duty,
    /// It is a point of the user's models.
    is_reported: bool,
    stock_launch: Candidate,
    /// What the earlier parts have it run, which is not this part's to answer for.
    inherited: Runs,
    /// Of the candidates that have been tried here. A fit asks for them many thousand times.
    outlooks: Vec<(Candidate, Outlook)>,
}

/// A user may apply a patch without the others, so a point has its say on both.
#[derive(Clone, Copy, PartialEq)]
pub struct Both<T> {
    pub with_all_patches: T,
    pub alone: T,
}

pub type Runs = Both<Candidate>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// The weighted time.
    pub time: f64,
    pub objections: u32,
}

impl Score {
    pub fn cost(self, fine: f64) -> f64 {
        self.time + fine * f64::from(self.objections)
    }

    pub fn strict_cost(self) -> f64 {
        self.cost(FORBIDDEN)
    }
}

impl std::iter::Sum for Score {
    fn sum<I: Iterator<Item = Score>>(scores: I) -> Score {
        scores.fold(Score::default(), |a, b| Score { time: a.time + b.time, objections: a.objections + b.objections })
    }
}

impl Entry<'_> {
    pub fn candidate(&self, tuning: &TypeTuning) -> Candidate {
        self.on_route(&self.route(tuning), tuning)
    }

    pub fn runs(&self, tunings: &Both<TypeTuning>) -> Runs {
        Both { with_all_patches: self.candidate(&tunings.with_all_patches), alone: self.candidate(&tunings.alone) }
    }

    pub fn route(&self, tuning: &TypeTuning) -> Route {
        Route::new(self.judge.case.space.target, tuning, &self.point, self.stock)
    }

    pub fn runs_on(&self, routes: &Both<Route>, tunings: &Both<TypeTuning>) -> Runs {
        Both {
            with_all_patches: self.on_route(&routes.with_all_patches, &tunings.with_all_patches),
            alone: self.on_route(&routes.alone, &tunings.alone),
        }
    }

    fn on_route(&self, route: &Route, tuning: &TypeTuning) -> Candidate {
        self.as_candidate(route.launch(self.judge.case.space.target, tuning, &self.point))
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

    pub fn asks_to_confirm(&self, candidate: Candidate) -> bool {
        self.duty != Duty::Probe || self.is_other_kernel(candidate)
    }

    /// Whether `candidate` may run here, once it has been confirmed.
    pub fn accepts(&self, candidate: Candidate) -> bool {
        match self.outlook(candidate) {
            Outlook::Gain(_) | Outlook::Untimed => true,
            // A row was picked from many by its screening on the models' points, which so flatters it. A kernel was
            // not, nor a narrower one of upstream's dense rows.
            Outlook::OnlyScreened(_) => {
                !self.is_reported || self.is_other_kernel(candidate) || self.is_stock_dense_row(candidate)
            }
            Outlook::Unproven => self.duty == Duty::Drawn || !self.asks_to_confirm(candidate),
            Outlook::Loss(_) | Outlook::Unusable => false,
        }
    }

    /// Its weighted time. BLAS is charged its margin where it takes over from another kernel.
    pub fn time(&self, candidate: Candidate) -> f64 {
        if self.weight == 0.0 {
            return 0.0;
        }
        let takes_over = candidate.is_blas() && self.stock.kernel != Kernel::Blas;
        let margin = if takes_over { self.judge.case.space.policy.blas_margin / 100.0 } else { 0.0 };
        self.weight * (-self.outlook(candidate).gain().unwrap_or(0.0)).exp() * (1.0 + margin)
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
}

/// A point at which two tunings run different candidates.
pub struct Difference<'a> {
    pub entry: &'a Entry<'a>,
    pub before: Candidate,
    pub after: Candidate,
}

/// What screening says is gained on the points that differ. NaN if none of them has a weight.
pub fn screened_gain(differences: &[Difference]) -> f64 {
    let before: f64 = differences.iter().map(|one| one.entry.time(one.before)).sum();
    let after: f64 = differences.iter().map(|one| one.entry.time(one.after)).sum();
    f64::ln(before / after)
}

pub struct Board<'a> {
    /// One for each card. The cards have an equal say.
    pub judges: &'a [Judge<'a>],
    /// What the other parts have decided so far.
    pub base: TypeTuning,
    pub entries: Vec<Entry<'a>>,
    patches: Vec<Patch>,
    /// Such a table may take settings that were screened for the shared one, and so at other points.
    has_own_table: bool,
}

impl<'a> Board<'a> {
    pub fn new(judges: &'a [Judge<'a>], part: &Part, base: TypeTuning) -> Board<'a> {
        let has_own_table = part.rows.is_some_and(|table| table != RowTable::Shared);
        let mut board = Board { judges, base, entries: Vec::new(), patches: part.patches(), has_own_table };
        let base = board.both(board.base.clone());
        board.entries = judges.iter().flat_map(|judge| entries_of(judge, part, &base)).collect();
        board.entries.iter_mut().for_each(|entry| entry.weight /= judges.len() as f64);
        board
    }

    /// That of the first card, for what all cards have in common.
    pub fn case(&self) -> Case<'a> {
        self.judges[0].case
    }

    pub fn ty(&self) -> QuantType {
        self.case().problem.ty
    }

    pub fn both(&self, tuning: TypeTuning) -> Both<TypeTuning> {
        Both { alone: tuning.only(&self.patches), with_all_patches: tuning }
    }

    pub fn score_at(&self, entry: &Entry, runs: Runs) -> Score {
        Score { time: entry.time(runs.with_all_patches), objections: self.objects(entry, runs).into() }
    }

    fn objects(&self, entry: &Entry, Runs { with_all_patches: candidate, alone }: Runs) -> bool {
        let is_new = candidate != entry.inherited.with_all_patches;
        if is_new && (!entry.accepts(candidate) || self.is_unscreened(entry, candidate)) {
            return true;
        }
        let is_new_alone = alone != candidate && alone != entry.inherited.alone;
        is_new_alone && !entry.accepts(alone)
    }

    fn is_unscreened(&self, entry: &Entry, candidate: Candidate) -> bool {
        let is_worth_a_try = || self.has_own_table && entry.has_tried_j_of(candidate);
        entry.duty == Duty::Fit && entry.outlook(candidate) == Outlook::Untimed && !is_worth_a_try()
    }

    pub fn score(&self, tuning: &TypeTuning) -> Score {
        let tunings = self.both(tuning.clone());
        self.entries.iter().map(|entry| self.score_at(entry, entry.runs(&tunings))).sum()
    }

    pub fn differences(&self, before: &TypeTuning, after: &TypeTuning) -> Vec<Difference<'_>> {
        let at = |entry| Difference { entry, before: entry.candidate(before), after: entry.candidate(after) };
        self.entries.iter().filter(|_| before != after).map(at).filter(|one| one.before != one.after).collect()
    }
}

/// The measured points that `part` reaches.
fn entries_of<'a>(judge: &'a Judge<'a>, part: &Part, base: &Both<TypeTuning>) -> Vec<Entry<'a>> {
    let case @ Case { space, problem, evidence } = judge.case;
    let (weights, mut entries) = (problem.weights(evidence, part), Vec::new());
    for (point, stock) in case.measured().filter(|(point, stock)| part.reaches(space.target, point, *stock)) {
        let weight = weights.get(&point).copied().unwrap_or(0.0);
        let duty = if weight > 0.0 {
            Duty::Fit
        } else if problem.points.contains(&point) {
            Duty::Check
        } else if problem.shapes.contains(&point.shape) {
            Duty::Probe
        } else {
            Duty::Drawn
        };
        let tried = [Candidate::Stock].into_iter().chain(evidence.points[&point].trials.keys().copied());
        let [with_all_patches, alone] =
            [&base.with_all_patches, &base.alone].map(|tuning| space.candidate(tuning, &point, stock));
        entries.push(Entry {
            judge,
            point,
            stock,
            weight,
            duty,
            is_reported: problem.reported.contains(&point),
            inherited: Runs { with_all_patches, alone },
            stock_launch: space.launch(&TypeTuning::STOCK, &point, stock),
            outlooks: tried.map(|candidate| (candidate, judge.outlook(Need { point, candidate }, stock))).collect(),
        });
    }
    entries
}
