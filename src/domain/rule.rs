//! A rule: a value for a knob, and the conditions under which it holds.
//!
//! A rule is data. [`Rule::holds`] is the one place that evaluates it; the levers write it as C++, and `emit` as Rust.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Op, Point};

/// Something about a point that a condition can test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
pub enum Quantity {
    N,
    M,
    K,
    /// m·k in units of 2^20, rounded down.
    MebiWeights,
    /// n·k in units of 2^10, rounded down.
    KibiActivations,
    /// m over the GPU's SMs, rounded down.
    RowsPerSm,
    /// The pieces of 128 rows by 256 weights in a matrix, over the GPU's SMs, rounded down.
    WorkPerSm,
    /// m, or for experts m times those that a token uses.
    Rows,
    Experts,
    /// The mean, rounded down.
    TokensPerExpert,
    /// 1 or 0.
    Fallback,
    /// 1 or 0.
    F32Precision,
    /// m·k times the mean tokens per expert, in units of 2^20, rounded down.
    MebiProductsPerExpert,
    /// What BLAS takes beyond MMQ's memory, in MiB, rounded up: 2 bytes for each weight, and 1 more for each activation.
    BlasMebibytes,
    /// The same where BLAS also writes its output in 16 bits first.
    BlasMebibytesWithOutput,
}

/// No change may take more of the GPU's memory than stock does by more than this, for any operation.
/// llama.cpp's `--fit` leaves twice as much, and aborts when an allocation fails.
pub const MAX_EXTRA_MEBIBYTES: u32 = 512;

impl Quantity {
    pub fn of(self, Point { shape, n, .. }: &Point, sms: u32) -> u32 {
        let [m, k, tokens] = [shape.m, shape.k, *n].map(u64::from);
        let capped = |value: u64| u32::try_from(value).unwrap_or(u32::MAX);
        let tokens_per_expert = || n * shape.used() / shape.experts().max(1);
        match self {
            Quantity::N => *n,
            Quantity::M => shape.m,
            Quantity::K => shape.k,
            Quantity::MebiWeights => capped((m * k) >> 20),
            Quantity::KibiActivations => capped((tokens * k) >> 10),
            Quantity::RowsPerSm => shape.m / sms.max(1),
            Quantity::WorkPerSm => capped(m * k / (128 * 256) / u64::from(sms.max(1))),
            Quantity::Rows => shape.m * shape.used().max(1),
            Quantity::Experts => shape.experts(),
            Quantity::TokensPerExpert => tokens_per_expert(),
            Quantity::Fallback => shape.fallback().into(),
            Quantity::F32Precision => (shape.op == Op::MulMatF32).into(),
            Quantity::MebiProductsPerExpert => capped((m * k * u64::from(tokens_per_expert())) >> 20),
            Quantity::BlasMebibytes => capped((k * (2 * m + tokens)).div_ceil(1 << 20)),
            Quantity::BlasMebibytesWithOutput => capped((k * (2 * m + tokens) + 2 * m * tokens).div_ceil(1 << 20)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Comparison {
    AtLeast,
    AtMost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Condition {
    pub quantity: Quantity,
    pub comparison: Comparison,
    pub bound: u32,
}

impl Condition {
    pub const fn at_least(quantity: Quantity, bound: u32) -> Condition {
        Condition { quantity, comparison: Comparison::AtLeast, bound }
    }

    pub const fn at_most(quantity: Quantity, bound: u32) -> Condition {
        Condition { quantity, comparison: Comparison::AtMost, bound }
    }

    pub fn holds(&self, point: &Point, sms: u32) -> bool {
        let value = self.quantity.of(point, sms);
        match self.comparison {
            Comparison::AtLeast => value >= self.bound,
            Comparison::AtMost => value <= self.bound,
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, bound) = (if self.comparison == Comparison::AtLeast { "≥" } else { "≤" }, self.bound);
        match self.quantity {
            Quantity::N => write!(f, "n {sign} {bound}"),
            Quantity::M => write!(f, "m {sign} {bound}"),
            Quantity::K => write!(f, "k {sign} {bound}"),
            Quantity::MebiWeights => write!(f, "m·k {sign} {bound} · 2²⁰"),
            Quantity::KibiActivations => write!(f, "n·k {sign} {bound} · 2¹⁰"),
            Quantity::RowsPerSm => write!(f, "rows per SM {sign} {bound}"),
            Quantity::WorkPerSm => write!(f, "work per SM {sign} {bound}"),
            Quantity::Rows => write!(f, "rows {sign} {bound}"),
            Quantity::Experts => write!(f, "experts {sign} {bound}"),
            Quantity::TokensPerExpert => write!(f, "tokens per expert {sign} {bound}"),
            Quantity::Fallback => f.write_str("m is a multiple of 128"),
            Quantity::F32Precision => f.write_str("no F32 precision"),
            Quantity::MebiProductsPerExpert => write!(f, "m·k·tokens per expert {sign} {bound} · 2²⁰"),
            Quantity::BlasMebibytes | Quantity::BlasMebibytesWithOutput => write!(f, "extra memory {sign} {bound} MiB"),
        }
    }
}

/// What a rule answers where it holds: up to two numbers, to which its knob gives names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Value(pub u32, pub u32);

impl Value {
    /// Of a knob that says all by itself.
    pub const YES: Value = Value(0, 0);
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rule {
    pub value: Value,
    /// All must hold. They are sorted, so that equal rules compare equal.
    pub when: Vec<Condition>,
}

impl Rule {
    pub fn always(value: Value) -> Rule {
        Rule { value, when: Vec::new() }
    }

    pub fn holds(&self, point: &Point, sms: u32) -> bool {
        self.when.iter().all(|condition| condition.holds(point, sms))
    }

    pub fn bound(&self, quantity: Quantity, comparison: Comparison) -> Option<u32> {
        let same = self.when.iter().find(|other| (other.quantity, other.comparison) == (quantity, comparison));
        same.map(|condition| condition.bound)
    }

    /// Whether it has the value of `other`, and holds only where `other` does.
    pub fn lies_within(&self, other: &Rule) -> bool {
        let is_kept = |condition: &Condition| {
            self.bound(condition.quantity, condition.comparison).is_some_and(|bound| match condition.comparison {
                Comparison::AtLeast => bound >= condition.bound,
                Comparison::AtMost => bound <= condition.bound,
            })
        };
        self.value == other.value && other.when.iter().all(is_kept)
    }

    /// Whether its bounds leave `quantity` one value at most. Such a rule would only memorize a measured point.
    pub fn names_one_value(&self, quantity: Quantity) -> bool {
        let bounds = self.bound(quantity, Comparison::AtLeast).zip(self.bound(quantity, Comparison::AtMost));
        bounds.is_some_and(|(least, most)| least >= most)
    }

    /// The rule with this bound on a quantity, or with `None` without one.
    pub fn with_bound(mut self, quantity: Quantity, comparison: Comparison, bound: Option<u32>) -> Rule {
        self.when.retain(|other| (other.quantity, other.comparison) != (quantity, comparison));
        self.when.extend(bound.map(|bound| Condition { quantity, comparison, bound }));
        self.when.sort();
        self
    }

    pub fn describe_conditions(&self) -> String {
        if self.when.is_empty() { "always".into() } else { self.when.iter().join(", ") }
    }
}
