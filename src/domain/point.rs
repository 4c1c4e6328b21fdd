//! A point: one operation at one batch size.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::QuantType;

/// Limits far above any model's, and low enough that no size made from them overflows.
pub const MAX_DIMENSION: u32 = 1 << 20;
pub const MAX_TOKENS: u32 = 16384;
pub const MAX_EXPERTS: u32 = 4096;
pub const MAX_USED: u32 = 256;

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Routing {
    Uniform,
    /// An expert's weight is exp(−6·rank/experts).
    Skewed,
    /// The counts of an imatrix, named by their hash.
    Recorded(u32),
    /// Half the experts get no token. For correctness checks alone.
    Sparse,
}

impl Routing {
    pub fn name(self) -> &'static str {
        match self {
            Routing::Uniform => "uniform",
            Routing::Skewed => "skewed",
            Routing::Recorded(_) => "recorded",
            Routing::Sparse => "sparse",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moe {
    pub experts: u32,
    pub used: u32,
    /// A token's experts share one activation row (gate and up), rather than each having its own (down).
    pub shared: bool,
    pub routing: Routing,
}

/// Weights of m rows of length k, times n tokens. Points sort so that those of one shape are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Point {
    pub ty: QuantType,
    pub m: u32,
    pub k: u32,
    pub moe: Option<Moe>,
    pub n: u32,
}

impl Point {
    pub fn with_n(self, n: u32) -> Point {
        Point { n, ..self }
    }

    pub fn with_routing(self, routing: Routing) -> Point {
        Point { moe: self.moe.map(|moe| Moe { routing, ..moe }), ..self }
    }

    pub fn fallback(&self) -> bool {
        !self.m.is_multiple_of(128)
    }

    /// The weights in one matrix.
    pub fn size(&self) -> u64 {
        u64::from(self.m) * u64::from(self.k)
    }

    pub fn experts(&self) -> u32 {
        self.moe.map_or(0, |moe| moe.experts)
    }

    pub fn used(&self) -> u32 {
        self.moe.map_or(0, |moe| moe.used)
    }

    pub fn flops(&self) -> f64 {
        2.0 * self.size() as f64 * f64::from(self.n) * f64::from(self.used().max(1))
    }

    pub fn op(&self) -> &'static str {
        if self.moe.is_some() { "MUL_MAT_ID" } else { "MUL_MAT" }
    }

    pub fn routing_name(&self) -> &'static str {
        self.moe.map_or("none", |moe| moe.routing.name())
    }

    /// The parameters as test-backend-ops prints them, and our routing.
    pub fn parameters(&self) -> String {
        let Point { ty, m, k, n, moe } = self;
        match moe {
            None => format!("type_a={ty},m={m},n={n},k={k}"),
            Some(Moe { experts, used, shared, routing }) => {
                format!(
                    "type_a={ty},n_mats={experts},n_used={used},b={},m={m},n={n},k={k} ({})",
                    u8::from(*shared),
                    routing.name()
                )
            }
        }
    }

    /// Refuses sizes that no kernel can run.
    pub fn validate(&self) -> Result<()> {
        for (name, value, most) in
            [("m", self.m, MAX_DIMENSION), ("k", self.k, MAX_DIMENSION), ("n", self.n, MAX_TOKENS)]
        {
            ensure!((1..=most).contains(&value), "{name} is {value}; it must be from 1 to {most}");
        }
        if let Some(Moe { experts, used, .. }) = self.moe {
            ensure!(
                (1..=MAX_EXPERTS).contains(&experts),
                "there are {experts} experts; there must be from 1 to {MAX_EXPERTS}"
            );
            let most = experts.min(MAX_USED);
            ensure!((1..=most).contains(&used), "{used} of {experts} experts are used; that must be from 1 to {most}");
        }
        Ok(())
    }
}

/// `q4_K 4096x4096 n512`, or `q4_K 768x2048 n512 e128u8b1 skewed`.
impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}x{} n{}", self.ty, self.m, self.k, self.n)?;
        let Some(Moe { experts, used, shared, routing }) = self.moe else { return Ok(()) };
        write!(f, " e{experts}u{used}b{} {}", u8::from(shared), routing.name())?;
        match routing {
            Routing::Recorded(hash) => write!(f, "-{hash:08x}"),
            _ => Ok(()),
        }
    }
}

impl FromStr for Point {
    type Err = Error;

    fn from_str(text: &str) -> Result<Point> {
        let point = parse(text).with_context(|| format!("`{text}` names no point"))?;
        point.validate()?;
        Ok(point)
    }
}

fn parse(text: &str) -> Option<Point> {
    let mut words = text.split(' ');
    let ty = words.next()?.parse().ok()?;
    let (m, k) = words.next()?.split_once('x')?;
    let n = words.next()?.strip_prefix('n')?;
    let mut point = Point { ty, m: m.parse().ok()?, k: k.parse().ok()?, n: n.parse().ok()?, moe: None };
    if let Some(word) = words.next() {
        let (experts, rest) = word.strip_prefix('e')?.split_once('u')?;
        let (used, shared) = rest.split_once('b')?;
        let routing = match words.next()? {
            "uniform" => Routing::Uniform,
            "skewed" => Routing::Skewed,
            "sparse" => Routing::Sparse,
            recorded => Routing::Recorded(u32::from_str_radix(recorded.strip_prefix("recorded-")?, 16).ok()?),
        };
        point.moe =
            Some(Moe { experts: experts.parse().ok()?, used: used.parse().ok()?, shared: shared == "1", routing });
    }
    Some(point)
}
