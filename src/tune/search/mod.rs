//! The search of one type: what to build and measure next. It asks only for what the evidence lacks, and so resumes.

mod ask;
mod audit;
mod follow;
mod race;
mod scout;
mod screen;
mod settle;
mod unseen;

use anyhow::{Result, bail};
use itertools::Itertools;
use strum::VariantArray;

use super::decide::{Draft, decide_part};
use super::judge::{Case, Judge, Mode, Need};
use super::{AuditRequest, Bench, Evidence, Problem};
use crate::domain::{Candidate, Change, LeverName, Levers, Policy, RowSet, RowTable, Stage, Strategy, TypeTuning};
use crate::levers::{Part, RowSpace, Space};
use screen::Shortlist;

pub use follow::{Leads, Lineup, run_in_turn};
pub use race::{Race, races};
pub use settle::settle;

/// One point in this many also times stock against itself.
const TWIN_SPACING: usize = 11;
/// Confirming one proposal can bring up the next; after this many rounds, what is proven stands.
const CONFIRM_ROUNDS: usize = 16;
/// A run also confirms what these sets of levers would choose, so that `emit --levers` can decide them.
const SMALLER_SETS: [&[LeverName]; 4] = [
    &[LeverName::MoeWidth],
    &[LeverName::Table, LeverName::MoeWidth],
    &[LeverName::MoeWidth, LeverName::MoeRows],
    &[LeverName::Dispatch],
];
/// The levers that no row of ours has much say in.
const WITHOUT_ROWS: [LeverName; 5] =
    [LeverName::Dispatch, LeverName::BlasType, LeverName::Dequantize, LeverName::Mmvq, LeverName::Few];

/// The kernels of another run's rows that are legal here, each with stock's for its J.
pub fn carried_kernels(case: &Case) -> Vec<Candidate> {
    let (space, ty) = (case.space, case.problem.ty);
    let mut kernels = Vec::new();
    for tuning in space.parts().iter().filter_map(|part| case.carried(part, &TypeTuning::STOCK)) {
        for change in space.changes(ty, &tuning) {
            let Change::Row { table, row } = change else { continue };
            let rows = RowSpace::new(space, ty, RowSet { table, fallback: row.fallback });
            let settings = [row.setting].into_iter().chain(rows.stock_setting(row.j));
            kernels.extend(settings.map(|setting| rows.kernel(row.j, setting)));
        }
    }
    kernels
}

pub struct Search<'a> {
    pub space: Space<'a>,
    pub problem: Problem,
    pub strategy: &'a Strategy,
    pub evidence: Evidence,
    pub bench: &'a mut dyn Bench,
}

impl Search<'_> {
    pub fn case(&self) -> Case<'_> {
        Case { space: self.space, problem: &self.problem, evidence: &self.evidence }
    }

    /// Finds and confirms this type's rows, and screens all else. [`settle`] then fits the rules to all types at once.
    pub fn run(&mut self) -> Result<()> {
        if self.problem.carried.is_some() {
            return self.run_carried();
        }
        // These compile while the harness does, before we can see where MMQ runs.
        self.build(race::first_kernels(&races(&self.case(), self.space), self.strategy))?;
        self.audit_stock()?;
        self.time_stock()?;
        let finalists = self.scout()?;
        let shortlist = Shortlist::open(&finalists);
        self.search_own_levers(self.space.policy.levers.clone(), &shortlist)?;
        self.smaller_sets().into_iter().try_for_each(|levers| self.search(levers, &shortlist, |_| true))
    }

    /// Times only another run's changes against stock, and so has nothing to scout.
    fn run_carried(&mut self) -> Result<()> {
        self.build(carried_kernels(&self.case()))?;
        self.audit_stock()?;
        self.time_stock()?;
        self.bench.scouting_is_over(&[]);
        self.search_own_levers(self.space.policy.levers.clone(), &Shortlist::open(&[]))
    }

    /// Confirms here all that another card has confirmed, so that a merge can judge that card's changes on this one.
    pub fn confirm_as(&mut self, other: &Evidence) -> Result<()> {
        let mut needs = Vec::new();
        for (&point, at) in other.points.iter().filter(|(point, _)| self.problem.shapes.contains(&point.shape)) {
            let confirmed = at
                .trials
                .iter()
                .filter(|(candidate, trial)| **candidate != Candidate::Twin && trial.confirmed().is_some());
            let possible = confirmed.filter(|(candidate, _)| self.space.can_run(self.problem.ty, **candidate));
            needs.extend(possible.map(|(&candidate, _)| Need { point, candidate }));
        }
        self.check_on_outliers(&needs)?;
        self.once(Stage::Confirm, needs)
    }

    /// A failure may have been the machine's, so it is tried again in every run.
    fn audit_stock(&mut self) -> Result<()> {
        if !self.space.target.types.contains_key(&self.problem.ty)
            || self.evidence.audit(&TypeTuning::STOCK).is_some_and(|audit| audit.fault.is_none())
        {
            return Ok(());
        }
        self.evidence.add(&self.bench.audit(&AuditRequest::default())?);
        match self.evidence.audit(&TypeTuning::STOCK).and_then(|audit| audit.fault.as_ref()) {
            Some(fault) => {
                bail!("the unchanged {} table {fault}; without a sound stock, nothing can be tuned", self.problem.ty)
            }
            None => Ok(()),
        }
    }

    /// Stock's kernel and time at every point, and the noise floor. A point that was skipped gets another try.
    fn time_stock(&mut self) -> Result<()> {
        let points = self.problem.points.iter().enumerate();
        let needs = points.filter(|(_, point)| !self.evidence.has(point, Stage::Confirm, Candidate::Stock)).map(
            |(index, &point)| Need {
                point,
                candidate: if index.is_multiple_of(TWIN_SPACING) { Candidate::Twin } else { Candidate::Stock },
            },
        );
        self.measure(Stage::Confirm, needs.collect())
    }

    fn smaller_sets(&self) -> Vec<Levers> {
        let own = &self.space.policy.levers;
        let single = own.iter().filter(|_| self.strategy.exhaustive).map(|lever| Levers::from([*lever]));
        let smaller = SMALLER_SETS.iter().map(|set| set.iter().copied().collect::<Levers>()).chain(single);
        smaller.filter(|set| set.is_subset(own) && set != own).unique().collect()
    }

    /// What needs no row of ours. The GPU would idle otherwise, so this type's own rules are confirmed too.
    fn search_while_rows_compile(&mut self) -> Result<()> {
        let levers = &self.space.policy.levers & &Levers::from(WITHOUT_ROWS);
        let has_rows = |set: &Levers| RowTable::VARIANTS.iter().any(|table| set.contains(&table.lever()));
        let mut sets = [levers].into_iter().chain(self.smaller_sets()).filter(|set| !has_rows(set));
        sets.try_for_each(|levers| self.search(levers, &Shortlist::open(&[]), |_| true))
    }

    /// Rules without rows will be those of all types together, so samples for this type's own would be wasted.
    fn search_own_levers(&mut self, levers: Levers, shortlist: &Shortlist) -> Result<()> {
        self.search(levers, shortlist, |part| part.rows.is_some())
    }

    /// Screens and decides part by part, each on top of those before it.
    fn search(&mut self, levers: Levers, shortlist: &Shortlist, is_confirmed: fn(&Part) -> bool) -> Result<()> {
        let policy = Policy { levers, ..self.space.policy.clone() };
        let space = Space { policy: &policy, ..self.space };
        let (ty, mut tuning) = (self.problem.ty, TypeTuning::STOCK);
        for part in space.parts().iter().filter(|part| part.types.contains(&ty)) {
            self.screen(space, part, &tuning, shortlist)?;
            let mut draft = self.draft(space, part, &tuning);
            for _ in 0..CONFIRM_ROUNDS {
                if draft.needs.is_empty() || !is_confirmed(part) {
                    break;
                }
                self.sample_more(draft.needs.into_iter().collect())?;
                draft = self.draft(space, part, &tuning);
            }
            tuning = draft.decision.tuning;
        }
        Ok(())
    }

    /// `part` decided for this type alone.
    fn draft(&self, space: Space, part: &Part, base: &TypeTuning) -> Draft {
        let mut drafts = [Draft::starting_from(base.clone())];
        decide_part(part, &[vec![Judge::new(Case { space, ..self.case() }, Mode::Exploring)]], &mut drafts);
        let [draft] = drafts;
        draft
    }
}
