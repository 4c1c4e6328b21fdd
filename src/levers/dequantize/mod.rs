//! `dequantize` and `dequantize.patch`: the block size of the kernels that convert the weights for BLAS.
//!
//! Most types have a kernel that gives each block of weights a thread block of one or two warps. On a large GPU,
//! launching those takes longer than the conversion, and than the matmul of a few hundred tokens. Many of these kernels
//! also store two bytes at a time, far apart, which the largest thread block mends by gathering its output.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::Itertools;

use super::cpp::{self, Names};
use super::patcher::Pooled;
use super::site::{self, Answer, Site};
use super::standing::{Mark, Standing};
use super::{Lever, Part, Patcher, Route, RuleForm, Space};
use crate::domain::{BlasType, Choice, Kernel, LeverName, Patch, Point, QuantType, TypeTuning, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

/// A thread block of this many blocks of weights gathers its output in shared memory, and stores it in wide pieces.
const GATHERING: u32 = 16;
const BLOCKS: [u32; 4] = [GATHERING, 2, 4, 8];

/// The types with such a kernel. The others go through one kernel for all, with 256 threads.
const TYPES: [&str; 17] = [
    "q4_0", "q4_1", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K", "iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s",
    "iq4_nl", "iq4_xs", "mxfp4", "nvfp4",
];

/// Their kernels end early where a row is no whole number of 256 weights, and so cannot wait for each other.
const NOT_GATHERING: [&str; 4] = ["q4_0", "q4_1", "iq4_nl", "nvfp4"];

const RULE_PLACE: Anchor = Anchor::in_file("convert.cu", "#define CUDA_Q8_0_NE_ALIGN");
const BLOCK_INDEX: Anchor = Anchor::in_function("convert.cu", "dequantize_block_@", "i = blockIdx.x;");
const CONVERSION: Anchor =
    Anchor::in_function("convert.cu", "dequantize_block_@", "dequantize_@(vx, i, yy + i*QK_K, threadIdx.x);");
const LAUNCH: Anchor = Anchor::in_function("convert.cu", "dequantize_row_@_cuda", "dequantize_block_@<<<nb, …, 0,");
/// Where the patch has settled on its number of blocks.
const ANSWER: Anchor = Anchor::in_file("convert.cu", "return nb % count == 0 ? count : 1;");

const SITE: Site = Site {
    choice: Choice::Dequantize,
    file: "convert.cu",
    function: "dequantize_blocks_per_cuda_block",
    kind: &[],
    names: Names::TYPE_ALONE,
    answer: Answer::Value,
};

const TRACES: [Trace; 6] = [
    Trace::Definition("static int dequantize_blocks_per_cuda_block("),
    Trace::Definition("static __device__ __forceinline__ void dequantize_gathered("),
    Trace::Piece("i = blockIdx.x*blockDim.y + threadIdx.y;", "i = blockIdx.x;"),
    Trace::Piece(
        "dequantize_gathered(yy + i*QK_K, [&](dst_t * y) { …(vx, i, y, threadIdx.x); });",
        "$1(vx, i, yy + i*QK_K, threadIdx.x);",
    ),
    Trace::Statement("const int ny = …dequantize_blocks_per_cuda_block("),
    Trace::Piece("<<<nb/ny, dim3(…, ny), …,", "<<<nb, $1, 0,"),
];
/// The earlier form has neither, and so reaches flash attention and builds for older GPUs.
const NARROWINGS: [&str; 2] = ["ggml_cuda_highest_compiled_arch(cc) == cc", "nv_bfloat16> ? dequantize_blocks_per"];

pub struct Dequantize;

fn types(target: &Target) -> impl Iterator<Item = &QuantType> {
    target.types.keys().filter(|ty| TYPES.contains(&ty.name()))
}

fn can_gather(ty: QuantType) -> bool {
    !NOT_GATHERING.contains(&ty.name())
}

/// Flash attention converts a cache of such a type to f16 with the same kernel, which no sweep measures.
fn only_to_bf16(ty: QuantType) -> bool {
    ty.is_of_cache()
}

/// A type whose kernel is edited.
struct Edit {
    ty: QuantType,
    gathers: bool,
}

impl Lever for Dequantize {
    fn patch(&self) -> Patch {
        Patch::Dequantize
    }

    fn anchors<'a>(&self, _: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        let of_types = types(target).flat_map(|ty| [BLOCK_INDEX.about(ty.name()), LAUNCH.about(ty.name())]);
        let conversions = types(target).filter(|ty| can_gather(**ty)).map(|ty| CONVERSION.about(ty.name()));
        of_types.chain(conversions).chain([RULE_PLACE]).collect()
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        callers::CONVERSIONS.into()
    }

    fn parts(&self, space: &Space) -> Vec<Part> {
        let part = Part {
            patch: Patch::Dequantize,
            types: types(space.target).copied().collect(),
            rules: vec![RuleForm {
                choice: Choice::Dequantize,
                values: BLOCKS.map(Value::Blocks).into(),
                bounds: Vec::new(),
            }],
            rows: None,
            // A rule of `dispatch` may have taken the point from MMQ.
            reaches: Box::new(|_, stock| matches!(stock.kernel, Kernel::Blas | Kernel::Mmq)),
            extra_n: &[],
            most_rules: Some(2),
        };
        Vec::from_iter(space.allows(LeverName::Dequantize).then_some(part))
    }

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        if route.kernel == Kernel::Blas
            && (route.blas.compute == BlasType::Bf16 || !only_to_bf16(point.shape.ty))
            && let Some(Value::Blocks(blocks)) = tuning.value(Choice::Dequantize, point, target.limits.sms)
        {
            route.blas.dequantize_blocks = blocks;
        }
    }

    fn instrument(&self, _: LeverName, target: &Target, source: &mut Edited) -> Result<()> {
        source.prepend("convert.cu", "#include \"mmq-tune/module.h\"")?;
        let cases = "GGML_UNUSED_VARS(type, cc);\nif (nb > 0) {\n    return if_dividing(mt_dequantize_blocks());\n}";
        edit_kernels(cases, &types(target).map(|&ty| Edit { ty, gathers: can_gather(ty) }).collect_vec(), source)
    }

    fn observe(&self, _: LeverName, source: &mut Edited) -> Result<()> {
        if source.has(ANSWER) {
            source.replace(ANSWER, "return mt_note_dequantize_blocks(nb % count == 0 ? count : 1);")?;
        }
        source.prepend("convert.cu", "#include \"mmq-tune/module.h\"")
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        let mut gathers: BTreeMap<QuantType, bool> = BTreeMap::new();
        for Pooled { rule, types } in generations.iter().flat_map(|patcher| patcher.rules(Choice::Dequantize)) {
            for ty in types {
                *gathers.entry(ty).or_default() |= rule.value == Value::Blocks(GATHERING) && can_gather(ty);
            }
        }
        let edits = gathers.into_iter().map(|(ty, gathers)| Edit { ty, gathers }).collect_vec();
        edit_kernels(&SITE.cases_of_all(generations).unwrap_or_default(), &edits, source)
    }

    fn mark(&self) -> Option<Mark> {
        Some(Mark { files: &["convert.cu"], words: &[SITE.function, "dequantize_gathered", "nb/ny"] })
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        let text = source.text("convert.cu")?;
        let is_of_earlier_form = !NARROWINGS.iter().any(|narrowing| text.contains(narrowing));
        let mut standing = Standing { is_of_earlier_form, ..Standing::default() };
        site::take_all_rules(&[SITE], source, &mut standing)?;
        source.take_out("convert.cu", &TRACES)?;
        Ok(standing)
    }
}

/// Gives the kernels a second dimension, whose size `cases` decide.
fn edit_kernels(cases: &str, edits: &[Edit], source: &mut Edited) -> Result<()> {
    let mut functions = cpp::function(include_str!("blocks.cu.in"), cases);
    if edits.iter().any(|edit| edit.gathers) {
        functions += "\n";
        functions += cpp::fill(include_str!("gather.cu.in"), &[("BLOCKS", &GATHERING.to_string())]).trim_end();
    }
    source.insert_after(RULE_PLACE, &functions)?;
    for &Edit { ty, gathers } in edits {
        let (index, launch) = (BLOCK_INDEX.about(ty.name()), LAUNCH.about(ty.name()));
        source.replace(index, "i = blockIdx.x*blockDim.y + threadIdx.y;")?;
        let mut shared_bytes = "0".to_owned();
        if gathers {
            let call = format!("dequantize_{ty}(vx, i, y, threadIdx.x);");
            let gathered = format!("dequantize_gathered(yy + i*QK_K, [&](dst_t * y) {{ {call} }});");
            source.replace(CONVERSION.about(ty.name()), &gathered)?;
            shared_bytes = format!("ny == {GATHERING} ? ny*QK_K*sizeof(dst_t) : 0");
        }
        let mut blocks = format!("dequantize_blocks_per_cuda_block({}, nb)", ty.enumerator());
        if only_to_bf16(ty) {
            blocks = format!("std::is_same_v<dst_t, nv_bfloat16> ? {blocks} : 1");
        }
        source.insert_before(launch, &format!("const int ny = {blocks};"))?;
        let stock = source.quote(launch)?;
        let threads = stock.split(',').nth(1).unwrap_or_default().trim();
        source.replace(launch, &format!("dequantize_block_{ty}<<<nb/ny, dim3({threads}, ny), {shared_bytes},"))?;
    }
    Ok(())
}
