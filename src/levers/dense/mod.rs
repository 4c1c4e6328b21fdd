//! `dense-width` and `dense.patch`: narrower tiles for dense matrices with too little work to fill the GPU.

use anyhow::Result;

use super::cpp::{self, Names};
use super::knob::{self, Effect};
use super::site::{self, Site};
use super::standing::{Mark, Standing};
use super::{Bound, Knob, Lever, Patcher, reach};
use crate::domain::{KnobName, LeverName, Narrowing, Patch, Quantity, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::dialect::{FIRST_WIDTH, HOST, OUR_DENSE_WIDTH, Selector};
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

/// A value is the two fields of a [`Narrowing`].
pub static WIDTH: Knob = Knob {
    name: KnobName { lever: LeverName::DenseWidth, name: "dense-width" },
    words: |Value(work, splits)| format!("dense tiles: up to {splits} times narrower, for {work} units of work per SM"),
    values: &[Value(1, 8), Value(2, 8), Value(4, 8), Value(8, 8), Value(1, 2), Value(2, 2), Value(4, 2), Value(8, 2)],
    types: knob::mmq_types,
    scope: &[knob::DENSE],
    bounds: &[
        Bound::at_least(Quantity::N, &[96, 64, 48, 32]),
        Bound::at_most(Quantity::N, &[64, 128, 256, 512]),
        Bound::at_least(Quantity::K, &[2048, 1024]),
        Bound::at_most(Quantity::Fallback, &[0]),
    ],
    extra_n: &[],
    applies: knob::anywhere,
    effect: Effect::Steers(|route, target, point, Value(work_per_sm, most_splits)| {
        route.width = Narrowing { work_per_sm, most_splits }.width(point, target.limits.sms);
    }),
    site: SITE,
    in_rust: |_, Value(work, splits)| format!("Narrow {{ work_per_sm: {work}, most_splits: {splits} }}"),
};

const RULE_PLACE: Anchor = Anchor::in_file("mmq.cu", "void ggml_cuda_mul_mat_q(");
/// The last two arguments of a dense launch, before ggml 1.0. The second is the width, which ggml 0.19 lacks.
const WIDTH_ARGUMENT: Anchor = Anchor::in_function("mmq.cu", HOST, "ne1, ne1};");
const CALL: &str = "ggml_cuda_mmq_get_dense_ncols(src0, src1, cc)";
const SITE: Site = Site {
    file: "mmq.cu",
    function: "ggml_cuda_mmq_get_dense_ncols",
    sees: knob::mmq_types,
    kind: &cpp::ONE_WHOLE_MATRIX,
    names: Names { ty: "src0->type", m: "src0->ne[1]", k: "src0->ne[0]", n: "ncols", ..Names::TYPE_ALONE },
    statement: |Value(work, splits)| format!("return narrowed({work}, {splits});"),
};

const TRACES: [Trace; 4] = [
    Trace::Definition("static int64_t ggml_cuda_mmq_get_dense_ncols("),
    OUR_DENSE_WIDTH,
    Trace::Piece("ne1, ggml_cuda_mmq_get_dense_ncols(…)};", "ne1, ne1};"),
    Trace::Piece("ne1, (… ? ggml_cuda_mmq_get_dense_ncols(…) : ne1};", "ne1, ne1};"),
];
/// The earlier form reaches batched matrices too.
const EARLIER_FORM: Anchor = Anchor::in_function("mmq.cu", SITE.function, "ntiles * src1->ne[2]");

pub struct Dense;

impl Lever for Dense {
    fn patch(&self) -> Patch {
        Patch::Dense
    }

    fn anchors<'a>(&self, _: LeverName, target: &'a Target) -> Vec<Anchor<'a>> {
        vec![RULE_PLACE, if target.dialect.selector == Selector::Host { FIRST_WIDTH } else { WIDTH_ARGUMENT }]
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::MMQ]
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        // The fused kernel does not split k, so narrower tiles do not serve it as they serve stream-k.
        let usual = reach::is_usual_launch(generations);
        if generations[0].target.dialect.selector == Selector::Host {
            source.replace(FIRST_WIDTH, &format!("int64_t ncols_opt = {usual}!ids ? {CALL} : ne11;"))?;
        } else {
            let width = usual.strip_suffix(" && ").map_or(CALL.into(), |test| format!("{test} ? {CALL} : ne1"));
            source.replace(WIDTH_ARGUMENT, &format!("ne1, {width}}};"))?;
        }
        let template = cpp::fill(include_str!("width.cu.in"), &[("LEAST", &Narrowing::LEAST_COLUMNS.to_string())]);
        let function = cpp::function(&template, &WIDTH.cases_of_all(generations).unwrap_or_default());
        source.insert_before(RULE_PLACE, &(function + "\n"))
    }

    fn mark(&self) -> Option<Mark> {
        Some(Mark { files: &["mmq.cu"], words: &["dense_ncols"] })
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        let mut standing = Standing { is_of_earlier_form: source.has(EARLIER_FORM), ..Standing::default() };
        let site = if standing.is_of_earlier_form { Site { kind: &[], ..SITE } } else { SITE };
        site::take_all_rules(&[(&WIDTH, site)], source, &mut standing)?;
        source.take_out("mmq.cu", &TRACES)?;
        Ok(standing)
    }
}
