//! llama-quantize's mixes, such as Q4_K_M: which matrix gets which type.

use itertools::Itertools;

use Layers::{All, First, FirstPart, Middle, MoreBits};
use Matrices::{AttentionOutput, Down, Experts, GateAndUp, QueryAndKey, Value};

/// A mix as llama-quantize makes it for a usual model: one with grouped queries, and not with exactly 8 experts.
pub struct Mix {
    pub name: &'static str,
    main: &'static str,
    output: &'static str,
    /// The first that fits a matrix gives it another type than the main one.
    others: &'static [(Matrices, Layers, &'static str)],
}

#[derive(Clone, Copy)]
enum Matrices {
    QueryAndKey,
    /// Also a joint matrix of all three.
    Value,
    AttentionOutput,
    GateAndUp,
    Down,
    Experts,
}

#[derive(Clone, Copy)]
enum Layers {
    All,
    First(u32),
    /// The first of so many equal parts.
    FirstPart(u32),
    /// All but the first and the last eighth.
    Middle,
    /// The first and the last eighth, and each third layer between them.
    MoreBits,
}

/// One of a model's layers.
#[derive(Clone, Copy)]
pub struct Layer {
    pub index: u32,
    pub of: u32,
}

pub const MIXES: [Mix; 12] = [
    Mix::new("Q2_K_S", "q2_K", &[(Value, All, "q4_K"), (Down, FirstPart(8), "q4_K")]),
    Mix::new("Q3_K_S", "q3_K", &[]),
    Mix::new(
        "Q3_K_M",
        "q3_K",
        &[
            (Value, First(2), "q5_K"),
            (Value, All, "q4_K"),
            (Down, FirstPart(16), "q5_K"),
            (Down, All, "q4_K"),
            (AttentionOutput, All, "q4_K"),
        ],
    ),
    Mix::new("Q3_K_L", "q3_K", &[(Value, All, "q5_K"), (Down, All, "q5_K"), (AttentionOutput, All, "q5_K")]),
    Mix::new("Q4_K_S", "q4_K", &[(Value, First(4), "q5_K"), (Down, FirstPart(8), "q5_K")]),
    Mix::new("Q4_K_M", "q4_K", &[(Value, MoreBits, "q6_K"), (Down, MoreBits, "q6_K")]),
    Mix::new("Q5_K_S", "q5_K", &[]),
    Mix::new("Q5_K_M", "q5_K", &[(Value, MoreBits, "q6_K"), (Down, MoreBits, "q6_K")]),
    Mix::new("IQ2_M", "iq2_s", &[(Value, All, "q4_K"), (Down, FirstPart(8), "iq3_s"), (AttentionOutput, All, "iq3_s")])
        .with_output("q5_K"),
    Mix::new("IQ3_XS", "iq3_s", &[(Value, All, "q4_K"), (QueryAndKey, All, "iq3_xxs"), (GateAndUp, Middle, "iq3_xxs")]),
    Mix::new("IQ3_M", "iq3_s", &[(Value, All, "q4_K"), (Down, FirstPart(8), "q4_K"), (AttentionOutput, All, "q4_K")]),
    Mix::new("MXFP4_MOE", "q8_0", &[(Experts, All, "mxfp4")]).with_output("q8_0"),
];

/// Published names whose layers are those of another. They differ in the embeddings and the output.
pub const SAME_LAYERS: [(&str, &str); 4] =
    [("Q2_K_L", "Q2_K"), ("Q4_K_L", "Q4_K_M"), ("Q5_K_L", "Q5_K_M"), ("Q6_K_L", "Q6_K")];

/// `name` without what publishers add to it: `i1-` says only that an imatrix was used.
pub fn plain_name(name: &str) -> &str {
    let name = name
        .split_once(['-', '_', '.'])
        .filter(|(tag, _)| tag.eq_ignore_ascii_case("i1"))
        .map_or(name, |(_, rest)| rest);
    SAME_LAYERS.iter().find(|(published, _)| published.eq_ignore_ascii_case(name)).map_or(name, |(_, same)| same)
}

impl Mix {
    const fn new(name: &'static str, main: &'static str, others: &'static [(Matrices, Layers, &'static str)]) -> Mix {
        Mix { name, main, output: "q6_K", others }
    }

    const fn with_output(self, output: &'static str) -> Mix {
        Mix { output, ..self }
    }

    /// The mix that `name` means, in any letter case.
    pub fn find(name: &str) -> Option<&'static Mix> {
        MIXES.iter().find(|mix| mix.name.eq_ignore_ascii_case(plain_name(name)))
    }

    /// The names of its types.
    pub fn parts(&self) -> Vec<&'static str> {
        [self.main, self.output].into_iter().chain(self.others.iter().map(|(.., ty)| *ty)).unique().collect()
    }

    /// The name of the type of `matrix`, as in `attn_v`. Only the output matrix is in no layer.
    pub fn type_of(&self, matrix: &str, layer: Option<Layer>) -> &'static str {
        let Some(layer) = layer else { return self.output };
        let other = self.others.iter().find(|(matrices, layers, _)| matrices.hold(matrix) && layers.hold(layer));
        other.map_or(self.main, |(.., ty)| ty)
    }
}

impl Matrices {
    fn hold(self, matrix: &str) -> bool {
        match self {
            QueryAndKey => matches!(matrix, "attn_q" | "attn_k"),
            Value => matches!(matrix, "attn_v" | "attn_qkv"),
            AttentionOutput => matrix == "attn_output",
            GateAndUp => matrix.starts_with("ffn_gate") || matrix.starts_with("ffn_up"),
            Down => matrix.starts_with("ffn_down"),
            Experts => matrix.ends_with("_exps"),
        }
    }
}

impl Layers {
    fn hold(self, Layer { index, of }: Layer) -> bool {
        let is_in_the_middle = (of / 8..7 * of / 8).contains(&index);
        match self {
            All => true,
            First(count) => index < count,
            FirstPart(parts) => index < of / parts,
            Middle => is_in_the_middle,
            MoreBits => !is_in_the_middle || (index - of / 8) % 3 == 2,
        }
    }
}
