//! Type names as users write them.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::llama_sources::Fallbacks;
use super::mix::{MIXES, Mix, SAME_LAYERS, plain_name};
use crate::domain::QuantType;
use crate::names;
use crate::upstream::{Target, Tree};

/// Commonest in published models first. Types that a tree has beyond these come after them.
const COMMONEST: [&str; 22] = [
    "q4_K", "q6_K", "q8_0", "q5_K", "q4_0", "mxfp4", "iq4_xs", "q3_K", "iq4_nl", "q5_0", "q2_K", "iq3_s", "iq3_xxs",
    "q5_1", "q4_1", "iq2_s", "iq2_xs", "iq2_xxs", "nvfp4", "iq1_s", "q2_0", "q1_0",
];

/// Any mix may hold these too: llama-quantize raises a joint QKV matrix, or the attention of a model with 8 experts.
const RAISED_TO: [&str; 2] = ["q5_K", "q8_0"];

/// The types that `--types` asks for.
#[derive(Default)]
pub struct Selection {
    /// Those that are named, alone or as part of a mix. Every matrix is taken in each.
    pub types: Vec<QuantType>,
    /// For each type of a mix that has one, the type of the rows that its blocks do not fit.
    pub fallbacks: Vec<Fallback>,
    /// Further types that a file of one of the mixes may hold.
    pub in_files: Vec<QuantType>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Fallback {
    pub from: QuantType,
    pub to: QuantType,
}

/// The types of a tree, as one GPU sees them.
pub struct Types<'a> {
    tree: &'a Tree,
    target: &'a Target,
    /// Those that can be tuned, in the order in which a sweep takes them.
    pub tunable: Vec<QuantType>,
}

/// `types` in the order in which a sweep takes them.
pub fn commonest_first(types: impl IntoIterator<Item = QuantType>) -> Vec<QuantType> {
    let rank = |ty: &QuantType| {
        (ty.is_float(), COMMONEST.iter().position(|name| *name == ty.name()).unwrap_or(usize::MAX), *ty)
    };
    types.into_iter().sorted_by_key(rank).dedup().collect()
}

/// The one type of `known` that `name` means, in any letter case.
fn resolve_one(name: &str, known: &[QuantType]) -> Result<QuantType> {
    match known.iter().find(|ty| ty.name().eq_ignore_ascii_case(name)) {
        Some(ty) => Ok(*ty),
        None => bail!(names::unknown("type", name, known.iter().map(QuantType::name))),
    }
}

/// Whether `name` is `ty`, or a mix that has it whatever the model.
pub fn asks_for(name: &str, ty: QuantType) -> bool {
    plain_name(name).eq_ignore_ascii_case(ty.name())
        || Mix::find(name).is_some_and(|mix| mix.parts().contains(&ty.name()))
}

impl<'a> Types<'a> {
    pub fn new(tree: &'a Tree, target: &'a Target) -> Types<'a> {
        let floats = tree.types.iter().map(|info| info.ty).filter(|ty| ty.is_float());
        let quantized = target.types.keys().chain(&target.small_batches.types).copied();
        Types { tree, target, tunable: commonest_first(quantized.chain(floats)) }
    }

    /// Whether only MMVQ has anything to tune for `ty`, as for iq1_m.
    pub fn is_for_small_batches(&self, ty: QuantType) -> bool {
        !ty.is_float() && !self.target.types.contains_key(&ty)
    }

    /// Why a type of the tree cannot be tuned.
    pub fn without_rows(&self, ty: QuantType) -> String {
        format!("mmq-config-{}.cuh has no rows for {ty}, and MMVQ does not run it either", self.target.tables[0].name)
    }

    fn of_tree(&self, name: &str) -> Option<QuantType> {
        self.tree.types.iter().map(|info| info.ty).find(|ty| ty.name().eq_ignore_ascii_case(name))
    }

    /// The one type that `name` means.
    pub fn one(&self, name: &str) -> Result<QuantType> {
        match self.of_tree(name) {
            Some(ty) if !self.tunable.contains(&ty) => {
                bail!("{}; choose among {}", self.without_rows(ty), self.tunable.iter().join(", "))
            }
            _ => resolve_one(name, &self.tunable),
        }
    }

    /// Each of `names` is a type, a mix such as `Q4_K_M`, or `all`.
    pub fn select(&self, names: &[String]) -> Result<Selection> {
        let mut selection = Selection::default();
        let has_mix = names.iter().any(|name| Mix::find(name).is_some());
        let fallbacks = if has_mix { Fallbacks::read(self.tree)? } else { Fallbacks::default() };
        for name in names.iter().unique() {
            match Mix::find(name) {
                Some(mix) => self.add_mix(name, &mix.parts(), &fallbacks, &mut selection),
                None if name.eq_ignore_ascii_case("all") => selection.types.extend(&self.tunable),
                None if self.of_tree(plain_name(name)).is_some() => selection.types.push(self.one(plain_name(name))?),
                None => bail!(self.unknown(name)),
            }
        }
        selection.types = selection.types.into_iter().unique().collect();
        let is_named = |type_name: &str| names.iter().any(|name| plain_name(name).eq_ignore_ascii_case(type_name));
        if is_named("iq2_s") && !selection.types.iter().any(|ty| ty.name() == "iq2_xs") {
            let note = "a file named IQ2_S holds mostly iq2_xs, and iq2_s is the main type of IQ2_M; add iq2_xs to --types for such a file";
            selection.notes.push(note.into());
        }
        Ok(selection)
    }

    fn add_mix(&self, name: &str, parts: &[&str], fallbacks: &Fallbacks, selection: &mut Selection) {
        let among = |names: &[&str]| self.tunable.iter().copied().filter(|ty| names.contains(&ty.name())).collect_vec();
        let fallback = |from: &QuantType| fallbacks.of(*from).filter(|to| self.tunable.contains(to));
        let (types, raised) = (among(parts), among(&RAISED_TO));
        selection.fallbacks.extend(types.iter().filter_map(|from| Some(Fallback { from: *from, to: fallback(from)? })));
        selection.in_files.extend(types.iter().chain(&raised).filter_map(fallback).chain(raised.iter().copied()));
        for ty in parts.iter().filter_map(|part| self.of_tree(part)).filter(|ty| !types.contains(ty)) {
            selection.notes.push(format!("{name}: {}", self.without_rows(ty)));
        }
        selection.types.extend(types);
    }

    fn unknown(&self, name: &str) -> names::Unknown {
        let mixes = MIXES.iter().map(|mix| mix.name).chain(SAME_LAYERS.map(|(published, _)| published));
        // Such a mix has a type of its own for each tensor, so no other name stands for it.
        let upper = name.to_uppercase();
        let is_per_tensor = upper.starts_with("UD-") || upper.starts_with("UD_") || upper.ends_with("_XL");
        let known = self.tunable.iter().map(QuantType::name).chain(mixes);
        names::unknown_suggesting("type", name, known, |_| !is_per_tensor)
            .or("pass the GGUF file with --model and leave out --types, since its header has the types")
    }
}
