//! The tables of `mmvq.patch`, one for each generation, with a row for each rule.

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use crate::domain::{Block, Choice, Comparison, MmvqKernel, QuantType, Quantity, Rule, Tokens, Value};
use crate::levers::standing::{StandingRule, Types};
use crate::levers::{Patcher, cpp};
use crate::patterns::regex;
use crate::upstream::cpp::{blank_comments, is_same_code};
use crate::upstream::{Arch, Tree};

const TITLES: &str = "    //   type, ncols_dst, has_fusion, nwarps, nrows, min_nrows, min_k, max_k";

pub fn file_name(arch: Arch) -> String {
    format!("mmvq-config-{}.cuh", arch.generation())
}

/// The generation whose table the file `name` is, if it is one.
pub fn generation_of(name: &str) -> Option<&str> {
    name.strip_prefix("mmvq-config-")?.strip_suffix(".cuh")
}

pub fn function_name(arch: Arch) -> String {
    format!("mmvq_get_config_{}", arch.generation().replace('-', "_"))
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

pub fn file(arch: Arch, rows: impl Iterator<Item = String>) -> String {
    let cases = [TITLES.to_owned()].into_iter().chain(rows).join("\n");
    cpp::fill(include_str!("table.cuh.in"), &[("FUNCTION", &function_name(arch)), ("CASES", &cases)])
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
    file(patcher.target.arch, rows.into_iter())
}

/// The rules in the text of a table's file. Of two rows for one kernel, the first is for short rows.
pub fn read(arch: Arch, text: &str, tree: &Tree) -> Result<Vec<StandingRule>> {
    let (code, mut rows) = (blank_comments(text), Vec::new());
    for line in regex(r"CASE\s*\(\s*GGML_TYPE_[^;]*;").find_iter(&code).map(|found| found.as_str()) {
        rows.push(read_row(line, tree).with_context(|| format!("{} has the row `{line}`", file_name(arch)))?);
    }
    let mut rules = Vec::new();
    for ((ty, kernel), of_kernel) in rows.into_iter().into_group_map() {
        let choices = match of_kernel.len() {
            1 => vec![Choice::MmvqBlock(kernel)],
            2 => vec![Choice::MmvqShortRows(kernel), Choice::MmvqBlock(kernel)],
            _ => bail!("{} has more than two rows for one kernel of {ty}", file_name(arch)),
        };
        let standing =
            |(choice, rule): (Choice, Rule)| StandingRule { arch, types: Types::Only(vec![ty]), choice, rule };
        rules.extend(choices.into_iter().zip(of_kernel).map(standing));
    }
    Ok(rules)
}

fn read_row(line: &str, tree: &Tree) -> Option<((QuantType, MmvqKernel), Rule)> {
    let fields = line.split(['(', ',', ')']).map(str::trim).collect_vec();
    let [_, enumerator, _, _, warps, rows, min_rows, min_k, max_k, _] = fields[..] else { return None };
    let ty = tree.type_named(enumerator)?;
    let positive = |field: &str| field.parse().ok().filter(|number: &u32| *number > 0);
    let rule = Rule::always(Value::Block(Block { warps: positive(warps)?, rows: positive(rows)? }))
        .with_bound(Quantity::Rows, Comparison::AtLeast, positive(min_rows))
        .with_bound(Quantity::K, Comparison::AtLeast, positive(min_k))
        .with_bound(Quantity::K, Comparison::AtMost, positive(max_k));
    let is_written = |kernel: &MmvqKernel| row(enumerator, *kernel, &rule).is_some_and(|row| is_same_code(&row, line));
    Some(((ty, MmvqKernel::all().find(is_written)?), rule))
}
