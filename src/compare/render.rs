//! A comparison as markdown, CSV or JSON.

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Comparison, Pair, Tool};
use crate::emit::markdown::{escape, head, row};

fn title(field: &str) -> &str {
    match field {
        "gpu_info" => "GPU",
        "model_type" => "Model",
        "n_ubatch" => "Microbatch size",
        "test" => "Test",
        "backend_name" => "Backend",
        "op_name" => "GGML op",
        "op_params" => "Op parameters",
        other => other,
    }
}

fn unit(comparison: &Comparison) -> &'static str {
    if comparison.tool == Tool::LlamaBench { "t/s" } else { "TFLOPS" }
}

fn bounds(pair: &Pair) -> Option<(f64, f64)> {
    pair.interval.map(|interval| (interval.low.exp(), interval.high.exp()))
}

/// `names` are those of the two sides.
pub fn markdown(comparison: &Comparison, names: [&str; 2]) -> String {
    let speeds = names.map(|name| format!("{} {}", unit(comparison), escape(name)));
    let titles = comparison
        .columns
        .iter()
        .map(|field| escape(title(field)))
        .chain(speeds)
        .chain(["Speedup", "95% interval", "Verdict"].map(String::from));
    let mut text = head(&titles.collect_vec(), comparison.columns.len());
    for pair in &comparison.pairs {
        let figures = [pair.base, pair.new, pair.speedup()].map(|figure| format!("{figure:.2}"));
        let interval = bounds(pair).map_or("–".into(), |(low, high)| format!("{low:.2} to {high:.2}"));
        text +=
            &row(pair.key.iter().map(|cell| escape(cell)).chain(figures).chain([interval, pair.verdict().to_string()]));
    }
    let words = |key: &[String]| escape(&key.join(", "));
    text += &format!("\nGeometric mean of {} rows: {:.2}x.", comparison.pairs.len(), comparison.geometric_mean());
    text.extend(
        comparison.worst().map(|worst| format!(" Worst row: {:.2}x ({}).", worst.speedup(), words(&worst.key))),
    );
    for (name, keys) in
        names.iter().zip([&comparison.only_base, &comparison.only_new]).filter(|(_, keys)| !keys.is_empty())
    {
        text += &format!(
            "\n\nOnly in {}:\n\n{}",
            escape(name),
            keys.iter().map(|key| format!("- {}", words(key))).join("\n")
        );
    }
    text
}

/// A row found on one side only has no figures, and says so in its verdict.
pub fn csv(comparison: &Comparison) -> Result<String> {
    // A spreadsheet would run a cell that starts like a formula.
    let text = |cell: &String| {
        if cell.starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err() {
            format!("'{cell}")
        } else {
            cell.clone()
        }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(
        comparison
            .columns
            .iter()
            .map(text)
            .chain(["base", "new", "speedup", "ci_low", "ci_high", "verdict"].map(String::from)),
    )?;
    let paired = comparison.pairs.iter().map(|pair| {
        let (low, high) = bounds(pair).unzip();
        (&pair.key, [Some(pair.base), Some(pair.new), Some(pair.speedup()), low, high], pair.verdict().to_string())
    });
    let sides = [(&comparison.only_base, "only-base"), (&comparison.only_new, "only-new")];
    let alone =
        sides.into_iter().flat_map(|(keys, verdict)| keys.iter().map(move |key| (key, [None; 5], verdict.to_owned())));
    for (key, figures, verdict) in paired.chain(alone) {
        let figures = figures.map(|figure| figure.map_or(String::new(), |figure| format!("{figure:.4}")));
        writer.write_record(key.iter().map(text).chain(figures).chain([verdict]))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?.trim_end().to_owned())
}

pub fn json(comparison: &Comparison) -> Value {
    let key = |key: &Vec<String>| {
        comparison.columns.iter().cloned().zip(key.iter().map(|cell| json!(cell))).collect::<Value>()
    };
    let pair = |pair: &Pair| {
        let (low, high) = bounds(pair).unzip();
        json!({ "key": key(&pair.key), "base": pair.base, "new": pair.new, "speedup": pair.speedup(), "ci_low": low, "ci_high": high, "verdict": pair.verdict() })
    };
    json!({
        "unit": unit(comparison),
        "rows": comparison.pairs.iter().map(pair).collect_vec(),
        "geometric_mean": comparison.geometric_mean(),
        "worst": comparison.worst().map(pair),
        "only_base": comparison.only_base.iter().map(key).collect_vec(),
        "only_new": comparison.only_new.iter().map(key).collect_vec(),
    })
}
