//! The per-operation tables, in the columns of llama.cpp's `compare-llama-bench.py`.

use itertools::Itertools;

use crate::emit::{Findings, TypeFindings};
use crate::markdown::{details, head, row, within};
use crate::tune::results::PointResult;
use crate::upstream::Vendor;

const HEADING: &str = "## Per-operation TFLOPS\n\n";

/// A type's table is worth showing if it has room for a few rows.
const LEAST_BYTES: usize = 900;

/// When not all points fit, these n go first.
const PREFERRED_N: [u32; 6] = [512, 1, 64, 2048, 128, 16];

/// One folded table for each type with a changed point, within `budget` bytes in all.
pub fn tables(findings: &Findings, budget: usize) -> String {
    let types = findings.types.iter().filter(|of_type| changed(of_type).next().is_some()).collect_vec();
    if types.is_empty() {
        return String::new();
    }
    let budget = budget.saturating_sub(HEADING.len() + 100);
    let shown = types.len().min(budget / LEAST_BYTES);
    let backend = if findings.target.arch.vendor() == Vendor::Amd { "ROCm" } else { "CUDA" };
    let tables = types.iter().take(shown).map(|of_type| table(of_type, backend, budget / shown)).join("\n");
    let rest = if shown < types.len() { "\nThe other types are in results.csv.\n" } else { "" };
    format!("{HEADING}{tables}{rest}")
}

fn changed(of_type: &TypeFindings) -> impl Iterator<Item = &PointResult> {
    of_type.results.values().filter(|result| !result.unchanged())
}

fn table(of_type: &TypeFindings, backend: &str, budget: usize) -> String {
    let line = |result: &PointResult| {
        let [base, tuned] = [result.base, result.tuned].map(|side| format!("{:.2}", result.tflops(side)));
        row([
            backend,
            result.point.shape.op.name(),
            &result.point.parameters(),
            &base,
            &tuned,
            &format!("{:.2}", result.estimate.gain.exp()),
        ])
    };
    let head = head(&["Backend", "GGML op", "Op parameters", "TFLOPS stock", "TFLOPS tuned", "Speedup"], 3);
    let (all, room) = (changed(of_type).count(), budget - 200);

    // The points are chosen by n and never by result, and shown in order.
    let rank = |result: &&PointResult| {
        (PREFERRED_N.iter().position(|n| *n == result.point.n).unwrap_or(usize::MAX), result.point.n)
    };
    let mut used = head.len() + 64;
    let fits = |result: &&PointResult| {
        used += line(result).len();
        used <= room
    };
    let chosen =
        changed(of_type).sorted_by_key(rank).take_while(fits).sorted_by_key(|result| result.point).collect_vec();
    let count = if chosen.len() < all {
        format!("{} of {all} changed points; results.csv has all", chosen.len())
    } else {
        format!("{all} changed points")
    };
    details(&format!("{}: {count}", of_type.problem.ty), &within(room, head, chosen.into_iter().map(line), ""))
}
