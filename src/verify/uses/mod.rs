//! Tries each unusual use on stock and on patched llama.cpp, and compares whether it ends, its logits and its memory.

mod list;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::builds::Sides;
use super::logits::Expected;
use super::programs::{Answer, Failure, Programs};
use super::random_model::RandomModel;
use crate::journal::uses::{Outcome, TriedUse};
use crate::patterns::regex;
use crate::{children, names, shareable};
use list::Use;

pub use list::{Bench, all};

/// Longer than any prompt, so that no stream fills its part of the cache.
const CONTEXT: u32 = 8192;

pub fn try_all(sides: &Sides<Programs>, benches: &[Bench]) -> Result<Vec<TriedUse>> {
    let (folder, mut tried) = (children::scratch()?, Vec::new());
    for Bench { blueprint, weights, uses } in benches {
        let model =
            write(RandomModel::new(blueprint, weights, &sides.stock)?, &folder.path().join("small-model.gguf"))?;
        for one in uses {
            let mut settings = [vec![format!("context={CONTEXT}")], one.settings.clone()].concat();
            settings.extend(one.streams.map(|streams| format!("streams={streams}")));
            if one.has_adapter {
                let (adapter, path) = (blueprint.adapter(), folder.path().join("adapter.gguf"));
                let adapter = write(RandomModel::new(&adapter, weights, &sides.stock)?, &path)?;
                settings.push(format!("adapter={}", adapter.display()));
            }
            let sides = Sides {
                stock: with_settings(&sides.stock, &settings),
                patched: with_settings(&sides.patched, &settings),
            };
            let mut outcome = try_one(&sides, &model, one);
            // The GPU tells its free memory, of which another program may have taken some meanwhile.
            if outcome.extra_mebibytes_past_the_bound().is_some() {
                outcome = try_one(&sides, &model, one);
            }
            tried.push(TriedUse { name: one.name.clone(), outcome });
        }
    }
    Ok(tried)
}

fn write(model: RandomModel, path: &Path) -> Result<PathBuf> {
    File::create(path)
        .and_then(|file| model.write(file))
        .with_context(|| format!("cannot write {}; free some space there, or set TMPDIR", path.display()))?;
    Ok(path.to_owned())
}

/// In place of the user's settings, which are for their own model.
fn with_settings(programs: &Programs, settings: &[String]) -> Programs {
    let mut programs = programs.clone();
    programs.flags.driver = settings.to_vec();
    programs
}

fn try_one(sides: &Sides<Programs>, model: &Path, one: &Use) -> Outcome {
    let prompts = one.prompts();
    let expected = match Expected::new(&sides.stock, model, &prompts) {
        Ok(expected) => expected,
        Err(error) => return Outcome::StockFails(cause(&error)),
    };
    match sides.patched.logits(model, &prompts) {
        Ok(found) => Outcome::Ran {
            logits: expected.compare(&found, None),
            stock_mebibytes: peak(&expected.answers),
            patched_mebibytes: peak(&found),
        },
        Err(error) => Outcome::PatchedFails(cause(&error)),
    }
}

fn peak(answers: &[Answer]) -> u64 {
    answers.iter().map(|answer| answer.gpu_bytes >> 20).max().unwrap_or(0)
}

/// One line for the report, with no folder of this machine in it.
fn cause(error: &anyhow::Error) -> String {
    let line = error.downcast_ref::<Failure>().map_or(error.to_string(), |Failure { status, log, .. }| {
        let complaint = regex(r"(?m)^.*(GGML_ASSERT|\berror\b).*$").find(log);
        complaint.map_or(status.to_string(), |line| line.as_str().to_owned())
    });
    names::shorten(shareable::without_folders(&line).trim())
}
