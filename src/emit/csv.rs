//! `results.csv` and `probes.csv`: a row per point.

use anyhow::Result;

use super::Findings;
use crate::domain::Kernel;
use crate::domain::stats::Verdict;
use crate::tune::results::{PointResult, Side};

const COLUMNS: [&str; 28] = [
    "op",
    "type",
    "m",
    "k",
    "n",
    "experts",
    "used",
    "routing",
    "base_kernel",
    "tuned_kernel",
    "base_us",
    "tuned_us",
    "base_tflops",
    "tuned_tflops",
    "speedup",
    "ci_low",
    "ci_high",
    "verdict",
    "b",
    "base_row",
    "tuned_row",
    "base_fused",
    "tuned_fused",
    "tuned_blas",
    "base_block",
    "tuned_block",
    "base_gbps",
    "tuned_gbps",
];

/// `results.csv` for the first card of a run, `results-2.csv` for the second.
pub fn file_name(stem: &str, card: usize) -> String {
    if card == 0 { format!("{stem}.csv") } else { format!("{stem}-{}.csv", card + 1) }
}

pub fn render<'a>(findings: &Findings, results: impl Iterator<Item = &'a PointResult>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMNS)?;
    for result in results {
        let PointResult { point, base, tuned, estimate } = *result;
        let ratio = |gain: f64| format!("{:.4}", gain.exp());
        let row = |side: Side| side.launch.row().map_or(String::new(), |row| row.to_string());
        let block = |side: Side| side.block.map_or(String::new(), |block| block.to_string());
        let bytes = findings.bytes_read(&point).filter(|_| point.is_small_batch());
        let gbps = |side: Side| bytes.map_or(String::new(), |bytes| format!("{:.1}", bytes / side.us / 1e3));
        let fields: [String; COLUMNS.len()] = [
            point.shape.op.name().into(),
            point.shape.ty.to_string(),
            point.shape.m.to_string(),
            point.shape.k.to_string(),
            point.n.to_string(),
            point.shape.experts().to_string(),
            point.shape.used().to_string(),
            point.routing_name().into(),
            base.kernel().to_string(),
            tuned.kernel().to_string(),
            format!("{:.3}", base.us),
            format!("{:.3}", tuned.us),
            format!("{:.4}", result.tflops(base)),
            format!("{:.4}", result.tflops(tuned)),
            ratio(estimate.gain),
            ratio(estimate.low),
            ratio(estimate.high),
            Verdict::of(estimate).to_string(),
            point.shape.op.experts().map_or(String::new(), |experts| experts.b().to_string()),
            row(base),
            row(tuned),
            base.launch.is_fused().to_string(),
            tuned.launch.is_fused().to_string(),
            if tuned.kernel() == Kernel::Blas { tuned.launch.to_string() } else { String::new() },
            block(base),
            block(tuned),
            gbps(base),
            gbps(tuned),
        ];
        writer.write_record(fields)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
