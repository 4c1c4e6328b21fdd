//! How the rules do on shapes that they were not fitted on, and what their simplicity costs.

use itertools::Itertools;

use crate::domain::Family;
use crate::domain::stats::mean;
use crate::emit::Findings;
use crate::emit::findings::{mean_speedup, speedup, with_interval};
use crate::markdown::{escape, head, row, within};
use crate::tune::results::{self, Ceiling};

/// Below this share of the speed of the best choice per point, the report says where a type's rules fall short.
const LEAST_KEPT: f64 = 0.95;

pub fn generality(findings: &Findings) -> String {
    if findings.patches.is_empty() {
        return String::new();
    }
    format!("## How general the rules are\n\n{}\n{}", held_out(findings), given_up(findings))
}

fn held_out(findings: &Findings) -> String {
    let results = findings.held_out();
    let Some(worst) = results.iter().min_by(|a, b| a.estimate.gain.total_cmp(&b.estimate.gain)) else {
        return "**The rules were fitted and proven on the same shapes.** They also reach other sizes, which were not measured.\n".into();
    };
    let of_family = |family: Family| {
        mean_speedup(results.iter().filter(|result| result.point.family() == family).map(|result| result.estimate.gain))
    };
    format!(
        "On {} points of other shapes and ubatches, whose gains no rule was fitted to, dense operations run at {} and MoE at {}. \
         The worst of them runs at {}. A loss at one of them narrows or drops a rule.\n",
        results.len(),
        of_family(Family::Dense),
        of_family(Family::Moe),
        with_interval(worst.estimate)
    )
}

fn given_up(findings: &Findings) -> String {
    let ceilings = findings
        .types
        .iter()
        .map(|of_type| (of_type.problem.ty, results::ceiling(&findings.case(of_type), &of_type.decision.tuning)));
    let ceilings = ceilings.sorted_by(|a, b| a.1.kept.total_cmp(&b.1.kept)).collect_vec();
    let kept = mean(ceilings.iter().map(|(_, ceiling)| ceiling.kept));
    let text = format!(
        "Against giving each of the models' points the fastest candidate that it tried, the rules keep {:.1}% of the speed.\n",
        100.0 * kept
    );
    let lines = ceilings.iter().filter(|(_, ceiling)| ceiling.kept < LEAST_KEPT).filter_map(
        |(ty, Ceiling { kept, largest })| {
            let (point, candidate, gain) = (*largest)?;
            let share = format!("{:.1}%", 100.0 * kept);
            Some(row([
                ty.to_string(),
                share,
                format!("`{}`", point.describe()),
                escape(&candidate.describe()),
                speedup(gain),
            ]))
        },
    );
    let lines = lines.collect_vec();
    if lines.is_empty() {
        return text;
    }
    let titles = ["Type", "Speed kept", "Most is given up at", "Fastest there", "Over the rules' choice"];
    format!("{text}\n{}", within(2000, head(&titles, 4), lines, "types keep less than 95%"))
}
