//! `dispatch.patch`: cases in the predicates by which upstream picks a kernel.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::predicates::{MMF, MMQ, MMVF, MMVQ, MMVQ_FOR_EXPERTS, PREDICATES};
use super::thresholds::{
    BLAS_TO_MMQ, MMF_TO_BLAS, MMQ_TO_BLAS, MMQ_TO_MMVQ, MMVQ_TO_MMQ, MOE_BLAS_TO_MMF, MOE_BLAS_TO_MMQ, MOE_MMVQ_TO_MMQ,
    TO_MMVF,
};
use crate::domain::{Family, Patch};
use crate::levers::predicate::Predicate;
use crate::levers::site::{self, Site};
use crate::levers::standing::{Mark, Standing};
use crate::levers::{KNOBS, Knob, Patcher, knob};
use crate::patterns::regex;
use crate::upstream::dialect::Padding;
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, HAS_BF16, Target, cpp};

const MMQ_CASES: Anchor = Anchor::in_function("mmq.cu", "ggml_cuda_should_use_mmq", "if (turing_mma_available(cc)) {");
const MMVQ_CASES: Anchor =
    Anchor::in_function("mmvq.cu", "ggml_cuda_should_use_mmvq", "if (!ggml_is_quantized(type)) { return false; }");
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
const IF_WEIGHTS_DEFINITION: Anchor =
    Anchor::in_file("ggml-cuda.cu", "static const ggml_tensor * ggml_cuda_if_weights(");

/// Neither the user's choice of a type for BLAS nor f16 may reach work that stock leaves to MMQ.
const TAKEN_FROM_MMQ: &str = "\
if (ggml_cuda_should_use_mmq(src0->type, cc, src1->ne[1], 0) &&
        !ggml_cuda_should_use_mmq(src0->type, cc, src1->ne[1], 0, ggml_cuda_if_weights(dst))) {
    compute_type = GGML_TYPE_BF16; // In place of MMQ, which also accumulates in 32 bits.
}
";

pub const MARK: Mark =
    Mark { files: &["ggml-cuda.cu", "mmq.cuh"], words: &[IF_WEIGHTS, "n_experts, const ggml_tensor * op"] };
const TRACES_IN_BACK_END: [Trace; 2] = [
    Trace::Definition("static const ggml_tensor * ggml_cuda_if_weights("),
    Trace::Statement("if (ggml_cuda_should_use_mmq(…) && !ggml_cuda_should_use_mmq(…ggml_cuda_if_weights(dst))) {"),
];

pub fn threshold_anchors(target: &Target) -> Vec<Anchor<'static>> {
    let mut anchors = vec![MMQ_CASES, MMVQ_CASES, MMVF_CASES, MMF_CASES, BLAS_LAUNCH];
    anchors.extend(PREDICATES.iter().flat_map(|predicate| predicate.anchors(target)));
    anchors.extend((target.dialect.padding != Padding::Tile).then_some(PADDING));
    anchors.extend(BLAS_ANCHORS);
    anchors
}

/// Both levers of `dispatch.patch` have BLAS compute in bf16.
const BLAS_ANCHORS: [Anchor; 4] = [BLAS_DEFINITION, BLAS_FIRST_LINE, BLAS_VARIABLE, BF16_PREDICATE];

pub fn blas_type_anchors() -> Vec<Anchor<'static>> {
    BLAS_ANCHORS.into_iter().chain([BLAS_TYPE]).collect()
}

fn knobs() -> impl Iterator<Item = &'static Knob> {
    KNOBS.into_iter().filter(|knob| knob.name.patch() == Patch::Dispatch)
}

fn if_weights(op: &str) -> String {
    format!("{IF_WEIGHTS}({op})")
}

pub fn edit(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    source.insert_before(BLAS_DEFINITION, include_str!("if_weights.cu.in"))?;
    let mut writer = Writer { generations, source };
    writer.mmq()?;
    writer.mmvq()?;
    writer.floats()?;
    writer.blas_type()
}

/// The earlier form passes every operation. Of its cases, only those that look at the operation are taken out. The
/// others are as good as upstream's own.
pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing { is_of_earlier_form: !source.has(IF_WEIGHTS_DEFINITION), ..Standing::default() };
    site::take_rules(&knobs().map(Knob::at_own_site).collect_vec(), source, &mut standing)?;
    source.take_out("ggml-cuda.cu", &TRACES_IN_BACK_END)?;
    source.take_out("mmq.cu", &[Trace::Statement("#ifndef GGML_CUDA_FORCE_MMQ #endif")])?;
    source.take_out("mmq.cuh", &[Trace::Statement("if (ne11 <= 8 && …) { return 128;")])?;
    let checked = if standing.is_of_earlier_form { str::to_owned } else { if_weights };
    PREDICATES.iter().try_for_each(|predicate| predicate.take_operation_back(&checked, source))?;
    for Site { file, function, .. } in knobs().map(|knob| &knob.site).filter(|site| site.kind.contains(&"op")) {
        let code = cpp::blank_comments(source.text(file)?);
        let uses_operation =
            cpp::definition(&code, function).is_some_and(|(_, body)| regex(r"\bop\b").is_match(&code[body]));
        ensure!(!uses_operation, "`{function}` in {file} has a case that mmq-tune does not write");
    }
    Ok(standing)
}

struct Writer<'a, 'tree> {
    generations: &'a [Patcher<'a>],
    source: &'a mut Edited<'tree>,
}

impl Writer<'_, '_> {
    fn has(&self, knob: &Knob) -> bool {
        self.generations.iter().any(|patcher| !patcher.rules(knob).is_empty())
    }

    /// Inserts the cases of each of `knobs` above `place`, with a blank line below.
    fn insert_before(&mut self, place: Anchor, knobs: &[&Knob]) -> Result<()> {
        let mut cases = knobs.iter().filter_map(|knob| knob.cases_of_all(self.generations));
        cases.try_for_each(|cases| self.source.insert_before(place, &format!("{cases}\n")))
    }

    /// Has the callers of `predicate` pass their operation, as far as its rules need that.
    fn pass_operation(&mut self, predicate: &Predicate) -> Result<()> {
        let with_rules = knobs().filter(|knob| knob.site.function == predicate.callers.function && self.has(knob));
        let family = |knob: &Knob| if knob.scope.contains(&knob::DENSE) { Family::Dense } else { Family::Moe };
        let families = with_rules.map(family).collect_vec();
        if families.is_empty() {
            return Ok(());
        }
        predicate.pass_operation(&families, &if_weights, self.generations[0].target, self.source)
    }

    fn mmq(&mut self) -> Result<()> {
        if let Some(cases) = MMQ_TO_BLAS.cases_of_all(self.generations) {
            let comment =
                "// For large batches, dequantizing the weights for BLAS is faster, as far as there is memory for it.";
            let lines = format!("#ifndef GGML_CUDA_FORCE_MMQ\n{comment}\n{cases}\n#endif // GGML_CUDA_FORCE_MMQ\n");
            self.source.insert_before(MMQ_CASES, &lines)?;
        }
        self.insert_before(MMQ_CASES, &[&BLAS_TO_MMQ, &MOE_BLAS_TO_MMQ])?;
        self.pass_operation(&MMQ)
    }

    fn mmvq(&mut self) -> Result<()> {
        // Each goes in front of the one before it, so the rule that applies last has the first say.
        for knob in [&MMQ_TO_MMVQ, &MMVQ_TO_MMQ] {
            if let Some(cases) = knob.cases_of_all(self.generations) {
                self.source.insert_after(MMVQ_CASES, &cases)?;
            }
        }
        self.pass_operation(&MMVQ)?;
        if let Some(cases) = MOE_MMVQ_TO_MMQ.cases_of_all(self.generations) {
            self.source.insert_inside(MMVQ_FOR_EXPERTS.definition(), &format!("{cases}\n"))?;
        }
        self.pass_operation(&MMVQ_FOR_EXPERTS)?;

        // Padding by the largest J up to n is nothing below n = 8, where upstream does not expect MMQ.
        for patcher in self.generations.iter().filter(|patcher| patcher.target.dialect.padding != Padding::Tile) {
            if [&MMVQ_TO_MMQ, &MOE_MMVQ_TO_MMQ].iter().any(|knob| !patcher.rules(knob).is_empty()) {
                let gpu = patcher.target.arch.host_test();
                let padding =
                    format!("if (ne11 <= 8 && {gpu}) {{\n    return 128; // MMQ also runs below the smallest J.\n}}");
                self.source.insert_before(PADDING, &padding)?;
            }
        }
        Ok(())
    }

    fn floats(&mut self) -> Result<()> {
        self.insert_before(MMVF_CASES, &[&TO_MMVF])?;
        self.pass_operation(&MMVF)?;
        self.insert_before(MMF_CASES, &[&MMF_TO_BLAS, &MOE_BLAS_TO_MMF])?;
        self.pass_operation(&MMF)
    }

    fn blas_type(&mut self) -> Result<()> {
        if (self.has(&MMQ_TO_BLAS) || self.has(&super::BLAS_TYPE)) && !self.source.has(BLAS_CC) {
            self.source.insert_before(BLAS_FIRST_LINE, "const int cc = ggml_cuda_info().devices[ctx.device].cc;")?;
        }
        if self.has(&MMQ_TO_BLAS) {
            self.source.insert_before(BLAS_LAUNCH, TAKEN_FROM_MMQ)?;
        }
        let cases = super::BLAS_TYPE.cases_of_all(self.generations);
        cases.map_or(Ok(()), |cases| self.source.insert_after(BLAS_TYPE, &cases))
    }
}
