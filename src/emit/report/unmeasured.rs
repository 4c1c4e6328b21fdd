//! What the patches reach, or a reader might assume, though it was not measured.

use itertools::Itertools;

use crate::domain::{Family, Patch, RowTable, TableScope, TypeTuning};
use crate::emit::markdown::{escape, within};
use crate::emit::{Findings, TypeFindings};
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
                "Later GPUs that run code compiled for {}{example}. They inherit the rows of `table.patch`.",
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
            && of_type.decision.tuning != TypeTuning::STOCK
            && !of_type.problem.shapes.iter().any(|shape| shape.op.is_gated())
    };
    let types = findings.types.iter().filter(is_unmeasured).map(|of_type| of_type.problem.ty).join(", ");
    (!types.is_empty()).then(|| format!(
        "**The speed of fused launches of {types}.** This tree multiplies a gate and an up matrix in one launch where their \
         tiles fill the GPU. The run has no such pair, so the gains on such matrices may not reach a model."
    ))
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

pub fn not_measured(findings: &Findings) -> String {
    let workload = &findings.job.workload;
    let tokens = match (findings.verified().is_empty(), findings.run.verifications.is_empty()) {
        (true, true) => "Tokens per second of whole models.",
        (true, false) => "Tokens per second with these patches: `verify` ran on others.",
        (false, _) => "Tokens per second of other models and types than those in the first table.",
    };
    let mut lines = vec![tokens.to_owned()];
    let has_run_tests = findings.verified().iter().any(|one| one.backend_ops.is_some());
    lines.extend(
        (!has_run_tests).then(|| "llama.cpp's test-backend-ops, which `verify` runs on a whole checkout.".into()),
    );
    lines.extend(findings.job.shard.map(|shard| format!("The other shards: this is {shard}.")));
    lines.extend(other_gpus(findings));
    lines.extend(fused_launches(findings));
    lines.extend(only_screened(findings));
    let unfinished = findings.unfinished().iter().join(", ");
    lines.extend(
        (!unfinished.is_empty())
            .then(|| format!("{unfinished}: the run ended before these types were done. They keep stock.")),
    );
    let others = findings
        .target
        .types
        .keys()
        .filter(|ty| !(workload.types.contains(ty) && findings.policy.writes(**ty)))
        .join(", ");
    lines.extend((!others.is_empty()).then(|| format!("The types {others}. They keep stock.")));
    for (family, words) in [(Family::Moe, "MoE"), (Family::Dense, "Dense")] {
        let lacks = |of_type: &&TypeFindings| {
            let mut changed = of_type.decision.tuning.rows.keys().filter(|set| set.table == RowTable::Shared);
            changed.any(|set| {
                !of_type
                    .problem
                    .shapes
                    .iter()
                    .any(|shape| shape.op.family() == family && shape.fallback() == set.fallback)
            })
        };
        let types = findings.types.iter().filter(lacks).map(|of_type| of_type.problem.ty).join(", ");
        lines.extend((!types.is_empty()).then(|| {
            format!(
                "**{words} operations on some changed rows of {types}.** They use those rows too, and may be slower."
            )
        }));
    }
    let unaudited = findings.types.iter().filter(|of_type| {
        of_type.decision.tuning.of_mmq() != TypeTuning::STOCK
            && of_type.evidence.audit(&of_type.decision.tuning).is_none()
    });
    let unaudited = unaudited.map(|of_type| of_type.problem.ty).join(", ");
    lines.extend((!unaudited.is_empty()).then(|| format!("The finished table as one module, for {unaudited}: the run checked each row, but not this choice of them together.")));

    let skipped = findings.types.iter().flat_map(|of_type| {
        of_type
            .problem
            .points
            .iter()
            .filter_map(|point| Some((of_type.evidence.points.get(point)?.skipped.as_ref()?, point)))
    });
    for (reason, points) in skipped
        .into_group_map_by(|(reason, _)| reason.split(" for ").next())
        .into_values()
        .map(|group| (group[0].0, group))
        .sorted()
    {
        lines.push(format!(
            "{} skipped point(s), such as `{}`: {}.",
            points.len(),
            points[0].1.describe(),
            escape(reason)
        ));
    }
    lines.extend(workload.notes.iter().map(|note| format!("{}.", escape(note))));
    within(
        4000,
        "## Not measured\n\n".into(),
        lines.into_iter().map(|line| format!("- {line}\n")),
        "notes are in run.jsonl",
    )
}
