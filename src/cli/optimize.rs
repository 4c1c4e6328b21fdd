//! `mmq-tune optimize`

use std::process::ExitCode;

use anyhow::Result;
use itertools::{Itertools, izip};
use serde_json::{Value, json};

use super::{columns, say};
use crate::domain::stats::Verdict;
use crate::emit::tokens;
use crate::journal::verification::Test;
use crate::optimize::{Optimized, OptimizedModel, Options, Outcome, optimize};
use crate::verify::INSTALLED;

const COLUMNS: [&str; 6] =
    ["Test", "t/s stock", "stock, our settings", "patched, our settings", "Speedup (95% interval)", "Verdict"];

/// One test of one model.
struct Row<'a> {
    /// As the columns have them.
    speeds: [f64; 3],
    /// The first against the last.
    whole: &'a Test,
}

fn rows(Outcome { of_settings, of_both, .. }: &Outcome) -> impl Iterator<Item = Row<'_>> {
    izip!(of_settings, of_both).map(|(of_settings, whole)| {
        let ([given, installed], [_, with_settings]) = (whole.speeds(), of_settings.speeds());
        Row { speeds: [given, with_settings, installed], whole }
    })
}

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
    for OptimizedModel { name, outcome, .. } in models {
        let settings = outcome.settings.0.iter().join(", ");
        say(format!("\n{name}, with {}:", if settings.is_empty() { "no setting of ours" } else { &settings }))?;
        outcome.left_out.iter().try_for_each(|(setting, fault)| say(format!("Left out {setting}: {fault}.")))?;
        let cells = |Row { speeds, whole }: Row| {
            let [.., speedup, verdict] = tokens::cells(whole);
            [whole.name()]
                .into_iter()
                .chain(speeds.map(|speed| format!("{speed:.1}")))
                .chain([speedup, verdict])
                .collect()
        };
        say(columns(&COLUMNS, rows(outcome).map(cells)))?;
    }
    let (programs, prefix, run) = (INSTALLED.join(", "), prefix.display(), run.display());
    say(format!("Installed {programs} in {prefix}. The report and the patches are in {run}. To start a server:"))?;
    models.iter().try_for_each(|model| say(format!("  {}", shlex::try_quote(&model.script.to_string_lossy())?)))
}

fn as_json(Optimized { patches, left_out, models, prefix, run }: &Optimized) -> Value {
    let test = |Row { speeds: [given, with_settings, installed], whole }: Row| {
        let estimate = whole.estimate();
        json!({
            "test": whole.name(), "stock": given, "stock_with_settings": with_settings, "patched_with_settings": installed,
            "speedup": estimate.gain.exp(), "low": estimate.low.exp(), "high": estimate.high.exp(),
            "rounds": whole.stock.len(), "verdict": Verdict::of(estimate),
        })
    };
    let model = |OptimizedModel { name, outcome, script }: &OptimizedModel| {
        let left_out = outcome.left_out.iter().map(|(setting, fault)| (setting.to_string(), json!(fault)));
        json!({
            "name": name, "script": script.to_string_lossy(),
            "settings": outcome.settings.0.iter().map(ToString::to_string).collect_vec(),
            "left_out": Value::Object(left_out.collect()), "tests": rows(outcome).map(test).collect_vec(),
        })
    };
    json!({
        "prefix": prefix.to_string_lossy(), "run": run.to_string_lossy(), "patches": patches, "left_out": left_out,
        "models": models.iter().map(model).collect_vec(),
    })
}
