//! The changes in detail.

use itertools::Itertools;

use crate::domain::{
    Candidate, Check, Kernel, MAX_EXTRA_MEBIBYTES, Patch, RowSet, RowTable, Rows, Setting, SharedRule, StreamK, Tuning,
    changed_widths, shared_rules,
};
use crate::emit::findings::mean_speedup;
use crate::emit::{Findings, TypeFindings};
use crate::levers::{self, KNOBS, Knob};
use crate::markdown::{details, head, row, within};
use crate::tune::results::PointResult;

const SECTION_BYTES: usize = 9000;
const REST: &str = "are in the patch";

/// A section with more lines than this is folded.
const OPEN_LINES: usize = 12;

fn section(title: &str, intro: &str, titles: &[&str], text_columns: usize, lines: Vec<String>) -> Option<String> {
    let count = lines.len();
    let table = within(SECTION_BYTES, head(titles, text_columns), lines, REST);
    let table = if count > OPEN_LINES { details(&format!("{count} entries"), &table) } else { table };
    (count > 0).then(|| format!("### {title}\n\n{intro}\n\n{table}"))
}

/// The sets of rows that the tuning has in the shared table, or in the others.
fn row_sets<'a>(findings: &'a Findings, is_wanted: fn(RowTable) -> bool) -> Vec<(&'a TypeFindings, RowSet, &'a Rows)> {
    let of_type = |of_type: &'a TypeFindings| of_type.new.rows.iter().map(move |(set, rows)| (of_type, *set, rows));
    findings.types.iter().flat_map(of_type).filter(|(_, set, _)| is_wanted(set.table)).collect()
}

fn name(of_type: &TypeFindings, set: RowSet) -> String {
    format!("{}{}", of_type.problem.ty, if set.fallback { ", fallback" } else { "" })
}

fn short(setting: &Setting) -> String {
    let stream_k = match setting.stream_k {
        StreamK::Off => String::new(),
        StreamK::On => "/sk".into(),
        StreamK::Filled => format!("/sk{}", setting.occupancy),
    };
    format!("{}/{}/{}{stream_k}", setting.nthreads, setting.occupancy, setting.i)
}

fn mean_of<'a>(results: impl IntoIterator<Item = &'a PointResult>) -> String {
    mean_speedup(results.into_iter().map(|result| result.estimate.gain))
}

pub fn changes(findings: &Findings) -> String {
    let sections =
        [rules(findings), shared_rows(findings), own_rows(findings), blas(findings)].into_iter().flatten().join("\n");
    if sections.is_empty() {
        return sections;
    }
    format!(
        "## Changes\n\nA setting reads threads/occupancy/I, then `sk` for stream-k, with its blocks per SM if it has several. \
         A speedup is the geometric mean over the points changed.\n\n{sections}"
    )
}

/// The name of the file that has the rules of `knob`.
fn file_of(findings: &Findings, knob: &Knob) -> String {
    let own = knob.name.patch();
    format!("`{}`", findings.patches.keys().find(|patch| patch.holds(own)).unwrap_or(&own).file_name())
}

/// The standing rules that have lost to having none.
fn dropped_rules(findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    for of_type in &findings.types {
        let (standing, tuning) = (findings.case(of_type).standing(), &of_type.decision.tuning);
        for (name, rules) in standing.rules.iter().filter(|(name, _)| !tuning.rules.contains_key(name)) {
            let (knob, results) =
                (levers::knob(*name), findings.differing(of_type, &tuning.with_rules(*name, rules.clone())));
            lines.push(row([
                file_of(findings, knob),
                format!("drops {}", rules.iter().map(|rule| knob.describe(rule)).join(", and ")),
                of_type.problem.ty.to_string(),
                results.len().to_string(),
                mean_of(&results),
            ]));
        }
    }
    lines
}

fn rules(findings: &Findings) -> Option<String> {
    let new: Tuning = findings.types.iter().map(|of_type| (of_type.problem.ty, of_type.new.clone())).collect();
    let mut lines = dropped_rules(findings);
    for knob in KNOBS {
        for SharedRule { rule, types } in shared_rules(&new, knob.name) {
            let mut results = Vec::new();
            for of_type in findings.types.iter().filter(|of_type| types.contains(&of_type.problem.ty)) {
                results.extend(findings.differing(of_type, &of_type.decision.tuning.without_rule(knob.name, &rule)));
            }
            let types = knob.describe_types(findings.target, &types);
            lines.push(row([
                file_of(findings, knob),
                knob.describe(&rule),
                types,
                results.len().to_string(),
                mean_of(&results),
            ]));
        }
    }
    let intro = "A rule has no other limits than those in its brackets. Of two for the same choice, the first that holds \
                 decides. The speedup is against stock, with all patches applied.";
    section("Rules", intro, &["Patch", "Rule", "Types", "Points changed", "Speedup"], 3, lines)
}

fn shared_rows(findings: &Findings) -> Option<String> {
    let mut lines = Vec::new();
    for (of_type, set, rows) in row_sets(findings, |table| table == RowTable::Shared) {
        let stock = findings.target.stock(of_type.problem.ty, set.fallback);
        let results = findings.with_only(of_type, Patch::Table);
        for j in changed_widths(stock, rows) {
            let is_served = |result: &&PointResult| {
                let side = if rows.contains_key(&j) { result.tuned } else { result.base };
                !result.unchanged() && side.launch.row().is_some_and(|row| (row.j, row.fallback) == (j, set.fallback))
            };
            let [before, after] = [stock, rows].map(|rows| rows.get(&j).map_or("no row".into(), short));
            let served = results.iter().filter(is_served).collect_vec();
            let gain = if served.is_empty() { reason_for_row(findings, set).into() } else { mean_of(served) };
            lines.push(row([name(of_type, set), j.to_string(), before, after, gain]));
        }
    }
    section(
        "Changed rows",
        "In the table that dense and MoE share. The speedup is that of `table.patch` alone, on the models and the grid.",
        &["Type", "J", "Stock", "Tuned", "Speedup"],
        4,
        lines,
    )
}

/// Why a row changes though no measured point gains by it.
fn reason_for_row(findings: &Findings, set: RowSet) -> &'static str {
    if set.fallback && findings.target.dialect.pairs_share_limit {
        "shares its limit of shared memory with the row without fallback"
    } else {
        "keeps the other changes within the padding of the activations"
    }
}

fn own_rows(findings: &Findings) -> Option<String> {
    let lines = row_sets(findings, |table| table != RowTable::Shared).into_iter().map(|(of_type, set, rows)| {
        let rows = rows.iter().map(|(j, setting)| format!("{j}: {}", short(setting))).join(", ");
        row([format!("`{}`", set.table.patch().file_name()), name(of_type, set), rows])
    });
    let intro =
        "MUL_MAT_ID and the fused kernel take these where their rules hold. Only builds for this GPU compile them.";
    section("New tables", intro, &["Patch", "Type", "Rows, by J"], 3, lines.collect())
}

/// What BLAS and stock did at one point on activations with outliers.
struct OnOutliers {
    blas: Check,
    stock: Check,
}

fn blas_costs(of_type: &TypeFindings) -> Option<String> {
    let results = of_type.results.values().chain(&of_type.probes);
    let taken_over =
        results.filter(|result| result.tuned.kernel() == Kernel::Blas && result.base.kernel() != Kernel::Blas);
    let mut checks = Vec::new();
    for (shape, candidate) in taken_over.map(|result| (result.point.shape.lone(), result.tuned.launch)).unique() {
        for (_, at) in of_type.evidence.points.iter().filter(|(point, _)| point.shape == shape) {
            let [blas, stock] = [candidate, Candidate::Stock].map(|candidate| at.trials.get(&candidate)?.on_outliers());
            checks.extend(blas.zip(stock).map(|(blas, stock)| OnOutliers { blas, stock }));
        }
    }
    let nmse = checks.iter().map(|check| check.blas.nmse).reduce(f32::max)?;
    let stock_nmse = checks.iter().map(|check| check.stock.nmse).reduce(f32::max)?;
    let peak = checks.iter().max_by_key(|check| check.blas.scratch_bytes.saturating_sub(check.stock.scratch_bytes))?;
    let mebibytes = |check: Check| format!("{} MiB", check.scratch_bytes.div_ceil(1 << 20));
    Some(row([
        of_type.problem.ty.to_string(),
        format!("{nmse:.1e}"),
        format!("{stock_nmse:.1e}"),
        mebibytes(peak.blas),
        mebibytes(peak.stock),
    ]))
}

fn blas(findings: &Findings) -> Option<String> {
    let intro = format!(
        "BLAS converts the whole matrix to bf16, and accumulates in 32 bits. Its error and stock's are the largest on \
         activations with outliers of 4096 times the rest. The memory is the peak of one operation, where the two differ \
         most. An operation that would take over {MAX_EXTRA_MEBIBYTES} MiB more than stock stays with MMQ."
    );
    let lines = findings.types.iter().filter_map(blas_costs).collect();
    section("What BLAS costs", &intro, &["Type", "NMSE", "Stock's NMSE", "Memory", "Stock's memory"], 1, lines)
}
