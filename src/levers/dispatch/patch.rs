//! `dispatch.patch` and `few.patch`: cases in the predicates by which upstream picks a kernel.

use anyhow::Result;
use itertools::Itertools;

use super::CROSSOVERS;
use super::predicates::{MMF, MMQ, MMVF, MMVQ, MMVQ_FOR_EXPERTS, PREDICATES};
use crate::domain::{Choice, Comparison, Quantity, Rule, Value};
use crate::levers::Patcher;
use crate::levers::cpp::{Names, ONE_WHOLE_MATRIX, Site};
use crate::levers::predicate::Predicate;
use crate::upstream::dialect::Padding;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, HAS_BF16, Target};

const MMQ_CASES: Anchor = Anchor::in_function("mmq.cu", "ggml_cuda_should_use_mmq", "if (turing_mma_available(cc)) {");
const MMVQ_CASES: Anchor =
    Anchor::in_function("mmvq.cu", "ggml_cuda_should_use_mmvq", "if (!ggml_is_quantized(type)) { return false; }");
const FEW_START: Anchor = Anchor::in_function("mmq-few.cu", "ggml_cuda_should_use_mmq_few", "const int min_ncols =");
const FEW_CASES: Anchor = Anchor::in_function("mmq-few.cu", "ggml_cuda_should_use_mmq_few", "if (min_ncols == 0 ||");
const MMVF_CASES: Anchor = Anchor::in_function("mmvf.cu", "ggml_cuda_should_use_mmvf", "switch (type) {");
const MMF_CASES: Anchor = Anchor::in_function("mmf.cu", "ggml_cuda_should_use_mmf", "if (mul_mat_id) {");
const PADDING: Anchor = Anchor::in_function("mmq.cuh", "ggml_cuda_mmq_get_J_max", "int ret =");

const BLAS: &str = "ggml_cuda_mul_mat_cublas";
/// It comes before every caller of the predicates.
const BLAS_DEFINITION: Anchor = Anchor::in_file("ggml-cuda.cu", "static void ggml_cuda_mul_mat_cublas(");
const BLAS_TYPE: Anchor = Anchor::in_function(
    "ggml-cuda.cu",
    BLAS,
    "compute_type = fast_fp16_hardware_available(…) ? GGML_TYPE_F16 : GGML_TYPE_F32;",
);
const BLAS_LAUNCH: Anchor = Anchor::in_function("ggml-cuda.cu", BLAS, "switch (compute_type) {");
const BLAS_CC: Anchor = Anchor::in_function("ggml-cuda.cu", BLAS, "const int cc =");
const BLAS_FIRST_LINE: Anchor = Anchor::in_function("ggml-cuda.cu", BLAS, "ggml_type compute_type = src0->type;");
/// The harness picks bf16 through this variable.
const BLAS_VARIABLE: Anchor = Anchor::in_function("ggml-cuda.cu", BLAS, "getenv(\"GGML_CUDA_CUBLAS_COMPUTE_TYPE\")");
const BF16_PREDICATE: Anchor = Anchor::end_of("common.cuh", HAS_BF16);

const IF_WEIGHTS: &str = "ggml_cuda_if_weights";

/// Neither the user's choice of a type for BLAS nor f16 may reach work that stock leaves to MMQ.
const TAKEN_FROM_MMQ: &str = "\
if (ggml_cuda_should_use_mmq(src0->type, cc, src1->ne[1], 0) &&
        !ggml_cuda_should_use_mmq(src0->type, cc, src1->ne[1], 0, ggml_cuda_if_weights(dst))) {
    compute_type = GGML_TYPE_BF16; // In place of MMQ, which also accumulates in 32 bits.
}
";

// Asked about one token, and with no operation, a predicate says whether its kernel can run at all.
const IF_MMQ_CAN_RUN: &str = "return ggml_cuda_should_use_mmq(type, cc, /*ne11 =*/ 1, n_experts);";
const IF_MMF_CAN_RUN: &str =
    "return ggml_cuda_should_use_mmf(type, cc, warp_size, src0_ne, src0_nb, /*src1_ncols =*/ 1, mul_mat_id);";

const MMQ_NAMES: Names = Names {
    m: "op->src[0]->ne[1]",
    k: "op->src[0]->ne[0]",
    n: "ne11",
    experts: "n_experts",
    precision: "op->op_params[0]",
    ..Names::TYPE_ALONE
};
const FEW_NAMES: Names = Names {
    ty: "src0->type",
    m: "src0->ne[1]",
    k: "src0->ne[0]",
    n: "ncols",
    experts: "src0->ne[2]",
    ..Names::TYPE_ALONE
};
const MMVF_NAMES: Names = Names { m: "src0_ne[1]", k: "src0_ne[0]", experts: "src0_ne[2]", ..MMQ_NAMES };
const MMF_NAMES: Names = Names { n: "src1_ncols", used: "op->src[2]->ne[0]", ..MMVF_NAMES };

pub fn crossover_anchors(target: &Target) -> Vec<Anchor<'static>> {
    let mut anchors = vec![MMQ_CASES, MMVQ_CASES, MMVF_CASES, MMF_CASES, BLAS_LAUNCH];
    anchors.extend(PREDICATES.iter().flat_map(|predicate| predicate.anchors(target)));
    anchors.extend((target.dialect.padding != Padding::Tile).then_some(PADDING));
    anchors.extend(BLAS_ANCHORS);
    anchors
}

pub fn few_anchors() -> Vec<Anchor<'static>> {
    vec![FEW_START, FEW_CASES]
}

/// Both levers of `dispatch.patch` have BLAS compute in bf16.
const BLAS_ANCHORS: [Anchor; 4] = [BLAS_DEFINITION, BLAS_FIRST_LINE, BLAS_VARIABLE, BF16_PREDICATE];

pub fn blas_type_anchors() -> Vec<Anchor<'static>> {
    BLAS_ANCHORS.into_iter().chain([BLAS_TYPE]).collect()
}

pub fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    source.insert_before(BLAS_DEFINITION, include_str!("if_weights.cu.in"))?;
    let mut writer = Writer { patcher, source };
    writer.mmq()?;
    writer.mmvq()?;
    writer.floats()?;
    writer.blas_type()
}

pub fn edit_few(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    Writer { patcher, source }.few()
}

struct Writer<'a, 'tree> {
    patcher: &'a Patcher<'a>,
    source: &'a mut Edited<'tree>,
}

impl Writer<'_, '_> {
    fn has(&self, choice: Choice) -> bool {
        !self.patcher.rules(choice).is_empty()
    }

    /// The rules of `choice`, for operations that pass the test `kind`. `None` if there are none.
    fn cases(&self, choice: Choice, kind: &str, names: Names, statement: &dyn Fn(&Rule) -> String) -> Option<String> {
        let guard = format!("{} && {kind}", self.patcher.target.arch.host_test());
        // MMVQ and BLAS also run types that MMQ does not.
        let only_mmq_types = matches!(choice, Choice::MmqToBlas | Choice::BlasToMmq | Choice::MoeBlasToMmq);
        self.has(choice).then(|| Site { guard, names, only_mmq_types, statement }.cases(self.patcher, choice))
    }

    /// Has the callers of `predicate` pass their operation, as far as its rules for `choices` need that.
    fn pass_operation(&mut self, predicate: &Predicate, choices: &[Choice]) -> Result<()> {
        let with_rules = CROSSOVERS.iter().filter(|one| choices.contains(&one.choice) && self.has(one.choice));
        let families = with_rules.map(|crossover| crossover.family).collect_vec();
        if families.is_empty() {
            return Ok(());
        }
        predicate.pass_operation(&families, &|op| format!("{IF_WEIGHTS}({op})"), self.patcher.target, self.source)
    }

    fn mmq(&mut self) -> Result<()> {
        const DENSE: &str = "op && n_experts == 0";
        if let Some(cases) = self.cases(Choice::MmqToBlas, DENSE, MMQ_NAMES, &|_| "return false;".into()) {
            let comment =
                "// For large batches, dequantizing the weights for BLAS is faster, as far as there is memory for it.";
            let lines = format!("#ifndef GGML_CUDA_FORCE_MMQ\n{comment}\n{cases}\n#endif // GGML_CUDA_FORCE_MMQ\n");
            self.source.insert_before(MMQ_CASES, &lines)?;
        }
        for (choice, kind) in [(Choice::BlasToMmq, DENSE), (Choice::MoeBlasToMmq, "op && n_experts > 0")] {
            if let Some(cases) = self.cases(choice, kind, MMQ_NAMES, &|_| IF_MMQ_CAN_RUN.into()) {
                self.source.insert_before(MMQ_CASES, &format!("{cases}\n"))?;
            }
        }
        self.pass_operation(&MMQ, &[Choice::MmqToBlas, Choice::BlasToMmq, Choice::MoeBlasToMmq])
    }

    fn mmvq(&mut self) -> Result<()> {
        // Each goes in front of the one before it, so the rule that applies last has the first say.
        let names = Names { n: "ne11", ..Names::TYPE_ALONE };
        for (choice, answer) in [(Choice::MmqToMmvq, "return true;"), (Choice::MmvqToMmq, "return false;")] {
            if let Some(cases) = self.cases(choice, "op", names, &|_| answer.into()) {
                self.source.insert_after(MMVQ_CASES, &cases)?;
            }
        }
        self.pass_operation(&MMVQ, &[Choice::MmqToMmvq, Choice::MmvqToMmq])?;

        // This function answers with its largest n, and so has no test of n. MMVQ's kernel is compiled for upstream's.
        let largest_n = |rule: &Rule| {
            let largest = rule.bound(Quantity::N, Comparison::AtLeast).unwrap_or(2) - 1;
            format!("return std::min({largest}, get_mmvq_mmid_max_batch(type, cc));")
        };
        if let Some(cases) = self.cases(Choice::MoeMmvqToMmq, "op", Names::TYPE_ALONE, &largest_n) {
            self.source.insert_inside(MMVQ_FOR_EXPERTS.definition(), &format!("{cases}\n"))?;
        }
        self.pass_operation(&MMVQ_FOR_EXPERTS, &[Choice::MoeMmvqToMmq])?;

        // Padding by the largest J up to n is nothing below n = 8, where upstream does not expect MMQ.
        let target = self.patcher.target;
        if (self.has(Choice::MmvqToMmq) || self.has(Choice::MoeMmvqToMmq)) && target.dialect.padding != Padding::Tile {
            let gpu = target.arch.host_test();
            let padding =
                format!("if (ne11 <= 8 && {gpu}) {{\n    return 128; // MMQ also runs below the smallest J.\n}}");
            self.source.insert_before(PADDING, &padding)?;
        }
        Ok(())
    }

    fn few(&mut self) -> Result<()> {
        let dense = format!("!ids && {ONE_WHOLE_MATRIX}");
        // At 0, upstream has found that the kernel cannot run.
        let can_run = format!("{dense} && min_ncols > 0");
        let least_n =
            |rule: &Rule| format!("min_ncols = {};", if let Value::FromTokens(n) = rule.value { n } else { 0 });
        if let Some(cases) = self.cases(Choice::FewStart, &can_run, FEW_NAMES, &least_n) {
            self.source.replace(FEW_START, "int min_ncols =")?;
            self.source.insert_before(FEW_CASES, &cases)?;
        }
        for (choice, kind) in [(Choice::FewToMmq, &*dense), (Choice::MoeFewToMmq, "ids")] {
            if let Some(cases) = self.cases(choice, kind, FEW_NAMES, &|_| "return false;".into()) {
                self.source.insert_before(FEW_CASES, &cases)?;
            }
        }
        Ok(())
    }

    fn floats(&mut self) -> Result<()> {
        if let Some(cases) = self.cases(Choice::ToMmvf, "op", MMVF_NAMES, &|_| "return true;".into()) {
            self.source.insert_before(MMVF_CASES, &format!("{cases}\n"))?;
        }
        self.pass_operation(&MMVF, &[Choice::ToMmvf])?;
        let of_mmf = [
            (Choice::MmfToBlas, "op && !mul_mat_id", "return false;"),
            (Choice::MoeBlasToMmf, "op && mul_mat_id", IF_MMF_CAN_RUN),
        ];
        for (choice, kind, answer) in of_mmf {
            if let Some(cases) = self.cases(choice, kind, MMF_NAMES, &|_| answer.into()) {
                self.source.insert_before(MMF_CASES, &format!("{cases}\n"))?;
            }
        }
        self.pass_operation(&MMF, &[Choice::MmfToBlas, Choice::MoeBlasToMmf])
    }

    fn blas_type(&mut self) -> Result<()> {
        if (self.has(Choice::MmqToBlas) || self.has(Choice::BlasType)) && !self.source.has(BLAS_CC) {
            self.source.insert_before(BLAS_FIRST_LINE, "const int cc = ggml_cuda_info().devices[ctx.device].cc;")?;
        }
        if self.has(Choice::MmqToBlas) {
            self.source.insert_before(BLAS_LAUNCH, TAKEN_FROM_MMQ)?;
        }
        let names = Names { ty: "src0->type", ..Names::TYPE_ALONE };
        let statement = |_: &Rule| "compute_type = GGML_TYPE_BF16; // Accumulates in F32.".into();
        let cases = self.cases(Choice::BlasType, &format!("{IF_WEIGHTS}(dst)"), names, &statement);
        cases.map_or(Ok(()), |cases| self.source.insert_after(BLAS_TYPE, &cases))
    }
}
