//! The unusual uses of llama.cpp: what a patch can reach, and a user's own model and settings seldom do.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use itertools::iproduct;

use crate::domain::QuantType;
use crate::upstream::Tree;
use crate::verify::blueprint::Blueprint;
use crate::verify::programs::Job;
use crate::verify::weights::Weights;
use crate::workload::catalog::Dimensions;

static SMALL_MODELS: LazyLock<BTreeMap<String, Dimensions>> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../sweeps/small-models.toml")).expect("the embedded models are valid")
});

/// For each stream: one for MMVQ at one token and at several, for mmq-few and MMF, for MMQ, and for BLAS.
const UBATCHES: [u32; 5] = [1, 4, 16, 96, 1024];
/// A prompt has at least this many tokens in each stream, so that the cache has something to read.
const LEAST_TOKENS: u32 = 16;

/// A model with random weights, and what is tried on it.
pub struct Bench {
    pub blueprint: Blueprint<'static>,
    pub weights: Weights,
    pub uses: Vec<Use>,
}

#[derive(Default)]
pub struct Use {
    pub name: String,
    /// For our driver.
    pub settings: Vec<String>,
    /// With several, each has its own part of the cache, which attention then reads with a stride.
    pub streams: Option<u32>,
    pub has_adapter: bool,
}

impl Use {
    fn new(name: impl Into<String>, settings: &str) -> Use {
        Use { name: name.into(), settings: settings.split_whitespace().map(str::to_owned).collect(), ..Use::default() }
    }

    pub fn prompts(&self) -> Vec<Job> {
        let streams = self.streams.unwrap_or(1);
        let prompt = |ubatch: u32| Job { ubatch: Some(ubatch * streams), tokens: ubatch.max(LEAST_TOKENS) * streams };
        UBATCHES.map(prompt).into()
    }
}

/// `ty` is the type of the weights wherever a use does not name one.
pub fn all(ty: QuantType, tree: &Tree) -> Result<Vec<Bench>> {
    let bench = |model: &str, ty: QuantType, uses: Vec<Use>| Bench {
        blueprint: Blueprint::small(&SMALL_MODELS[model]),
        weights: Weights::plain(ty, tree),
        uses,
    };
    let mut on_dense = vec![
        Use { streams: Some(4), ..Use::new("four streams", "") },
        Use { has_adapter: true, ..Use::new("a LoRA", "") },
        Use::new("a split over two devices", "devices=2"),
    ];
    on_dense.extend(caches(tree)?);
    let on_latent = [("with", 1), ("without", 0)]
        .map(|(word, is_on)| Use::new(format!("MLA {word} flash attention"), &format!("flash_attention={is_on}")));
    let mut benches = vec![
        bench("large-output", ty, vec![Use::new("all logits", "all_logits=1")]),
        bench("dense", ty, on_dense),
        bench("latent", ty, on_latent.into()),
    ];
    for float in QuantType::floats() {
        benches.push(bench("experts", float, vec![Use::new(format!("{float} experts"), "")]));
    }
    let scaled = tree.types.iter().map(|info| info.ty).filter(|ty| ty.can_have_scale());
    for (ty, (model, what)) in iproduct!(scaled, [("dense", "matrices"), ("experts", "experts")]) {
        let plain = bench(model, ty, vec![Use::new(format!("scaled {ty} {what}"), "")]);
        benches.push(Bench { blueprint: plain.blueprint.with_scales(), ..plain });
    }
    Ok(benches)
}

/// Each quantized cache, in two streams. Its values can be quantized only with flash attention.
fn caches(tree: &Tree) -> Result<Vec<Use>> {
    let mut uses = Vec::new();
    for ty in QuantType::of_cache() {
        let id = tree.type_info(ty)?.id;
        let with = ("with", format!("flash_attention=1 key_type={id} value_type={id}"));
        let without = ("without", format!("flash_attention=0 key_type={id}"));
        for (word, settings) in [with, without] {
            uses.push(Use {
                streams: Some(2),
                ..Use::new(format!("a cache of {ty} {word} flash attention"), &settings)
            });
        }
    }
    Ok(uses)
}
