//! `--shape`: one operation in the syntax of test-backend-ops.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};

use crate::domain::{Activations, Experts, Op, QuantType, Shape};
use crate::names;

const KEYS: [&str; 8] = ["type_a", "m", "n", "k", "n_mats", "n_used", "b", "glu"];

/// Keys that test-backend-ops also prints, with the only values that we can run.
const FIXED: [(&str, &str); 5] =
    [("type_b", "f32"), ("bs", "[1,1]"), ("nr", "[1,1]"), ("per", "[0,1,2,3]"), ("o", "1")];
/// Those that make a view or an odd layout, unless they are 0.
const ZERO: [&str; 8] = ["v", "k_v", "m_v", "pad", "offset_a", "src_overlap", "ids_offset", "skip"];

#[derive(Clone, Debug, PartialEq)]
pub struct NamedShape {
    /// Without one, the shape is run for every type of the sweep.
    pub type_name: Option<String>,
    pub m: u32,
    pub k: u32,
    /// Without one, it is run at every ubatch.
    pub n: Option<u32>,
    pub op: Op,
}

impl FromStr for NamedShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<NamedShape> {
        let fields = fields(text)?;
        let number = |key: &str| {
            let parse = |value: &String| {
                value.parse::<u32>().with_context(|| format!("{key} is `{value}`, not a whole number"))
            };
            fields.get(key).map(parse).transpose()
        };
        let required = |key: &str| {
            number(key)?.with_context(|| format!("{key} is missing; write a shape as type_a=q4_K,m=4096,n=512,k=14336"))
        };
        let is_set = |key: &str, meaning: &str| match fields.get(key).map(String::as_str) {
            None | Some("0" | "false") => Ok(false),
            Some("1" | "true") => Ok(true),
            Some(other) => bail!("{key} is `{other}`; it is 1 {meaning}, else 0"),
        };
        let is_shared = is_set("b", "if a token's experts share their activations")?;
        let is_gated =
            is_set("glu", "for a gate and an up matrix with their GLU")? || text.to_lowercase().contains("_glu");
        let activations = if is_shared || is_gated { Activations::Shared } else { Activations::PerExpert };
        let op = match (number("n_mats")?, number("n_used")?) {
            (Some(count), Some(used)) => Op::MulMatId(Experts { count, used, activations }),
            (None, None) if !fields.contains_key("b") => Op::MulMat,
            _ => bail!("a MoE shape needs both n_mats (experts) and n_used (experts per token)"),
        };
        let shape = NamedShape {
            type_name: fields.get("type_a").cloned(),
            m: required("m")?,
            k: required("k")?,
            n: number("n")?,
            op: if is_gated { op.gated() } else { op },
        };
        shape.of_type("f32".parse()?).at(shape.n.unwrap_or(1)).validate()?;
        Ok(shape)
    }
}

impl NamedShape {
    pub fn of_type(&self, ty: QuantType) -> Shape {
        Shape { ty, m: self.m, k: self.k, op: self.op }
    }

    /// As a model's name.
    pub fn title(&self) -> String {
        let experts = self
            .op
            .experts()
            .map_or(String::new(), |experts| format!(", {} of {} experts", experts.used, experts.count));
        format!("{} × {}{experts}{}", self.m, self.k, if self.op.is_gated() { ", gate and up" } else { "" })
    }
}

/// Splits `key=value,...`, also when it is wrapped in `MUL_MAT(...)`.
fn fields(text: &str) -> Result<BTreeMap<String, String>> {
    let text: String = text.to_lowercase().split_whitespace().collect();
    let text = text.split_once('(').map_or(text.as_str(), |(_, inside)| inside.split(')').next().unwrap_or_default());
    let mut in_list = false;
    let separator = |c: char| {
        in_list = c == '[' || (in_list && c != ']');
        c == ',' && !in_list
    };
    let mut fields = BTreeMap::new();
    for field in text.split(separator).filter(|field| !field.is_empty()) {
        let (key, value) = field.split_once('=').with_context(|| format!("`{field}` is not key=value"))?;
        let key = if key == "type" { "type_a" } else { key };
        match FIXED.into_iter().chain(ZERO.map(|name| (name, "0"))).find(|(fixed, _)| *fixed == key) {
            Some((_, only)) => {
                ensure!(value == only, "{key}={value} is not supported; leave it out or use {key}={only}")
            }
            None => ensure!(KEYS.contains(&key), names::unknown("key", key, KEYS)),
        }
        ensure!(fields.insert(key.to_owned(), value.to_owned()).is_none(), "{key} is given twice");
    }
    Ok(fields)
}
