//! `few.patch`

use anyhow::Result;

use super::{CHANNELS, COLUMNS, COLUMNS_TAG, END, MOE_END, START};
use crate::levers::standing::{Mark, Standing};
use crate::levers::{Knob, Patcher, cpp, site};
use crate::upstream::Anchor;
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;

pub const FILE: &str = "mmq-few.cu";
pub const PREDICATE: &str = "ggml_cuda_should_use_mmq_few";
const LAUNCH: &str = "ggml_cuda_mul_mat_q_few";

/// In the order of their cases. Those that end the kernel would also end its channels.
static KNOBS: [&Knob; 4] = [&CHANNELS, &START, &END, &MOE_END];

const CONSTANT_START: Anchor = Anchor::in_function(FILE, PREDICATE, "const int min_ncols =");
const VARIABLE_START: Anchor = Anchor::in_function(FILE, PREDICATE, "int min_ncols =");
const CASES: Anchor = Anchor::in_function(FILE, PREDICATE, "if (min_ncols == 0 ||");
/// The second is for HIP, and aborts.
const LAUNCHER: Anchor = Anchor::in_file(FILE, "void ggml_cuda_mul_mat_q_few(…) {").nth(1, 2);
/// Upstream takes channels, and broadcasts the weights over them.
const BROADCAST: Anchor = Anchor::in_function(FILE, LAUNCH, "GGML_ASSERT(ne12 % ne02 == 0");
pub const ANCHORS: [Anchor; 4] = [CONSTANT_START, CASES, LAUNCHER, BROADCAST];

const AS_CHANNELS: &str = "\
if (!ids && src1->ne[1] > MMQ_FEW_MAX_NCG*MMQ_FEW_NCOLS) {
    const ggml_tensor src1_channels = mmq_few_as_channels(*src1);
    ggml_tensor       dst_channels  = mmq_few_as_channels(*dst);
    return ggml_cuda_mul_mat_q_few(ctx, src0, &src1_channels, nullptr, &dst_channels);
}
";
const CHANNELS_MADE: Anchor = Anchor::in_function(FILE, LAUNCH, "const ggml_tensor src1_channels =");

/// Its cases have no word of their own.
pub const MARK: Mark =
    Mark { files: &[FILE], words: &["ggml_cuda_highest_compiled_arch(cc) == cc &&", "mmq_few_as_channels"] };
const TRACES: [Trace; 3] = [
    Trace::Statement("if (!ids && src1->ne[1] > MMQ_FEW_MAX_NCG*MMQ_FEW_NCOLS) {"),
    Trace::Definition("static bool mmq_few_takes_channels("),
    Trace::Definition("static ggml_tensor mmq_few_as_channels("),
];

pub fn edit(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    if START.cases_of_all(generations).is_some() {
        source.replace(CONSTANT_START, "int min_ncols =")?;
    }
    if CHANNELS.cases_of_all(generations).is_some() {
        let_it_take_channels(source)?;
    }
    let mut cases = KNOBS.iter().filter_map(|knob| knob.cases_of_all(generations));
    cases.try_for_each(|cases| source.insert_before(CASES, &cases))
}

pub fn let_it_take_channels(source: &mut Edited) -> Result<()> {
    source.insert_inside(LAUNCHER, AS_CHANNELS)?;
    source.insert_before(LAUNCHER, &cpp::fill(include_str!("channels.cu.in"), &[("COLUMNS", &COLUMNS.to_string())]))
}

pub fn note_channels(source: &mut Edited) -> Result<()> {
    if source.has(CHANNELS_MADE) {
        source.insert_before(CHANNELS_MADE, &cpp::note(COLUMNS_TAG, COLUMNS))?;
    }
    source.prepend(FILE, cpp::INCLUDE_HARNESS)
}

pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing::default();
    site::take_rules(&KNOBS.map(Knob::at_own_site), source, &mut standing)?;
    if standing.rules.iter().any(|one| one.knob.name == START.name) {
        source.replace(VARIABLE_START, "const int     min_ncols =")?;
    }
    source.take_out(FILE, &TRACES)?;
    Ok(standing)
}
