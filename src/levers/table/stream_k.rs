//! `stream-k`: how many blocks per SM share the tiles of a dense matrix.

use anyhow::Result;

use crate::domain::{KnobName, LeverName, Quantity, Tag, Value};
use crate::levers::cpp::{self, Names};
use crate::levers::knob::{self, Effect};
use crate::levers::site::{self, Site};
use crate::levers::standing::{Mark, Standing};
use crate::levers::{Bound, Knob, Patcher};
use crate::upstream::dialect::{CAPPED_STREAM_K_BLOCKS, LAUNCH, Selector};
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

/// On NVIDIA, upstream launches one stream-k block per SM. More blocks hide latency, and cost a longer fix-up.
pub static STREAM_K: Knob = Knob {
    name: KnobName { lever: LeverName::StreamK, name: "stream-k-blocks" },
    words: |_| "as many stream-k blocks per SM as the row's occupancy".into(),
    values: &[Value::YES],
    types: knob::mmq_types,
    scope: &[knob::DENSE],
    bounds: &[Bound::at_least(Quantity::WorkPerSm, &[16, 8, 4, 2])],
    extra_n: &[],
    applies: knob::anywhere,
    effect: Effect::Steers(|route, _, _, _| route.fills_occupancy = true),
    site: Site {
        file: "mmq.cuh",
        function: LAUNCH,
        sees: knob::mmq_types,
        kind: &["!args.ids_dst"],
        names: Names { m: "args.nrows_x", k: "args.ncols_x", sms: "nsm", ..Names::TYPE_ALONE },
        statement: |_| "blocks_per_sm = config.occupancy;".into(),
    },
    in_rust: |_, _| "FillOccupancy".into(),
};

const CASES: Anchor = Anchor::in_function("mmq.cuh", LAUNCH, "const int ntiles_dst =");

pub const MARK: Mark = Mark { files: &["mmq.cuh"], words: &["* blocks_per_sm", "blocks_per_sm = config.occupancy"] };
const TRACES: [Trace; 2] = [Trace::Statement("int blocks_per_sm = 1;"), Trace::Piece("nsm * blocks_per_sm", "nsm")];

pub fn anchors(target: &Target) -> Vec<Anchor<'static>> {
    vec![CASES, blocks(target)]
}

/// The end of the expression that gives stream-k's blocks on NVIDIA, which is `nsm`.
fn blocks(target: &Target) -> Anchor<'static> {
    if target.dialect.caps_stream_k_blocks {
        return CAPPED_STREAM_K_BLOCKS;
    }
    let pattern =
        if target.dialect.selector == Selector::Host { "? nsm * config.occupancy : nsm" } else { "? ntiles_dst : nsm" };
    Anchor::in_function("mmq.cuh", LAUNCH, pattern)
}

fn multiply_blocks(target: &Target, source: &mut Edited, factor: &str) -> Result<()> {
    source.replace(blocks(target), &format!("{} * {factor}", source.quote(blocks(target))?))
}

pub fn instrument(target: &Target, source: &mut Edited) -> Result<()> {
    multiply_blocks(target, source, &format!("std::max(1, {})", cpp::number(Tag::STREAM_K_BLOCKS)))
}

pub fn edit(generations: &[Patcher], source: &mut Edited) -> Result<()> {
    let Some(cases) = STREAM_K.cases_of_all(generations) else { return Ok(()) };
    source.insert_before(CASES, &format!("int blocks_per_sm = 1;\n{cases}"))?;
    multiply_blocks(generations[0].target, source, "blocks_per_sm")
}

pub fn take_out(source: &mut Edited) -> Result<Standing> {
    let mut standing = Standing::default();
    site::take_rules(&[STREAM_K.at_own_site()], source, &mut standing)?;
    source.take_out("mmq.cuh", &TRACES)?;
    Ok(standing)
}
