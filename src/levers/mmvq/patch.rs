//! The edits of `mmvq.patch` to `mmvq.cu`. They leave every kernel that has no block in the table as it is.

use anyhow::Result;

use super::table;
use crate::upstream::edit::Edited;
use crate::upstream::{Anchor, Target};

const FILE: &str = "mmvq.cu";
const KERNEL: &str = "mul_mat_vec_q";
const MOE_KERNEL: &str = "mul_mat_vec_q_moe";
const MOE_LAUNCH: &str = "mul_mat_vec_q_moe_launch";
const TABLE_ID: &str = "get_device_table_id";

const FIRST_ID: Anchor = Anchor::in_file(FILE, "MMVQ_PARAMETERS_GENERIC = 0,");
/// Here the device's function comes first.
const DEVICE_ID: Anchor = Anchor::in_function(FILE, TABLE_ID, "return @;");
const HOST_ID: Anchor = Anchor::in_second_function(FILE, TABLE_ID, "return @;");

const WARPS: Anchor =
    Anchor::in_file(FILE, "int calc_nwarps(ggml_type type, int ncols_dst, …table_id, bool small_k…) {");
const ROWS: Anchor = Anchor::in_file(FILE, "int calc_rows_per_block(…int ncols_dst, int table_id, bool small_k…) {");
const SMALL_K: Anchor = Anchor::in_file(FILE, "const auto should_use_small_k = [&](int c_ncols_dst) {");

/// Before ggml 0.28, the rows do not depend on the type, so the patch passes it on.
const ROWS_WITHOUT_TYPE: Anchor = Anchor::in_file(FILE, "int calc_rows_per_block(int ncols_dst");
const ROWS_ON_DEVICE: Anchor = Anchor::in_function(FILE, KERNEL, "calc_rows_per_block(");
const ROWS_ON_HOST: Anchor = Anchor::in_function(FILE, "calc_launch_params", "calc_rows_per_block(");

pub const FIRST_ROW: Anchor = Anchor::in_function(FILE, KERNEL, "int row0 = rows_per_cuda_block*blockIdx.x;");
/// Once for the weights and once for a gate's.
const READ: Anchor = Anchor::in_function(FILE, KERNEL, "i*stride_row_x + kbx, kqs");
/// Once for a bias and once for the output.
const ROW_LIMIT: Anchor = Anchor::in_function(FILE, KERNEL, ") < stride_col_dst");

const MOE_ROWS: Anchor = Anchor::in_file(FILE, "template <ggml_type type, int c_rows_per_block");
pub const MOE_FIRST_LINE: Anchor = Anchor::in_function(FILE, MOE_KERNEL, "constexpr int qk = …;");
const MOE_READ: Anchor = Anchor::in_function(FILE, MOE_KERNEL, "i*stride_row_x + kbx, kqs");
pub const MOE_GRID: Anchor = Anchor::in_function(
    FILE,
    MOE_LAUNCH,
    "const int64_t nblocks_rows = (nrows_x + rows_per_block - 1) / rows_per_block;",
);

/// Where the harness learns which block upstream launches.
pub const BLOCK_SIZE: Anchor =
    Anchor::in_function(FILE, "calc_launch_params", "const dim3 block_dims(warp_size, nwarps");
pub const LAST_INCLUDE: Anchor = Anchor::in_file(FILE, "#include <cstdint>");

pub fn anchors(target: &Target) -> Vec<Anchor<'_>> {
    let mut anchors = vec![FIRST_ID, WARPS, ROWS, SMALL_K, ROWS_ON_DEVICE, ROWS_ON_HOST, FIRST_ROW, BLOCK_SIZE];
    anchors.extend([READ, ROW_LIMIT, MOE_READ].map(|anchor| anchor.nth(1, 2)));
    anchors.extend([MOE_ROWS, MOE_FIRST_LINE, MOE_GRID, LAST_INCLUDE]);
    anchors.extend([DEVICE_ID, HOST_ID].map(|anchor| anchor.about(&target.small_batches.table_id)));
    anchors
}

/// The enumerator of the measured generation's table. Where upstream has one for it alone, that one gets the blocks.
fn own_id(target: &Target) -> String {
    if target.small_batches.owns_table {
        return target.small_batches.table_id.clone();
    }
    let name = format!("MMVQ_PARAMETERS_{}", target.arch.generation().replace('-', "_").to_uppercase());
    // Upstream's table of that name may serve other generations too.
    if name == target.small_batches.table_id { name + "_ONLY" } else { name }
}

pub fn edit(target: &Target, source: &mut Edited) -> Result<()> {
    if !target.small_batches.owns_table {
        add_table_id(target, source)?;
    }
    look_up_blocks(target, source)?;
    keep_within_the_matrix(source)?;
    edit_moe_kernel(source)
}

/// The device tests the architecture that it is compiled for, and the host the one that the device will run.
fn add_table_id(target: &Target, source: &mut Edited) -> Result<()> {
    let (id, arch) = (own_id(target), target.arch);
    let [device, host] = [DEVICE_ID, HOST_ID].map(|anchor| anchor.about(&target.small_batches.table_id));
    source.insert_after(FIRST_ID, &format!("{id},"))?;
    source.insert_before(host, &format!("if ({}) {{\n    return {id};\n}}", arch.compiled_test()))?;
    source.insert_before(device, &format!("#if {}\nreturn {id};\n#else", arch.device_test()))?;
    source.insert_after(device, &format!("#endif // {}", arch.device_test()))
}

fn look_up_blocks(target: &Target, source: &mut Edited) -> Result<()> {
    if source.has(ROWS_WITHOUT_TYPE) {
        source.replace(ROWS_WITHOUT_TYPE, "int calc_rows_per_block(ggml_type type, int ncols_dst")?;
        source.replace(ROWS_ON_DEVICE, "calc_rows_per_block(type, ")?;
        source.replace(ROWS_ON_HOST, "calc_rows_per_block(type, ")?;
    }
    let (id, stock_id) = (own_id(target), &target.small_batches.table_id);
    let lookup = format!(
        "#include \"{}\"\n\n\
         static constexpr __host__ __device__ mmvq_config mmvq_get_config(ggml_type type, int table_id) {{\n    \
             return table_id == {id} ? {}(type) : mmvq_config{{}};\n}}\n",
        table::file_name(target),
        table::function_name(target)
    );
    source.insert_before(WARPS, &lookup)?;
    for (function, field) in [(WARPS, "nwarps"), (ROWS, "nrows")] {
        let mut lines = format!(
            "const mmvq_block block = mmvq_get_config(type, table_id).block(ncols_dst, small_k);\n\
             if (block.{field} > 0) {{\n    return block.{field};\n}}"
        );
        if id != *stock_id {
            lines += &format!("\nif (table_id == {id}) {{\n    table_id = {stock_id};\n}}");
        }
        source.insert_inside(function, &lines)?;
    }
    let small_k = "const mmvq_config config = mmvq_get_config(type, table_id);\n\
                   if (config.block(c_ncols_dst, false).nwarps > 0) {\n    return ncols_x <= config.max_small_k;\n}\n";
    source.insert_inside(SMALL_K, small_k)
}

/// Upstream's last block reads as many rows as any other, and for experts also writes them. A block from the table
/// may have more rows than upstream's, and so must do neither.
fn keep_within_the_matrix(source: &mut Edited) -> Result<()> {
    let limits = "\
// A block from a table may reach past the last row. It then reads that row again, and does not write it.
constexpr bool from_table = mmvq_get_config(type, table_id).block(ncols_dst, small_k).nrows > 1;
const uint32_t nrows_dst  = from_table && ids ? stride_channel_dst : stride_col_dst;
const     int  i_max      = from_table ? nrows_dst - 1 - row0 : rows_per_cuda_block;";
    source.replace_both(READ, "min(i, i_max)*stride_row_x + kbx, kqs")?;
    source.replace_both(ROW_LIMIT, ") < (from_table ? nrows_dst : stride_col_dst)")?;
    source.insert_after(FIRST_ROW, limits)
}

/// The template's number of rows becomes a default, so that no GPU's build gets another kernel.
fn edit_moe_kernel(source: &mut Edited) -> Result<()> {
    source.replace(MOE_ROWS, "template <ggml_type type, int default_rows_per_block")?;
    let rows = "\
constexpr int nrows_moe        = mmvq_get_config(type, get_device_table_id()).nrows_moe;
constexpr int c_rows_per_block = nrows_moe > 0 ? nrows_moe : default_rows_per_block;
const     int i_max            = nrows_moe > 0 ? nrows_x - 1 - c_rows_per_block*blockIdx.x : c_rows_per_block;
";
    source.insert_before(MOE_FIRST_LINE, rows)?;
    source.replace_both(MOE_READ, "min(i, i_max)*stride_row_x + kbx, kqs")?;
    let host_rows = "\
const int cc        = ggml_cuda_info().devices[ggml_cuda_get_device()].cc;
const int nrows_moe = mmvq_get_config(type, get_device_table_id(cc)).nrows_moe;
const int rpb       = nrows_moe > 0 ? nrows_moe : rows_per_block;";
    source.insert_before(MOE_GRID, host_rows)?;
    source.replace(MOE_GRID, "const int64_t nblocks_rows = (nrows_x + rpb - 1) / rpb;")
}
