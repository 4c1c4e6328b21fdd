//! `fused.patch`

use anyhow::Result;
use itertools::Itertools;

use super::{OF_DENSE, OF_EXPERTS};
use crate::domain::{Family, RowTable, Value};
use crate::levers::Patcher;
use crate::levers::cpp::{self, Names};
use crate::levers::own_table::{self, Places};
use crate::levers::predicate::{Call, Predicate};
use crate::levers::site::{self, Site};
use crate::levers::standing::{Mark, Standing};
use crate::upstream::callers::{FUSION_IS_EFFICIENT, SHOULD_FUSE_MMQ};
use crate::upstream::dialect::HOST;
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

const GET_CONFIG: &str = "ggml_cuda_mmq_get_config";
const IS_EFFICIENT: &str = FUSION_IS_EFFICIENT.function;
/// Its one call serves both families.
const FUSES: Predicate = Predicate {
    callers: FUSION_IS_EFFICIENT,
    header: "mmq.cuh",
    source: "mmq.cu",
    measured: &[Call { pattern: "@(…device)", ..Call::new(SHOULD_FUSE_MMQ, Family::Dense) }],
};
const PLACES: Places = Places {
    header: Anchor::in_file("mmq.cu", "#include \"mmid.cuh\""),
    table: Anchor::in_file("mmq.cuh", "#include \"mmq-config-rdna2.cuh\""),
    host_lookup: Anchor::in_function("mmq.cuh", GET_CONFIG, "if (blackwell_mma_available(cc)) {"),
    device_lookup: Anchor::in_second_function("mmq.cuh", GET_CONFIG, "#ifdef BLACKWELL_MMA_AVAILABLE"),
};
const FUSED_KERNEL: Anchor = Anchor::in_file("mmq.cuh", "bool has_fusion> static void launch_mul_mat_q(");
const RULE_PLACE: Anchor = Anchor::end_of("mmq.cu", "ggml_cuda_mmq_get_prec_src1");
const BEFORE_TEST: Anchor = Anchor::in_function("mmq.cu", IS_EFFICIENT, "const size_t smpbo = …;");
/// Our model of upstream's own test has this number too.
const STOCK_TEST: Anchor = Anchor::in_function("mmq.cu", IS_EFFICIENT, "return tiles_efficiency_percent >= 90;");
const AFTER_J: Anchor = Anchor::in_function("mmq.cu", HOST, "GGML_ASSERT(J_best > 0);");
const DENSE_ARGUMENTS: Anchor = Anchor::in_function("mmq.cu", HOST, "const mmq_args args = {…};").nth(1, 2);
const MOE_ARGUMENTS: Anchor = DENSE_ARGUMENTS.nth(2, 2);

const NAMES: Names = Names {
    ty: "src0->type",
    m: "src0->ne[1]",
    n: "ncols",
    experts: "src0->ne[2]",
    used: "ids->ne[0]",
    sms: "ggml_cuda_info().devices[device].nsm",
    ..Names::TYPE_ALONE
};
pub const DENSE: Site = Site {
    file: "mmq.cu",
    function: "ggml_cuda_mmq_get_fused_ncols",
    sees: |target| target.fused.iter().copied().collect(),
    kind: &cpp::WITHOUT_IDS,
    names: NAMES,
    statement: |_| "return ncols;".into(),
};
pub const EXPERTS: Site = Site {
    kind: &["ids"],
    statement: |Value(percent, most)| format!("return std::min<int64_t>(of_mean({percent}), {most});"),
    ..DENSE
};
const ALWAYS_FUSE: &str = "\
if (op && ggml_cuda_mmq_get_fused_ncols(op->src[0], op->src[1], op->src[2], device) > 0) {
    return true;
}";
const TAKE_ROW: &str = "\
const int64_t ncols_fused = gate && !fusion->x_scale ? ggml_cuda_mmq_get_fused_ncols(src0, src1, ids, id) : 0;
const ggml_cuda_mmq_config config_fused = ggml_cuda_mmq_get_fused_config(src0->type, fallback, cc, ncols_fused);
if (config_fused.type != GGML_TYPE_COUNT) {
    J_best        = config_fused.J;
    nthreads_best = config_fused.nthreads;
}";
const LAUNCH: &str = "if (config_fused.type != GGML_TYPE_COUNT) {
    ggml_cuda_mul_mat_q_fused(ctx, args, config_fused, stream);
    return;
}";

pub const MARK: Mark =
    Mark { files: &["mmq.cu", "mmq.cuh"], words: &["fused_ncols", "config_fused", "GGML_CUDA_MMQ_FUSED"] };
const TRACES: [Trace; 6] = [
    Trace::Definition("static int64_t ggml_cuda_mmq_get_fused_ncols("),
    Trace::Statement("if (op && ggml_cuda_mmq_get_fused_ncols("),
    Trace::Statement("if (ggml_cuda_mmq_get_fused_ncols("),
    Trace::Statement("const int64_t ncols_fused ="),
    Trace::Statement("const ggml_cuda_mmq_config config_fused ="),
    Trace::Statement("if (config_fused.type"),
];
/// The earlier form is told an operation's sizes, and not its tensors.
const EARLIER_FORM: Anchor = Anchor::in_file("mmq.cu", "ggml_cuda_mmq_get_fused_ncols(ggml_type type");
const EARLIER_NAMES: Names = Names { ty: "type", m: "nrows_x", experts: "nchannels", ..NAMES };
const EARLIER_SITES: [Site; 2] = [
    Site { kind: &["nchannels == 1"], names: EARLIER_NAMES, ..DENSE },
    Site { kind: &["nchannels > 1"], names: EARLIER_NAMES, ..EXPERTS },
];

pub fn anchors(target: &Target) -> Vec<Anchor<'static>> {
    let own = [FUSED_KERNEL, RULE_PLACE, BEFORE_TEST, STOCK_TEST, AFTER_J, DENSE_ARGUMENTS, MOE_ARGUMENTS];
    own.into_iter().chain(PLACES.anchors()).chain(FUSES.anchors(target)).collect()
}

pub fn edit(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    // Only NVIDIA's GPUs fuse.
    let target = generations[0].target;
    let cases = [&OF_DENSE, &OF_EXPERTS].iter().filter_map(|knob| knob.cases_of_all(generations)).join("\n");
    let cases = cpp::where_compiled_code_is_known(target.arch, &cases);
    source.insert_after(RULE_PLACE, &cpp::function(include_str!("width.cu.in"), &cases))?;
    source.insert_after(BEFORE_TEST, ALWAYS_FUSE)?;
    FUSES.pass_operation(&[Family::Dense], &str::to_owned, target, source)?;
    source.insert_after(AFTER_J, TAKE_ROW)?;
    source.insert_after(DENSE_ARGUMENTS, LAUNCH)?;
    source.insert_after(MOE_ARGUMENTS, LAUNCH)?;
    own_table::add(generations, RowTable::Fused, "a fused gate and up", &PLACES, source)
}

pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing { is_of_earlier_form: source.has(EARLIER_FORM), ..Standing::default() };
    let [dense, experts] = if standing.is_of_earlier_form { EARLIER_SITES } else { [DENSE, EXPERTS] };
    site::take_all_rules(&[(&OF_DENSE, dense), (&OF_EXPERTS, experts)], source, &mut standing)?;
    own_table::take_out(RowTable::Fused, source, &mut standing)?;
    source.take_out("mmq.cu", &TRACES)?;
    FUSES.take_operation_back(&str::to_owned, source)?;
    Ok(standing)
}
