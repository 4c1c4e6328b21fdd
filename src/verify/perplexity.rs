//! What other arithmetic does to a model's predictions of a text, by the tree's `llama-perplexity`.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::builds::Sides;
use super::cmake::PERPLEXITY;
use super::programs::Programs;
use crate::children;
use crate::gpu::ONLY_DEVICE;
use crate::journal::verification::Perplexity;
use crate::patterns::regex;

pub const SOURCE: &str = "tools/perplexity/CMakeLists.txt";

const LEAST_CONTEXT: u32 = 512;
/// Stock's logits go through a file, which for this many tokens takes up to 2 GB.
const MOST_TOKENS: u32 = 8192;

/// Runs stock and then the patched side on the start of `text`, in batches of `ubatch` tokens.
pub fn compare(
    Sides { stock, patched }: &Sides<Programs>,
    model: &Path,
    text: &Path,
    ubatch: u32,
) -> Result<Perplexity> {
    let folder = children::scratch()?;
    let (context, logits) = (ubatch.max(LEAST_CONTEXT), folder.path().join("stock.logits"));
    let chunks = MOST_TOKENS.div_ceil(context);
    let flags = format!("-c {context} -b {context} -ub {ubatch} --chunks {chunks} -sm none -mg {ONLY_DEVICE}");
    let mut arguments = flags.split(' ').map(OsString::from).collect_vec();
    arguments.extend(stock.flags.perplexity.iter().map(OsString::from));
    for (flag, path) in [("-m", model), ("-f", text), ("--kl-divergence-base", &logits)] {
        arguments.extend([flag.into(), path.into()]);
    }

    let of_stock = stock.printed(PERPLEXITY, &arguments)?;
    ensure!(
        !of_stock.contains("you need at least"),
        "{} has fewer than {} tokens; pass a longer text, such as wikitext-2's wiki.test.raw",
        text.display(),
        2 * context
    );
    arguments.push("--kl-divergence".into());
    let printed = patched.printed(PERPLEXITY, &arguments)?;
    let figure = |label: &str| -> Result<f32> {
        let line = regex(&format!(r"{} *: *(\S+)", regex::escape(label)));
        let number = line.captures(&printed).and_then(|found| found[1].parse().ok());
        number.with_context(|| {
            format!("the patched {PERPLEXITY} printed no `{label}`:\n{}", printed.lines().tail(4).join("\n"))
        })
    };
    Ok(Perplexity {
        text: text.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        ubatch,
        stock: figure("Mean PPL(base)")?,
        patched: figure("Mean PPL(Q)")?,
        kl_divergence: figure("Mean    KLD")?,
        same_top_percent: figure("Same top p")?,
    })
}
