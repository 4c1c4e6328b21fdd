//! Where a tree takes MMQ and not BLAS, and how it lays MMQ's tiles out on the grid.

use anyhow::Result;

use super::last_of_each_run;
use crate::domain::QuantType;
use crate::upstream::cpp::{Program, Value};
use crate::upstream::dialect::LAUNCH;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target, Tree, Vendor};

const PREDICATE: &str = "ggml_cuda_should_use_mmq";
/// The predicate's first test of the GPU. What comes before it declines the types that have no rows.
const FIRST_GPU_TEST: Anchor = Anchor::in_function("mmq.cu", PREDICATE, "if (turing_mma_available(cc))");

const ROWS_FIRST: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "block_nums_xy_tiling(nty, ntx, ntzw)");
const TOKENS_FIRST: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "block_nums_xy_tiling(ntx, nty, ntzw)");
const LISTS_TILES: Anchor = Anchor::in_function(
    "mmq.cuh",
    LAUNCH,
    "block_nums_xy_tiling = rows_innermost ? dim3(nti, args.ntj, ntzw) : dim3(args.ntj, nti, ntzw)",
);
const COUNTS_WORK: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "const int nwork =");
const GCN_RULES: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "const bool force_tiling = GGML_CUDA_CC_IS_GCN(cc)");

/// Upstream's thresholds lie far below these.
const MOST_EXPERTS: u32 = 256;
const MOST_TOKENS: u32 = 1 << 16;

/// Which tiles lie along the grid's x.
#[derive(Clone, Copy, Debug)]
pub enum TileOrder {
    RowsFirst,
    TokensFirst,
    RowsFirstForExperts,
}

#[derive(Clone, Copy, Debug)]
pub struct MmqGrid {
    pub order: TileOrder,
    /// The tiles of all experts are one list. Otherwise each expert has a layer of the grid, as wide as n.
    pub lists_expert_tiles: bool,
    /// Stream-k has no more blocks than pieces of work.
    pub counts_work: bool,
    /// GCN has rules of its own for stream-k, and this GPU is one.
    pub has_gcn_rules: bool,
}

impl MmqGrid {
    pub(super) fn read(tree: &Tree, target: &Target) -> Result<MmqGrid> {
        let source = Edited::new(tree);
        let order = if source.has(ROWS_FIRST) {
            TileOrder::RowsFirst
        } else if source.has(TOKENS_FIRST) {
            TileOrder::TokensFirst
        } else {
            source.find(LISTS_TILES)?;
            if target.arch.vendor() == Vendor::Amd { TileOrder::RowsFirstForExperts } else { TileOrder::TokensFirst }
        };
        Ok(MmqGrid {
            order,
            lists_expert_tiles: source.has(LISTS_TILES),
            counts_work: source.has(COUNTS_WORK),
            has_gcn_rules: source.has(GCN_RULES) && is_gcn(tree, target)?,
        })
    }
}

fn is_gcn(tree: &Tree, target: &Target) -> Result<bool> {
    Ok(tree.program()?.run("return GGML_CUDA_CC_IS_GCN(cc);", &[("cc", target.arch.cc())])?.int()? != 0)
}

/// With more experts than the range before and up to `max_experts`, MMQ runs up to `max_n` tokens.
#[derive(Clone, Copy, Debug)]
pub struct MmqRange {
    pub max_experts: u32,
    pub max_n: u32,
}

pub(super) struct Reader<'a> {
    program: Program,
    target: &'a Target,
}

impl<'a> Reader<'a> {
    pub(super) fn new(tree: &Tree, target: &'a Target) -> Result<Reader<'a>> {
        let text = tree.cuda_file("mmq.cu")?;
        let tests = &text[FIRST_GPU_TEST.find(text)?.start..Anchor::end_of("mmq.cu", PREDICATE).find(text)?.start];
        let predicate = format!("bool {PREDICATE}(type, cc, ne11, n_experts) {{ {tests} }}");
        let program = Program::new(&[&predicate, tree.cuda_file("common.cuh")?, tree.cuda_file("mmq.cuh")?]);
        Ok(Reader { program, target })
    }

    pub(super) fn k_step(&self, ty: QuantType) -> Result<u32> {
        self.target.types.get(&ty).map_or(Ok(0), |rows| self.program.number(&rows.layout.k_vram))
    }

    pub(super) fn ranges(&self, ty: QuantType) -> Result<Vec<MmqRange>> {
        if !self.target.types.contains_key(&ty) {
            return Ok(Vec::new());
        }
        let range = |experts: u32| {
            let max_experts = if experts == MOST_EXPERTS { u32::MAX } else { experts };
            Ok(MmqRange { max_experts, max_n: self.max_n(ty, experts)? })
        };
        let each: Vec<MmqRange> = (0..=MOST_EXPERTS).map(range).collect::<Result<_>>()?;
        Ok(last_of_each_run(&each, |a, b| a.max_n == b.max_n))
    }

    /// Upstream takes MMQ up to some n, which this finds by halving.
    fn max_n(&self, ty: QuantType, experts: u32) -> Result<u32> {
        let takes_mmq = |n: u32| -> Result<bool> {
            let [cc, n, experts] = [self.target.arch.cc(), n.into(), experts.into()].map(Value::Int);
            Ok(self.program.call(PREDICATE, &[Value::Name(ty.enumerator()), cc, n, experts])?.int()? != 0)
        };
        if takes_mmq(MOST_TOKENS)? {
            return Ok(u32::MAX);
        }
        let (mut taken, mut declined) = (0, MOST_TOKENS);
        while declined - taken > 1 {
            let middle = taken.midpoint(declined);
            if takes_mmq(middle)? {
                taken = middle;
            } else {
                declined = middle;
            }
        }
        Ok(taken)
    }
}
