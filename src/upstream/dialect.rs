//! The ways in which MMQ's host code differs between trees. Each is read from the code, not from a version number.

use anyhow::{Context, Result};

use super::edit::{Edited, Scope};
use super::{Tree, cpp};

/// The function that quantizes the activations and launches MMQ.
pub const HOST: Scope = Scope::Function("ggml_cuda_mul_mat_q");

/// The line of `launch_mul_mat_q` by which one fallback variant sets the other's shared-memory limit.
pub(super) const FALLBACK_LIMIT: &str = "CUDA_SET_SHARED_MEMORY_LIMIT((mul_mat_q<type, J, true…), nbytes_shared);";

/// How [`HOST`] finds its padding, unless that is [`Padding::Tile`].
pub(super) const J_MAX: &str = "ggml_cuda_mmq_get_J_max(…)";

/// The statement by which [`Selector::Host`] picks J.
pub const PICKS_J: &str = "J_best = ggml_cuda_mmq_get_J_best(…);";

/// Where J is picked, and for how many columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector {
    /// In `mul_mat_q_switch_J`, for n (ggml 0.19).
    Tokens,
    /// There, for the `ncols_opt` that [`HOST`] passes (ggml 0.26).
    Width,
    /// In [`HOST`], which then cuts the work into tiles of that J (ggml 1.0).
    Host,
}

/// How far the activations are padded, since the last tile reads past them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    /// By the largest J up to n for MUL_MAT, and up to the rows per token for MUL_MAT_ID.
    DenseTokens,
    /// By the largest J up to n.
    Tokens,
    /// By the tile that is launched.
    Tile,
}

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub selector: Selector,
    pub padding: Padding,
    /// The first launch of either fallback variant sets the shared-memory limit of both, on CUDA.
    pub pairs_share_limit: bool,
    /// Kernels have a template argument for the activations' precision.
    pub has_precision: bool,
    /// And one for a variant that multiplies a gate and an up matrix in one launch.
    pub has_fusion: bool,
    /// On CUDA, [`super::Kernel::MmqFew`] takes small batches, unless the weights' rows are short.
    pub has_few: bool,
}

impl Dialect {
    pub fn of(tree: &Tree) -> Result<Dialect> {
        let source = Edited::new(tree);
        let in_header = |anchor: &str| source.has("mmq.cuh", Scope::File, anchor);
        let (selector, padding) = if source.has("mmq.cu", HOST, PICKS_J) {
            (Selector::Host, Padding::Tile)
        } else {
            let padding = source.quote("mmq.cu", HOST, J_MAX);
            let by_tokens = padding
                .context("it picks J in an unknown way; try a newer mmq-tune or an older tree")?
                .contains("ne12");
            (
                if in_header("args.ncols_opt") { Selector::Width } else { Selector::Tokens },
                if by_tokens { Padding::Tokens } else { Padding::DenseTokens },
            )
        };
        Ok(Dialect {
            selector,
            padding,
            pairs_share_limit: in_header(FALLBACK_LIMIT),
            has_precision: in_header("prec_src1"),
            has_fusion: in_header("bool has_fusion>"),
            has_few: tree.cuda_file("mmq-few.cu").is_ok(),
        })
    }

    /// What follows `fallback` in the template arguments of a kernel that is not fused.
    pub fn template_arguments(self, native_fp4: bool) -> &'static str {
        match (self.has_fusion, native_fp4 && self.has_precision) {
            (true, true) => ", GGML_PREC_Q4, false",
            (true, false) => ", GGML_PREC_Q8, false",
            (false, true) => ", GGML_PREC_Q4",
            (false, false) => "",
        }
    }

    /// The statements of [`HOST`] that give the width of a MUL_MAT_ID, for a [`cpp::Program`] to run.
    pub(super) fn moe_width_rule(self, tree: &Tree) -> Result<String> {
        let (first, after) = match self.selector {
            Selector::Tokens => return Ok("return ne12;".into()),
            Selector::Width => ("int64_t ncols_opt = ne12;", "const mmq_args args ="),
            Selector::Host => ("int64_t ncols_opt = ne11;", PICKS_J),
        };
        let source = Edited::new(tree);
        let range = source.find("mmq.cu", HOST, first)?.start..source.find("mmq.cu", HOST, after)?.start;
        let rule = source.text("mmq.cu")?.get(range).context("its statements are out of order")?;
        Ok(cpp::blank_comments(rule).replace("ids->ne[0]", "n_expert_used") + "return ncols_opt;")
    }
}
