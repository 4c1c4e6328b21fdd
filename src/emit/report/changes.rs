//! The changes in detail.

use itertools::Itertools;

use crate::domain::{
    Block, Candidate, Check, Choice, Kernel, MAX_EXTRA_MEBIBYTES, MmvqKernel, Patch, RowSet, RowTable, Rows, Rule,
    Setting, StreamK, Tuning, Value, changed_widths,
};
use crate::emit::findings::mean_speedup;
use crate::emit::{Findings, TypeFindings};
use crate::levers::Patcher;
use crate::markdown::{details, head, row, within};
use crate::tune::results::PointResult;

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
    let sections = [rules(findings), shared_rows(findings), own_rows(findings), mmvq_blocks(findings), blas(findings)]
        .into_iter()
        .flatten()
        .join("\n");
    if sections.is_empty() {
        return sections;
    }
    format!(
        "## Changes\n\nA setting reads threads/occupancy/I, then `sk` for stream-k, with its blocks per SM if it has several. \
         A speedup is the geometric mean over the points changed.\n\n{sections}"
    )
}

/// The standing rules that have lost to having none.
fn dropped_rules(findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    for of_type in &findings.types {
        let (standing, tuning) = (findings.case(of_type).standing(), &of_type.decision.tuning);
        for (choice, rule) in standing.rules.iter().filter(|(choice, _)| !tuning.rules.contains_key(choice)) {
            let mut with_it = tuning.clone();
            with_it.rules.insert(*choice, rule.clone());
            let results = findings.differing(of_type, &with_it);
            let (patch, ty) = (format!("`{}`", choice.patch().file_name()), of_type.problem.ty.to_string());
            lines.push(row([
                patch,
                format!("drops {}", choice.describe(rule)),
                ty,
                results.len().to_string(),
                mean_of(&results),
            ]));
        }
    }
    lines
}

fn rules(findings: &Findings) -> Option<String> {
    let new: Tuning = findings.types.iter().map(|of_type| (of_type.problem.ty, of_type.new.clone())).collect();
    let (mut lines, patcher) = (dropped_rules(findings), Patcher { tuning: &new, ..findings.patcher() });
    let choices = new.values().flat_map(|tuned| tuned.rules.keys().copied());
    for choice in choices.filter(|choice| choice.patch() != Patch::Mmvq).sorted().dedup() {
        for pooled in patcher.rules(choice) {
            let mut results = Vec::new();
            for of_type in findings.types.iter().filter(|of_type| pooled.types.contains(&of_type.problem.ty)) {
                let mut without = of_type.decision.tuning.clone();
                without.rules.remove(&choice);
                results.extend(findings.differing(of_type, &without));
            }
            let patch = format!("`{}`", choice.patch().file_name());
            lines.push(row([
                patch,
                choice.describe(pooled.rule),
                pooled.types.iter().join(", "),
                results.len().to_string(),
                mean_of(&results),
            ]));
        }
    }
    let intro = "A rule has no other limits than those in its brackets. The speedup is against stock, with all patches applied.";
    section("Rules", intro, &["Patch", "Rule", "Types", "Points changed", "Speedup"], 3, lines)
}

fn shared_rows(findings: &Findings) -> Option<String> {
    let mut lines = Vec::new();
    for (of_type, set, rows) in row_sets(findings, |table| table == RowTable::Shared) {
        let stock = findings.target.stock(of_type.problem.ty, set.fallback);
        let results = findings.with_only(of_type, &[Patch::Table]);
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

fn mmvq_blocks(findings: &Findings) -> Option<String> {
    let kernels = MmvqKernel::all().filter(|kernel| findings.types.iter().any(|one| !blocks(one, *kernel).is_empty()));
    let kernels = kernels.collect_vec();
    let line = |of_type: &TypeFindings| {
        let mut changed = findings.with_only(of_type, &[Patch::Mmvq]);
        changed.retain(|result| !result.unchanged());
        let by_kernel = kernels.iter().map(|kernel| blocks(of_type, *kernel));
        let cells = [of_type.problem.ty.to_string()].into_iter().chain(by_kernel).chain([mean_of(&changed)]);
        of_type.new.patches().contains(&Patch::Mmvq).then(|| row(cells))
    };
    let titles = ["Type".into()].into_iter().chain(kernels.iter().map(MmvqKernel::to_string)).chain(["Speedup".into()]);
    let intro = "Warps × rows of a thread block; experts have that many warps per token. A launch takes the first \
                 whose bounds hold and whose rows divide m, and otherwise upstream's.";
    let lines = findings.types.iter().filter_map(line).collect();
    section(
        "MMVQ's blocks",
        intro,
        &titles.collect_vec().iter().map(String::as_str).collect_vec(),
        kernels.len() + 1,
        lines,
    )
}

/// Empty if the kernel keeps stock's.
fn blocks(of_type: &TypeFindings, kernel: MmvqKernel) -> String {
    let describe = |choice: Choice| match of_type.new.rules.get(&choice)? {
        rule @ Rule { value: Value::Block(Block { warps, rows }), .. } => {
            Some(format!("{warps}×{rows} ({})", rule.describe_conditions()))
        }
        _ => None,
    };
    [Choice::MmvqShortRows(kernel), Choice::MmvqBlock(kernel)].into_iter().filter_map(describe).join("; ")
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
