//! `results.csv` and `probes.csv`: a row per point.

use anyhow::Result;

use crate::domain::stats::Verdict;
use crate::tune::results::{PointResult, Side};

const COLUMNS: [&str; 21] = [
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
];

/// `results.csv` for the first card of a run, `results-2.csv` for the second.
pub fn file_name(stem: &str, card: usize) -> String {
    if card == 0 { format!("{stem}.csv") } else { format!("{stem}-{}.csv", card + 1) }
}

pub fn render<'a>(results: impl Iterator<Item = &'a PointResult>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(COLUMNS)?;
    for result in results {
        let PointResult { point, base, tuned, estimate } = *result;
        let ratio = |gain: f64| format!("{:.4}", gain.exp());
        let row = |side: Side| side.row.map_or(String::new(), |row| row.to_string());
        let fields: [String; COLUMNS.len()] = [
            point.op().into(),
            point.ty.to_string(),
            point.m.to_string(),
            point.k.to_string(),
            point.n.to_string(),
            point.experts().to_string(),
            point.used().to_string(),
            point.routing_name().into(),
            base.kernel.to_string(),
            tuned.kernel.to_string(),
            format!("{:.3}", base.us),
            format!("{:.3}", tuned.us),
            format!("{:.4}", result.tflops(base)),
            format!("{:.4}", result.tflops(tuned)),
            ratio(estimate.gain),
            ratio(estimate.low),
            ratio(estimate.high),
            Verdict::of(estimate).to_string(),
            point.moe.map_or(String::new(), |moe| u8::from(moe.shared).to_string()),
            row(base),
            row(tuned),
        ];
        writer.write_record(fields)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
