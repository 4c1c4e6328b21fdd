//! Type names as users write them.

use anyhow::{Result, bail};
use itertools::Itertools;

use crate::domain::QuantType;
use crate::names;

/// Commonest in published models first. Types that a tree has beyond these come after them.
const COMMONEST: [&str; 22] = [
    "q4_K", "q6_K", "q8_0", "q5_K", "q4_0", "mxfp4", "iq4_xs", "q3_K", "iq4_nl", "q5_0", "q2_K", "iq3_s", "iq3_xxs",
    "q5_1", "q4_1", "iq2_s", "iq2_xs", "iq2_xxs", "nvfp4", "iq1_s", "q2_0", "q1_0",
];

/// The types that llama-quantize gives the layers of each mix, and its Q6_K output.
const MIXES: [(&str, &[&str]); 12] = [
    ("Q2_K_S", &["q2_K", "q4_K", "q6_K"]),
    ("Q3_K_S", &["q3_K", "q6_K"]),
    ("Q3_K_M", &["q3_K", "q4_K", "q5_K", "q6_K"]),
    ("Q3_K_L", &["q3_K", "q5_K", "q6_K"]),
    ("Q4_K_S", &["q4_K", "q5_K", "q6_K"]),
    ("Q4_K_M", &["q4_K", "q6_K"]),
    ("Q5_K_S", &["q5_K", "q6_K"]),
    ("Q5_K_M", &["q5_K", "q6_K"]),
    ("IQ2_M", &["iq2_s", "iq3_s", "q4_K", "q5_K"]),
    ("IQ3_XS", &["iq3_s", "iq3_xxs", "q4_K", "q6_K"]),
    ("IQ3_M", &["iq3_s", "q4_K", "q6_K"]),
    ("MXFP4_MOE", &["mxfp4", "q8_0"]),
];

/// `types` in the order in which a sweep takes them.
pub fn commonest_first(types: impl IntoIterator<Item = QuantType>) -> Vec<QuantType> {
    let rank = |ty: &QuantType| {
        (ty.is_float(), COMMONEST.iter().position(|name| *name == ty.name()).unwrap_or(usize::MAX), *ty)
    };
    types.into_iter().sorted_by_key(rank).dedup().collect()
}

/// The one type of `known` that `name` means, in any letter case.
pub fn resolve_one(name: &str, known: &[QuantType]) -> Result<QuantType> {
    match known.iter().find(|ty| ty.name().eq_ignore_ascii_case(name)) {
        Some(ty) => Ok(*ty),
        None => bail!(names::unknown("type", name, known.iter().map(QuantType::name))),
    }
}

/// The types that `names` mean: each is a type, a mix such as `Q4_K_M`, or `all`.
pub fn resolve(names: &[String], known: &[QuantType]) -> Result<Vec<QuantType>> {
    let mut types = Vec::new();
    for name in names {
        match MIXES.iter().find(|(mix, _)| mix.eq_ignore_ascii_case(name)) {
            Some((_, parts)) => types.extend(known.iter().filter(|ty| parts.contains(&ty.name()))),
            None if name.eq_ignore_ascii_case("all") => types.extend(known),
            None => types.push(resolve_one(name, known)?),
        }
    }
    Ok(types.into_iter().unique().collect())
}
