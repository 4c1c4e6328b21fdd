//! The matmuls of token generation, and of the small batches of speculative decoding.

use itertools::Itertools;

use crate::emit::Findings;
use crate::emit::findings::{mean_speedup, speedup};
use crate::emit::generation::Generation;
use crate::markdown::{escape, head, row, within};

/// The columns beside n = 1, where the sweep has them.
const BATCHES: [u32; 3] = [2, 4, 8];

pub fn generation(findings: &Findings) -> String {
    let models = Generation::of(findings, findings.first_models());
    if models.is_empty() {
        return String::new();
    }
    let is_measured = |n: &u32| models.iter().flat_map(|model| &model.small_batches).any(|time| time.n == *n);
    let batches = BATCHES.into_iter().filter(is_measured).collect_vec();
    let peak = findings.run.header.card.bandwidth;
    let line = |model: &Generation| {
        let at = |n: &u32| {
            mean_speedup(model.small_batches.iter().filter(|time| time.n == *n).map(|time| time.estimate.gain))
        };
        let with_share = |rate: f64| match peak {
            Some(peak) => format!("{rate:.0} ({:.0}%)", 100.0 * rate / f64::from(peak)),
            None => format!("{rate:.0}"),
        };
        let rates =
            model.bandwidth().map_or(["–".into(), "–".into()], |own| [own.stock, own.tuned].map(with_share));
        let tflops =
            [model.time.base_us, model.time.tuned_us()].map(|us| format!("{:.2}", model.time.flops / us / 1e6));
        let start = [escape(&model.title), format!("**{}**", speedup(model.time.estimate.gain))];
        row(start.into_iter().chain(rates).chain(tflops).chain(batches.iter().map(at)))
    };
    let titles = ["Model", "n = 1", "GB/s stock", "GB/s tuned", "TFLOPS stock", "TFLOPS tuned"].map(str::to_owned);
    let titles = titles.into_iter().chain(batches.iter().map(|n| format!("n = {n}"))).collect_vec();
    let shares = peak.map_or(String::new(), |peak| format!(", in brackets as a share of the card's {peak} GB/s"));
    format!(
        "## Generation and small batches\n\nThe summed time of each model's matmuls, with its output matrix. GB/s counts the \
         weights that one token reads{shares}.\n\n{}",
        within(3000, head(&titles, 1), models.iter().map(line), "models follow from the points in the CSV file")
    )
}
