//! `mmq-tune optimize`

use std::process::ExitCode;

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{columns, say};
use crate::domain::stats::Verdict;
use crate::emit::tokens;
use crate::journal::verification::Test;
use crate::optimize::{Optimized, OptimizedModel, Options, Outcome, Row, optimize};
use crate::verify::INSTALLED;

const COLUMNS: [&str; 6] =
    ["Test", "t/s stock", "stock, our settings", "patched, our settings", "Speedup (95% interval)", "Verdict"];

/// In place of a speed that was not timed, since nothing in that column can change it.
const UNCHANGED: &str = "–";

pub fn run(options: Options) -> Result<ExitCode> {
    let optimized = optimize(&options)?;
    if options.json { say(serde_json::to_string_pretty(&as_json(&optimized))?) } else { in_words(&optimized) }?;
    Ok(ExitCode::SUCCESS)
}

fn in_words(Optimized { patches, left_out, models, prefix, run }: &Optimized) -> Result<()> {
    for (fault, same) in &left_out.iter().chunk_by(|(_, fault)| *fault) {
        say(format!("Left out {}: {fault}.", same.map(|(patch, _)| patch.file_name()).join(", ")))?;
    }
    say(match patches.iter().map(|patch| patch.file_name()).join(", ") {
        none if none.is_empty() => "No patch is shown to make a model faster, so this is stock llama.cpp.".to_owned(),
        all => format!("The build has {all}."),
    })?;
    for OptimizedModel { name, outcome: Outcome { choice, rows, gpu_part }, .. } in models {
        let settings = choice.settings.0.iter().join(", ");
        say(format!("\n{name}, with {}:", if settings.is_empty() { "no setting of ours" } else { &settings }))?;
        choice.left_out.iter().try_for_each(|(setting, fault)| say(format!("Left out {setting}: {fault}.")))?;
        say(columns(&COLUMNS, rows.iter().map(cells)))?;
        let on_gpu_part = rows.iter().flat_map(|row| &row.on_gpu_part).collect_vec();
        if let Some(part) = gpu_part.as_ref().filter(|_| !on_gpu_part.is_empty()) {
            say(format!("The CPU's noise leaves some tests in doubt. Timed as {part}, none loses:"))?;
            on_gpu_part.into_iter().try_for_each(|test| say(format!("  {}: {}", test.name(), tokens::gain(test))))?;
        }
    }
    let (programs, prefix, run) = (INSTALLED.join(", "), prefix.display(), run.display());
    say(format!("Installed {programs} in {prefix}. The report and the patches are in {run}. To start a server:"))?;
    models.iter().try_for_each(|model| say(format!("  {}", shlex::try_quote(&model.script.to_string_lossy())?)))
}

fn cells(row: &Row) -> Vec<String> {
    let speeds = [Some(row.given), row.with_settings, row.patched];
    let speeds = speeds.map(|speed| speed.map_or(UNCHANGED.to_owned(), |speed| format!("{speed:.1}")));
    let result = match row.installed.as_ref().map(tokens::cells) {
        Some([.., speedup, verdict]) => [speedup, verdict],
        None => [UNCHANGED.to_owned(), "unchanged".to_owned()],
    };
    [row.name.clone()].into_iter().chain(speeds).chain(result).collect()
}

fn gain_as_json(test: &Test) -> Value {
    let estimate = test.estimate();
    json!({
        "speedup": estimate.gain.exp(), "low": estimate.low.exp(), "high": estimate.high.exp(),
        "rounds": test.stock.len(), "verdict": Verdict::of(estimate),
    })
}

fn as_json(Optimized { patches, left_out, models, prefix, run }: &Optimized) -> Value {
    let test = |row: &Row| {
        json!({
            "test": row.name, "stock": row.given, "stock_with_settings": row.with_settings,
            "patched_with_settings": row.patched, "gain": row.installed.as_ref().map(gain_as_json),
            "gain_on_gpu_part": row.on_gpu_part.as_ref().map(gain_as_json),
        })
    };
    let model = |OptimizedModel { name, outcome: Outcome { choice, rows, .. }, script }: &OptimizedModel| {
        let left_out = choice.left_out.iter().map(|(setting, fault)| (setting.to_string(), json!(fault)));
        json!({
            "name": name, "script": script.to_string_lossy(),
            "settings": choice.settings.0.iter().map(ToString::to_string).collect_vec(),
            "left_out": Value::Object(left_out.collect()), "tests": rows.iter().map(test).collect_vec(),
        })
    };
    json!({
        "prefix": prefix.to_string_lossy(), "run": run.to_string_lossy(), "patches": patches, "left_out": left_out,
        "models": models.iter().map(model).collect_vec(),
    })
}
