//! `dense.patch`: narrower tiles for dense matrices with too few tiles to fill the GPU.

use anyhow::{Context, Result};

use super::{Patcher, fill};
use crate::upstream::edit::{Edited, Scope};

pub(super) fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    let mut cases = Vec::new();
    for (ty, tuned) in patcher.tuning {
        for (class, not) in tuned.classes.iter().zip(["!", ""]) {
            let Some(rule) = class.dense else { continue };
            let (ty, sms) = (ty.enumerator(), rule.sms_per_tile);
            cases.push(format!(
                "        if (src0->type == {ty} && {not}fallback) {{\n            sms_per_tile = {sms};\n        }}"
            ));
        }
    }
    if cases.is_empty() {
        return Ok(());
    }
    Edited::new(patcher.tree)
        .find("mmq.cuh", Scope::File, "args.ncols_opt")
        .ok()
        .context("this tree's selector always sizes J against n")?;
    let fields = [("TEST", patcher.target.arch.host_test()), ("CASES", cases.join("\n"))];
    let function = fill(
        include_str!("../../../kernels/patches/dense-width.cu.in"),
        &fields.each_ref().map(|(name, text)| (*name, text.as_str())),
    );
    source.insert_before("mmq.cu", Scope::File, "void ggml_cuda_mul_mat_q(", &function)?;
    let call = "ne1, ggml_cuda_mmq_get_dense_ncols_opt(src0, src1, fallback, cc)};";
    source.replace("mmq.cu", Scope::Function("ggml_cuda_mul_mat_q"), "ne1, ne1};", call)
}
