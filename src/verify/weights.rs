//! The types of a random model's matrices: one for all, or a mix.

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;

use crate::domain::QuantType;
use crate::names;
use crate::upstream::{Tree, TypeInfo};
use crate::workload::llama_sources::Fallbacks;
use crate::workload::mix::{Layer, MIXES, Mix};

/// For the rows that no other type's blocks fit.
pub const FALLBACK_TYPE: &str = "q8_0";
/// The embeddings are only looked up, on the CPU. This type keeps them small, and fits every model's rows.
const EMBEDDING_TYPE: &str = "q4_0";

pub struct Weights {
    recipe: Recipe,
    /// All that the tree has.
    types: Vec<TypeInfo>,
}

enum Recipe {
    Plain(QuantType),
    Mix(&'static Mix, Fallbacks),
}

impl Weights {
    pub fn plain(ty: QuantType, tree: &Tree) -> Weights {
        Weights { recipe: Recipe::Plain(ty), types: tree.types.clone() }
    }

    /// `name` is a mix, or one of the types that the run has `tuned`.
    pub fn named(name: &str, tuned: &[QuantType], tree: &Tree) -> Result<Weights> {
        if let Some(mix) = Mix::find(name) {
            return Ok(Weights { recipe: Recipe::Mix(mix, Fallbacks::read(tree)?), types: tree.types.clone() });
        }
        let ty = tuned.iter().find(|ty| ty.name().eq_ignore_ascii_case(name));
        let known = tuned.iter().map(QuantType::name).chain(MIXES.iter().map(|mix| mix.name));
        Ok(Weights::plain(*ty.ok_or_else(|| anyhow!(names::unknown("type", name, known)))?, tree))
    }

    pub fn name(&self) -> &str {
        match &self.recipe {
            Recipe::Plain(ty) => ty.name(),
            Recipe::Mix(mix, _) => mix.name,
        }
    }

    /// Its name, with the fallback if a single type leaves rows of any of these lengths to that.
    pub fn title(&self, row_lengths: &[u32]) -> Result<String> {
        let Recipe::Plain(ty) = self.recipe else { return Ok(self.name().to_owned()) };
        let types: Vec<TypeInfo> = row_lengths.iter().map(|length| self.of("", None, *length)).try_collect()?;
        Ok([ty].into_iter().chain(types.iter().map(|info| info.ty)).unique().join("+"))
    }

    /// The type of `matrix`, as in `attn_v`. Only the output matrix is in no layer.
    pub fn of(&self, matrix: &str, layer: Option<Layer>, row_length: u32) -> Result<TypeInfo> {
        let mut choices = match &self.recipe {
            Recipe::Plain(ty) => vec![*ty],
            Recipe::Mix(mix, fallbacks) => {
                let ty = mix.type_of(matrix, layer).parse()?;
                [ty].into_iter().chain(fallbacks.of(ty)).collect()
            }
        };
        choices.push(FALLBACK_TYPE.parse()?);
        self.first_that_fits(&choices, row_length)
    }

    pub fn of_embeddings(&self, row_length: u32) -> Result<TypeInfo> {
        self.first_that_fits(&[EMBEDDING_TYPE.parse()?], row_length)
    }

    fn first_that_fits(&self, choices: &[QuantType], row_length: u32) -> Result<TypeInfo> {
        let mut in_tree = choices.iter().filter_map(|ty| self.types.iter().find(|info| info.ty == *ty));
        let fitting = in_tree.find(|info| row_length.is_multiple_of(info.block));
        fitting.copied().with_context(|| format!("the tree has no type for rows of {row_length} in {}", self.name()))
    }
}
