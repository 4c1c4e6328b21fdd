//! What a record of either tool measured, under the names that both sides of a comparison share.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::Speed;
use super::tables::{self, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    /// Tokens per second.
    LlamaBench,
    /// TFLOPS.
    BackendOps,
}

#[derive(Clone, Debug)]
pub struct Measurement {
    pub tool: Tool,
    /// What was run, and with which settings.
    pub fields: BTreeMap<String, String>,
    pub speed: Speed,
}

/// The markdown table's column names, and those of the other formats.
const ALIASES: [(&str, &str); 8] = [
    ("model", "model_type"),
    ("backend", "backends"),
    ("ngl", "n_gpu_layers"),
    ("threads", "n_threads"),
    ("fa", "flash_attn"),
    ("sm", "split_mode"),
    ("mmap", "use_mmap"),
    ("dev", "devices"),
];

/// Fields that start so are results, or repeat another field; the rest are settings.
const NOT_SETTINGS: [&str; 14] = [
    "t/s",
    "avg_",
    "stddev_",
    "samples_",
    "test_time",
    "build_",
    "size",
    "params",
    "model_size",
    "model_n_params",
    "model_filename",
    "n_prompt",
    "n_gen",
    "n_depth",
];

impl Tool {
    pub fn always_shown(self) -> &'static [&'static str] {
        match self {
            Tool::LlamaBench => &["model_type", "test"],
            Tool::BackendOps => &["backend_name", "op_name", "op_params"],
        }
    }
}

/// Where a field's column stands, as in llama.cpp's `compare-llama-bench.py`.
pub fn column_order(name: &str) -> usize {
    match name {
        "gpu_info" | "backend_name" => 0,
        "model_type" | "op_name" => 1,
        "test" | "op_params" => 3,
        _ => 2,
    }
}

pub fn parse(text: &str, repetitions: usize) -> Result<Vec<Measurement>> {
    let mut measurements = Vec::new();
    for (index, record) in tables::records(text)?.into_iter().enumerate() {
        let measured = if record.contains_key("op_name") { operation(record) } else { model(record, repetitions) };
        measurements.extend(measured.with_context(|| format!("in its row {}", index + 1))?);
    }
    if measurements.is_empty() {
        bail!(
            "it has no timings; pass llama-bench's md, csv, json, jsonl or sql, or the console or sql output of `test-backend-ops perf`"
        );
    }
    Ok(measurements)
}

fn number(text: &str) -> Result<f64> {
    let value = text.trim().parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0);
    value.with_context(|| format!("`{}` is not a number; write it with a decimal point and no grouping", text.trim()))
}

/// `None` for an operation that is not supported, or is not timed in FLOPS.
fn operation(mut record: Record) -> Result<Option<Measurement>> {
    let flops = record.get("flops").map(|text| number(text)).transpose()?.filter(|flops| *flops > 0.0);
    record.retain(|name, value| Tool::BackendOps.always_shown().contains(&name.as_str()) && !value.is_empty());
    Ok(flops.map(|flops| Measurement {
        tool: Tool::BackendOps,
        fields: record,
        speed: Speed { mean: flops / 1e12, spread: None },
    }))
}

fn model(mut record: Record, repetitions: usize) -> Result<Option<Measurement>> {
    let (mean, deviation) = match (record.get("t/s"), record.get("avg_ts")) {
        (Some(cell), _) => {
            let cell = cell.replace("+/-", "±").replace('*', "");
            let (mean, deviation) = cell.split_once('±').unzip();
            (number(mean.unwrap_or(&cell))?, deviation.map(number).transpose()?)
        }
        (_, Some(mean)) => (number(mean)?, record.get("stddev_ts").map(|text| number(text)).transpose()?),
        _ => return Ok(None),
    };
    ensure!(mean > 0.0, "the speed is 0; run that test again, or delete the row");
    let count = record.get("samples_ts").map_or(repetitions, |samples| samples.split(',').count());
    let spread = deviation.filter(|deviation| *deviation > 0.0 && count > 1).map(|deviation| (deviation, count));

    let tokens = |name: &str, prefix: &str| {
        record
            .get(name)
            .and_then(|count| number(count).ok())
            .filter(|count| *count > 0.0)
            .map(|count| format!("{prefix}{count}"))
    };
    let from_counts = || {
        itertools::join([tokens("n_prompt", "pp"), tokens("n_gen", "tg")].into_iter().flatten(), "+")
            + &tokens("n_depth", "@d").unwrap_or_default()
    };
    let test = record.get("test").map_or_else(from_counts, |test| test.to_lowercase().split_whitespace().collect());
    record.retain(|name, _| !NOT_SETTINGS.iter().any(|start| name.starts_with(start)));
    let rename =
        |name: String| ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, known)| (*known).to_owned());
    // JSON writes a flag as a word and the other formats as a digit; a spreadsheet may write 16 as 16.0.
    let digit = |value: String| {
        value
            .parse()
            .map(|flag: bool| f64::from(flag))
            .or(value.parse::<f64>())
            .map_or(value, |number| number.to_string())
    };
    let mut fields: Record = record.into_iter().map(|(name, value)| (rename(name), digit(value))).collect();
    fields.insert("test".into(), test);
    if let Some(name) = fields.get_mut("model_type") {
        *name = name.replace(" - Small", "_S").replace(" - Medium", "_M").replace(" - Large", "_L");
    }
    Ok(Some(Measurement { tool: Tool::LlamaBench, fields, speed: Speed { mean, spread } }))
}
