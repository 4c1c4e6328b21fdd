//! The keys and tensors that llama.cpp wants of a model in the catalog.

use crate::workload::catalog::{Architecture, Attention, Dimensions, Experts, LinearAttention};
use crate::workload::mix::Layer;

/// Random attention averages the tokens. At full strength they would all come to look alike, and take the same experts.
const ATTENTION_STRENGTH: f32 = 0.2;

/// A small model is there to show wrong attention in its logits, and so needs it strong.
const SMALL_MODEL_ATTENTION_STRENGTH: f32 = 1.5;

/// The lengths within a head of multi-head latent attention, as DeepSeek has them. The cache holds a latent vector
/// and the rotated part.
const LATENT: u32 = 512;
const ROTATED: u32 = 64;
const UNROTATED: u32 = 128;

const LORA_RANK: u32 = 32;

/// The spread that trained weights have: a standard deviation of 0.02.
pub const WEIGHT_RANGE: f32 = 0.035;

pub enum Value {
    Number(u32),
    Numbers(Vec<u32>),
    Float(f32),
    Text(String),
}

#[derive(Clone, Copy)]
pub enum Fill {
    /// Quantized weights. Only the output matrix is in no layer.
    Matrix(Option<Layer>),
    /// Quantized, from minus this to this.
    Embeddings(f32),
    Constant(f32),
    /// Floats from minus this to this.
    Random(f32),
}

pub struct Tensor {
    pub name: String,
    /// The row length first.
    pub dimensions: Vec<u32>,
    pub fill: Fill,
}

pub struct Blueprint<'a> {
    model: &'a Dimensions,
    pub keys: Vec<(String, Value)>,
    pub tensors: Vec<Tensor>,
    /// That of the tensors now being added.
    layer: Option<Layer>,
}

/// The vocabulary at which the output matrix has its real share of a model of fewer layers. It stays a whole number
/// of MMQ's tiles only if the real one is.
pub fn vocabulary(model: &Dimensions, layers: u32) -> u32 {
    const TILE: u32 = 128;
    (model.vocabulary / TILE * layers).div_ceil(model.layers) * TILE + model.vocabulary % TILE
}

/// Whether `layer` is one of `some` that are spread evenly over `all`.
fn is_among(layer: u32, some: u32, all: u32) -> bool {
    (layer + 1) * some / all > layer * some / all
}

impl<'a> Blueprint<'a> {
    /// The first `layers` of `model`.
    pub fn new(model: &'a Dimensions, layers: u32) -> Blueprint<'a> {
        Blueprint::with(model, layers, ATTENTION_STRENGTH)
    }

    /// The whole of a model in `sweeps/small-models.toml`.
    pub fn small(model: &'a Dimensions) -> Blueprint<'a> {
        Blueprint::with(model, model.layers, SMALL_MODEL_ATTENTION_STRENGTH)
    }

    fn empty(model: &'a Dimensions) -> Blueprint<'a> {
        let architecture = ("general.architecture".into(), Value::Text(model.architecture.to_string()));
        Blueprint { model, keys: vec![architecture], tensors: Vec::new(), layer: None }
    }

    fn with(model: &'a Dimensions, layers: u32, attention_strength: f32) -> Blueprint<'a> {
        let (mut plan, vocabulary) = (Blueprint::empty(model), vocabulary(model, layers));
        plan.describe(layers, vocabulary);
        let (hidden, architecture) = (model.hidden, model.architecture);
        // Gemma scales its embeddings up by as much.
        let scale = if architecture == Architecture::Gemma4 { (hidden as f32).sqrt() } else { 1.0 };
        plan.add("token_embd.weight", &[hidden, vocabulary], Fill::Embeddings(3f32.sqrt() / scale));
        plan.matrix("output", &[hidden, vocabulary]);
        plan.norm(if architecture == Architecture::Lfm2Moe { "token_embd_norm" } else { "output_norm" }, hidden, 1.0);
        if let Some(global) = model.attention.get(1).filter(|_| (0..layers).any(|layer| plan.is_global(layer))) {
            plan.norm("rope_freqs", global.head_dim / 2, 1.0);
        }
        for layer in 0..layers {
            plan.layer = Some(Layer { index: layer, of: layers });
            plan.norm("attn_norm", hidden, attention_strength);
            match (plan.attention_of(layer), model.linear_attention) {
                (Some(attention), _) if architecture == Architecture::DeepSeek2 => plan.latent_attention(attention),
                (Some(attention), _) => plan.attention(attention),
                (None, Some(linear)) => plan.linear_attention(linear),
                (None, None) => plan.convolution(),
            }
            plan.feed_forward(layer);
        }
        plan
    }

    /// The matrices of its layers, each with its name before `.weight`.
    fn matrices(&self) -> impl Iterator<Item = (&str, &[u32])> {
        let of_layers = self.tensors.iter().filter(|tensor| matches!(tensor.fill, Fill::Matrix(Some(_))));
        of_layers.filter_map(|tensor| Some((tensor.name.strip_suffix(".weight")?, &*tensor.dimensions)))
    }

    pub fn row_lengths(&self) -> Vec<u32> {
        self.matrices().map(|(_, dimensions)| dimensions[0]).collect()
    }

    /// With a scale for each matrix and each expert, as NVFP4 models have.
    pub fn with_scales(mut self) -> Blueprint<'a> {
        let scale = |(name, dimensions): (&str, &[u32])| Tensor {
            name: format!("{name}.scale"),
            dimensions: vec![dimensions.get(2).copied().unwrap_or(1)],
            fill: Fill::Constant(0.75),
        };
        let scales: Vec<Tensor> = self.matrices().map(scale).collect();
        self.tensors.extend(scales);
        self
    }

    /// A LoRA for all matrices of a dense model.
    pub fn adapter(&self) -> Blueprint<'a> {
        let mut adapter = Blueprint::empty(self.model);
        adapter.keys.push(("general.type".into(), Value::Text("adapter".into())));
        adapter.keys.push(("adapter.type".into(), Value::Text("lora".into())));
        adapter.keys.push(("adapter.lora.alpha".into(), Value::Float(LORA_RANK as f32)));
        for (name, dimensions) in self.matrices() {
            adapter.floats(&format!("{name}.weight.lora_a"), &[dimensions[0], LORA_RANK]);
            adapter.floats(&format!("{name}.weight.lora_b"), &[LORA_RANK, dimensions[1]]);
        }
        adapter
    }

    /// Whether `layer` has the second of two kinds of attention.
    fn is_global(&self, layer: u32) -> bool {
        self.model.attention.get(1).is_some_and(|global| is_among(layer, global.layers, self.model.layers))
    }

    fn attention_of(&self, layer: u32) -> Option<Attention> {
        let all = self.model.attention.iter().map(|kind| kind.layers).sum();
        is_among(layer, all, self.model.layers).then(|| self.model.attention[usize::from(self.is_global(layer))])
    }

    fn key(&mut self, name: &str, value: Value) {
        self.keys.push((format!("{}.{name}", self.model.architecture), value));
    }

    fn numbers<const N: usize>(&mut self, keys: [(&str, u32); N]) {
        keys.into_iter().for_each(|(name, number)| self.key(name, Value::Number(number)));
    }

    fn describe(&mut self, layers: u32, vocabulary: u32) {
        let Dimensions { architecture, hidden, ffn, moe, .. } = *self.model;
        let (first, last) = (self.model.attention[0], self.model.attention[self.model.attention.len() - 1]);
        self.keys.push(("tokenizer.ggml.model".into(), Value::Text("none".into())));
        self.numbers([
            ("vocab_size", vocabulary),
            ("context_length", 1 << 17),
            ("embedding_length", hidden),
            ("block_count", layers),
            ("feed_forward_length", ffn.map(|ffn| ffn.width).or(moe.map(|moe| moe.width)).unwrap_or(0)),
            ("attention.head_count", first.heads),
            ("attention.key_length", last.head_dim),
            ("attention.value_length", if architecture == Architecture::DeepSeek2 { LATENT } else { last.head_dim }),
        ]);
        let other_kv_heads = if self.model.convolution_layers > 0 { 0 } else { first.kv_heads };
        let kv_heads = (0..layers).map(|layer| self.attention_of(layer).map_or(other_kv_heads, |kind| kind.kv_heads));
        self.key("attention.head_count_kv", Value::Numbers(kv_heads.collect()));
        self.key("attention.layer_norm_rms_epsilon", Value::Float(1e-5));
        if let Some(Experts { experts, used, width, .. }) = moe {
            self.numbers([("expert_count", experts), ("expert_used_count", used)]);
            self.numbers([("expert_feed_forward_length", width)]);
        }
        if let Some(LinearAttention { key_heads, value_heads, head_dim, .. }) = self.model.linear_attention {
            self.numbers([
                ("ssm.conv_kernel", 4),
                ("ssm.inner_size", value_heads * head_dim),
                ("ssm.state_size", head_dim),
                ("ssm.time_step_rank", value_heads),
                ("ssm.group_count", key_heads),
                ("rope.dimension_count", 64),
            ]);
            self.key("rope.dimension_sections", Value::Numbers(vec![11, 11, 10, 0]));
        }
        match architecture {
            Architecture::DeepSeek2 => self.numbers([
                ("attention.q_lora_rank", LATENT),
                ("attention.kv_lora_rank", LATENT),
                ("attention.key_length_mla", UNROTATED + ROTATED),
                ("attention.value_length_mla", UNROTATED),
                ("rope.dimension_count", ROTATED),
                ("expert_shared_count", 1),
            ]),
            Architecture::GptOss => self.numbers([("attention.sliding_window", 128)]),
            Architecture::GraniteMoe => self.key("logit_scale", Value::Float(1.0)),
            Architecture::Lfm2Moe => self.numbers([
                ("shortconv.l_cache", 3),
                ("leading_dense_block_count", ffn.map_or(0, |ffn| ffn.layers)),
                ("expert_gating_func", 2),
            ]),
            Architecture::Gemma4 => {
                self.numbers([
                    ("attention.sliding_window", 1024),
                    ("attention.key_length_swa", first.head_dim),
                    ("attention.value_length_swa", first.head_dim),
                    ("rope.dimension_count_swa", first.head_dim),
                    ("embedding_length_per_layer_input", 0),
                ]);
                let is_local = (0..layers).map(|layer| u32::from(!self.is_global(layer))).collect();
                self.key("attention.sliding_window_pattern", Value::Numbers(is_local));
            }
            _ => {}
        }
    }

    fn add(&mut self, name: &str, dimensions: &[u32], fill: Fill) {
        let prefix = self.layer.map_or(String::new(), |layer| format!("blk.{}.", layer.index));
        self.tensors.push(Tensor { name: format!("{prefix}{name}"), dimensions: dimensions.to_vec(), fill });
    }

    fn matrix(&mut self, name: &str, dimensions: &[u32]) {
        self.add(&format!("{name}.weight"), dimensions, Fill::Matrix(self.layer));
    }

    fn floats(&mut self, name: &str, dimensions: &[u32]) {
        self.add(name, dimensions, Fill::Random(WEIGHT_RANGE));
    }

    fn norm(&mut self, name: &str, length: u32, value: f32) {
        self.add(&format!("{name}.weight"), &[length], Fill::Constant(value));
    }

    fn attention(&mut self, Attention { heads, kv_heads, head_dim, gated, v_shares_k, .. }: Attention) {
        let hidden = self.model.hidden;
        self.matrix("attn_q", &[hidden, heads * head_dim * (1 + u32::from(gated))]);
        self.matrix("attn_k", &[hidden, kv_heads * head_dim]);
        if !v_shares_k {
            self.matrix("attn_v", &[hidden, kv_heads * head_dim]);
        }
        self.matrix("attn_output", &[heads * head_dim, hidden]);
        match self.model.architecture {
            Architecture::Llama | Architecture::GraniteMoe => {}
            Architecture::GptOss => {
                self.floats("attn_sinks.weight", &[heads]);
                self.floats("attn_output.bias", &[hidden]);
            }
            _ => ["attn_q_norm", "attn_k_norm"].iter().for_each(|name| self.norm(name, head_dim, ATTENTION_STRENGTH)),
        }
    }

    fn latent_attention(&mut self, Attention { heads, .. }: Attention) {
        let hidden = self.model.hidden;
        ["attn_q_a_norm", "attn_kv_a_norm"].iter().for_each(|name| self.norm(name, LATENT, 1.0));
        self.matrix("attn_q_a", &[hidden, LATENT]);
        self.matrix("attn_q_b", &[LATENT, heads * (UNROTATED + ROTATED)]);
        self.matrix("attn_kv_a_mqa", &[hidden, LATENT + ROTATED]);
        self.matrix("attn_k_b", &[UNROTATED, LATENT, heads]);
        self.matrix("attn_v_b", &[LATENT, UNROTATED, heads]);
        self.matrix("attn_output", &[heads * UNROTATED, hidden]);
    }

    fn linear_attention(&mut self, LinearAttention { key_heads, value_heads, head_dim, .. }: LinearAttention) {
        let (hidden, joint) = (self.model.hidden, (2 * key_heads + value_heads) * head_dim);
        self.matrix("attn_qkv", &[hidden, joint]);
        self.matrix("attn_gate", &[hidden, value_heads * head_dim]);
        self.matrix("ssm_out", &[value_heads * head_dim, hidden]);
        self.add("ssm_conv1d.weight", &[4, joint], Fill::Random(1.0));
        self.floats("ssm_dt.bias", &[value_heads]);
        self.add("ssm_a", &[value_heads], Fill::Constant(-1.0));
        self.norm("ssm_norm", head_dim, 1.0);
        if self.model.architecture == Architecture::Qwen3Next {
            self.matrix("ssm_ba", &[hidden, 2 * value_heads]);
        } else {
            ["ssm_alpha", "ssm_beta"].iter().for_each(|name| self.matrix(name, &[hidden, value_heads]));
        }
    }

    fn convolution(&mut self) {
        let hidden = self.model.hidden;
        self.add("shortconv.conv.weight", &[3, hidden], Fill::Random(1.0));
        self.matrix("shortconv.in_proj", &[hidden, 3 * hidden]);
        self.matrix("shortconv.out_proj", &[hidden, hidden]);
    }

    fn gate_up_down(&mut self, suffix: &str, width: u32, experts: &[u32]) {
        let hidden = self.model.hidden;
        for (name, shape) in [("gate", [hidden, width]), ("up", [hidden, width]), ("down", [width, hidden])] {
            self.matrix(&format!("ffn_{name}{suffix}"), &[&shape, experts].concat());
        }
    }

    fn feed_forward(&mut self, layer: u32) {
        let Dimensions { architecture, hidden, layers, ffn, moe, linear_attention, .. } = *self.model;
        let (ffn, moe) = (ffn.filter(|ffn| layer < ffn.layers), moe.filter(|moe| layer >= layers - moe.layers));
        let named_for_attention = linear_attention.is_some() || architecture == Architecture::GptOss;
        self.norm(if named_for_attention { "post_attention_norm" } else { "ffn_norm" }, hidden, 1.0);
        if architecture == Architecture::Gemma4 {
            self.norm("post_attention_norm", hidden, ATTENTION_STRENGTH);
            self.norm("post_ffw_norm", hidden, ATTENTION_STRENGTH);
        }
        if let Some(ffn) = ffn {
            let is_gated_expert = moe.is_some() && linear_attention.is_some();
            let is_shared_expert = is_gated_expert || architecture == Architecture::DeepSeek2;
            self.gate_up_down(if is_shared_expert { "_shexp" } else { "" }, ffn.width, &[]);
            if is_gated_expert {
                self.floats("ffn_gate_inp_shexp.weight", &[hidden]);
            }
        }
        let Some(Experts { experts, width, merged_gate_up, .. }) = moe else { return };
        self.floats("ffn_gate_inp.weight", &[hidden, experts]);
        if merged_gate_up {
            self.matrix("ffn_gate_up_exps", &[hidden, 2 * width, experts]);
            self.matrix("ffn_down_exps", &[width, hidden, experts]);
        } else {
            self.gate_up_down("_exps", width, &[experts]);
        }
        match architecture {
            Architecture::GptOss => {
                self.floats("ffn_gate_inp.bias", &[experts]);
                for (name, length) in [("gate", width), ("up", width), ("down", hidden)] {
                    self.floats(&format!("ffn_{name}_exps.bias"), &[length, experts]);
                }
            }
            Architecture::Lfm2Moe => self.floats("exp_probs_b.bias", &[experts]),
            Architecture::Gemma4 => {
                self.add("ffn_gate_inp.scale", &[hidden], Fill::Constant((hidden as f32).sqrt()));
                for name in ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] {
                    self.norm(name, hidden, 1.0);
                }
            }
            _ => {}
        }
    }
}
