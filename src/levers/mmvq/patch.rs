//! The edits of `mmvq.patch` to `mmvq.cu`. A block from the table is one more kernel, and upstream's stay as they are.

use anyhow::Result;

use super::table;
use crate::levers::cpp;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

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
    Anchor::in_function(FILE, "mmvq_launch", "params.block_nums.x = nrows_x / config.nrows;");

pub fn anchors() -> Vec<Anchor<'static>> {
    let of_kernels = [TEMPLATE, BOUNDS, WARPS, ROWS, FIRST_LINE, MOE_TEMPLATE, MOE_FIRST_LINE];
    let calls = FUSIONS.into_iter().flat_map(|fusion| [DENSE_CALL.about(fusion), MOE_CALL.about(fusion)]);
    of_kernels.into_iter().chain([HOST_CODE, BEFORE_LAUNCHES, BLOCK, MOE_BLOCK]).chain(calls).collect()
}

pub fn edit(target: &Target, source: &mut Edited) -> Result<()> {
    let_kernels_take_a_block(target, source)?;
    launch_through_the_table(target, source)
}

fn let_kernels_take_a_block(target: &Target, source: &mut Edited) -> Result<()> {
    let template = source.quote(TEMPLATE)?.replace('>', ", int c_nwarps = 0, int c_nrows = 0>");
    source.replace(TEMPLATE, &template)?;
    source.replace(BOUNDS, &format!("(c_nwarps > 0 ? c_nwarps : {})", source.quote(BOUNDS)?))?;
    source.replace(WARPS, "c_nwarps > 0 ? c_nwarps : calc_nwarps(")?;
    source.replace(ROWS, "c_nrows > 0 ? c_nrows : calc_rows_per_block(")?;
    source.replace(MOE_TEMPLATE, &source.quote(MOE_TEMPLATE)?.replace('>', ", bool from_table = false>"))?;

    // In a build for several GPUs, the others get empty kernels.
    let gpu = target.arch.device_test();
    for (first_line, is_from_table) in [(FIRST_LINE, "c_nrows > 0"), (MOE_FIRST_LINE, "from_table")] {
        let stub = format!("#if !({gpu})\nif ({is_from_table}) {{\n    NO_DEVICE_CODE;\n    return;\n}}\n#endif\n");
        source.insert_before(first_line, &stub)?;
    }
    Ok(())
}

fn launch_through_the_table(target: &Target, source: &mut Edited) -> Result<()> {
    let (vendor_test, is_wanted) = target.arch.build_test();
    let kernels = source.text(FILE)?;
    let unusual_fusions = UNUSUAL_FUSIONS.into_iter().filter(|field| kernels.contains(&format!("fusion.{field}")));
    let fields = [
        ("FILE", &*table::file_name(target)),
        ("FUNCTION", &table::function_name(target)),
        ("VENDOR", vendor_test),
        ("WANTED", &is_wanted),
        ("GPU", &target.arch.host_test()),
        ("UNUSUAL_FUSIONS", &unusual_fusions.map(|field| format!(" && !fusion.{field}")).collect::<String>()),
    ];
    let launcher = cpp::fill(include_str!("launch.cu.in"), &fields);
    source.insert_before(HOST_CODE, launcher.strip_suffix('\n').unwrap_or_default())?;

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
