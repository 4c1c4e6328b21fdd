//! `dequantize.patch`: a header with the kernels that are used, and one line where BLAS converts its weights.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;

use super::{BLOCKS_TAG, GATHERED, GATHERED_BLOCKS, VALUES_PER_THREAD, VALUES_TAG, WIDE, gathering_threads};
use crate::domain::QuantType;
use crate::levers::standing::{Mark, Standing};
use crate::levers::{Patcher, cpp, site};
use crate::upstream::edit::{Edited, indented};
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

pub const FILE: &str = "convert-blas.cuh";
const BACK_END: &str = "ggml-cuda.cu";

const INCLUDE: Anchor = Anchor::in_file(BACK_END, "#include \"ggml-cuda/convert.cuh\"");
const CONVERSION: Anchor =
    Anchor::in_function(BACK_END, "ggml_cuda_mul_mat_cublas_impl", "traits::convert(src0->type)");
/// Upstream's own launch shows the threads that its device function takes.
const THREADS: [Anchor; 2] = [
    Anchor::in_file("convert.cu", "dequantize_block_@<<<nb…32,"),
    Anchor::in_file("convert.cu", "dequantize_block_@<<<nb…64,"),
];
const DEVICE_FUNCTION: Anchor =
    Anchor::in_file("dequantize.cuh", "void dequantize_@(const void * vx, const int64_t …, dst_t * yy, const int tid)");

const WIDE_LAUNCH: Anchor = Anchor::in_file(FILE, "dequantize_wide<unpack><<<");
const GATHERED_LAUNCH: Anchor = Anchor::in_file(FILE, "dequantize_gathered<dequantize><<<");

pub const MARK: Mark = Mark { files: &[BACK_END], words: &["ggml_cuda_get_blas_convert", "convert-blas"] };
const TRACES: [Trace; 2] = [
    Trace::Statement("#include \"ggml-cuda/convert-blas.cuh\""),
    Trace::Piece("ggml_cuda_get_blas_convert(src0, traits::convert(src0->type))", "traits::convert(src0->type)"),
];

/// The types that take each kernel.
#[derive(Default)]
struct Kernels {
    wide: BTreeSet<QuantType>,
    gathered: BTreeSet<QuantType>,
}

pub fn anchors(target: &Target) -> Vec<Anchor<'_>> {
    let mut anchors = vec![INCLUDE, CONVERSION];
    for (ty, threads) in target.types.keys().filter_map(|ty| Some((ty, gathering_threads(*ty)?))) {
        anchors.extend([DEVICE_FUNCTION, THREADS[usize::from(threads == 64)]].map(|anchor| anchor.about(ty.name())));
    }
    anchors
}

pub fn edit(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    let mut kernels = Kernels::default();
    for (&ty, tuned) in generations.iter().flat_map(|patcher| patcher.tuning) {
        if tuned.rules.contains_key(&WIDE.name) {
            kernels.wide.insert(ty);
        } else if tuned.rules.contains_key(&GATHERED.name) {
            kernels.gathered.insert(ty);
        }
    }
    let cases = [&WIDE, &GATHERED].map(|knob| knob.cases_of_all(generations));
    write(&kernels, cases, source)
}

pub fn instrument(target: &Target, source: &mut Edited) -> Result<()> {
    let [wide, gathered] = [&WIDE, &GATHERED].map(|knob| BTreeSet::from_iter((knob.types)(target)));
    let if_chosen =
        |tag, statement: &str| Some(format!("GGML_UNUSED(cc);\nif ({}) {{\n    {statement}\n}}", cpp::number(tag)));
    let [of_wide, of_gathered] = [&WIDE, &GATHERED].map(|knob| (knob.site.statement)(knob.values[0]));
    write(&Kernels { wide, gathered }, [if_chosen(VALUES_TAG, &of_wide), if_chosen(BLOCKS_TAG, &of_gathered)], source)
}

/// The cases are those of the wide kernel, and of the gathering one.
fn write(kernels: &Kernels, [of_wide, of_gathered]: [Option<String>; 2], source: &mut Edited) -> Result<()> {
    let (mut definitions, mut body) = (Vec::new(), Vec::new());
    let line = |flag: &str, ty: &QuantType, function: String| {
        format!("if ({flag} && type == {}) return {function};", ty.enumerator())
    };
    if let Some(cases) = of_wide {
        definitions.push(cpp::fill(include_str!("wide.cu.in"), &[("UNPACKS", &unpacks(&kernels.wide))]));
        body.extend(["bool wide = false;".into(), cases]);
        body.extend(
            kernels.wide.iter().map(|ty| line("wide", ty, format!("dequantize_wide_cuda<unpack_{ty}, dst_t>"))),
        );
    }
    if let Some(cases) = of_gathered {
        definitions.push(cpp::fill(include_str!("gather.cu.in"), &[("BLOCKS", &GATHERED_BLOCKS.to_string())]));
        body.extend(["[[maybe_unused]] bool gathered = false;".into(), cases]);
        for (ty, threads) in kernels.gathered.iter().filter_map(|ty| Some((ty, gathering_threads(*ty)?))) {
            body.push(line(
                "gathered",
                ty,
                format!("dequantize_gathered_cuda<dequantize_{ty}<dst_t>, {threads}, dst_t>"),
            ));
        }
    }
    let (definitions, body) = (definitions.join("\n"), indented(&body.join("\n"), "        "));
    source.write(
        FILE,
        cpp::fill(include_str!("header.cuh.in"), &[("KERNELS", &definitions), ("CASES", body.trim_end())]),
    );
    source.insert_before(INCLUDE, "#include \"ggml-cuda/convert-blas.cuh\"")?;
    source.replace(CONVERSION, "ggml_cuda_get_blas_convert(src0, traits::convert(src0->type))")
}

/// The functions of `unpack.cu.in` for `types`.
fn unpacks(types: &BTreeSet<QuantType>) -> String {
    let is_wanted = |function: &&str| types.iter().any(|ty| function.contains(&format!(" unpack_{ty}(")));
    include_str!("unpack.cu.in")
        .split("\n\n")
        .filter(is_wanted)
        .map(|function| function.trim_end().to_owned() + "\n")
        .join("\n")
}

pub fn note_kernels(source: &mut Edited) -> Result<()> {
    let notes = [
        (WIDE_LAUNCH, cpp::note(VALUES_TAG, VALUES_PER_THREAD)),
        (GATHERED_LAUNCH, cpp::note(BLOCKS_TAG, GATHERED_BLOCKS)),
    ];
    for (launch, note) in notes {
        if source.has(launch) {
            source.insert_before(launch, &note)?;
        }
    }
    Ok(())
}

pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing::default();
    site::take_rules(&[WIDE.at_own_site(), GATHERED.at_own_site()], source, &mut standing)?;
    source.remove_file(FILE);
    source.take_out(BACK_END, &TRACES)?;
    Ok(standing)
}
