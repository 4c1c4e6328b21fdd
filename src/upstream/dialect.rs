//! The ways in which MMQ's host code differs between trees. Each is read from the code.

use anyhow::{Context, Result};

use super::edit::Edited;
use super::trace::Trace;
use super::{Anchor, Arch, Tree, cpp};

/// The function of `mmq.cu` that quantizes the activations and launches MMQ.
pub const HOST: &str = "ggml_cuda_mul_mat_q";
/// The function of `mmq.cuh` that launches one row's kernel.
pub const LAUNCH: &str = "launch_mul_mat_q";
/// The line by which one fallback variant sets the other's shared-memory limit.
pub const FALLBACK_LIMIT: Anchor =
    Anchor::in_function("mmq.cuh", LAUNCH, "CUDA_SET_SHARED_MEMORY_LIMIT((mul_mat_q<type, J, true…), nbytes_shared);");
/// How MUL_MAT_ID finds its padding, unless that is [`Padding::Tile`]. MUL_MAT's comes first.
pub const MOE_PADDING: Anchor = Anchor::in_function("mmq.cu", HOST, "ggml_cuda_mmq_get_J_max(…)").nth(2, 2);
/// The statement by which [`Selector::Host`] picks J, and the width that it starts from.
pub const PICKS_J: Anchor = Anchor::in_function("mmq.cu", HOST, "J_best = ggml_cuda_mmq_get_J_best(…);");
pub const FIRST_WIDTH: Anchor = Anchor::in_function("mmq.cu", HOST, "int64_t ncols_opt = ne11;");
/// The width that [`Selector::Width`] starts from for MUL_MAT_ID, and the statement that takes the final one.
pub const FIRST_MOE_WIDTH: Anchor = Anchor::in_function("mmq.cu", HOST, "int64_t ncols_opt = ne12;");
const MOE_ARGUMENTS: Anchor = Anchor::in_function("mmq.cu", HOST, "const mmq_args args =").nth(2, 2);

/// Stream-k's blocks where they are no more than the pieces of work (ggml 0.28).
pub const CAPPED_STREAM_K_BLOCKS: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "? ntiles_dst : std::min(nsm");

/// How `dense.patch` and `moe.patch` set the width, on top of upstream's rule.
pub const OUR_DENSE_WIDTH: Trace =
    Trace::Piece("int64_t ncols_opt = …ggml_cuda_mmq_get_dense_ncols(…;", "int64_t ncols_opt = ne11;");
pub const OUR_MOE_WIDTH: Trace = Trace::Statement("ncols_opt = ncols_moe >");

/// Whether the tree has an earlier release's lever `stream-k` merged for `arch`.
pub fn fills_stream_k(tree: &Tree, arch: Arch) -> bool {
    const FACTOR: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "(@ ? config.occupancy : 1)");
    [arch.generation_test(), arch.compiled_test()].iter().any(|test| Edited::new(tree).has(FACTOR.about(test)))
}

/// Where J is picked, and for how many columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector {
    /// In `mul_mat_q_switch_J`, for n (ggml 0.19).
    Tokens,
    /// There, for the `ncols_opt` that [`HOST`] passes (ggml 0.26).
    Width,
    /// In [`HOST`], which then cuts the work into tiles of that J (from ggml 0.28 on).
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
    /// MMQ applies the scale of NVFP4 weights in their launch.
    pub fuses_scales: bool,
    /// The tree is ggml 1.0 or later. If it shows no fusion, upstream has renamed something, which the user is told.
    pub should_fuse: bool,
    /// On CUDA, `mmq-few` takes small batches, unless the weights' rows are short.
    pub has_few: bool,
    /// See [`CAPPED_STREAM_K_BLOCKS`].
    pub caps_stream_k_blocks: bool,
}

impl Dialect {
    pub fn of(tree: &Tree) -> Result<Dialect> {
        let source = Edited::new(tree);
        let header = cpp::blank_comments(tree.cuda_file("mmq.cuh")?);
        let (selector, padding) = if source.has(PICKS_J) {
            (Selector::Host, Padding::Tile)
        } else {
            let padding = source.quote(MOE_PADDING);
            let padding = padding.context("it picks J in an unknown way; try a newer mmq-tune or an older tree")?;
            (
                if header.contains("args.ncols_opt") { Selector::Width } else { Selector::Tokens },
                if padding.contains("ne12") { Padding::Tokens } else { Padding::DenseTokens },
            )
        };
        Ok(Dialect {
            selector,
            padding,
            pairs_share_limit: source.has(FALLBACK_LIMIT),
            has_precision: header.contains("prec_src1"),
            has_fusion: header.contains("bool has_fusion>"),
            fuses_scales: header.contains("x_scale"),
            should_fuse: tree.version().first().is_some_and(|[_, major]| *major != "0"),
            has_few: tree.cuda_file("mmq-few.cu").is_ok(),
            caps_stream_k_blocks: source.has(CAPPED_STREAM_K_BLOCKS),
        })
    }

    /// What follows `fallback` in the template arguments of a kernel.
    pub fn template_arguments(self, native_fp4: bool, fused: bool) -> String {
        let precision = if native_fp4 { "GGML_PREC_Q4" } else { "GGML_PREC_Q8" };
        match (self.has_precision, self.has_fusion) {
            (_, true) => format!(", {precision}, {fused}"),
            (true, false) => format!(", {precision}"),
            (false, false) => String::new(),
        }
    }

    /// The statements of [`HOST`] that give the width of a MUL_MAT_ID, for a [`cpp::Program`] to run.
    pub(super) fn moe_width_rule(self, tree: &Tree) -> Result<String> {
        let (first, after) = match self.selector {
            Selector::Tokens => return Ok("return ne12;".into()),
            Selector::Width => (FIRST_MOE_WIDTH, MOE_ARGUMENTS),
            Selector::Host => (FIRST_WIDTH, PICKS_J),
        };
        let mut source = Edited::new(tree);
        source.take_out("mmq.cu", &[OUR_DENSE_WIDTH, OUR_MOE_WIDTH])?;
        let range = source.find(first)?.start..source.find(after)?.start;
        let rule = source.text("mmq.cu")?.get(range).context("its statements are out of order")?;
        Ok(cpp::blank_comments(rule).replace("ids->ne[0]", "n_expert_used") + "return ncols_opt;")
    }
}
