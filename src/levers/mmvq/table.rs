//! The tables of `mmvq.patch`, one for each generation, with a row for each rule.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::BLOCKS;
use crate::domain::{Comparison, Quantity, Rule, Value};
use crate::levers::standing::{StandingRule, Types};
use crate::levers::{Knob, Patcher, cpp, site};
use crate::patterns::regex;
use crate::upstream::cpp::{blank_comments, is_same_code};
use crate::upstream::{Arch, Tree};

const TITLES: &str = "    //   ncols_dst, has_fusion, nwarps, nrows, min_nrows, min_k, max_k, types";
pub const ALL_TYPES: &str = "true";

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

/// `types` is a C++ condition.
pub fn row(knob: &Knob, rule: &Rule, types: &str) -> String {
    let (columns, fused, block) = (knob.site.kind[0], knob.site.kind[1], (knob.site.statement)(rule.value));
    let [min_rows, min_k] = [Quantity::Rows, Quantity::K].map(|of| rule.bound(of, Comparison::AtLeast).unwrap_or(0));
    let max_k = rule.bound(Quantity::K, Comparison::AtMost).map_or("INT32_MAX".into(), |k| k.to_string());
    format!("    CASE({columns}, {fused:>5}, {block}, {min_rows:>5}, {min_k:>4}, {max_k:>9}, {types});")
}

pub fn file(arch: Arch, rows: Vec<String>) -> String {
    let cases = [TITLES.to_owned()].into_iter().chain(rows).join("\n");
    cpp::fill(include_str!("table.cuh.in"), &[("FUNCTION", &function_name(arch)), ("CASES", &cases)])
}

pub fn render(patcher: &Patcher) -> String {
    let mut rows = Vec::new();
    for knob in &BLOCKS {
        for shared in patcher.rules(knob) {
            let tests = knob.site.type_tests(patcher.target, &shared.types).join(" && ");
            rows.push(row(knob, &shared.rule, if tests.is_empty() { ALL_TYPES } else { &tests }));
        }
    }
    file(patcher.target.arch, rows)
}

/// The rules in the text of a table's file.
pub fn read(arch: Arch, text: &str, tree: &Tree) -> Result<Vec<StandingRule>> {
    let code = blank_comments(text);
    let read =
        |line: &str| read_row(arch, line, tree).with_context(|| format!("{} has the row `{line}`", file_name(arch)));
    regex(r"(?m)^\s*(CASE\s*\([^;]*;)").captures_iter(&code).map(|found| read(&found[1])).collect()
}

fn read_row(arch: Arch, line: &str, tree: &Tree) -> Option<StandingRule> {
    let mut fields = line.split_once('(')?.1.rsplit_once(')')?.0.split(',').map(str::trim).collect_vec();
    // An earlier release wrote one type, and that first.
    let one_type = tree.type_named(fields[0]).inspect(|_| fields.rotate_left(1));
    let [_, _, warps, rows, min_rows, min_k, max_k, tests] = fields[..] else { return None };
    let types = match one_type {
        Some(ty) => Types::Only(vec![ty]),
        None if tests == ALL_TYPES => Types::AllBut(Vec::new()),
        None => site::types_in(&tests.split("&&").collect_vec(), "type", tree)?,
    };
    let positive = |field: &str| field.parse().ok().filter(|number: &u32| *number > 0);
    let rule = Rule::always(Value(positive(warps)?, positive(rows)?))
        .with_bound(Quantity::Rows, Comparison::AtLeast, positive(min_rows))
        .with_bound(Quantity::K, Comparison::AtLeast, positive(min_k))
        .with_bound(Quantity::K, Comparison::AtMost, positive(max_k));
    let in_order = format!("CASE({});", fields.join(", "));
    let knob = BLOCKS.iter().find(|knob| is_same_code(&row(knob, &rule, tests), &in_order))?;
    Some(StandingRule { arch, types, knob, rule })
}
