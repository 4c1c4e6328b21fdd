//! `moe.patch`: the width that MUL_MAT_ID sizes J against, and its own rows.
//!
//! MMQ's kernels are `static`, so a translation unit that sees another table gets kernels of its own.
//! Each type with MoE rows gets one such unit; on other architectures it holds no device code.

use anyhow::Result;
use itertools::Itertools;

use super::{Patcher, fill};
use crate::upstream::edit::{Edited, Scope};
use crate::upstream::table::{RowEdit, Table, file_name};
use crate::upstream::tuning::MoeRule;
use crate::upstream::{QuantType, Row, Vendor};

const HOST: Scope = Scope::Function("ggml_cuda_mul_mat_q");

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
    let fields = [("TEST", test.as_str()), ("CASES", &cases.collect_vec().join("\n"))];
    source.write("mmq-moe.cuh", fill(include_str!("../../../kernels/patches/mmq-moe.cuh.in"), &fields));
    call_the_rule(source)?;
    own_rows(patcher, &rules, source)
}

fn call_the_rule(source: &mut Edited) -> Result<()> {
    source.insert_after("mmq.cu", Scope::File, "#include \"mmq.cuh\"", "#include \"mmq-moe.cuh\"")?;
    let lookup = "const ggml_cuda_mmq_moe_config moe = ggml_cuda_mmq_get_moe_config(src0->type, fallback, cc, ne02, ne12, ne00);\n";
    source.insert_before("mmq.cu", HOST, "const size_t nbytes_src1_q8_1 = ne12*n_expert_used", lookup)?;
    let padding = source.quote("mmq.cu", HOST, "ggml_cuda_mmq_get_J_max(…)")?;
    source.replace(
        "mmq.cu",
        HOST,
        "ggml_cuda_mmq_get_J_max(…)",
        &format!("(moe.tuned ? MMQ_MOE_J_MAX : {padding})"),
    )?;

    if source.find("mmq.cuh", Scope::File, "args.ncols_opt").is_err() {
        source.insert_after(
            "mmq.cuh",
            Scope::File,
            "int64_t ncols_max;",
            "int64_t ncols_opt; // the width that J is chosen for",
        )?;
        source.replace("mmq.cuh", Scope::Function("mul_mat_q_switch_J"), "args.ncols_max", "args.ncols_opt")?;
        source.replace("mmq.cu", HOST, "ne1};", "ne1, ne1};")?;
        source.replace("mmq.cu", HOST, "ne12};", "ne12, ncols_opt};")?;
        source.insert_after("mmq.cu", HOST, "const int64_t s13 = ne12*s12;", "\nint64_t ncols_opt = ne12;")?;
    }
    let last_setter = match source.find("mmq.cu", HOST, "ncols_opt = …; }") {
        Ok(_) => "if (…) { ncols_opt = …; }",
        Err(_) => "int64_t ncols_opt = ne12;",
    };
    let width = "if (moe.tuned) {\n    ncols_opt = moe.ncols_opt(ne12, n_expert_used, ne02);\n}";
    source.insert_after("mmq.cu", HOST, last_setter, width)?;
    let launch = "if (moe.launch) {\n    moe.launch(ctx, args, stream);\n    return;\n}";
    source.insert_before("mmq.cu", HOST, "ggml_cuda_mul_mat_q_switch_type(…);", launch)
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

    let include =
        format!("#ifdef GGML_CUDA_MMQ_MOE\n#include \"{}\"\n#endif // GGML_CUDA_MMQ_MOE\n", file_name(&table.name));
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
    if source.find("mmq.cuh", Scope::File, "static void mul_mat_q_switch_J(").is_err() {
        source.replace("mmq.cuh", Scope::File, "void mul_mat_q_switch_J(", "static void mul_mat_q_switch_J(")?;
    }
    Ok(())
}
