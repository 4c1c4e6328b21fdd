//! `moe.patch`

use anyhow::Result;
use itertools::Itertools;

use super::WIDTH;
use crate::domain::{Row, RowTable, Value};
use crate::levers::cpp::{self, Names};
use crate::levers::own_table::{self, Places};
use crate::levers::site::{self, Site};
use crate::levers::standing::{Mark, Standing};
use crate::levers::{Patcher, knob, reach};
use crate::upstream::Anchor;
use crate::upstream::dialect::{self, Dialect, FIRST_MOE_WIDTH, HOST, MOE_PADDING, OUR_MOE_WIDTH, PICKS_J, Selector};
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;

const GET_CONFIG: &str = "ggml_cuda_mmq_get_config";
const PLACES: Places = Places {
    header: Anchor::in_file("mmq.cu", "#include \"common.cuh\""),
    table: Anchor::in_file("mmq.cuh", "#undef CASE"),
    host_lookup: Anchor::in_function("mmq.cuh", GET_CONFIG, "if (GGML_CUDA_CC_IS_AMD(cc)) {"),
    device_lookup: Anchor::in_second_function("mmq.cuh", GET_CONFIG, "#ifdef GGML_USE_HIP"),
};
const RULE_PLACE: Anchor = Anchor::end_of("mmq.cu", "ggml_cuda_mul_mat_q_switch_type");
const LAUNCH: Anchor = Anchor::in_function("mmq.cu", HOST, "ggml_cuda_mul_mat_q_switch_type(…);").nth(2, 2);

/// What follows this block in the launcher is for stream-k, and instantiates up to two more kernels for each row.
/// ggml 0.19 has no such block.
const LAUNCH_OF_TILES: Anchor = Anchor::in_function("mmq.cuh", dialect::LAUNCH, "if (…!config.stream_k) {");
const END_OF_LAUNCHER: Anchor = Anchor::end_of("mmq.cuh", dialect::LAUNCH);
const WITHOUT_STREAM_K: &str = "\
#ifdef GGML_CUDA_MMQ_MOE
    GGML_UNUSED_VARS(ctx, nsm); // No row for MUL_MAT_ID has stream-k, so none needs the kernels below.
#else";

/// Where the host picks J, the rule is looked up before this line.
const BEFORE_J: Anchor = Anchor::in_function("mmq.cu", HOST, "int J_best = 0;");
/// Elsewhere it is looked up before the activations are padded.
const BEFORE_PADDING: Anchor =
    Anchor::in_function("mmq.cu", HOST, "const size_t nbytes_src1_q8_1 = ne12*n_expert_used");
const CONDITIONAL_WIDTH: Anchor = Anchor::in_function("mmq.cu", HOST, "if (…) { ncols_opt = …; }");

/// ggml 0.19 passes no width at all, so the patch adds one in these places.
const LAST_ARGUMENT: Anchor = Anchor::in_file("mmq.cuh", "int64_t ncols_max;");
const WIDTH_IN_SWITCH: Anchor = Anchor::in_function("mmq.cuh", "mul_mat_q_switch_J", "args.ncols_max");
const DENSE_ARGUMENTS: Anchor = Anchor::in_function("mmq.cu", HOST, "ne1};");
const MOE_ARGUMENTS: Anchor = Anchor::in_function("mmq.cu", HOST, "ne12};");
const LAST_STRIDE: Anchor = Anchor::in_function("mmq.cu", HOST, "const int64_t s13 = ne12*s12;").nth(2, 2);

const NAMES: Names = Names {
    ty: "src0->type",
    m: "src0->ne[1]",
    k: "src0->ne[0]",
    n: "n_tokens",
    experts: "n_experts",
    used: "ids->ne[0]",
    ..Names::TYPE_ALONE
};
pub const SITE: Site = Site {
    file: "mmq.cu",
    function: "ggml_cuda_mmq_get_moe_ncols",
    sees: knob::mmq_types,
    kind: &[],
    names: NAMES,
    statement: |Value(percent, _)| {
        if percent == 0 { "return n_tokens;".into() } else { format!("return of_mean({percent});") }
    },
};
const WIDTH_FIELD: &str = "int64_t ncols_opt; // the width that J is chosen for";
const TAKE_WIDTH: &str = "ncols_opt = ncols_moe > 0 ? ncols_moe : ncols_opt;";
const HAS_ROW: &str = "config_moe.type != GGML_TYPE_COUNT";

pub const MARK: Mark = Mark { files: &["mmq.cu", "mmq.cuh"], words: &["ncols_moe", "config_moe", "GGML_CUDA_MMQ_MOE"] };
const TRACES: [Trace; 6] = [
    Trace::Definition("static int64_t ggml_cuda_mmq_get_moe_ncols("),
    Trace::Statement("const int64_t ncols_moe ="),
    Trace::Statement("const ggml_cuda_mmq_config config_moe ="),
    OUR_MOE_WIDTH,
    Trace::Statement("if (config_moe.type"),
    Trace::Piece("(ncols_moe > 0 ? 128 : ggml_cuda_mmq_get_J_max(…))", "ggml_cuda_mmq_get_J_max($1)"),
];
/// Of [`WIDTH_FIELD`], in the header and in the source.
const TRACES_OF_FIELD: [Trace; 2] =
    [Trace::Statement("int64_t ncols_opt;"), Trace::Piece("args.ncols_opt", "args.ncols_max")];
const TRACES_OF_ARGUMENTS: [Trace; 3] = [
    Trace::Piece("ne1, ne1};", "ne1};"),
    Trace::Piece("ne12, ncols_opt};", "ne12};"),
    Trace::Statement("int64_t ncols_opt = ne12;"),
];
const OUR_END_OF_LAUNCH: Anchor =
    Anchor::in_file("mmq.cuh", "#ifdef GGML_CUDA_MMQ_MOE GGML_UNUSED_VARS(ctx, nsm); #else");
/// The earlier form has its cases in every build.
const EARLIER_FORM: Anchor = Anchor::in_file("mmq.cu", "ggml_cuda_mmq_get_moe_ncols(…ids, const int cc)");

pub fn width_anchors(dialect: Dialect) -> Vec<Anchor<'static>> {
    match dialect.selector {
        Selector::Host => vec![RULE_PLACE, BEFORE_J, PICKS_J],
        Selector::Width => vec![RULE_PLACE, BEFORE_PADDING, MOE_PADDING, FIRST_MOE_WIDTH],
        Selector::Tokens => vec![
            RULE_PLACE,
            BEFORE_PADDING,
            MOE_PADDING,
            LAST_ARGUMENT,
            WIDTH_IN_SWITCH,
            DENSE_ARGUMENTS,
            MOE_ARGUMENTS,
            LAST_STRIDE,
        ],
    }
}

pub fn row_anchors() -> Vec<Anchor<'static>> {
    PLACES.anchors().into_iter().chain([LAUNCH]).collect()
}

pub fn edit(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    let dialect = generations[0].target.dialect;
    let has_rows = generations.iter().any(|patcher| !patcher.rows(RowTable::Moe).is_empty());
    let of_generation =
        |patcher: &Patcher| Some(cpp::where_compiled_code_is_known(patcher.target.arch, &WIDTH.cases(patcher)?));
    let cases = generations.iter().filter_map(of_generation).join("\n");
    source.insert_after(RULE_PLACE, &cpp::function(include_str!("width.cu.in"), &cases))?;

    let width = "ggml_cuda_mmq_get_moe_ncols(src0, ids, cc)";
    let has_ids = if dialect.selector == Selector::Host { "ids && " } else { "" };
    let tests = format!("{has_ids}{}", reach::is_usual_launch(generations));
    let mut lookup = match tests.strip_suffix(" && ") {
        Some(test) => format!("const int64_t ncols_moe = {test} ? {width} : 0;\n"),
        None => format!("const int64_t ncols_moe = {width};\n"),
    };
    if has_rows {
        lookup += "const ggml_cuda_mmq_config config_moe = ggml_cuda_mmq_get_moe_config(src0->type, fallback, cc, ncols_moe);\n";
        let launch =
            format!("if ({HAS_ROW}) {{\n    ggml_cuda_mul_mat_q_moe(ctx, args, config_moe, stream);\n    return;\n}}");
        source.insert_before(LAUNCH, &launch)?;
        own_table::add(generations, RowTable::Moe, "MUL_MAT_ID", &PLACES, source)?;
        leave_out_unused_kernels(generations, source)?;
    }
    if dialect.selector == Selector::Host {
        source.insert_before(BEFORE_J, &lookup)?;
        source.insert_before(PICKS_J, TAKE_WIDTH)?;
        if has_rows {
            let take_row = format!(
                "if ({HAS_ROW}) {{\n    J_best        = config_moe.J;\n    nthreads_best = config_moe.nthreads;\n}}"
            );
            source.insert_after(PICKS_J, &take_row)?;
        }
        return Ok(());
    }
    source.insert_before(BEFORE_PADDING, lookup.trim_end())?;
    pass_width_to_the_switch(dialect, source)
}

fn leave_out_unused_kernels(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    let rows = generations.iter().flat_map(|patcher| patcher.rows(RowTable::Moe)).map(|(_, row)| row);
    if !has_only_tiles(rows) || !source.has(LAUNCH_OF_TILES) {
        return Ok(());
    }
    source.insert_after_statement(LAUNCH_OF_TILES, WITHOUT_STREAM_K)?;
    source.insert_before(END_OF_LAUNCHER, "#endif // !defined(GGML_CUDA_MMQ_MOE)")
}

/// Whether there are rows, and none has stream-k.
fn has_only_tiles(rows: impl Iterator<Item = Row>) -> bool {
    rows.map(|row| row.setting.splits_k()).all_equal_value() == Ok(false)
}

/// For trees that pick J in `mul_mat_q_switch_J`. The last expert's tile can read a whole tile past the activations.
fn pass_width_to_the_switch(dialect: Dialect, source: &mut Edited) -> Result<()> {
    source.replace(MOE_PADDING, &format!("(ncols_moe > 0 ? 128 : {})", source.quote(MOE_PADDING)?))?;
    if dialect.selector == Selector::Tokens {
        source.insert_after(LAST_ARGUMENT, WIDTH_FIELD)?;
        source.replace(WIDTH_IN_SWITCH, "args.ncols_opt")?;
        source.replace(DENSE_ARGUMENTS, "ne1, ne1};")?;
        source.replace(MOE_ARGUMENTS, "ne12, ncols_opt};")?;
        source.insert_after(LAST_STRIDE, "int64_t ncols_opt = ne12;")?;
    }
    let last_setter = if source.has(CONDITIONAL_WIDTH) { CONDITIONAL_WIDTH } else { FIRST_MOE_WIDTH };
    source.insert_after(last_setter, TAKE_WIDTH)
}

pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing { is_of_earlier_form: source.has(EARLIER_FORM), ..Standing::default() };
    site::take_all_rules(&[WIDTH.at_own_site()], source, &mut standing)?;
    let leaves_out_kernels = source.has(OUR_END_OF_LAUNCH);
    if leaves_out_kernels {
        let line_above_the_end = source.find(END_OF_LAUNCHER)?.start - 1;
        source.remove_lines("mmq.cuh", line_above_the_end..line_above_the_end)?;
        source.remove(OUR_END_OF_LAUNCH)?;
    }
    own_table::take_out(RowTable::Moe, source, &mut standing)?;
    standing.is_of_earlier_form |= !leaves_out_kernels && has_only_tiles(standing.rows.iter().map(|one| one.row));
    source.take_out("mmq.cu", &TRACES)?;
    if source.text("mmq.cuh")?.contains(WIDTH_FIELD) {
        source.take_out("mmq.cuh", &TRACES_OF_FIELD)?;
        source.take_out("mmq.cu", &TRACES_OF_ARGUMENTS)?;
    }
    Ok(standing)
}
