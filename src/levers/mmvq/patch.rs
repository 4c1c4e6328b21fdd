//! The edits of `mmvq.patch` to `mmvq.cu`. A block from the table is one more kernel, and upstream's stay as they are.

use anyhow::{Context, Result};
use itertools::Itertools;

use super::table;
use crate::levers::cpp;
use crate::levers::standing::{Mark, Standing};
use crate::upstream::edit::{Edited, indented};
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Arch};

pub const FILE: &str = "mmvq.cu";
const KERNEL: &str = "mul_mat_vec_q";
const MOE_KERNEL: &str = "mul_mat_vec_q_moe";
const LAUNCH: &str = "mul_mat_vec_q_switch_fusion";
const MOE_LAUNCH: &str = "mul_mat_vec_q_moe_launch";

const TEMPLATE: Anchor = Anchor::in_file(FILE, "bool has_fusion, bool small_k = false, bool halve_iters = false>");
const BOUNDS: Anchor =
    Anchor::in_file(FILE, "calc_nwarps(type, ncols_dst, get_device_table_id(), small_k, halve_iters)");
const WARPS: Anchor = Anchor::in_function(FILE, KERNEL, "calc_nwarps(");
const ROWS: Anchor = Anchor::in_function(FILE, KERNEL, "calc_rows_per_block(");
const FIRST_LINE: Anchor = Anchor::in_function(FILE, KERNEL, "constexpr int qk = …;");

const MOE_TEMPLATE: Anchor = Anchor::in_file(FILE, "int c_rows_per_block, bool has_fusion = false>");
const MOE_FIRST_LINE: Anchor = Anchor::in_function(FILE, MOE_KERNEL, "constexpr int qk = …;");

/// The first code after the kernels.
const HOST_CODE: Anchor =
    Anchor::in_file(FILE, "template<ggml_type type> static std::pair<dim3, dim3> calc_launch_params(");
/// Before ggml 0.28, the rows of upstream's block do not depend on the type.
const ROWS_BY_TYPE: Anchor = Anchor::in_file(FILE, "int calc_rows_per_block(ggml_type type,");
const BEFORE_LAUNCHES: Anchor = Anchor::in_function(FILE, LAUNCH, "const bool has_fusion = …;");
/// The subject is whether the kernel fuses.
const DENSE_CALL: Anchor = Anchor::in_function(
    FILE,
    LAUNCH,
    "ggml_cuda_kernel_launch(mul_mat_vec_q<type, c_ncols_dst, @, small_k, halve_iters>, launch_params,",
);
const MOE_CALL: Anchor = Anchor::in_function(
    FILE,
    MOE_LAUNCH,
    "ggml_cuda_kernel_launch(mul_mat_vec_q_moe<type, rows_per_block, @>, launch_params,",
);
/// What a fused launch may do, on the trees that can, and no sweep measures: a scale, and a shared expert beside the others.
const UNUSUAL_FUSIONS: [&str; 2] = ["x_scale", "shared_up"];
const FUSIONS: [&str; 2] = ["true", "false"];

/// Where upstream has settled on its block, as `nwarps` and `rpb`, or for experts as `rows_per_block`.
pub const BLOCK: Anchor = Anchor::in_function(FILE, "calc_launch_params", "const dim3 block_dims(warp_size, nwarps");
pub const MOE_BLOCK: Anchor = Anchor::in_function(FILE, MOE_LAUNCH, "const dim3 block_dims(warp_size, ncols_dst)");
/// Where the patch has settled on its own.
pub const TUNED_BLOCK: Anchor =
    Anchor::in_function(FILE, "mmvq_take_block", "params.block_nums.x = nrows_x / config.nrows;");

pub const WITHIN_BOUNDS: &str = "nrows_all >= min_nrows && k >= min_k && k <= max_k";

pub const MARK: Mark = Mark { files: &[FILE], words: &["mmvq_launch", "mmvq_config", "c_nwarps >", "bool from_table"] };
const TRACES: [Trace; 17] = [
    Trace::Definition("static void mmvq_launch("),
    Trace::Definition("static void mmvq_take_block("),
    Trace::Definition("struct mmvq_config {"),
    Trace::Statement("#define CASE(ncols_dst_…{nwarps, …} …#undef CASE"),
    Trace::Statement("#define CASE(type_, ncols_dst_…{__VA_ARGS__} …#undef CASE"),
    Trace::Statement("#include \"mmvq-config-"),
    Trace::Statement("#if !(…) if (c_nrows > 0) {"),
    Trace::Statement("#if !(…) if (from_table) {"),
    Trace::Piece(", int c_nwarps = 0, int c_nrows = 0>", ">"),
    Trace::Piece(", bool from_table = false>", ">"),
    Trace::Piece("(c_nwarps > 0 ? c_nwarps : calc_nwarps(…halve_iters))", "calc_nwarps($1halve_iters)"),
    Trace::Piece("c_nwarps > 0 ? c_nwarps : calc_nwarps(", "calc_nwarps("),
    Trace::Piece("c_nrows > 0 ? c_nrows : calc_rows_per_block(", "calc_rows_per_block("),
    Trace::Piece("; const int cc = …; const int rpb = …c_ncols_dst…; const int nrows_x = …; if", ";\n    if"),
    Trace::Piece("mmvq_launch<type, c_ncols_dst, …>(", "ggml_cuda_kernel_launch("),
    Trace::Piece("mmvq_launch<type, 0, …>(", "ggml_cuda_kernel_launch("),
    Trace::Piece("launch_params, nrows_x, ncols_x,", "launch_params,"),
];
/// The earlier form has one generation's table, and reaches batched matrices and scales too.
const EARLIER_FORM: Anchor = Anchor::in_file(FILE, "const int ncols_x, const args_t &... args)");

pub fn anchors() -> Vec<Anchor<'static>> {
    let of_kernels = [TEMPLATE, BOUNDS, WARPS, ROWS, FIRST_LINE, MOE_TEMPLATE, MOE_FIRST_LINE];
    let calls = FUSIONS.into_iter().flat_map(|fusion| [DENSE_CALL.about(fusion), MOE_CALL.about(fusion)]);
    of_kernels.into_iter().chain([HOST_CODE, BEFORE_LAUNCHES, BLOCK, MOE_BLOCK]).chain(calls).collect()
}

/// `fits` is the C++ that says whether a row is for a launch.
pub fn edit(archs: &[Arch], fits: &str, source: &mut Edited) -> Result<()> {
    let_kernels_take_a_block(archs, source)?;
    add_launcher(archs, fits, source)?;
    call_launcher(source)
}

pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing { is_of_earlier_form: source.has(EARLIER_FORM), ..Standing::default() };
    for file in source.names() {
        let Some(generation) = table::generation_of(&file) else { continue };
        let arch =
            Arch::of_generation(generation).with_context(|| format!("{file} is for no generation that we know"))?;
        standing.rules.extend(table::read(arch, source.text(&file)?, source.tree)?);
        source.remove_file(&file);
    }
    source.take_out(FILE, &TRACES)?;
    Ok(standing)
}

fn let_kernels_take_a_block(archs: &[Arch], source: &mut Edited) -> Result<()> {
    let template = source.quote(TEMPLATE)?.replace('>', ", int c_nwarps = 0, int c_nrows = 0>");
    source.replace(TEMPLATE, &template)?;
    source.replace(BOUNDS, &format!("(c_nwarps > 0 ? c_nwarps : {})", source.quote(BOUNDS)?))?;
    source.replace(WARPS, "c_nwarps > 0 ? c_nwarps : calc_nwarps(")?;
    source.replace(ROWS, "c_nrows > 0 ? c_nrows : calc_rows_per_block(")?;
    source.replace(MOE_TEMPLATE, &source.quote(MOE_TEMPLATE)?.replace('>', ", bool from_table = false>"))?;

    // In a build for several GPUs, the others get empty kernels.
    let gpu = match archs {
        [only] => only.device_test(),
        several => several.iter().map(|arch| format!("({})", arch.device_test())).join(" || "),
    };
    for (first_line, is_from_table) in [(FIRST_LINE, "c_nrows > 0"), (MOE_FIRST_LINE, "from_table")] {
        let stub = format!("#if !({gpu})\nif ({is_from_table}) {{\n    NO_DEVICE_CODE;\n    return;\n}}\n#endif\n");
        source.insert_before(first_line, &stub)?;
    }
    Ok(())
}

fn add_launcher(archs: &[Arch], fits: &str, source: &mut Edited) -> Result<()> {
    let kernels = source.text(FILE)?;
    let unusual_fusions = UNUSUAL_FUSIONS.into_iter().filter(|field| kernels.contains(&format!("fusion.{field}")));
    let fields = [
        ("FITS", fits),
        ("INCLUDES", &archs.iter().map(|arch| format!("#include \"{}\"", table::file_name(*arch))).join("\n")),
        ("UNUSUAL_FUSIONS", &unusual_fusions.map(|field| format!(" && !fusion.{field}")).collect::<String>()),
    ];
    let template = cpp::fill(include_str!("launch.cu.in"), &fields);
    let launcher = cpp::function(&template, &archs.iter().copied().map(takes_block).join("\n"));
    source.insert_before(HOST_CODE, &(launcher + "\n"))
}

/// The case for one generation's table. A build for other GPUs instantiates none of its kernels.
fn takes_block(arch: Arch) -> String {
    let arguments = "type, ncols_dst, has_fusion>(kernel, params, nrows_x, ncols_x)";
    let call = format!("mmvq_take_block<{}, {arguments};", table::function_name(arch));
    let mut case = format!("if (is_usual && {}) {{\n    {call}\n}}", arch.host_test());
    if let Some(is_built) = arch.build_test() {
        case = format!("if constexpr ({is_built}) {{\n{}}}", indented(&case, "    "));
    }
    cpp::in_builds_of_vendor(arch, &case)
}

fn call_launcher(source: &mut Edited) -> Result<()> {
    let ty = if source.has(ROWS_BY_TYPE) { "type, " } else { "" };
    let rows = format!(
        "\n// The rows that the default grid covers and that dst has room for.\n\
         const int cc      = ggml_cuda_info().devices[ggml_cuda_get_device()].cc;\n\
         const int rpb     = calc_rows_per_block({ty}c_ncols_dst, get_device_table_id(cc), small_k, block_dims.y);\n\
         const int nrows_x = std::min<int>(block_nums.x*rpb, ids ? stride_channel_dst : stride_col_dst);\n"
    );
    source.insert_after(BEFORE_LAUNCHES, &rows)?;
    for fusion in FUSIONS {
        for (call, columns) in [(DENSE_CALL.about(fusion), "c_ncols_dst"), (MOE_CALL.about(fusion), "0")] {
            let launcher = format!("mmvq_launch<type, {columns}, {fusion}>");
            let through_table = source.quote(call)?.replace("ggml_cuda_kernel_launch", &launcher);
            source.replace(call, &format!("{through_table} nrows_x, ncols_x,"))?;
        }
    }
    Ok(())
}
