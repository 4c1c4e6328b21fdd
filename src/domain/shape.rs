//! A shape: one operation on weights of one type and size, for any number of tokens.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{MAX_SMALL_N, Point, QuantType, Routing};

/// Limits far above any model's, and low enough that no size made from them overflows.
pub const MAX_DIMENSION: u32 = 1 << 20;
pub const MAX_EXPERTS: u32 = 4096;
pub const MAX_USED: u32 = 256;

/// What a token's experts are multiplied with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Activations {
    /// Each has a row of its own, as for a down matrix.
    PerExpert,
    /// All have the same row, as for gate and up.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Experts {
    pub count: u32,
    /// By each token.
    pub used: u32,
    pub activations: Activations,
}

impl Experts {
    /// test-backend-ops' `b`: 1 for shared activations, else 0.
    pub fn b(self) -> u8 {
        u8::from(self.activations == Activations::Shared)
    }
}

/// The graph that is timed. A *gated* one has a gate and an up matrix and their GLU, whether or not those fuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    MulMat,
    /// A MUL_MAT that asks for `GGML_PREC_F32`, as a few models do. That slows BLAS, and not MMQ.
    MulMatF32,
    /// A MUL_MAT of one token, and its sum with a bias or the residual, which MMVQ does in one launch.
    MulMatAdd,
    MulMatGlu,
    MulMatId(Experts),
    MulMatIdGlu(Experts),
    /// These two in a small batch, with a bias for each expert, as gpt-oss has. MMVQ adds it in the same launch.
    MulMatIdAdd(Experts),
    MulMatIdAddGlu(Experts),
    /// A matrix for each of so many heads, with their rows interleaved, as attention's keys are without flash attention.
    MulMatBatched(u32),
    /// A MUL_MAT times the scale of its weights, which NVFP4 models have.
    MulMatScaled,
    /// The same for a gate and an up matrix.
    MulMatGluScaled,
}

/// Operations that upstream dispatches by the same code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    Dense,
    Moe,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Op::MulMat | Op::MulMatF32 => "MUL_MAT",
            Op::MulMatAdd => "MUL_MAT_ADD",
            Op::MulMatGlu => "MUL_MAT_GLU",
            Op::MulMatId(_) => "MUL_MAT_ID",
            Op::MulMatIdGlu(_) => "MUL_MAT_ID_GLU",
            Op::MulMatIdAdd(_) => "MUL_MAT_ID_ADD",
            Op::MulMatIdAddGlu(_) => "MUL_MAT_ID_ADD_GLU",
            Op::MulMatBatched(_) => "MUL_MAT_BATCHED",
            Op::MulMatScaled => "MUL_MAT_SCALED",
            Op::MulMatGluScaled => "MUL_MAT_GLU_SCALED",
        }
    }

    pub fn experts(self) -> Option<Experts> {
        match self {
            Op::MulMatId(experts) | Op::MulMatIdGlu(experts) => Some(experts),
            Op::MulMatIdAdd(experts) | Op::MulMatIdAddGlu(experts) => Some(experts),
            _ => None,
        }
    }

    /// A dense one stays as it is.
    pub fn with_experts(self, experts: Experts) -> Op {
        match self {
            Op::MulMatId(_) => Op::MulMatId(experts),
            Op::MulMatIdGlu(_) => Op::MulMatIdGlu(experts),
            Op::MulMatIdAdd(_) => Op::MulMatIdAdd(experts),
            Op::MulMatIdAddGlu(_) => Op::MulMatIdAddGlu(experts),
            dense => dense,
        }
    }

    /// `None` unless it is batched.
    pub fn heads(self) -> Option<u32> {
        if let Op::MulMatBatched(heads) = self { Some(heads) } else { None }
    }

    pub fn is_scaled(self) -> bool {
        matches!(self, Op::MulMatScaled | Op::MulMatGluScaled)
    }

    pub fn family(self) -> Family {
        if self.experts().is_some() { Family::Moe } else { Family::Dense }
    }

    pub fn is_gated(self) -> bool {
        matches!(self, Op::MulMatGlu | Op::MulMatIdGlu(_) | Op::MulMatIdAddGlu(_) | Op::MulMatGluScaled)
    }

    pub fn has_sum(self) -> bool {
        matches!(self, Op::MulMatAdd | Op::MulMatIdAdd(_) | Op::MulMatIdAddGlu(_))
    }

    /// The same with a vector added to each product, if MMVQ can do that in its launch.
    pub fn with_sum(self) -> Option<Op> {
        match self {
            Op::MulMat => Some(Op::MulMatAdd),
            Op::MulMatId(experts) => Some(Op::MulMatIdAdd(experts)),
            Op::MulMatIdGlu(experts) => Some(Op::MulMatIdAddGlu(experts)),
            _ => None,
        }
    }

    /// Past this n, a sum is a launch of its own.
    pub fn most_tokens_with_sum(self) -> u32 {
        if self.family() == Family::Dense { 1 } else { MAX_SMALL_N }
    }

    /// The weight tensors that it reads.
    pub fn tensors(self) -> u32 {
        if self.is_gated() { 2 } else { 1 }
    }

    /// The matmul of one of its tensors.
    pub fn lone(self) -> Op {
        match self {
            Op::MulMatAdd | Op::MulMatGlu | Op::MulMatScaled | Op::MulMatGluScaled => Op::MulMat,
            Op::MulMatIdGlu(experts) | Op::MulMatIdAdd(experts) | Op::MulMatIdAddGlu(experts) => Op::MulMatId(experts),
            lone => lone,
        }
    }

    /// Two such matmuls as gate and up.
    pub fn gated(self) -> Op {
        self.experts().map_or(Op::MulMatGlu, Op::MulMatIdGlu)
    }
}

/// Each matrix, and so each expert, has m rows of k weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Shape {
    pub ty: QuantType,
    pub m: u32,
    pub k: u32,
    pub op: Op,
}

impl Shape {
    /// At `n` tokens, which choose any experts uniformly. A sum that is a launch of its own is left out.
    pub fn at(self, n: u32) -> Point {
        let shape = if self.op.has_sum() && n > self.op.most_tokens_with_sum() { self.lone() } else { self };
        Point { shape, routing: self.op.experts().map(|_| Routing::Uniform), n }
    }

    pub fn lone(self) -> Shape {
        Shape { op: self.op.lone(), ..self }
    }

    /// Upstream's word for an m that is no multiple of 128, which takes kernels that check their bounds.
    pub fn fallback(&self) -> bool {
        !self.m.is_multiple_of(128)
    }

    /// 0 if dense.
    pub fn experts(&self) -> u32 {
        self.op.experts().map_or(0, |experts| experts.count)
    }

    /// 0 if dense.
    pub fn used(&self) -> u32 {
        self.op.experts().map_or(0, |experts| experts.used)
    }

    /// The matrices of one tensor that each token is multiplied with.
    pub fn matrices_per_token(&self) -> u32 {
        self.op.heads().unwrap_or(self.used().max(1))
    }

    pub fn flops_per_token(&self) -> f64 {
        2.0 * f64::from(self.m) * f64::from(self.k) * f64::from(self.matrices_per_token() * self.op.tensors())
    }

    /// Refuses sizes that no kernel can run.
    pub fn validate(&self) -> Result<()> {
        for (name, value) in [("m", self.m), ("k", self.k)] {
            ensure!((1..=MAX_DIMENSION).contains(&value), "{name} is {value}; it must be from 1 to {MAX_DIMENSION}");
        }
        if let Some(Experts { count, used, .. }) = self.op.experts() {
            ensure!(
                (1..=MAX_EXPERTS).contains(&count),
                "there are {count} experts; there must be from 1 to {MAX_EXPERTS}"
            );
            let most = count.min(MAX_USED);
            ensure!((1..=most).contains(&used), "{used} of {count} experts are used; that must be from 1 to {most}");
        }
        if let Some(heads) = self.op.heads() {
            ensure!((2..=MAX_USED).contains(&heads), "there are {heads} heads; there must be from 2 to {MAX_USED}");
        }
        Ok(())
    }
}

/// `q4_K 4096x4096` or `q4_K 768x2048 e128u8b1`, then `add` with a sum and `glu` if gated, or `f32` for that precision.
/// `h8` makes it batched over 8 heads, and `scaled` comes last.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}x{}", self.ty, self.m, self.k)?;
        if let Some(experts) = self.op.experts() {
            write!(f, " e{}u{}b{}", experts.count, experts.used, experts.b())?;
        }
        match self.op {
            Op::MulMatF32 => f.write_str(" f32"),
            Op::MulMatAdd | Op::MulMatIdAdd(_) => f.write_str(" add"),
            Op::MulMatIdAddGlu(_) => f.write_str(" add glu"),
            Op::MulMatGlu | Op::MulMatIdGlu(_) => f.write_str(" glu"),
            Op::MulMatBatched(heads) => write!(f, " h{heads}"),
            Op::MulMatScaled => f.write_str(" scaled"),
            Op::MulMatGluScaled => f.write_str(" glu scaled"),
            Op::MulMat | Op::MulMatId(_) => Ok(()),
        }
    }
}

impl FromStr for Shape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Shape> {
        let shape = from_words(text.split(' ')).with_context(|| format!("`{text}` names no shape"))?;
        shape.validate()?;
        Ok(shape)
    }
}

pub(super) fn from_words<'a>(mut words: impl Iterator<Item = &'a str>) -> Option<Shape> {
    let ty = words.next()?.parse().ok()?;
    let (m, k) = words.next()?.split_once('x')?;
    let mut op = Op::MulMat;
    for word in words {
        op = match (op, word) {
            (Op::MulMat | Op::MulMatId(_), "glu") => op.gated(),
            (Op::MulMat, "f32") => Op::MulMatF32,
            (Op::MulMat | Op::MulMatId(_), "add") => op.with_sum()?,
            (Op::MulMatIdAdd(experts), "glu") => Op::MulMatIdAddGlu(experts),
            (Op::MulMat, "scaled") => Op::MulMatScaled,
            (Op::MulMatGlu, "scaled") => Op::MulMatGluScaled,
            (Op::MulMat, _) if word.starts_with('h') => Op::MulMatBatched(word[1..].parse().ok()?),
            (Op::MulMat, _) => Op::MulMatId(parse_experts(word)?),
            _ => return None,
        };
    }
    Some(Shape { ty, m: m.parse().ok()?, k: k.parse().ok()?, op })
}

fn parse_experts(word: &str) -> Option<Experts> {
    let (count, rest) = word.strip_prefix('e')?.split_once('u')?;
    let (used, b) = rest.split_once('b')?;
    let activations = if b == "1" { Activations::Shared } else { Activations::PerExpert };
    Some(Experts { count: count.parse().ok()?, used: used.parse().ok()?, activations })
}
