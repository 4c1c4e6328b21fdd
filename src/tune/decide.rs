//! The decision: a pure function of the evidence and the policy.

use std::collections::BTreeSet;

use itertools::Itertools;
use rayon::prelude::*;

use super::Evidence;
use super::challenge::Challenge;
use super::fit::Fitter;
use super::fit::board::Board;
use super::judge::{Case, Judge, Mode, Need, Refusal};
use super::proof::prove;
use crate::domain::TypeTuning;
use crate::levers::Part;

/// For one type.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    /// With the standing rules and rows that stay.
    pub tuning: TypeTuning,
    pub refusals: Vec<Refusal>,
    /// The timings that the best rules are waiting for. Until they are made, the tuning has the best that are proven.
    pub timings_left: usize,
}

/// One type's decision while it is being made.
#[derive(Clone, Default)]
pub(super) struct Draft {
    pub decision: Decision,
    pub needs: BTreeSet<Need>,
    /// It has failed an audit.
    keeps_stock: bool,
}

impl Draft {
    pub fn starting_from(tuning: TypeTuning) -> Draft {
        Draft { decision: Decision { tuning, ..Decision::default() }, ..Draft::default() }
    }
}

/// The best tuning that the confirmation samples prove, for each of `types`. A type has a case for each card, and
/// loses on none of them. A type that has failed an audit keeps stock, until its present tuning has passed one.
pub fn decide(types: &[Vec<Case>]) -> Vec<Decision> {
    decide_beside_audits(types, |evidence, tuning| match evidence.audit(tuning) {
        Some(audit) => audit.fault.clone(),
        None => evidence.any_audit_fault().cloned(),
    })
}

/// The same while audits can still be made, so that a tuning which has had none gets its turn.
pub(super) fn propose(types: &[Vec<Case>]) -> Vec<Decision> {
    decide_beside_audits(types, |evidence, tuning| evidence.audit(tuning)?.fault.clone())
}

type AuditFault = fn(&Evidence, &TypeTuning) -> Option<String>;

/// Decides again without each type that has a fault, since the others' rules were fitted together with its own.
fn decide_beside_audits(types: &[Vec<Case>], fault_of: AuditFault) -> Vec<Decision> {
    let audit_fault = |cards: &[Case], tuning: &TypeTuning| {
        cards.iter().find_map(|case| fault_of(case.evidence, tuning)).filter(|_| tuning != cards[0].standing())
    };
    let mut faults: Vec<Option<String>> = vec![None; types.len()];
    loop {
        let drafts = run(types, &faults);
        let new_faults =
            types.iter().zip(&drafts).map(|(cards, draft)| audit_fault(cards, &draft.decision.tuning)).collect_vec();
        if new_faults.iter().all(Option::is_none) {
            return types
                .iter()
                .zip(drafts)
                .zip(faults)
                .map(|((cards, draft), fault)| finish(cards, draft, fault))
                .collect();
        }
        faults = faults.into_iter().zip(new_faults).map(|(old, new)| old.or(new)).collect();
    }
}

fn finish(cards: &[Case], Draft { mut decision, .. }: Draft, audit_fault: Option<String>) -> Decision {
    let (case, evidence) = (cards[0], cards[0].evidence);
    let of_audit = audit_fault.map(|fault| Refusal {
        change: "every change".into(),
        reason: format!("the patched tree {fault}"),
        point: None,
    });
    let unusable =
        evidence.built.keys().chain(evidence.failed.keys()).filter_map(|candidate| case.objection(*candidate));
    let all = of_audit.into_iter().chain(decision.refusals).chain(unusable);
    decision.refusals = all.unique_by(|refusal| refusal.change.clone()).collect();
    decision
}

/// Each part is decided on top of those before it. It ends where the search has ended, if that needs no more samples.
/// Otherwise it is fitted again, on what has been confirmed.
fn run(types: &[Vec<Case>], audit_faults: &[Option<String>]) -> Vec<Draft> {
    let judges = |mode: Mode| -> Vec<Vec<Judge>> {
        types.iter().map(|cards| cards.iter().map(|case| Judge::new(*case, mode)).collect()).collect()
    };
    let (exploring, strict) = (judges(Mode::Exploring), judges(Mode::Final));
    let is_one_card = types.iter().all(|cards| cards.len() == 1);
    let mut drafts =
        audit_faults.iter().map(|fault| Draft { keeps_stock: fault.is_some(), ..Draft::default() }).collect_vec();
    for part in types.iter().take(1).flat_map(|cards| cards[0].space.parts()) {
        let mut explored = drafts.clone();
        decide_part(&part, &exploring, &mut explored);
        if explored.iter().all(|draft| draft.needs.is_empty()) {
            drafts = explored;
            continue;
        }
        // No sweep can add to a run of several cards.
        for (draft, explored) in drafts.iter_mut().zip(explored).filter(|_| is_one_card) {
            draft.decision.timings_left += explored.needs.len();
        }
        decide_part(&part, &strict, &mut drafts);
    }
    for (cards, Draft { decision, keeps_stock, .. }) in strict.iter().zip(&mut drafts) {
        decision.tuning = if *keeps_stock {
            cards[0].case.standing().clone()
        } else {
            Challenge::new(cards, &decision.tuning).tuning
        };
    }
    drafts
}

/// Fits `part` to the types that it can change, and proves the result. What they had of it before is replaced.
pub(super) fn decide_part(part: &Part, judges: &[Vec<Judge>], drafts: &mut [Draft]) {
    let (judges, mut drafts): (Vec<&Vec<Judge>>, Vec<&mut Draft>) = judges
        .iter()
        .zip(drafts)
        .filter(|(cards, draft)| part.types.contains(&cards[0].case.problem.ty) && !draft.keeps_stock)
        .unzip();
    let boards: Vec<Board> = judges
        .par_iter()
        .zip(&drafts)
        .map(|(cards, draft)| Board::new(cards, part, part.removed_from(&draft.decision.tuning)))
        .collect();
    if boards.is_empty() {
        return;
    }
    let fitter = Fitter::new(part, &boards);
    let proof = prove(&fitter, fitter.fit());
    drafts.par_iter_mut().zip(&boards).enumerate().for_each(|(index, (draft, board))| {
        let (ty, decision) = (board.ty(), &mut draft.decision);
        decision.tuning = proof.tuning[&ty].clone();
        decision.refusals.extend(proof.refusals.iter().filter(|(of, _)| *of == ty).map(|(_, refusal)| refusal.clone()));
        if proof.needs.is_empty() {
            decision.refusals.extend(fitter.refusals(index, &decision.tuning));
        }
        draft.needs.extend(proof.needs.iter().filter(|need| need.point.shape.ty == ty));
    });
}
