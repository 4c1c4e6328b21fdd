//! The models that are known by name, and the matrices that their dimensions give.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::domain::{self, Activations, Counted, Op, QuantType, Shape};

/// A model of `sweeps/models.toml`, which explains the fields.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Dimensions {
    pub architecture: Architecture,
    /// The type that it is published in, if its makers quantized it.
    pub own_type: Option<QuantType>,
    pub hidden: u32,
    pub vocabulary: u32,
    pub layers: u32,
    pub attention: Vec<Attention>,
    pub linear_attention: Option<LinearAttention>,
    #[serde(default)]
    pub convolution_layers: u32,
    pub ffn: Option<Ffn>,
    pub moe: Option<Experts>,
}

/// llama.cpp's name for a family of models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Architecture {
    /// Only in `sweeps/small-models.toml`. A sweep would not know the matrices of its attention.
    DeepSeek2,
    Gemma4,
    #[serde(rename = "gpt-oss")]
    #[strum(serialize = "gpt-oss")]
    GptOss,
    GraniteMoe,
    Lfm2Moe,
    Llama,
    Qwen35,
    Qwen35Moe,
    Qwen3Moe,
    Qwen3Next,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    pub layers: u32,
    pub heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    #[serde(default)]
    pub gated: bool,
    #[serde(default)]
    pub v_shares_k: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LinearAttention {
    pub layers: u32,
    pub key_heads: u32,
    pub value_heads: u32,
    pub head_dim: u32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ffn {
    pub layers: u32,
    pub width: u32,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    pub layers: u32,
    pub experts: u32,
    pub used: u32,
    pub width: u32,
    #[serde(default)]
    pub merged_gate_up: bool,
}

pub static MODELS: LazyLock<BTreeMap<String, Dimensions>> =
    LazyLock::new(|| toml::from_str(include_str!("../../sweeps/models.toml")).expect("the embedded catalog is valid"));

/// The model of that name, in any letter case.
pub fn find(name: &str) -> Option<(&'static str, &'static Dimensions)> {
    MODELS
        .iter()
        .find(|(known, _)| known.eq_ignore_ascii_case(name.trim()))
        .map(|(known, model)| (known.as_str(), model))
}

impl Dimensions {
    pub fn output(&self, ty: QuantType) -> Shape {
        Shape { ty, m: self.vocabulary, k: self.hidden, op: Op::MulMat }
    }

    /// The operations of the model's layers, with all weights of type `ty`.
    pub fn ops(&self, ty: QuantType) -> Vec<Counted> {
        let hidden = self.hidden;
        let op = |m: u32, k: u32, op: Op, count: u32| Counted::new(Shape { ty, m, k, op }, count);
        // Gemma has a norm, and Granite a scale, between the last matrix of a block and the residual.
        let adds_at_once = !matches!(self.architecture, Architecture::Gemma4 | Architecture::GraniteMoe);
        let last_of_block = |k: u32, count: u32| op(hidden, k, Op::MulMat, count).with_sums(adds_at_once);
        let has_biases = self.architecture == Architecture::GptOss;
        let mut ops = Vec::new();
        for Attention { layers, heads, kv_heads, head_dim, gated, v_shares_k } in self.attention.iter().copied() {
            let query = op(heads * head_dim * if gated { 2 } else { 1 }, hidden, Op::MulMat, layers);
            let key_and_value = op(kv_heads * head_dim, hidden, Op::MulMat, layers * if v_shares_k { 1 } else { 2 });
            ops.extend([query, key_and_value].map(|op| op.with_sums(has_biases)));
            ops.push(last_of_block(heads * head_dim, layers));
        }
        if let Some(LinearAttention { layers, key_heads, value_heads, head_dim }) = self.linear_attention {
            ops.push(op((2 * key_heads + value_heads) * head_dim, hidden, Op::MulMat, layers));
            ops.push(op(value_heads * head_dim, hidden, Op::MulMat, layers));
            ops.push(last_of_block(value_heads * head_dim, layers));
        }
        ops.push(op(3 * hidden, hidden, Op::MulMat, self.convolution_layers));
        ops.push(last_of_block(hidden, self.convolution_layers));
        if let Some(Ffn { layers, width }) = self.ffn {
            ops.extend([op(width, hidden, Op::MulMatGlu, layers), last_of_block(width, layers)]);
        }
        if let Some(Experts { layers, experts: count, used, width, merged_gate_up }) = self.moe {
            let experts = |activations: Activations| domain::Experts { count, used, activations };
            if merged_gate_up {
                ops.push(op(2 * width, hidden, Op::MulMatId(experts(Activations::Shared)), layers));
            } else {
                ops.push(
                    op(width, hidden, Op::MulMatIdGlu(experts(Activations::Shared)), layers).with_sums(has_biases),
                );
            }
            ops.push(op(hidden, width, Op::MulMatId(experts(Activations::PerExpert)), layers).with_sums(has_biases));
        }
        Counted::merge(ops)
    }
}
