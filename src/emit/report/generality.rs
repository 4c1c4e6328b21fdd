//! How the rules do on shapes that they were not fitted on, and what their simplicity costs.

use itertools::Itertools;

use crate::domain::stats::{Estimate, gain_of, mean};
use crate::domain::{Draw, Family, Point, Role};
use crate::emit::findings::{mean_speedup, speedup, with_interval};
use crate::emit::{Findings, TypeFindings};
use crate::markdown::{escape, head, row, within};
use crate::tune::results::{self, Ceiling, PointResult};

/// The report says where the rules fall short for the types that are used this much,
const COMMON_USE: f64 = 0.5;
/// and for any that keeps less than this share of the speed of the best choice per point.
const LEAST_KEPT: f64 = 0.95;

pub fn generality(findings: &Findings) -> String {
    if findings.patches.is_empty() {
        return String::new();
    }
    let paragraphs = [Some(checks(findings)), unseen(findings), narrowed(findings), Some(given_up(findings))];
    format!("## How general the rules are\n\n{}", paragraphs.into_iter().flatten().join("\n"))
}

fn results_at(findings: &Findings, points_of: impl Fn(&TypeFindings) -> Vec<Point>) -> Vec<PointResult> {
    let mut all = Vec::new();
    for of_type in &findings.types {
        let at = |point: Point| results::at(&findings.case(of_type), &of_type.decision.tuning, point);
        all.extend(points_of(of_type).into_iter().filter_map(at));
    }
    all
}

fn by_family(results: &[PointResult]) -> String {
    let of_family = |family: Family| {
        mean_speedup(results.iter().filter(|result| result.point.family() == family).map(|result| result.estimate.gain))
    };
    format!("dense operations run at {} and MoE at {}", of_family(Family::Dense), of_family(Family::Moe))
}

fn checks(findings: &Findings) -> String {
    let results = results_at(findings, |of_type| of_type.problem.workload.points(Role::Check).into_keys().collect());
    if results.is_empty() {
        "**The rules were fitted and proven on the same shapes.** They also reach other sizes, which were not measured.\n".into()
    } else {
        format!(
            "**Checks.** On {} points of other shapes and ubatches, {}. A loss at one of them narrows or drops a rule, \
             so they cannot show how often the rules lose.\n",
            results.len(),
            by_family(&results)
        )
    }
}

fn last_draw(of_type: &TypeFindings) -> Option<&Draw> {
    of_type.evidence.unseen_by(&of_type.decision.tuning)
}

fn unseen(findings: &Findings) -> Option<String> {
    findings.job.workload.with_role(Role::Check).next()?;
    let mut results = results_at(findings, |of_type| last_draw(of_type).map_or(Vec::new(), |draw| draw.points.clone()));
    results.retain(|result| !result.unchanged());
    let changed = findings.types.iter().filter(|of_type| !of_type.patches.is_empty());
    let without_draw =
        changed.filter(|of_type| last_draw(of_type).is_none()).map(|of_type| of_type.problem.ty).join(", ");
    let lacking = if without_draw.is_empty() {
        without_draw
    } else {
        format!(" None were drawn for these rules of {without_draw}.")
    };
    let Some(worst) = results.iter().min_by(|a, b| a.estimate.gain.total_cmp(&b.estimate.gain)) else {
        return Some("**Unseen shapes.** None were measured with these rules.\n".into());
    };
    Some(format!(
        "**Unseen shapes.** Once the rules were frozen, {} points that they change were drawn at random and measured. \
         There, {}. The worst runs at {}: `{}`.{lacking}\n",
        results.len(),
        by_family(&results),
        with_interval(worst.estimate),
        worst.point.describe()
    ))
}

/// What the draws before the last have found.
fn narrowed(findings: &Findings) -> Option<String> {
    let mut worst_of_each: Vec<(Point, Estimate)> = Vec::new();
    for of_type in &findings.types {
        let earlier = of_type.evidence.draws.iter().filter(|draw| Some(*draw) != last_draw(of_type));
        let points = earlier.flat_map(|draw| &draw.points);
        worst_of_each
            .extend(points.filter_map(|point| Some((*point, results::worst_tried(&of_type.evidence, point)?))));
    }
    let limit = gain_of(-findings.policy.max_regression);
    let lost = worst_of_each.iter().filter(|(_, estimate)| estimate.gain < limit).collect_vec();
    let (point, worst) = lost.iter().min_by(|(_, a), (_, b)| a.gain.total_cmp(&b.gain))?;
    Some(format!(
        "Before that, {} of {} points of earlier draws lost more than {}%, and the rules were narrowed for them. The worst ran at {}: `{}`.\n",
        lost.len(),
        worst_of_each.len(),
        findings.policy.max_regression,
        speedup(worst.gain),
        point.describe()
    ))
}

fn given_up(findings: &Findings) -> String {
    let ceilings = findings
        .types
        .iter()
        .map(|of_type| (of_type.problem.ty, results::ceiling(&findings.case(of_type), &of_type.decision.tuning)))
        .collect_vec();
    let kept = mean(ceilings.iter().map(|(_, ceiling)| ceiling.kept));
    let text = format!(
        "**Speed given up.** Against giving each of the models' points the fastest candidate that it tried, the rules keep {:.1}% of the speed, in the mean of the types.\n",
        100.0 * kept
    );
    let shown = ceilings.iter().filter(|(ty, ceiling)| ty.relative_use() >= COMMON_USE || ceiling.kept < LEAST_KEPT);
    let lines = shown.filter_map(|(ty, Ceiling { kept, largest })| {
        let (point, candidate, gain) = (*largest)?;
        let share = format!("{:.1}%", 100.0 * kept);
        Some(row([
            ty.to_string(),
            share,
            format!("`{}`", point.describe()),
            escape(&candidate.describe()),
            speedup(gain),
        ]))
    });
    let lines = lines.collect_vec();
    if lines.is_empty() {
        return text;
    }
    let titles = ["Type", "Speed kept", "Most is given up at", "Fastest there", "Over the rules' choice"];
    format!("{text}\n{}", within(3000, head(&titles, 4), lines, "more types keep less than 95%"))
}
