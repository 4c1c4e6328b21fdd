//! What the patches reach, or a reader might assume, though it was not measured.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::domain::{Family, Patch, Point, RowTable, TableScope};
use crate::emit::{Findings, TypeFindings};
use crate::markdown::{escape, within};
use crate::upstream::Vendor;

/// The GPUs that the patches reach though they were not measured.
fn other_gpus(Findings { target, policy, patches, .. }: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    let siblings = target.arch.siblings().filter(|arch| *arch != target.arch).join(", ");
    let siblings = if siblings.is_empty() { siblings } else { format!(" and {siblings}") };
    lines.extend(
        (!patches.is_empty()).then(|| format!("Other {} cards{siblings}, which the patches also reach.", target.arch)),
    );
    if patches.contains_key(&Patch::Table) {
        let sharing = target.shared_with.iter().map(|(arch, _)| arch).join(", ");
        if (target.owns_table() || policy.scope == TableScope::Family) && !sharing.is_empty() {
            lines.push(format!("{sharing}, which share the table that `table.patch` edits."));
        } else if target.arch.vendor() == Vendor::Nvidia
            && ["hopper", "ampere-sm80", "turing", "volta"].contains(&target.arch.generation())
        {
            let example =
                if target.arch.generation() == "hopper" { ", as sm_100 and sm_110 do in a portable build" } else { "" };
            lines.push(format!(
                "Later GPUs that run code compiled for {}{example}. They inherit `table.patch`, and nothing else.",
                target.arch
            ));
        }
    }
    lines
}

/// A workload of lone matmuls says nothing of the launches that take their place in a model.
fn fused_launches(findings: &Findings) -> Option<String> {
    let is_unmeasured = |of_type: &&TypeFindings| {
        findings.target.fused.contains(&of_type.problem.ty)
            && !of_type.patches.is_empty()
            && !of_type.problem.shapes.iter().any(|shape| shape.op.is_gated())
    };
    let types = findings.types.iter().filter(is_unmeasured).map(|of_type| of_type.problem.ty).join(", ");
    (!types.is_empty()).then(|| format!(
        "**The speed of fused launches of {types}.** This tree multiplies a gate and an up matrix in one launch where their \
         tiles fill the GPU. The run has no such pair, so the gains on such matrices may not reach a model."
    ))
}

/// Real models have kinds of operation that the figures do not stand for.
fn left_to_stock(findings: &Findings) -> Vec<String> {
    let changed = findings.types.iter().filter(|of_type| !of_type.patches.is_empty()).map(|of_type| of_type.problem.ty);
    let scaled = changed.filter(|ty| ty.can_have_scale()).map(|ty| {
        format!("**{ty} weights with a scale, as converted models have.** The figures are of weights without one. Where a kernel applies the scale, only `table.patch` reaches it.")
    });
    let shared_expert = findings.patches.contains_key(&Patch::Mmvq).then(|| {
        "MMVQ's launch of a shared expert beside the others, which keeps stock. Models with one gain less in generation than their matmuls do here.".to_owned()
    });
    scaled.chain(shared_expert).collect()
}

/// A journal that was searched for other rules may have only screened a point that today's rules change.
fn only_screened(findings: &Findings) -> Option<String> {
    let count = |of_type: &TypeFindings| {
        let changed = of_type.results.values().filter(|result| !result.unchanged());
        changed.filter(|result| of_type.evidence.confirmed(&result.point, result.tuned.launch).is_none()).count()
    };
    let points: usize = findings.types.iter().map(count).sum();
    (points > 0).then(|| {
        format!("Fresh samples at {points} changed points. Their figures come from screening, which shows a clear gain there.")
    })
}

fn whole_models(findings: &Findings) -> Vec<String> {
    let verified = findings.verified();
    let tokens = match (verified.is_empty(), findings.whole.verifications.is_empty()) {
        (true, true) => "Tokens per second of whole models.",
        (true, false) => "Tokens per second with these patches: `verify` ran on others.",
        (false, _) => "Tokens per second of other models and types than those in the first table.",
    };
    let mut lines = vec![tokens.to_owned()];
    if verified.iter().all(|one| one.backend_ops.is_none()) {
        lines.push("llama.cpp's test-backend-ops, which `verify` runs on a whole checkout.".into());
    }
    lines
}

fn unfinished_types(findings: &Findings) -> Option<String> {
    let types = findings.unfinished().iter().join(", ");
    (!types.is_empty()).then(|| format!("{types}: the run ended before these types were done. They keep stock."))
}

fn other_types(Findings { target, job, policy, .. }: &Findings) -> Option<String> {
    let types = target.types.keys().filter(|ty| !(job.workload.types.contains(ty) && policy.writes(**ty))).join(", ");
    (!types.is_empty()).then(|| format!("The types {types}. They keep stock."))
}

/// Dense and MoE share a table, and a workload may have only one of them.
fn other_users_of_rows(findings: &Findings, family: Family) -> Option<String> {
    let lacks_family = |of_type: &&TypeFindings| {
        let shapes = of_type.problem.shapes.iter().filter(|shape| shape.op.family() == family);
        let mut changed = of_type.decision.tuning.rows.keys().filter(|set| set.table == RowTable::Shared);
        changed.any(|set| shapes.clone().all(|shape| shape.fallback() != set.fallback))
    };
    let types = findings.types.iter().filter(lacks_family).map(|of_type| of_type.problem.ty).join(", ");
    let name = if family == Family::Moe { "MoE" } else { "Dense" };
    (!types.is_empty()).then(|| {
        format!("**{name} operations on some changed rows of {types}.** They use those rows too, and may be slower.")
    })
}

fn unaudited_types(findings: &Findings) -> Option<String> {
    let unaudited = findings.types.iter().filter(|TypeFindings { decision, evidence, patches, .. }| {
        !patches.is_empty() && evidence.audit(&decision.tuning).is_none()
    });
    let types = unaudited.map(|of_type| of_type.problem.ty).join(", ");
    (!types.is_empty()).then(|| {
        format!(
            "An audit of all patches together, for {types}: the run checked each change, but not this choice of them."
        )
    })
}

/// A line for each kind of reason. Reasons that differ only in a size, after "for", are of one kind.
fn skipped_points(findings: &Findings) -> Vec<String> {
    let mut by_kind: BTreeMap<Option<&str>, Vec<(&Point, &String)>> = BTreeMap::new();
    for TypeFindings { problem, evidence, .. } in &findings.types {
        for point in &problem.points {
            if let Some(reason) = evidence.points.get(point).and_then(|at| at.skipped.as_ref()) {
                by_kind.entry(reason.split(" for ").next()).or_default().push((point, reason));
            }
        }
    }
    let lines = by_kind.into_values().map(|skipped| {
        let (point, reason) = skipped[0];
        format!("{} skipped point(s), such as `{}`: {}.", skipped.len(), point.describe(), escape(reason))
    });
    lines.collect()
}

pub fn not_measured(findings: &Findings) -> String {
    let mut lines = whole_models(findings);
    lines.extend(findings.job.shard.map(|shard| format!("The other shards: this is {shard}.")));
    lines.extend(other_gpus(findings));
    lines.extend(fused_launches(findings));
    lines.extend(left_to_stock(findings));
    lines.extend(only_screened(findings));
    lines.extend(findings.left_to_measure());
    lines.extend(unfinished_types(findings));
    lines.extend(other_types(findings));
    lines.extend(other_users_of_rows(findings, Family::Moe));
    lines.extend(other_users_of_rows(findings, Family::Dense));
    lines.extend(unaudited_types(findings));
    lines.extend(skipped_points(findings));
    lines.extend(findings.job.workload.notes.iter().map(|note| format!("{}.", escape(note))));
    let items = lines.into_iter().map(|line| format!("- {line}\n"));
    within(4000, "## Not measured\n\n".into(), items, "notes are in run.jsonl")
}
