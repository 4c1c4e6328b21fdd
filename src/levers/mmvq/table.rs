//! The table of `mmvq.patch`, which has a row for each type.

use itertools::Itertools;

use super::EVERY_N;
use crate::domain::{Block, Choice, Comparison, MAX_SMALL_N, Quantity, TypeTuning, Value};
use crate::levers::{Patcher, cpp};
use crate::upstream::Target;

/// One type's blocks. Where it has none, upstream's stays.
#[derive(Default, PartialEq)]
pub struct TableRow {
    /// From n = 1 on.
    pub by_n: [Option<Block>; MAX_SMALL_N as usize],
    pub short_rows: Option<ShortRows>,
    pub experts: Option<Block>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct ShortRows {
    max_k: u32,
    block: Block,
}

impl TableRow {
    fn of(tuning: &TypeTuning) -> TableRow {
        let block = |choice: Choice| match tuning.rules.get(&choice)?.value {
            Value::Block(block) => Some(block),
            _ => None,
        };
        let short_rows = || {
            let max_k = tuning.rules.get(&Choice::MmvqShortRows)?.bound(Quantity::K, Comparison::AtMost)?;
            Some(ShortRows { max_k, block: block(Choice::MmvqShortRows)? })
        };
        let by_n = EVERY_N.map(|n| block(Choice::MmvqBlock(n)));
        TableRow { by_n, short_rows: by_n[0].and(short_rows()), experts: block(Choice::MmvqExperts) }
    }

    /// As an `mmvq_config`.
    pub fn initializer(&self) -> String {
        let cell = |block: Option<Block>| {
            block.map_or("{    }".into(), |Block { warps, rows }| format!("{{{warps}, {rows}}}"))
        };
        format!(
            "{{{{{}}}, {:>4}, {}, {}}}",
            self.by_n.into_iter().map(cell).join(", "),
            self.short_rows.map_or(0, |short| short.max_k),
            cell(self.short_rows.map(|short| short.block)),
            self.experts.map_or(0, |block| block.rows)
        )
    }
}

pub fn file_name(target: &Target) -> String {
    format!("mmvq-config-{}.cuh", target.arch.generation())
}

pub fn function_name(target: &Target) -> String {
    format!("mmvq_get_config_{}", target.arch.generation().replace('-', "_"))
}

/// The table's file, with these lines in its switch on the type.
pub fn file(target: &Target, cases: &str) -> String {
    cpp::fill(include_str!("table.cuh.in"), &[("FUNCTION", &function_name(target)), ("CASES", cases)])
}

pub fn render(patcher: &Patcher) -> String {
    let rows = patcher.tuning.iter().map(|(ty, tuning)| (ty, TableRow::of(tuning)));
    let cases = rows
        .filter(|(_, row)| *row != TableRow::default())
        .map(|(ty, row)| format!("        case {:<18} return {};", format!("{}:", ty.enumerator()), row.initializer()));
    file(patcher.target, &cases.collect_vec().join("\n"))
}
