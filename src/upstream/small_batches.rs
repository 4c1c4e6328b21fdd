//! Which kernel a tree gives the batches below MMQ's: MMVQ, and from ggml 1.0 on `mmq-few`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use super::cpp::{self, Program, Value};
use super::edit::Edited;
use super::{Anchor, Arch, Limits, Tree, Vendor};
use crate::domain::{Family, Kernel, MAX_SMALL_N, Point, QuantType};
use crate::patterns::regex;

/// `mmq-few` takes its tokens in groups of eight, and has kernels for up to three of them.
const FEW_GROUP: u32 = 8;
pub const FEW_MAX_N: u32 = 3 * FEW_GROUP;
/// It reads the rows of the weights in units of this many.
pub(super) const FEW_UNIT: u32 = 256;
/// Longer than any row that it declines as too short.
const LONG_ROW: u32 = 64 * FEW_UNIT;

/// The templates that the switch on the type calls, in `mmvq.cu` and `mmq-few.cu`.
pub const MMVQ_BY_TYPE: &str = "mul_mat_vec_q_switch_ncols_dst";
pub const FEW_BY_TYPE: &str = "launch_mul_mat_q_few_switch_ncg";
/// The copy of `mmvq.cu` in which the lever `mmvq` lists every block, within the folder of GPU kernels.
pub const MMVQ_BLOCKS_SOURCE: &str = "mmq-tune/mmvq-blocks.cu";

/// The GPUs on which MMVQ does not fuse.
const NO_FUSION: Anchor =
    Anchor::in_function("ggml-cuda.cu", "ggml_cuda_should_fuse_mul_mat_vec_q", "if (cc <…) { return false; }");

/// The test by which MMVQ fuses for several tokens of experts too. ggml 0.19 fuses for one token alone.
const FUSES_EXPERTS: Anchor =
    Anchor::in_function("ggml-cuda.cu", "ggml_cuda_should_fuse_mul_mat_vec_q", "get_mmvq_mmid_max_batch(");

/// What the predicates call, and our evaluator cannot run. They are asked only about types for which these are right.
const KNOWN_ANSWERS: &str = "
    bool ggml_is_quantized(ggml_type type) { return true; }
    int mmq_few_unit_size(ggml_type type) { return 1; }";

/// One value for dense matrices, and one for experts.
#[derive(Clone, Copy, Debug)]
pub struct ByFamily<T> {
    pub dense: T,
    pub moe: T,
}

impl<T> ByFamily<T> {
    pub fn of(self, family: Family) -> T {
        if family == Family::Dense { self.dense } else { self.moe }
    }
}

/// One type's thresholds on one GPU.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub mmvq_max_n: ByFamily<u32>,
    pub few: Option<Few>,
}

/// Where `mmq-few` runs.
#[derive(Clone, Copy, Debug)]
pub struct Few {
    pub min_n: ByFamily<u32>,
    /// For a dense matrix.
    pub min_k: u32,
    /// What k must be a multiple of, for one, two and three groups of tokens. Experts always have one.
    pub k_steps: [u32; 3],
    pub tall: Option<TallTiles>,
}

/// With two groups of tokens, a matrix of at least `min_m` rows gets tiles of twice the height.
#[derive(Clone, Copy, Debug)]
pub struct TallTiles {
    pub min_m: u32,
    pub k_step: u32,
}

impl Few {
    /// Whether it has a kernel for `point`, whatever its threshold of n.
    pub fn can_run(&self, point: &Point) -> bool {
        let (shape, is_dense) = (point.shape, point.family() == Family::Dense);
        let groups = if is_dense { point.n.div_ceil(FEW_GROUP) } else { 1 };
        let tall = self.tall.filter(|tall| groups == 2 && shape.m >= tall.min_m);
        point.n <= FEW_MAX_N
            && (!is_dense || shape.k >= self.min_k)
            && shape.k.is_multiple_of(tall.map_or(self.k_steps[groups as usize - 1], |tall| tall.k_step))
    }
}

impl Thresholds {
    pub fn few_can_run(&self, point: &Point) -> bool {
        self.few.is_some_and(|few| few.can_run(point))
    }

    /// The kernel that upstream picks for a lone matmul. Where that is MMQ, some GPUs take BLAS for a large batch.
    pub fn kernel(&self, point: &Point) -> Kernel {
        let few_takes = self.few.is_some_and(|few| point.n >= few.min_n.of(point.family()) && few.can_run(point));
        if few_takes { Kernel::MmqFew } else { self.kernel_without_few(point) }
    }

    pub fn kernel_without_few(&self, point: &Point) -> Kernel {
        if point.n <= self.mmvq_max_n.of(point.family()) { Kernel::Mmvq } else { Kernel::Mmq }
    }
}

/// The enumerators that `template` is instantiated with in `code`.
pub fn instantiated<'a>(code: &'a str, template: &str) -> Vec<&'a str> {
    let pattern = regex(&format!(r"{template}<(GGML_TYPE_\w+)>"));
    pattern.captures_iter(code).map(|found| found.extract::<1>().1[0]).unique().collect()
}

fn types_of(tree: &Tree, file: &str, template: &str) -> Vec<QuantType> {
    let enumerators = instantiated(tree.cuda_file(file).unwrap_or_default(), template);
    tree.types.iter().map(|info| info.ty).filter(|ty| enumerators.contains(&ty.enumerator().as_str())).collect()
}

/// What a tree does with small batches on one GPU.
#[derive(Clone, Debug, Default)]
pub struct SmallBatches {
    /// Those that MMVQ runs.
    pub types: Vec<QuantType>,
    pub thresholds: BTreeMap<QuantType, Thresholds>,
    /// MMVQ does a gate or a sum in the launch of their matmul.
    pub mmvq_fuses: bool,
    /// It does so for several tokens of experts too.
    pub mmvq_fuses_experts: bool,
    /// Why the tree's code could not be run. That costs only the levers that need it.
    fault: Option<String>,
}

impl SmallBatches {
    /// Runs the tree's own predicates.
    pub(super) fn read(tree: &Tree, arch: Arch, limits: Limits) -> SmallBatches {
        let mut read = SmallBatches { types: types_of(tree, "mmvq.cu", MMVQ_BY_TYPE), ..SmallBatches::default() };
        read.fault = read.fill(tree, arch, limits).err().map(|error| format!("{error:#}"));
        read
    }

    pub fn check(&self) -> Result<()> {
        self.fault.as_ref().map_or(Ok(()), |fault| Err(anyhow!("{fault}")))
    }

    fn fill(&mut self, tree: &Tree, arch: Arch, limits: Limits) -> Result<()> {
        ensure!(!self.types.is_empty(), "mmvq.cu no longer has `{MMVQ_BY_TYPE}`");
        let files = ["common.cuh", "vecdotq.cuh", "mmvq.cuh", "mmvq.cu", "mmq-few.cu"].map(|name| tree.cuda_file(name));
        let texts = [tree.file("src/ggml-common.h")].into_iter().chain(files).flatten();
        let program = Program::new(&[KNOWN_ANSWERS].into_iter().chain(texts).collect_vec());

        let has_few = arch.vendor() == Vendor::Nvidia;
        let few_types = if has_few { types_of(tree, "mmq-few.cu", FEW_BY_TYPE) } else { Vec::new() };
        for &ty in &self.types {
            let reader = Reader { program: &program, ty, cc: arch.cc(), sms: limits.sms };
            let mmvq_max_n = reader.mmvq_max_n().context("cannot understand MMVQ's thresholds in mmvq.cu")?;
            let few = if few_types.contains(&ty) { reader.few() } else { Ok(None) };
            let few = few.context("cannot understand the thresholds in mmq-few.cu")?;
            self.thresholds.insert(ty, Thresholds { mmvq_max_n, few });
        }

        let fuses = cpp::blank_comments(&Edited::new(tree).quote(NO_FUSION)?) + "return true;";
        let fuses = program.run(&fuses, &[("cc", arch.cc())]).context("cannot understand where MMVQ fuses")?;
        self.mmvq_fuses = fuses.int()? != 0;
        self.mmvq_fuses_experts = self.mmvq_fuses && Edited::new(tree).has(FUSES_EXPERTS);
        Ok(())
    }
}

struct Reader<'a> {
    program: &'a Program,
    ty: QuantType,
    cc: i64,
    sms: u32,
}

impl Reader<'_> {
    /// Calls a function whose first parameter is the type.
    fn call(&self, function: &str, others: &[i64]) -> Result<u32> {
        let arguments = [Value::Name(self.ty.enumerator())].into_iter().chain(others.iter().copied().map(Value::Int));
        Ok(self.program.call(function, &arguments.collect_vec())?.int()?.try_into()?)
    }

    fn mmvq_max_n(&self) -> Result<ByFamily<u32>> {
        let mut dense = 0;
        while dense < MAX_SMALL_N && self.call("ggml_cuda_should_use_mmvq", &[self.cc, (dense + 1).into()])? != 0 {
            dense += 1;
        }
        Ok(ByFamily { dense, moe: self.call("get_mmvq_mmid_max_batch", &[self.cc])?.min(MAX_SMALL_N) })
    }

    /// 0 where it does not run.
    fn few_min_n(&self, k: u32, family: Family) -> Result<u32> {
        self.call("ggml_cuda_mmq_few_min_ncols", &[self.cc, k.into(), (family == Family::Moe).into()])
    }

    fn few(&self) -> Result<Option<Few>> {
        let min_n =
            ByFamily { dense: self.few_min_n(LONG_ROW, Family::Dense)?, moe: self.few_min_n(LONG_ROW, Family::Moe)? };
        if min_n.dense == 0 || min_n.moe == 0 {
            return Ok(None);
        }
        let mut min_k = FEW_UNIT;
        while self.few_min_n(min_k, Family::Dense)? == 0 {
            min_k += FEW_UNIT;
        }
        let k_step = |groups: i64, height: i64| {
            self.call("mmq_few_nunits_stage", &[groups, height]).map(|units| units.max(1) * FEW_UNIT)
        };
        let tall = TallTiles { min_m: 32 * self.sms, k_step: k_step(2, 2)? };
        Ok(Some(Few {
            min_n,
            min_k,
            k_steps: [k_step(1, 1)?, k_step(2, 1)?, k_step(3, 1)?],
            tall: (self.call("mmq_few_tall_supported", &[])? != 0).then_some(tall),
        }))
    }
}
