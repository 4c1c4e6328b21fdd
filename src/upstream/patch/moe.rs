//! `moe.patch`: the width that MUL_MAT_ID sizes J against, and its own rows.
//!
//! MMQ's kernels are `static`, so a translation unit that sees another table gets kernels of its own.
//! Each type with MoE rows gets one such unit; on other architectures it holds no device code.

use anyhow::Result;
use itertools::Itertools;

use super::{Patcher, fill};
use crate::domain::{QuantType, Row};
use crate::upstream::Vendor;
use crate::upstream::dialect::{Dialect, HOST, J_MAX, PICKS_J, Selector};
use crate::upstream::edit::{Edited, Scope};
use crate::upstream::table::{RowEdit, Table, file_name};
use crate::upstream::tuning::MoeRule;

const LARGEST_PADDING: &str =
    "#define MMQ_MOE_J_MAX 128 // The last expert's tile can read this many columns past the end of src1.\n\n";

/// The file that instantiates a type's MoE kernels. It is not in `template-instances/`, whose
/// generator deletes the files that it did not write.
pub fn instance_name(ty: QuantType) -> String {
    format!("mmq-moe-{}.cu", ty.name().to_lowercase())
}

pub(super) fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    let rules =
        patcher.classes().filter_map(|(ty, fallback, class)| Some((ty, fallback, class.moe.as_ref()?))).collect_vec();
    if rules.is_empty() {
        return Ok(());
    }
    let arch = patcher.target.arch;
    let test = match arch.vendor() {
        Vendor::Nvidia => format!("{} && ggml_cuda_highest_compiled_arch(cc) == cc", arch.host_test()),
        Vendor::Amd => arch.host_test(),
    };
    let cases = rules.iter().map(|&(ty, fallback, rule)| {
        let (ty, not) = (ty.enumerator(), if fallback { "" } else { "!" });
        let launch = if rule.rows.is_some() { format!("mul_mat_q_moe<{ty}, {fallback}>") } else { "nullptr".into() };
        let (low, high) = (rule.experts.start(), rule.experts.end());
        format!(
            "        if (type == {ty} && {not}fallback && n_experts >= {low} && n_experts <= {high} && n_tokens <= {} && k >= {}) {{\n            \
             return {{true, {}, {launch}}};\n        }}",
            rule.max_n, rule.min_k,
            rule.width.percent()
        )
    });
    let dialect = patcher.target.dialect;
    let fields = [
        ("TEST", test.as_str()),
        ("CASES", &cases.collect_vec().join("\n")),
        ("PADDING", if dialect.selector == Selector::Host { "" } else { LARGEST_PADDING }),
        ("ARGUMENTS", dialect.template_arguments(false)),
    ];
    source.write("mmq-moe.cuh", fill(include_str!("../../../kernels/patches/mmq-moe.cuh.in"), &fields));
    source.insert_after("mmq.cu", Scope::File, "#include \"mmq.cuh\"", "#include \"mmq-moe.cuh\"")?;
    match dialect.selector {
        Selector::Host => width_for_the_host(dialect, source)?,
        Selector::Tokens | Selector::Width => width_for_the_switch(dialect, source)?,
    }
    let launch = "if (moe.launch) {\n    moe.launch(ctx, args, stream);\n    return;\n}";
    source.insert_before("mmq.cu", HOST, "ggml_cuda_mul_mat_q_switch_type(…);", launch)?;
    own_rows(patcher, &rules, source)
}

fn lookup(experts: &str) -> String {
    format!(
        "const ggml_cuda_mmq_moe_config moe = ggml_cuda_mmq_get_moe_config(src0->type, fallback, cc, {experts}, ne12, ne00);\n"
    )
}

fn width(used: &str) -> String {
    format!("if (moe.tuned) {{\n    ncols_opt = moe.ncols_opt(ne12, {used}, ne02);\n}}")
}

fn width_for_the_host(dialect: Dialect, source: &mut Edited) -> Result<()> {
    // No rule holds for no experts. Fused launches are not timed, so they stay as they are.
    let experts = if dialect.has_fusion { "ids && !gate ? ne02 : 0" } else { "ids ? ne02 : 0" };
    source.insert_before("mmq.cu", HOST, "const bool use_native_fp4 =", &lookup(experts))?;
    source.insert_before("mmq.cu", HOST, PICKS_J, &width("ids->ne[0]"))
}

fn width_for_the_switch(dialect: Dialect, source: &mut Edited) -> Result<()> {
    source.insert_before("mmq.cu", HOST, "const size_t nbytes_src1_q8_1 = ne12*n_expert_used", &lookup("ne02"))?;
    let padding = source.quote("mmq.cu", HOST, J_MAX)?;
    source.replace("mmq.cu", HOST, J_MAX, &format!("(moe.tuned ? MMQ_MOE_J_MAX : {padding})"))?;

    if dialect.selector == Selector::Tokens {
        let field = "int64_t ncols_opt; // the width that J is chosen for";
        source.insert_after("mmq.cuh", Scope::File, "int64_t ncols_max;", field)?;
        source.replace("mmq.cuh", Scope::Function("mul_mat_q_switch_J"), "args.ncols_max", "args.ncols_opt")?;
        source.replace("mmq.cu", HOST, "ne1};", "ne1, ne1};")?;
        source.replace("mmq.cu", HOST, "ne12};", "ne12, ncols_opt};")?;
        source.insert_after("mmq.cu", HOST, "const int64_t s13 = ne12*s12;", "\nint64_t ncols_opt = ne12;")?;
    }
    let is_conditional = source.has("mmq.cu", HOST, "ncols_opt = …; }");
    let last_setter = if is_conditional { "if (…) { ncols_opt = …; }" } else { "int64_t ncols_opt = ne12;" };
    source.insert_after("mmq.cu", HOST, last_setter, &width("n_expert_used"))
}

/// Has the host pick J from MoE's table where that table's kernels will run.
fn show_the_host(table: &Table, source: &mut Edited) -> Result<()> {
    let (selector, stock) = (Scope::Function("ggml_cuda_mmq_get_J_best"), "ggml_cuda_mmq_get_config(…)");
    let config = format!("table ? table(type, J, fallback) : {}", source.quote("mmq.cu", selector, stock)?);
    source.replace("mmq.cu", selector, stock, &config)?;
    let parameter = "int * nthreads_best = nullptr, ggml_cuda_mmq_config (*table)(ggml_type, int, bool) = nullptr)";
    source.replace("mmq.cu", Scope::File, "int * nthreads_best = nullptr)", parameter)?;
    let argument = format!("&nthreads_best, moe.launch ? {} : nullptr);", table.function);
    source.replace("mmq.cu", HOST, "&nthreads_best);", &argument)
}

fn own_rows(
    Patcher { target, .. }: &Patcher,
    rules: &[(QuantType, bool, &MoeRule)],
    source: &mut Edited,
) -> Result<()> {
    let mut edits = Vec::new();
    for (ty, of_type) in &rules.iter().filter(|(_, _, rule)| rule.rows.is_some()).chunk_by(|(ty, _, _)| *ty) {
        let mut instance = "#define GGML_CUDA_MMQ_MOE\n#include \"mmq-moe.cuh\"\n\n".to_owned();
        for &(_, fallback, rule) in of_type {
            instance += &format!("DECL_MMQ_MOE_CASE({}, {fallback});\n", ty.enumerator());
            let rows = rule.rows.iter().flatten().map(|(&j, &setting)| Row { fallback, j, setting });
            edits.extend(rows.map(|row| RowEdit::set(ty, row, &target.types[&ty].layout)));
        }
        source.write(&instance_name(ty), instance);
    }
    if edits.is_empty() {
        return Ok(());
    }
    let no_row = format!("{}(GGML_TYPE_COUNT, J, fallback)", target.tables[0].function);
    let table = Table::empty(&format!("{}-moe", target.arch.generation()), &no_row, None);
    source.write(&file_name(&table.name), table.render(&edits));

    let mut include = format!("#include \"{}\"\n", file_name(&table.name));
    if target.dialect.selector == Selector::Host {
        show_the_host(&table, source)?;
    } else {
        include = format!("#ifdef GGML_CUDA_MMQ_MOE\n{include}#endif // GGML_CUDA_MMQ_MOE\n");
    }
    source.insert_before("mmq.cuh", Scope::File, "#undef CASE", &include)?;
    let lookup =
        format!("    if (type != GGML_TYPE_COUNT) {{\n        return {}(type, J, fallback);\n    }}", table.function);
    let host = format!("#ifdef GGML_CUDA_MMQ_MOE\n{lookup}\n#endif // GGML_CUDA_MMQ_MOE");
    source.insert_after(
        "mmq.cuh",
        Scope::File,
        "static __host__ ggml_cuda_mmq_config ggml_cuda_mmq_get_config(…) {",
        &host,
    )?;
    let device = format!(
        "#if defined(GGML_CUDA_MMQ_MOE) && {}\n{lookup}\n#elif defined(GGML_CUDA_MMQ_MOE)\n    \
         type = GGML_TYPE_COUNT; // No MoE kernels for other architectures.\n#endif // defined(GGML_CUDA_MMQ_MOE)",
        target.arch.device_test()
    );
    source.insert_after(
        "mmq.cuh",
        Scope::File,
        "static constexpr __device__ ggml_cuda_mmq_config ggml_cuda_mmq_get_config(…) {",
        &device,
    )?;
    // The MoE units instantiate this template over another table, so the linker must not merge the two.
    if !source.has("mmq.cuh", Scope::File, "static void mul_mat_q_switch_J(") {
        source.replace("mmq.cuh", Scope::File, "void mul_mat_q_switch_J(", "static void mul_mat_q_switch_J(")?;
    }
    Ok(())
}
