//! A point: a shape at one number of tokens.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{Family, MAX_SMALL_N, Op, Routing, Shape, shape};

pub const MAX_TOKENS: u32 = 16384;

/// Points sort so that those of one shape are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
pub struct Point {
    pub shape: Shape,
    /// `None` if the shape is dense.
    pub routing: Option<Routing>,
    pub n: u32,
}

impl Point {
    pub fn with_n(self, n: u32) -> Point {
        Point { n, ..self }
    }

    /// A dense point stays as it is.
    pub fn with_routing(self, routing: Routing) -> Point {
        Point { routing: self.routing.map(|_| routing), ..self }
    }

    pub fn lone(self) -> Point {
        Point { shape: self.shape.lone(), ..self }
    }

    pub fn family(&self) -> Family {
        self.shape.op.family()
    }

    pub fn is_small_batch(&self) -> bool {
        self.n <= MAX_SMALL_N
    }

    /// The weights that it reads. `None` for several tokens of experts, where that depends on the routing.
    pub fn weights_read(&self) -> Option<f64> {
        (self.n == 1 || self.family() == Family::Dense).then(|| self.shape.flops_per_token() / 2.0)
    }

    pub fn flops(&self) -> f64 {
        self.shape.flops_per_token() * f64::from(self.n)
    }

    pub fn routing_name(&self) -> &'static str {
        self.routing.map_or("none", Routing::name)
    }

    /// The parameters as test-backend-ops prints them, and what it has no word for in brackets.
    pub fn parameters(&self) -> String {
        let Point { shape: Shape { ty, m, k, op }, n, .. } = self;
        let sizes = format!("m={m},n={n},k={k}");
        match op.experts() {
            None if op.heads().is_some() => format!("type_a={ty},{sizes},bs=[{},1]", self.shape.matrices_per_token()),
            None if *op == Op::MulMatF32 => format!("type_a={ty},{sizes} (F32 precision)"),
            None => format!("type_a={ty},{sizes}"),
            Some(experts) => format!(
                "type_a={ty},n_mats={},n_used={},b={},{sizes} ({})",
                experts.count,
                experts.used,
                experts.b(),
                self.routing_name()
            ),
        }
    }

    /// `MUL_MAT(type_a=q4_K,m=4096,n=512,k=4096)`
    pub fn describe(&self) -> String {
        format!("{}({})", self.shape.op.name(), self.parameters())
    }

    /// Refuses sizes that no kernel can run.
    pub fn validate(&self) -> Result<()> {
        ensure!((1..=MAX_TOKENS).contains(&self.n), "n is {}; it must be from 1 to {MAX_TOKENS}", self.n);
        let most = self.shape.op.most_tokens_with_sum();
        ensure!(self.n <= most || !self.shape.op.has_sum(), "this matmul is timed with its sum only up to n = {most}");
        self.shape.validate()
    }
}

/// The shape, n and any routing: `q4_K 768x2048 e128u8b1 glu n512 skewed`.
impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} n{}", self.shape, self.n)?;
        self.routing.map_or(Ok(()), |routing| write!(f, " {routing}"))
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

/// Journals of format 1 have n before the experts, so it may stand anywhere after the type.
fn parse(text: &str) -> Option<Point> {
    let mut words: Vec<&str> = text.split(' ').collect();
    let n_at = words.iter().rposition(|word| word.starts_with('n'))?;
    let n = words.remove(n_at)[1..].parse().ok()?;
    let routing = Routing::parse(words.last()?);
    words.pop_if(|_| routing.is_some());
    let shape = shape::from_words(words.into_iter())?;
    (routing.is_some() == shape.op.experts().is_some()).then_some(Point { shape, routing, n })
}
