//! The decision for one type: a pure function of its evidence and the policy.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::judge::{Judge, Need, row_objection};
use super::{Evidence, Policy, Problem, Refusal, dense, dispatch, moe, table};
use crate::upstream::Lever;
use crate::upstream::tuning::TypeTuning;

#[derive(Clone, Debug, Default)]
pub struct Decision {
    pub tuning: TypeTuning,
    pub refusals: Vec<Refusal>,
}

/// The best tuning that the confirmation samples prove.
pub fn decide(problem: &Problem, policy: &Policy, evidence: &Evidence) -> Decision {
    let decision = match explore(problem, policy, evidence) {
        (decision, needs) if needs.is_empty() => decision,
        _ => run(Judge::new(problem, policy, evidence, false)).0,
    };
    let audit = evidence.audits.get(&decision.tuning.mmq_digest());
    let Some(fault) = audit.and_then(|audit| audit.fault.clone()).filter(|_| decision.tuning.changes_mmq()) else {
        return decision;
    };
    let levers = policy.levers.iter().copied().filter(|lever| *lever == Lever::Dispatch).collect();
    let mut rest = decide(problem, &Policy { levers, ..policy.clone() }, evidence);
    rest.refusals.push(Refusal {
        change: "every change to MMQ".into(),
        reason: format!("the finished table {fault}"),
        point: None,
    });
    rest
}

/// The best tuning if all that is unconfirmed holds, and the samples that would confirm it.
pub(super) fn explore(problem: &Problem, policy: &Policy, evidence: &Evidence) -> (Decision, BTreeSet<Need>) {
    run(Judge::new(problem, policy, evidence, true))
}

/// Each lever is decided on top of those before it, and must also hold without them.
fn run(mut judge: Judge) -> (Decision, BTreeSet<Need>) {
    let Judge { problem, policy, evidence, .. } = judge;
    let may = |lever: Lever| policy.levers.contains(&lever);
    let mut tuning = TypeTuning::default();
    for fallback in [false, true].into_iter().filter(|_| !problem.ty.is_float()) {
        let voters = judge.voters(fallback);
        let paired = tuning.classes[0].moe.as_ref().and_then(|rule| rule.rows.clone());
        let class = &mut tuning.classes[usize::from(fallback)];
        if may(Lever::Table) {
            class.table = table::decide(&mut judge, fallback, &voters);
        }
        if may(Lever::MoeWidth) || may(Lever::MoeRows) {
            class.moe = moe::decide(&mut judge, class, fallback, &voters, paired.as_ref());
        }
        if may(Lever::DenseWidth) {
            class.dense = dense::decide(&mut judge, class, fallback, &voters);
        }
    }
    if may(Lever::Dispatch) {
        tuning.dispatch = dispatch::decide(&mut judge, &tuning);
    }
    let unusable = evidence.built.keys().filter_map(|row| row_objection(problem, policy, evidence, *row));
    let refusals = judge.refusals.into_iter().chain(unusable).unique_by(|refusal| refusal.change.clone()).collect();
    (Decision { tuning, refusals }, judge.needs)
}
