//! The table of `mmvq.patch`, which has a row for each rule.

use itertools::Itertools;

use crate::domain::{Block, Choice, Comparison, MmvqKernel, Quantity, Rule, Tokens, Value};
use crate::levers::{Patcher, cpp};
use crate::upstream::Target;

const TITLES: &str = "    //   type, ncols_dst, has_fusion, nwarps, nrows, min_nrows, min_k, max_k";
const WITHIN_BOUNDS: &str = "nrows_all >= min_nrows && k >= min_k && k <= max_k";

pub fn file_name(target: &Target) -> String {
    format!("mmvq-config-{}.cuh", target.arch.generation())
}

pub fn function_name(target: &Target) -> String {
    format!("mmvq_get_config_{}", target.arch.generation().replace('-', "_"))
}

/// `ty` is C++.
pub fn row(ty: &str, kernel: MmvqKernel, rule: &Rule) -> Option<String> {
    let Value::Block(Block { warps, rows }) = rule.value else { return None };
    let columns = if let Tokens::Exactly(n) = kernel.tokens { n } else { 0 };
    let [min_rows, min_k] = [Quantity::Rows, Quantity::K].map(|of| rule.bound(of, Comparison::AtLeast).unwrap_or(0));
    let max_k = rule.bound(Quantity::K, Comparison::AtMost).map_or("INT32_MAX".into(), |k| k.to_string());
    Some(format!(
        "    CASE({ty}, {columns}, {:>5}, {warps}, {rows}, {min_rows:>5}, {min_k:>4}, {max_k});",
        kernel.fused
    ))
}

/// The table's file. `fits` is the C++ that says whether a row is for a launch.
pub fn file(target: &Target, rows: impl Iterator<Item = String>, fits: &str) -> String {
    let cases = [TITLES.to_owned()].into_iter().chain(rows).join("\n");
    cpp::fill(include_str!("table.cuh.in"), &[("FUNCTION", &function_name(target)), ("CASES", &cases), ("FITS", fits)])
}

pub fn render(patcher: &Patcher) -> String {
    let mut rows = Vec::new();
    for (ty, tuning) in patcher.tuning {
        for kernel in MmvqKernel::all() {
            let choices = [Choice::MmvqShortRows(kernel), Choice::MmvqBlock(kernel)];
            let rules = choices.into_iter().filter_map(|choice| tuning.rules.get(&choice));
            rows.extend(rules.filter_map(|rule| row(&ty.enumerator(), kernel, rule)));
        }
    }
    file(patcher.target, rows.into_iter(), WITHIN_BOUNDS)
}
