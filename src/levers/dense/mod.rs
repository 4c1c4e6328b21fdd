//! `dense-width` and `dense.patch`: narrower tiles for dense matrices with too little work to fill the GPU.

use anyhow::Result;
use itertools::iproduct;

use super::cpp::{self, Names};
use super::site::{self, Answer, Site};
use super::standing::{Mark, Standing};
use super::{Bound, Lever, Part, Patcher, Route, RuleForm, Space, reach};
use crate::domain::{Choice, Family, Kernel, LeverName, Narrowing, Patch, Point, Quantity, TypeTuning, Value};
use crate::upstream::callers::{self, Callers};
use crate::upstream::dialect::{FIRST_WIDTH, HOST, OUR_WIDTHS, Selector};
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

const WORK_PER_SM: [u32; 6] = [1, 2, 3, 4, 6, 8];
const MOST_SPLITS: [u32; 3] = [2, 4, 8];
const BOUNDS: [Bound; 4] = [
    Bound::at_least(Quantity::N, &[96, 64, 48, 32]),
    Bound::at_most(Quantity::N, &[64, 128, 256, 512]),
    Bound::at_least(Quantity::K, &[2048, 1024]),
    Bound::at_most(Quantity::Fallback, &[0]),
];

const RULE_PLACE: Anchor = Anchor::in_file("mmq.cu", "void ggml_cuda_mul_mat_q(");
/// The last two arguments of a dense launch, before ggml 1.0. The second is the width, which ggml 0.19 lacks.
const WIDTH_ARGUMENT: Anchor = Anchor::in_function("mmq.cu", HOST, "ne1, ne1};");
const WIDTH: &str = "ggml_cuda_mmq_get_dense_ncols(src0, src1, cc)";
const SITE: Site = Site {
    choice: Choice::DenseWidth,
    file: "mmq.cu",
    function: "ggml_cuda_mmq_get_dense_ncols",
    kind: &cpp::ONE_WHOLE_MATRIX,
    names: Names { ty: "src0->type", m: "src0->ne[1]", k: "src0->ne[0]", n: "ncols", ..Names::TYPE_ALONE },
    answer: Answer::Value,
};

const TRACES: [Trace; 4] = [
    Trace::Definition("static int64_t ggml_cuda_mmq_get_dense_ncols("),
    OUR_WIDTHS[0],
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

    fn parts(&self, space: &Space) -> Vec<Part> {
        let values = iproduct!(MOST_SPLITS, WORK_PER_SM)
            .map(|(most_splits, work_per_sm)| Value::Narrow(Narrowing { work_per_sm, most_splits }));
        let part = Part {
            patch: Patch::Dense,
            types: space.mmq_types(),
            rules: vec![RuleForm { choice: Choice::DenseWidth, values: values.collect(), bounds: BOUNDS.into() }],
            rows: None,
            reaches: Box::new(|point, stock| point.family() == Family::Dense && stock.kernel == Kernel::Mmq),
            extra_n: &[],
            most_rules: Some(4),
        };
        Vec::from_iter(space.allows(LeverName::DenseWidth).then_some(part))
    }

    fn steer(&self, tuning: &TypeTuning, point: &Point, target: &Target, route: &mut Route) {
        if point.family() == Family::Dense
            && let Some(Value::Narrow(narrowing)) = tuning.value(Choice::DenseWidth, point, target.limits.sms)
        {
            route.width = narrowing.width(point, target.limits.sms);
        }
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        // The fused kernel does not split k, so narrower tiles do not serve it as they serve stream-k.
        let usual = reach::is_usual_launch(generations);
        if generations[0].target.dialect.selector == Selector::Host {
            source.replace(FIRST_WIDTH, &format!("int64_t ncols_opt = {usual}!ids ? {WIDTH} : ne11;"))?;
        } else {
            let width = usual.strip_suffix(" && ").map_or(WIDTH.into(), |test| format!("{test} ? {WIDTH} : ne1"));
            source.replace(WIDTH_ARGUMENT, &format!("ne1, {width}}};"))?;
        }
        let template = cpp::fill(include_str!("width.cu.in"), &[("LEAST", &Narrowing::LEAST_COLUMNS.to_string())]);
        let function = cpp::function(&template, &SITE.cases_of_all(generations).unwrap_or_default());
        source.insert_before(RULE_PLACE, &(function + "\n"))
    }

    fn mark(&self) -> Option<Mark> {
        Some(Mark { files: &["mmq.cu"], words: &["dense_ncols"] })
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        let mut standing = Standing { is_of_earlier_form: source.has(EARLIER_FORM), ..Standing::default() };
        let site = if standing.is_of_earlier_form { Site { kind: &[], ..SITE } } else { SITE };
        site::take_all_rules(&[site], source, &mut standing)?;
        source.take_out("mmq.cu", &TRACES)?;
        Ok(standing)
    }
}
