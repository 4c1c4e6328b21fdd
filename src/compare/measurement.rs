//! What a record measured, in words that are the same for every format of its tool.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::number::{self, MeanAndDeviation};
use super::speed::{Speed, Spread};
use super::tool::Tool;
use super::{field, model};

/// A row of a table, a JSON object or an INSERT: its values by their fields' names.
pub type Record<'a> = BTreeMap<&'a str, &'a str>;

/// What was run, and with which settings.
pub type Fields<'a> = BTreeMap<&'a str, Cow<'a, str>>;

pub struct Measurement<'a> {
    pub fields: Fields<'a>,
    pub speed: Speed,
    /// The commit of llama.cpp that was run. Empty if the record does not say.
    pub build: &'a str,
}

/// llama-bench's fields that start so are results, or go into the test's name. The rest are settings.
const LLAMA_BENCH_RESULTS: [&str; 9] =
    ["t/s", "avg_", "stddev_", "samples_", "test_time", "build_", "n_prompt", "n_gen", "n_depth"];

/// llama-batched-bench's results, and the sizes of its cache, which follow from the test and the model.
const BATCHED_BENCH_RESULTS: [&str; 12] =
    ["t_pp s", "t_tg s", "t s", "s t/s", "t_pp", "t_tg", "t", "speed_pp", "speed_tg", "speed", "n_kv", "n_kv_max"];

/// One of the two things that a row of llama-batched-bench or llama-sweep-bench times.
struct Phase {
    test: &'static str,
    tokens_field: &'static str,
    speed_field: &'static str,
}

const PHASES: [Phase; 2] = [
    Phase { test: "prompt", tokens_field: "pp", speed_field: "speed_pp" },
    Phase { test: "generation", tokens_field: "tg", speed_field: "speed_tg" },
];

/// The tools print a lower speed as 0, and a ratio with it could overflow.
const SLOWEST: f64 = 1e-6;

pub fn measurements<'a>(tool: Tool, record: &Record<'a>) -> Result<Vec<Measurement<'a>>> {
    match tool {
        Tool::LlamaBench => Ok(vec![llama_bench(record)?]),
        Tool::BatchedBench | Tool::SweepBench => batched_bench(tool, record),
        Tool::BackendOps => Ok(backend_ops(record)?.into_iter().collect()),
    }
}

fn llama_bench<'a>(record: &Record<'a>) -> Result<Measurement<'a>> {
    let mut fields = settings(record, |name| !LLAMA_BENCH_RESULTS.iter().any(|start| name.starts_with(start)));
    fields.insert(field::TEST, test_name(record)?.into());
    model::describe(&mut fields);

    let MeanAndDeviation { mean, deviation } = match record.get("t/s") {
        Some(cell) => MeanAndDeviation::parse(cell)?,
        None => MeanAndDeviation {
            mean: number::parse(record["avg_ts"])?,
            deviation: optional_number(record, "stddev_ts")?,
        },
    };
    let samples = record.get("samples_ts").map(|list| list.split(',').count() as u32);
    let spread = deviation.filter(|deviation| *deviation > 0.0).map(|deviation| Spread { deviation, samples });
    Ok(Measurement { fields, speed: speed(mean, spread)?, build: build(record) })
}

/// Such as `pp512`, `pp512+tg128` or `tg128@d4096`.
fn test_name(record: &Record) -> Result<String> {
    if let Some(test) = record.get(field::TEST) {
        return Ok(test.trim_matches(['*', '`']).to_lowercase().split_whitespace().collect());
    }
    let prompt = optional_number(record, "n_prompt")?.unwrap_or(0.0);
    let generated = optional_number(record, "n_gen")?.unwrap_or(0.0);
    let depth = optional_number(record, "n_depth")?.unwrap_or(0.0);
    let test = if generated == 0.0 {
        format!("pp{prompt}")
    } else if prompt == 0.0 {
        format!("tg{generated}")
    } else {
        format!("pp{prompt}+tg{generated}")
    };
    Ok(if depth > 0.0 { format!("{test}@d{depth}") } else { test })
}

/// A phase with no tokens, as after `-ntg 0`, has no speed.
fn batched_bench<'a>(tool: Tool, record: &Record<'a>) -> Result<Vec<Measurement<'a>>> {
    let mut measurements = Vec::new();
    for phase in PHASES {
        if number::parse(record[phase.tokens_field])? > 0.0 {
            let mut fields =
                settings(record, |name| tool.naming_fields().contains(&name) || !BATCHED_BENCH_RESULTS.contains(&name));
            fields.insert(field::TEST, phase.test.into());
            let mean = MeanAndDeviation::parse(record[phase.speed_field])?.mean;
            measurements.push(Measurement { fields, speed: speed(mean, None)?, build: "" });
        }
    }
    Ok(measurements)
}

/// `None` for an operation that is not supported, or is not timed in FLOPS.
fn backend_ops<'a>(record: &Record<'a>) -> Result<Option<Measurement<'a>>> {
    let Some(flops) = optional_number(record, "flops")?.filter(|flops| *flops >= 1.0) else {
        return Ok(None);
    };
    let fields = settings(record, |name| Tool::BackendOps.naming_fields().contains(&name));
    Ok(Some(Measurement { fields, speed: Speed { mean: flops / 1e12, spread: None }, build: build(record) }))
}

fn build<'a>(record: &Record<'a>) -> &'a str {
    record.get(field::BUILD).copied().unwrap_or_default()
}

fn speed(mean: f64, spread: Option<Spread>) -> Result<Speed> {
    ensure!(mean >= SLOWEST, "the speed is 0; run that test again, or delete the row");
    Ok(Speed { mean, spread })
}

fn optional_number(record: &Record, name: &str) -> Result<Option<f64>> {
    record.get(name).filter(|text| !text.is_empty()).map(|text| number::parse(text)).transpose()
}

fn settings<'a>(record: &Record<'a>, is_setting: impl Fn(&str) -> bool) -> Fields<'a> {
    let named = record.iter().filter(|(name, value)| !name.is_empty() && !value.is_empty() && is_setting(name));
    named.map(|(name, value)| (*name, plain_value(value).into())).collect()
}

/// JSON writes a flag as a word and the other formats as a digit, and a spreadsheet may write 16 as 16.0.
fn plain_value(value: &str) -> &str {
    if value.eq_ignore_ascii_case("true") {
        "1"
    } else if value.eq_ignore_ascii_case("false") {
        "0"
    } else if value.contains('.') && !value.contains(['e', 'E']) && value.parse::<f64>().is_ok() {
        value.trim_end_matches('0').trim_end_matches('.')
    } else {
        value
    }
}
