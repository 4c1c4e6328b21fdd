//! `dense.patch`: narrower tiles for dense matrices with too few tiles to fill the GPU.

use anyhow::{Result, bail};
use itertools::Itertools;

use super::{Patcher, fill};
use crate::domain::QuantType;
use crate::upstream::dialect::{HOST, Selector};
use crate::upstream::edit::{Edited, Scope};
use crate::upstream::tuning::ClassTuning;

const WIDTH: &str = "ggml_cuda_mmq_get_dense_ncols_opt(src0, src1, fallback, cc)";

pub(super) fn edit(patcher: &Patcher, source: &mut Edited) -> Result<()> {
    let case = |(ty, fallback, class): (QuantType, bool, &ClassTuning)| {
        let (ty, not, sms) = (ty.enumerator(), if fallback { "" } else { "!" }, class.dense?.sms_per_tile);
        Some(format!(
            "        if (src0->type == {ty} && {not}fallback) {{\n            sms_per_tile = {sms};\n        }}"
        ))
    };
    let cases = patcher.classes().filter_map(case).join("\n");
    if cases.is_empty() {
        return Ok(());
    }
    let dialect = patcher.target.dialect;
    match dialect.selector {
        Selector::Tokens => bail!("this tree's selector always sizes J against n"),
        Selector::Width => source.replace("mmq.cu", HOST, "ne1, ne1};", &format!("ne1, {WIDTH}}};"))?,
        Selector::Host => {
            // Fused launches are not timed, so they keep their J.
            let others = if dialect.has_fusion { "ids || gate" } else { "ids" };
            let width = format!("int64_t ncols_opt = {others} ? ne11 : {WIDTH};");
            source.replace("mmq.cu", HOST, "int64_t ncols_opt = ne11;", &width)?;
        }
    }
    let fields = [("TEST", &*patcher.target.arch.host_test()), ("CASES", &cases)];
    let function = fill(include_str!("../../../kernels/patches/dense-width.cu.in"), &fields);
    source.insert_before("mmq.cu", Scope::File, "void ggml_cuda_mul_mat_q(", &function)
}
