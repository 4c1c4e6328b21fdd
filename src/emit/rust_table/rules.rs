//! Rules as Rust. In C++, the function that a rule stands in implies some of its conditions; here all are spelled out.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::domain::{
    Block, Choice, Comparison, Condition, Family, Kernel, MAX_SMALL_N, QuantType, Quantity, Tokens, Value, Width,
};
use crate::levers::Patcher;
use crate::levers::dispatch::{CROSSOVERS, Crossover};

/// Inclusive.
#[derive(Clone, Copy)]
struct Range {
    low: u32,
    high: u32,
}

const ANY: Range = Range { low: 0, high: u32::MAX };

/// A rule with a range for each quantity that it tests.
pub struct Ranged {
    choice: Choice,
    value: Value,
    types: Vec<QuantType>,
    ranges: BTreeMap<Quantity, Range>,
}

/// In the order in which they apply.
pub fn all(patcher: &Patcher) -> Vec<Ranged> {
    let mut all = Vec::new();
    for choice in patcher.tuning.values().flat_map(|tuned| tuned.rules.keys().copied()).sorted().dedup() {
        for pooled in patcher.rules(choice) {
            let mut ranged = Ranged { choice, value: pooled.rule.value, types: pooled.types, ranges: BTreeMap::new() };
            // A `Shape` has no precision, and stands for the default.
            let conditions = pooled.rule.when.iter().filter(|condition| condition.quantity != Quantity::F32Precision);
            conditions.copied().chain(implied(choice)).for_each(|condition| ranged.narrow(condition));
            all.push(ranged);
        }
    }
    all
}

fn implied(choice: Choice) -> Vec<Condition> {
    let at_least = |quantity: Quantity, bound: u32| Condition { quantity, comparison: Comparison::AtLeast, bound };
    let at_most = |quantity: Quantity, bound: u32| Condition { quantity, comparison: Comparison::AtMost, bound };
    let crossover = CROSSOVERS.iter().find(|crossover| crossover.choice == choice);
    let tokens = choice.mmvq_kernel().map(|kernel| kernel.tokens);
    let family = match choice {
        _ if tokens == Some(Tokens::OfExperts) => Some(Family::Moe),
        _ if matches!(tokens, Some(Tokens::Exactly(2..))) => Some(Family::Dense),
        Choice::MoeWidth | Choice::FuseMoe => Some(Family::Moe),
        Choice::DenseWidth | Choice::FuseDense | Choice::FewStart | Choice::BlasType => Some(Family::Dense),
        _ => crossover.map(|crossover| crossover.family),
    };
    let mut conditions = Vec::from_iter(family.map(|family| match family {
        Family::Dense => at_most(Quantity::Experts, 0),
        Family::Moe => at_least(Quantity::Experts, 1),
    }));
    let mut n_between =
        |least: u32, most: u32| conditions.extend([at_least(Quantity::N, least), at_most(Quantity::N, most)]);
    match tokens {
        Some(Tokens::Exactly(n)) => n_between(n, n),
        Some(Tokens::OfExperts) => n_between(2, MAX_SMALL_N),
        None => {}
    }
    if let Some(crossover) = crossover {
        conditions.push(at_most(Quantity::N, crossover.max_n));
        // The kernels for a few tokens are asked before BLAS.
        conditions.extend((crossover.from == [Kernel::Blas]).then(|| at_least(Quantity::N, MAX_SMALL_N + 1)));
    }
    conditions
}

/// 0 stands for n.
pub fn percent(width: Width) -> u32 {
    if let Width::Mean { percent } = width { percent } else { 0 }
}

fn fuse(width: Width, most_columns: u32) -> String {
    format!("Fuse {{ width: {}, most_columns: {} }}", percent(width), number(most_columns))
}

fn moves(Crossover { from, to, .. }: &Crossover) -> String {
    let from = from.iter().map(|kernel| format!("Method::{kernel:?}")).join(", ");
    format!("Move {{ from: &[{from}], to: Kernel::{to:?} }}")
}

pub fn number(value: u32) -> String {
    if value == u32::MAX { "u32::MAX".into() } else { value.to_string() }
}

impl std::fmt::Display for Range {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}, {}", self.low, number(self.high))
    }
}

impl Ranged {
    fn narrow(&mut self, Condition { quantity, comparison, bound }: Condition) {
        let range = self.ranges.entry(quantity).or_insert(ANY);
        match comparison {
            Comparison::AtLeast => range.low = range.low.max(bound),
            Comparison::AtMost => range.high = range.high.min(bound),
        }
    }

    fn crossover(&self) -> Option<&'static Crossover> {
        CROSSOVERS.iter().find(|crossover| crossover.choice == self.choice)
    }

    /// Its entry in `RULES`.
    pub fn line(&self) -> String {
        let effect = match self.value {
            Value::Width(width) if self.choice == Choice::MoeWidth => format!("MoeWidth({})", percent(width)),
            Value::Width(width) => fuse(width, u32::MAX),
            Value::CappedWidth(width, most) => fuse(width, most),
            Value::Narrow(to) => {
                format!("Narrow {{ work_per_sm: {}, most_splits: {} }}", to.work_per_sm, to.most_splits)
            }
            Value::Blocks(blocks) => format!("DequantizeBlocks({blocks})"),
            Value::Block(Block { warps, rows }) => {
                let fused = self.choice.mmvq_kernel().is_some_and(|kernel| kernel.fused);
                format!("Mmvq {{ fused: {fused}, block: MmvqBlock {{ warps: {warps}, rows: {rows} }} }}")
            }
            Value::FromTokens(n) => format!("FewFrom({n})"),
            Value::Yes => self.crossover().map_or("Bf16".into(), moves),
        };
        let when = self.ranges.iter().map(|(quantity, range)| format!("(Quantity::{quantity:?}, {range})")).join(", ");
        format!(
            "            Rule {{ types: &[{}], when: &[{when}], effect: Effect::{effect} }},\n",
            super::quoted(&self.types)
        )
    }
}
