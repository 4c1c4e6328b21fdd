//! What `verify` measured, in the words that the terminal and the report share.

use super::findings::with_interval;
use crate::domain::stats::Verdict;
use crate::journal::verification::{Logits, Test};

pub const COLUMNS: [&str; 6] =
    ["Test", "Microbatch size", "t/s stock", "t/s patched", "Speedup (95% interval)", "Verdict"];

pub fn cells(test: &Test) -> [String; COLUMNS.len()] {
    let ([stock, patched], estimate) = (test.speeds().map(|speed| format!("{speed:.1}")), test.estimate());
    let ubatch = test.ubatch.map_or("–".into(), |ubatch| ubatch.to_string());
    [test.name(), ubatch, stock, patched, with_interval(estimate), Verdict::of(estimate).to_string()]
}

pub fn logits(Logits { error, stock_error, tolerance, .. }: Logits) -> String {
    format!(
        "the logits are within an NMSE of {error:.1e} of stock's; the tolerance is {tolerance:.1e}, and stock is {stock_error:.1e} from itself at another ubatch"
    )
}
