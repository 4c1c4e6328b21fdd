//! All that the search may ask of the levers, for one GPU and one tree.

use itertools::Itertools;

use super::knobs::{self, Group};
use super::{Knob, Part, RuleForm, fused, knob, moe, route};
use crate::domain::{Candidate, Kernel, LeverName, Pick, Point, Policy, QuantType, RowTable, TypeTuning};
use crate::upstream::Target;

#[derive(Clone, Copy)]
pub struct Space<'a> {
    pub target: &'a Target,
    pub policy: &'a Policy,
}

impl Space<'_> {
    pub fn allows(&self, lever: LeverName) -> bool {
        self.policy.levers.contains(&lever)
    }

    pub fn tunes_mmvq(&self, ty: QuantType) -> bool {
        self.allows(LeverName::Mmvq) && self.target.small_batches.types.contains(&ty)
    }

    pub fn sms(&self) -> u32 {
        self.target.limits.sms
    }

    /// In the order in which they are decided.
    pub fn parts(&self) -> Vec<Part> {
        let mut parts = knobs::groups().iter().map(|group| self.part(group)).collect_vec();
        parts.retain(|part| !part.types.is_empty());
        // With nothing in between, there is no reason to fit a part again.
        let knobs_of = |part: &Part| part.forms.iter().map(|form| form.knob.name).collect_vec();
        parts.dedup_by_key(|part| (knobs_of(part), part.rows));
        parts
    }

    fn part(&self, group: &Group) -> Part {
        let forms = group.knobs.iter().filter_map(|knob| self.form(knob)).collect_vec();
        let rows = group.rows.filter(|table| self.allows(table.lever()));
        let types = match rows {
            Some(RowTable::Fused) => fused::types(self.target),
            Some(RowTable::Shared | RowTable::Moe) => knob::mmq_types(self.target),
            None => forms.iter().flat_map(|form| &form.types).copied().unique().collect(),
        };
        Part { forms, rows, types }
    }

    fn form(&self, knob: &'static Knob) -> Option<RuleForm> {
        let form = RuleForm::new(knob, self.target);
        if knob.name == moe::WIDTH.name {
            return Some(RuleForm { values: moe::values(self), ..form }).filter(|form| !form.values.is_empty());
        }
        (self.allows(knob.name.lever) && !form.types.is_empty()).then_some(form)
    }

    /// What runs at `point` under `tuning`, where the unchanged tree picks `stock`.
    pub fn launch(&self, tuning: &TypeTuning, point: &Point, stock: Pick) -> Candidate {
        route::launch(self.target, tuning, point, stock)
    }

    /// The same, but [`Candidate::Stock`] if that is what the unchanged tree runs.
    pub fn candidate(&self, tuning: &TypeTuning, point: &Point, stock: Pick) -> Candidate {
        self.as_candidate(self.launch(tuning, point, stock), point, stock)
    }

    pub fn as_candidate(&self, launch: Candidate, point: &Point, stock: Pick) -> Candidate {
        if launch == self.launch(&TypeTuning::STOCK, point, stock) { Candidate::Stock } else { launch }
    }

    /// What upstream picks if `kernel` runs `point`.
    pub fn pick_with(&self, point: &Point, kernel: Kernel) -> Pick {
        route::pick_with(self.target, point, kernel)
    }

    /// What upstream usually picks, for a point that has not run yet.
    pub fn usual_pick(&self, point: &Point) -> Pick {
        route::usual_pick(self.target, point)
    }
}
