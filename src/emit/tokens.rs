//! What `verify` measured, in the words that the terminal and the report share.

use super::findings::with_interval;
use crate::domain::stats::Verdict;
use crate::journal::uses::{Outcome, TriedUse};
use crate::journal::verification::{BackendOps, Logits, Perplexity, Test};

pub const COLUMNS: [&str; 6] =
    ["Test", "Microbatch size", "t/s stock", "t/s patched", "Speedup (95% interval)", "Verdict"];

/// With one decimal below 100 tokens a second, and none from there on.
pub fn speed(tokens_per_second: f64) -> String {
    format!("{tokens_per_second:.*}", usize::from(tokens_per_second < 100.0))
}

pub fn cells(test: &Test) -> [String; COLUMNS.len()] {
    let ([stock, patched], estimate) = (test.speeds().map(|speed| format!("{speed:.1}")), test.estimate());
    let ubatch = test.ubatch.map_or("–".into(), |ubatch| ubatch.to_string());
    [test.name(), ubatch, stock, patched, with_interval(estimate), Verdict::of(estimate).to_string()]
}

/// `1.18x (1.17 to 1.19), from 284.5 to 335.3 tokens per second`
pub fn gain(test: &Test) -> String {
    let [stock, patched] = test.speeds();
    format!("{}, from {stock:.1} to {patched:.1} tokens per second", with_interval(test.estimate()))
}

pub fn logits(Logits { error, stock_error, tolerance, .. }: Logits) -> String {
    format!(
        "the logits are within an NMSE of {error:.1e} of stock's; the tolerance is {tolerance:.1e}, and stock is {stock_error:.1e} from itself at another ubatch"
    )
}

pub fn backend_ops(BackendOps { types, operations, passed, total, .. }: &BackendOps) -> String {
    let named = if types.len() > 6 { format!("{} types", types.len()) } else { itertools::join(types, ", ") };
    let matmuls = (!types.is_empty()).then(|| format!("matmuls in {named}"));
    let all = itertools::join(matmuls.iter().chain(operations), " and of ");
    format!("test-backend-ops passes {passed} of its {total} tests of {all}")
}

pub const USE_COLUMNS: [&str; 5] = ["Use", "Result", "NMSE", "MiB stock", "MiB patched"];

pub fn use_cells(tried: &TriedUse) -> [String; USE_COLUMNS.len()] {
    let (name, none) = (tried.name.clone(), || "–".to_owned());
    match &tried.outcome {
        Outcome::StockFails(cause) => [name, format!("not tried, since stock fails: {cause}"), none(), none(), none()],
        Outcome::PatchedFails(cause) => [name, format!("fails: {cause}"), none(), none(), none()],
        Outcome::Ran { logits, stock_mebibytes, patched_mebibytes } => {
            let result = if tried.fault().is_some() { "fails" } else { "passes" };
            let nmse = format!("{:.1e}", logits.error);
            [name, result.into(), nmse, stock_mebibytes.to_string(), patched_mebibytes.to_string()]
        }
    }
}

pub fn uses(uses: &[TriedUse]) -> String {
    let tried = uses.iter().filter(|one| !matches!(one.outcome, Outcome::StockFails(_))).count();
    let passed = tried - uses.iter().filter_map(TriedUse::fault).count();
    let rest =
        if tried < uses.len() { format!(", and stock cannot run {} more", uses.len() - tried) } else { String::new() };
    format!("{passed} of {tried} unusual uses pass{rest}")
}

/// `text` is the file's name, as the reader is to see it.
pub fn perplexity(found: &Perplexity, text: &str) -> String {
    let Perplexity { ubatch, stock, patched, kl_divergence, same_top_percent, .. } = found;
    format!(
        "on {text} at ubatch {ubatch}, the perplexity is {patched:.4} against stock's {stock:.4}; the mean KL divergence \
         is {kl_divergence:.6}, and the top token is the same in {same_top_percent:.1}%"
    )
}
