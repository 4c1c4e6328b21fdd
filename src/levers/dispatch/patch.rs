//! `dispatch.patch` and `few.patch`: cases in the predicates by which upstream picks a kernel.

use anyhow::Result;

use crate::domain::{Choice, Comparison, Quantity, Rule, Value};
use crate::levers::Patcher;
use crate::levers::cpp::{Names, Site};
use crate::upstream::dialect::Padding;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, HAS_BF16, Target};

const MMQ_CASES: Anchor = Anchor::in_function("mmq.cu", "ggml_cuda_should_use_mmq", "if (turing_mma_available(cc)) {");
const MMVQ_CASES: Anchor =
    Anchor::in_function("mmvq.cu", "ggml_cuda_should_use_mmvq", "if (!ggml_is_quantized(type)) { return false; }");
const MOE_MMVQ_CASES: Anchor = Anchor::in_file("mmvq.cu", "int get_mmvq_mmid_max_batch(ggml_type type, int cc) {");
const FEW_START_CASES: Anchor = Anchor::in_function(
    "mmq-few.cu",
    "ggml_cuda_mmq_few_min_ncols",
    "if (mmq_few_unit_size(type) == 0 …) { return 0; }",
);
const FEW_END_CASES: Anchor =
    Anchor::in_function("mmq-few.cu", "ggml_cuda_should_use_mmq_few", "if (min_ncols == 0 ||");
const MMVF_CASES: Anchor = Anchor::in_function("mmvf.cu", "ggml_cuda_should_use_mmvf", "switch (type) {");
const MMF_CASES: Anchor = Anchor::in_function("mmf.cu", "ggml_cuda_should_use_mmf", "if (mul_mat_id) {");
const PADDING: Anchor = Anchor::in_function("mmq.cuh", "ggml_cuda_mmq_get_J_max", "int ret =");

/// `ggml_cuda_should_use_mmq` sees neither shape nor precision. For a rule that needs them, it is passed the operation.
const MMQ_DECLARATION: Anchor = Anchor::in_file("mmq.cuh", "bool ggml_cuda_should_use_mmq(…int64_t n_experts");
const MMQ_DEFINITION: Anchor = Anchor::in_file("mmq.cu", "bool ggml_cuda_should_use_mmq(…int64_t n_experts");
const LONE_CALL: Anchor =
    Anchor::in_function("ggml-cuda.cu", "ggml_cuda_mul_mat", "ggml_cuda_should_use_mmq(src0->type, cc, ne11, 0");
const FUSED_CALL: Anchor = Anchor::in_function(
    "ggml-cuda.cu",
    "ggml_cuda_should_fuse_mul_mat_q",
    "ggml_cuda_should_use_mmq(x_up->type, cc, ncols, is_id ? x_up->ne[2] : 0",
);

const BLAS: &str = "ggml_cuda_mul_mat_cublas";
const BLAS_TYPE: Anchor = Anchor::in_function(
    "ggml-cuda.cu",
    BLAS,
    "compute_type = fast_fp16_hardware_available(…) ? GGML_TYPE_F16 : GGML_TYPE_F32;",
);
const BLAS_CC: Anchor = Anchor::in_function("ggml-cuda.cu", BLAS, "const int cc =");
/// The harness picks bf16 through this variable.
const BLAS_VARIABLE: Anchor = Anchor::in_function("ggml-cuda.cu", BLAS, "getenv(\"GGML_CUDA_CUBLAS_COMPUTE_TYPE\")");
const BF16_PREDICATE: Anchor = Anchor::end_of("common.cuh", HAS_BF16);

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
const MMVF_NAMES: Names =
    Names { m: "src0_ne[1]", k: "src0_ne[0]", n: "ne11", experts: "src0_ne[2]", ..Names::TYPE_ALONE };
const MMF_NAMES: Names = Names { n: "src1_ncols", ..MMVF_NAMES };
/// The float predicates also serve attention, whose matmuls are batched and were not measured.
const ONE_MATRIX: &str = "src0_ne[2]*src0_ne[3] == 1";

pub fn crossover_anchors(target: &Target) -> Vec<Anchor<'static>> {
    let mut anchors =
        vec![MMQ_CASES, MMVQ_CASES, MOE_MMVQ_CASES, MMVF_CASES, MMF_CASES, MMQ_DECLARATION, MMQ_DEFINITION, LONE_CALL];
    anchors.extend(target.dialect.has_fusion.then_some(FUSED_CALL));
    anchors.extend((target.dialect.padding != Padding::Tile).then_some(PADDING));
    anchors
}

pub fn few_anchors() -> Vec<Anchor<'static>> {
    vec![FEW_START_CASES, FEW_END_CASES]
}

pub fn blas_type_anchors() -> Vec<Anchor<'static>> {
    vec![BLAS_TYPE, BLAS_VARIABLE, BF16_PREDICATE]
}

pub fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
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

    /// The rules of `choice`, for operations that pass `family`. `None` if there are none.
    fn cases(&self, choice: Choice, family: &str, names: Names, statement: &dyn Fn(&Rule) -> String) -> Option<String> {
        let gpu = self.patcher.target.arch.host_test();
        let guard = if family.is_empty() { gpu } else { format!("{gpu} && {family}") };
        // MMVQ and BLAS also run types that MMQ does not.
        let only_mmq_types = matches!(choice, Choice::MmqToBlas | Choice::BlasToMmq | Choice::MoeBlasToMmq);
        self.has(choice).then(|| Site { guard, names, only_mmq_types, statement }.cases(self.patcher, choice))
    }

    fn mmq(&mut self) -> Result<()> {
        let conditions = self.patcher.rules(Choice::MmqToBlas).into_iter().flat_map(|pooled| &pooled.rule.when);
        let needs_operation = conditions.into_iter().any(|condition| condition.quantity != Quantity::N);
        let dense = if needs_operation { "n_experts == 0 && op" } else { "n_experts == 0" };
        if let Some(cases) = self.cases(Choice::MmqToBlas, dense, MMQ_NAMES, &|_| "return false;".into()) {
            let comment = "// For large batches, dequantizing the weights for BLAS is faster.";
            let lines = format!("#ifndef GGML_CUDA_FORCE_MMQ\n{comment}\n{cases}\n#endif // GGML_CUDA_FORCE_MMQ\n");
            self.source.insert_before(MMQ_CASES, &lines)?;
        }
        for (choice, family) in [(Choice::BlasToMmq, "n_experts == 0"), (Choice::MoeBlasToMmq, "n_experts > 0")] {
            if let Some(cases) = self.cases(choice, family, MMQ_NAMES, &|_| "return true;".into()) {
                self.source.insert_before(MMQ_CASES, &format!("{cases}\n"))?;
            }
        }
        if needs_operation {
            self.append(MMQ_DECLARATION, ", const ggml_tensor * op = nullptr")?;
            self.append(MMQ_DEFINITION, ", [[maybe_unused]] const ggml_tensor * op")?;
            self.append(LONE_CALL, ", dst")?;
            if self.patcher.target.dialect.has_fusion {
                self.append(FUSED_CALL, ", up")?;
            }
        }
        Ok(())
    }

    fn append(&mut self, anchor: Anchor, code: &str) -> Result<()> {
        self.source.replace(anchor, &(self.source.quote(anchor)? + code))
    }

    fn mmvq(&mut self) -> Result<()> {
        // Each goes in front of the one before it, so the rule that applies last has the first say.
        let names = Names { n: "ne11", ..Names::TYPE_ALONE };
        for (choice, answer) in [(Choice::MmqToMmvq, "return true;"), (Choice::MmvqToMmq, "return false;")] {
            if let Some(cases) = self.cases(choice, "", names, &|_| answer.into()) {
                self.source.insert_after(MMVQ_CASES, &cases)?;
            }
        }
        // This function answers with its largest n, and so has no test of n.
        let largest_n =
            |rule: &Rule| format!("return {};", rule.bound(Quantity::N, Comparison::AtLeast).unwrap_or(2) - 1);
        if let Some(cases) = self.cases(Choice::MoeMmvqToMmq, "", Names::TYPE_ALONE, &largest_n) {
            self.source.insert_inside(MOE_MMVQ_CASES, &format!("{cases}\n"))?;
        }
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
        let least_n = |rule: &Rule| format!("return {};", if let Value::FromTokens(n) = rule.value { n } else { 0 });
        if let Some(cases) = self.cases(Choice::FewStart, "!has_ids", Names::TYPE_ALONE, &least_n) {
            self.source.insert_after(FEW_START_CASES, &cases)?;
        }
        for (choice, family) in [(Choice::FewToMmq, "!ids"), (Choice::MoeFewToMmq, "ids")] {
            if let Some(cases) = self.cases(choice, family, FEW_NAMES, &|_| "return false;".into()) {
                self.source.insert_before(FEW_END_CASES, &cases)?;
            }
        }
        Ok(())
    }

    fn floats(&mut self) -> Result<()> {
        if let Some(cases) = self.cases(Choice::ToMmvf, ONE_MATRIX, MMVF_NAMES, &|_| "return true;".into()) {
            self.source.insert_before(MMVF_CASES, &format!("{cases}\n"))?;
        }
        let dense = format!("!mul_mat_id && {ONE_MATRIX}");
        if let Some(cases) = self.cases(Choice::MmfToBlas, &dense, MMF_NAMES, &|_| "return false;".into()) {
            self.source.insert_before(MMF_CASES, &format!("{cases}\n"))?;
        }
        if let Some(cases) = self.cases(Choice::MoeBlasToMmf, "mul_mat_id", MMF_NAMES, &|_| "return true;".into()) {
            self.source.insert_before(MMF_CASES, &format!("{cases}\n"))?;
        }
        Ok(())
    }

    fn blas_type(&mut self) -> Result<()> {
        let names = Names { ty: "src0->type", ..Names::TYPE_ALONE };
        let statement = |_: &Rule| {
            "compute_type = GGML_TYPE_BF16; // Accumulates in F32, so the output needs no conversion.".into()
        };
        let Some(cases) = self.cases(Choice::BlasType, "", names, &statement) else { return Ok(()) };
        let cc =
            if self.source.has(BLAS_CC) { "" } else { "const int cc = ggml_cuda_info().devices[ctx.device].cc;\n" };
        self.source.insert_after(BLAS_TYPE, &format!("{cc}{cases}"))
    }
}
