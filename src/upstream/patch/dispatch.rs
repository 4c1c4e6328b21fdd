//! `dispatch.patch`: which kernel runs, decided at the call site, where shape and precision are known.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::{Patcher, fill};
use crate::domain::{Kernel, QuantType};
use crate::upstream::dialect::Padding;
use crate::upstream::edit::{Edited, Scope};
use crate::upstream::tuning::DispatchRule;

const FILE: &str = "ggml-cuda.cu";
const DENSE: Scope = Scope::Function("ggml_cuda_mul_mat");
const MOE: Scope = Scope::Function("ggml_cuda_mul_mat_id");
const LOOKUP: &str = "const ggml_cuda_mul_mat_kernel kernel = ggml_cuda_mul_mat_tuned_kernel(dst, cc);";

pub(super) fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    let rules =
        patcher.tuning.iter().flat_map(|(ty, tuned)| tuned.dispatch.iter().map(|rule| (*ty, rule))).collect_vec();
    if rules.is_empty() {
        return Ok(());
    }
    ensure!(!source.text(FILE)?.contains("ggml_cuda_mul_mat_tuned_kernel"), "{FILE} already has a dispatch.patch");
    let test = patcher.target.arch.host_test();
    let cases: Vec<String> = rules.iter().map(|(ty, rule)| case(source, *ty, rule)).try_collect()?;
    let function =
        fill(include_str!("../../../kernels/patches/dispatch.cu.in"), &[("TEST", &test), ("CASES", &cases.join("\n"))]);
    source.insert_before(FILE, Scope::File, "static void ggml_cuda_mul_mat(ggml_backend_cuda_context", &function)?;

    let kernels = |moe: bool| {
        rules
            .iter()
            .filter(|(_, rule)| rule.experts.is_some() == moe)
            .map(|(_, rule)| rule.kernel)
            .sorted()
            .dedup()
            .collect_vec()
    };
    let (dense, moe) = (kernels(false), kernels(true));
    if !dense.is_empty() {
        let first_choice = "if (ggml_cuda_should_use_mmvf(src0";
        source.insert_before(FILE, DENSE, first_choice, &format!("{LOOKUP}\n{}", calls(&dense, false)))?;
    }
    if !moe.is_empty() {
        route_moe(source, &moe)?;
    }
    // Padding by the largest J up to n is nothing below n = 8, where upstream does not expect MMQ.
    let below_8 = rules.iter().any(|(_, rule)| rule.kernel == Kernel::Mmq && *rule.n.start() <= 8);
    if below_8 && patcher.target.dialect.padding != Padding::Tile {
        let padding =
            format!("if (ne11 <= 8 && {test}) {{\n    return 128; // MMQ also runs below the smallest J.\n}}");
        source.insert_before("mmq.cuh", Scope::Function("ggml_cuda_mmq_get_J_max"), "int ret =", &padding)?;
    }
    Ok(())
}

fn enumerator(kernel: Kernel) -> String {
    format!("GGML_CUDA_MUL_MAT_KERNEL_{}", kernel.to_string().to_uppercase())
}

/// One rule as a test and a `return`.
fn case(source: &Edited, ty: QuantType, rule: &DispatchRule) -> Result<String> {
    let mut tests = vec![format!("src0->type == {}", ty.enumerator())];
    tests.push(match &rule.experts {
        Some(experts) => format!("n_experts >= {} && n_experts <= {}", experts.start(), experts.end()),
        None => "n_experts == 0".into(),
    });
    tests.extend((*rule.n.start() > 1).then(|| format!("n >= {}", rule.n.start())));
    tests.extend((*rule.n.end() < u32::MAX).then(|| format!("n <= {}", rule.n.end())));
    tests.push(format!("size >= {} && size <= {}", rule.size.start(), rule.size.end()));
    let mut test = tests.join(" && ");

    // Asked about one token, upstream's own predicates say whether a kernel can take these weights at all.
    let able = match rule.kernel {
        Kernel::Mmvf => Some(source.quote(FILE, DENSE, "ggml_cuda_should_use_mmvf(src0…)")?),
        Kernel::Mmf => Some(source.quote(FILE, DENSE, "ggml_cuda_should_use_mmf(src0->type…)")?),
        Kernel::Mmq => Some("ggml_cuda_should_use_mmq(src0->type, cc, ne11, n_experts)".into()),
        Kernel::Mmvq | Kernel::Blas => None,
        Kernel::MmqFew => bail!("no rule can choose {}", rule.kernel),
    };
    if let Some(call) = able {
        let call = call
            .replace("ne11", "1")
            .replace("warp_size", "ggml_cuda_info().devices[ggml_cuda_get_device()].warp_size");
        test += &format!(" &&\n            {call}");
    }
    Ok(format!("    if ({test}) {{\n        return {};\n    }}", enumerator(rule.kernel)))
}

fn calls(kernels: &[Kernel], moe: bool) -> String {
    let ids = if moe { "ids" } else { "nullptr" };
    let call = |kernel: &Kernel| {
        let call = match kernel {
            Kernel::Mmvq => format!("vec_q(ctx, src0, src1, {ids}, dst)"),
            Kernel::Mmq => format!("q(ctx, src0, src1, {ids}, dst)"),
            Kernel::Mmvf => format!("vec_f(ctx, src0, src1, {ids}, dst)"),
            Kernel::Mmf => format!("f(ctx, src0, src1, {ids}, dst)"),
            Kernel::MmqFew => return None,
            Kernel::Blas if moe => return None,
            Kernel::Blas => "cublas(ctx, src0, src1, dst)".into(),
        };
        Some(format!("if (kernel == {}) {{\n    ggml_cuda_mul_mat_{call};\n    return;\n}}\n", enumerator(*kernel)))
    };
    kernels.iter().filter_map(call).collect()
}

fn route_moe(source: &mut Edited, kernels: &[Kernel]) -> Result<()> {
    let blas = enumerator(Kernel::Blas);
    source.insert_after(FILE, MOE, "const int cc = …;", format!("\n{LOOKUP}\n{}", calls(kernels, true)).trim_end())?;
    // A graph may only be captured if the kernel that really runs does not synchronize.
    let synchronizes =
        format!("{LOOKUP}\nif (kernel != GGML_CUDA_MUL_MAT_KERNEL_DEFAULT) {{\n    return kernel == {blas};\n}}\n");
    let needs_sync = Scope::Function("ggml_cuda_mul_mat_id_needs_sync");
    source.insert_before(FILE, needs_sync, "if (dst->ne[2] <= MMVQ_MAX_BATCH_SIZE) {", &synchronizes)?;
    if kernels.contains(&Kernel::Blas) {
        let fused = "if (src1->type == GGML_TYPE_F32 && dst->type == GGML_TYPE_F32) {";
        source.replace(FILE, MOE, fused, &fused.replace("if (", &format!("if (kernel != {blas} && ")))?;
        let slice = "ggml_cuda_mul_mat(ctx, &src0_slice,";
        source.replace(
            FILE,
            MOE,
            slice,
            &format!("(kernel == {blas} ? ggml_cuda_mul_mat_cublas : ggml_cuda_mul_mat)(ctx, &src0_slice,"),
        )?;
    }
    Ok(())
}
