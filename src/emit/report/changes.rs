//! The changes in detail.

use itertools::Itertools;

use crate::domain::stats::{gain_of, mean};
use crate::domain::{Candidate, Kernel, Patch, Rows, Setting, changed_widths};
use crate::emit::findings::mean_speedup;
use crate::emit::markdown::{details, head, row, within};
use crate::emit::{Findings, TypeFindings};
use crate::tune::evidence::AtPoint;
use crate::tune::results::PointResult;
use crate::upstream::tuning::{ClassTuning, DispatchRule};

const SECTION_BYTES: usize = 4500;
const REST: &str = "are in the patch";

/// A section with more lines than this is folded.
const OPEN_LINES: usize = 12;

fn section(title: &str, intro: &str, titles: &[&str], text_columns: usize, lines: Vec<String>) -> Option<String> {
    let count = lines.len();
    let table = within(SECTION_BYTES, head(titles, text_columns), lines, REST);
    let table = if count > OPEN_LINES { details(&format!("{count} entries"), &table) } else { table };
    (count > 0).then(|| format!("### {title}\n\n{intro}\n\n{table}"))
}

fn classes<'a>(findings: &'a Findings) -> impl Iterator<Item = (&'a TypeFindings<'a>, bool, &'a ClassTuning)> {
    findings.types.iter().flat_map(|of_type| {
        of_type.decision.tuning.by_fallback().map(move |(fallback, class)| (of_type, fallback, class))
    })
}

fn name(of_type: &TypeFindings, fallback: bool) -> String {
    format!("{}{}", of_type.problem.ty, if fallback { ", fallback" } else { "" })
}

fn short(setting: &Setting) -> String {
    format!("{}/{}/{}{}", setting.nthreads, setting.occupancy, setting.i, if setting.stream_k { "/sk" } else { "" })
}

/// The points of a class that `patch` alone changes.
fn changed(of_type: &TypeFindings, fallback: bool, patch: Patch) -> Vec<PointResult> {
    of_type
        .alone(patch)
        .into_iter()
        .filter(|result| result.point.fallback() == fallback && !result.unchanged())
        .collect()
}

fn mean_of<'a>(results: impl IntoIterator<Item = &'a PointResult>) -> String {
    mean_speedup(results.into_iter().map(|result| result.estimate.gain))
}

pub fn changes(findings: &Findings) -> String {
    let sections =
        [table(findings), moe(findings), dense(findings), dispatch(findings)].into_iter().flatten().join("\n");
    if sections.is_empty() {
        return sections;
    }
    format!(
        "## Changes\n\nA setting reads threads/occupancy/I, then `sk` for stream-k. A speedup is the geometric mean over the points changed.\n\n{sections}"
    )
}

fn table(findings: &Findings) -> Option<String> {
    let mut lines = Vec::new();
    for (of_type, fallback, class) in classes(findings) {
        let (Some(rows), stock) = (&class.table, findings.target.stock(of_type.problem.ty, fallback)) else { continue };
        let results = changed(of_type, fallback, Patch::Table);
        for j in changed_widths(stock, rows) {
            let side = |result: &PointResult| if rows.contains_key(&j) { result.tuned } else { result.base };
            let served = results.iter().filter(|result| side(result).row.is_some_and(|row| row.j == j));
            let [before, after] = [stock, rows].map(|rows| rows.get(&j).map_or("no row".into(), short));
            lines.push(row([name(of_type, fallback), j.to_string(), before, after, mean_of(served)]));
        }
    }
    section(
        "Changed rows",
        "In the table that dense and MoE share.",
        &["Type", "J", "Stock", "Tuned", "Speedup"],
        4,
        lines,
    )
}

fn moe(findings: &Findings) -> Option<String> {
    let mut lines = Vec::new();
    for (of_type, fallback, class) in classes(findings) {
        let Some(rule) = &class.moe else { continue };
        let own = |rows: &Rows| rows.iter().map(|(j, setting)| format!("{j}: {}", short(setting))).join(", ");
        let results = changed(of_type, fallback, Patch::Moe);
        let gains_at = |n: &u32| {
            mean(results.iter().filter(|result| result.point.n == *n).map(|result| result.estimate.gain))
                >= gain_of(findings.policy.min_gain)
        };
        let end = match results.iter().map(|result| result.point.n).unique().filter(gains_at).max() {
            Some(n) if n < rule.max_n => format!("after {n}"),
            Some(n) => format!("not by {n}"),
            None => "–".into(),
        };
        let experts = format!("{} to {}, k from {}", rule.experts.start(), rule.experts.end(), rule.min_k);
        lines.push(row([
            name(of_type, fallback),
            rule.width.to_string(),
            rule.rows.as_ref().map_or("shared".into(), own),
            experts,
            end,
            mean_of(&results),
        ]));
    }
    let intro = "Each rule holds for the expert counts and row lengths shown, up to the largest ubatch measured. Beyond those, stock runs.";
    section(
        "MoE",
        intro,
        &["Type", "J is sized against", "Rows, by J", "Experts", "The gain ends at ubatch", "Speedup"],
        5,
        lines,
    )
}

fn dense(findings: &Findings) -> Option<String> {
    let line = |(of_type, fallback, class): (&TypeFindings, bool, &ClassTuning)| {
        let (rule, results) = (class.dense?, changed(of_type, fallback, Patch::Dense));
        Some(row([
            name(of_type, fallback),
            rule.sms_per_tile.to_string(),
            results.len().to_string(),
            mean_of(&results),
        ]))
    };
    let intro = "The columns are split until there is a tile for every so many SMs.";
    section(
        "Dense tile width",
        intro,
        &["Type", "SMs per tile", "Points changed", "Speedup"],
        1,
        classes(findings).filter_map(line).collect(),
    )
}

/// For BLAS: its largest NMSE on outliers, stock's, and the most memory that it takes beyond stock's.
fn blas_costs(of_type: &TypeFindings, rule: &DispatchRule) -> [String; 3] {
    let of_rule = of_type
        .evidence
        .points
        .iter()
        .filter(|(point, _)| rule.kernel == Kernel::Blas && rule.covers(&point.with_n(*rule.n.start())));
    let check = |at: &AtPoint, candidate: Candidate| at.trials.get(&candidate)?.outliers;
    let pairs = of_rule
        .filter_map(|(_, at)| check(at, Candidate::Kernel(Kernel::Blas)).zip(check(at, Candidate::Stock)))
        .collect_vec();
    let largest =
        |values: Vec<f32>| values.into_iter().reduce(f32::max).map_or("–".into(), |nmse| format!("{nmse:.1e}"));
    let memory = pairs.iter().map(|(blas, stock)| blas.scratch_bytes.saturating_sub(stock.scratch_bytes)).max();
    [
        largest(pairs.iter().map(|(blas, _)| blas.nmse).collect()),
        largest(pairs.iter().map(|(_, stock)| stock.nmse).collect()),
        memory.map_or("–".into(), |bytes| format!("{} MiB", bytes.div_ceil(1 << 20))),
    ]
}

fn dispatch(findings: &Findings) -> Option<String> {
    let mut lines = Vec::new();
    for of_type in &findings.types {
        for rule in &of_type.decision.tuning.dispatch {
            let n = match rule.n.clone().into_inner() {
                (first, u32::MAX) => format!("from {first}"),
                (first, last) => format!("{first} to {last}"),
            };
            let millions = |size: &u64| format!("{:.1}", *size as f64 / 1e6);
            let size = format!("{} to {}", millions(rule.size.start()), millions(rule.size.end()));
            let results = of_type
                .results
                .values()
                .chain(&of_type.probes)
                .filter(|result| rule.covers(&result.point) && !result.unchanged());
            let op = if rule.experts.is_some() { "MUL_MAT_ID" } else { "MUL_MAT" };
            let start = [
                of_type.problem.ty.to_string(),
                op.into(),
                rule.kernel.to_string().to_uppercase(),
                n,
                size,
                mean_of(results),
            ];
            lines.push(row(start.into_iter().chain(blas_costs(of_type, rule))));
        }
    }
    let intro = "The rules hold at default precision, for plain weights of the sizes measured. BLAS dequantizes the whole matrix and may \
                 accumulate in f16. Its error and stock's are the largest on activations with outliers of 4096 times the rest; its \
                 extra memory is that at the largest n measured.";
    let titles =
        ["Type", "Operation", "Kernel", "n", "m·k, millions", "Speedup", "NMSE", "Stock's NMSE", "Extra memory"];
    section("Which kernel runs", intro, &titles, 5, lines)
}
