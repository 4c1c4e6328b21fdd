//! The decision for one type: a pure function of its evidence and the policy.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::judge::{Judge, Need, row_objection};
use super::{Evidence, Problem, Refusal, dense, dispatch, moe, results, table};
use crate::domain::{Lever, Policy};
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
    let Some(fault) = audit_fault(evidence, &decision.tuning) else {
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

/// The best tuning that loses on none of the cards. Each card in turn leads, with a veto for the others.
pub fn decide_for_all(cards: &[(Problem, Evidence)], policy: &Policy) -> Decision {
    if let [(problem, evidence)] = cards {
        return decide(problem, policy, evidence);
    }
    let led_by = |leader: usize| {
        let mut judges =
            cards.iter().map(|(problem, evidence)| Judge::new(problem, policy, evidence, false)).collect_vec();
        let mut judge = judges.remove(leader);
        judge.peers = judges;
        run(judge).0
    };
    let worth = |Decision { tuning, .. }: &Decision| {
        let on_card = |(problem, evidence): &(Problem, Evidence)| {
            let gain = |(point, weight)| Some(weight * results::at(problem, evidence, tuning, point)?.estimate.gain);
            problem.weights(evidence).into_iter().filter_map(gain).sum::<f64>()
        };
        cards.iter().map(on_card).sum::<f64>()
    };
    let passes_audits =
        |decision: &Decision| cards.iter().all(|(_, evidence)| audit_fault(evidence, &decision.tuning).is_none());
    (0..cards.len()).map(led_by).filter(passes_audits).max_by(|a, b| worth(a).total_cmp(&worth(b))).unwrap_or_default()
}

fn audit_fault(evidence: &Evidence, tuning: &TypeTuning) -> Option<String> {
    evidence.audits.get(&tuning.mmq_digest())?.fault.clone().filter(|_| tuning.changes_mmq())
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
