//! `few`: where `mmq-few` starts and ends. It takes a dense matrix over from MMVQ at an n that may move either way.

use anyhow::Result;

use super::crossovers::FEW_TOKENS;
use super::{crossovers_of, few_tokens_part};
use crate::domain::{Choice, Family, Kernel, LeverName, MAX_SMALL_N, Patch, Point, TypeTuning, Value};
use crate::levers::cpp::{Names, WITHOUT_IDS};
use crate::levers::site::{self, Answer, Site};
use crate::levers::standing::{Mark, Standing};
use crate::levers::{Lever, Part, Patcher, RuleForm, Space};
use crate::upstream::callers::{self, Callers};
use crate::upstream::edit::Edited;
use crate::upstream::small_batches::Thresholds;
use crate::upstream::{Anchor, Target, Vendor};

const FILE: &str = "mmq-few.cu";
const PREDICATE: &str = "ggml_cuda_should_use_mmq_few";
const CONSTANT_START: Anchor = Anchor::in_function(FILE, PREDICATE, "const int min_ncols =");
const VARIABLE_START: Anchor = Anchor::in_function(FILE, PREDICATE, "int min_ncols =");
const CASES: Anchor = Anchor::in_function(FILE, PREDICATE, "if (min_ncols == 0 ||");

const NAMES: Names = Names {
    ty: "src0->type",
    m: "src0->ne[1]",
    k: "src0->ne[0]",
    n: "ncols",
    experts: "src0->ne[2]",
    ..Names::TYPE_ALONE
};
const END: Site = Site {
    choice: Choice::FewToMmq,
    file: FILE,
    function: PREDICATE,
    kind: &WITHOUT_IDS,
    names: NAMES,
    answer: Answer::Fixed("return false;"),
};
const START: Site = Site {
    choice: Choice::FewStart,
    // At 0, upstream has found that the kernel cannot run.
    kind: &[WITHOUT_IDS[0], WITHOUT_IDS[1], WITHOUT_IDS[2], "min_ncols > 0"],
    answer: Answer::LeastN,
    ..END
};
const SITES: [Site; 3] = [START, END, Site { choice: Choice::MoeFewToMmq, kind: &["ids"], ..END }];

pub struct Few;

impl Lever for Few {
    fn patch(&self) -> Patch {
        Patch::Few
    }

    fn is_offered(&self, _: LeverName, space: &Space) -> bool {
        space.target.dialect.has_few && space.target.arch.vendor() == Vendor::Nvidia
    }

    fn check(&self, _: LeverName, target: &Target) -> Result<()> {
        target.small_batches.check()
    }

    fn anchors<'a>(&self, _: LeverName, _: &'a Target) -> Vec<Anchor<'a>> {
        vec![CONSTANT_START, CASES]
    }

    fn callers(&self, _: LeverName) -> Vec<Callers> {
        vec![callers::SHOULD_USE_FEW]
    }

    /// It is the last lever, so the kernels on both sides are tuned by now.
    fn parts(&self, space: &Space) -> Vec<Part> {
        let ends = crossovers_of(Patch::Few).map(|crossover| few_tokens_part(crossover, space));
        [start(space)].into_iter().chain(ends).filter(|_| space.allows(LeverName::Few)).collect()
    }

    fn edit(&self, generations: &[Patcher], source: &mut Edited) -> Result<()> {
        if START.cases_of_all(generations).is_some() {
            source.replace(CONSTANT_START, "int min_ncols =")?;
        }
        let mut cases = SITES.iter().filter_map(|site| site.cases_of_all(generations));
        cases.try_for_each(|cases| source.insert_before(CASES, &cases))
    }

    /// Its cases have no word of their own.
    fn mark(&self) -> Option<Mark> {
        Some(Mark { files: &[FILE], words: &["ggml_cuda_highest_compiled_arch(cc) == cc &&"] })
    }

    fn take_out(&self, source: &mut Edited) -> Result<Standing> {
        let mut standing = Standing::default();
        site::take_rules(&SITES, source, &mut standing)?;
        if standing.rules.iter().any(|one| one.choice == Choice::FewStart) {
            source.replace(VARIABLE_START, "const int     min_ncols =")?;
        }
        Ok(standing)
    }
}

/// Whether the threshold decides between the two at `point`.
pub fn decides(thresholds: &Thresholds, point: &Point) -> bool {
    point.family() == Family::Dense && (2..=MAX_SMALL_N).contains(&point.n) && thresholds.few_can_run(point)
}

fn start(space: &Space) -> Part {
    let mut by_type = space.target.small_batches.thresholds.clone();
    by_type.retain(|_, thresholds| thresholds.few.is_some());
    let values = (2..=MAX_SMALL_N + 1).map(Value::FromTokens).collect();
    Part {
        patch: Patch::Few,
        types: by_type.keys().copied().collect(),
        rules: vec![RuleForm { choice: Choice::FewStart, values, bounds: Vec::new() }],
        rows: None,
        reaches: Box::new(move |point, _| by_type.get(&point.shape.ty).is_some_and(|own| decides(own, point))),
        extra_n: FEW_TOKENS,
        most_rules: Some(3),
    }
}

/// The kernel that the rule gives `point`, if there is one and it has a say there.
pub fn kernel(tuning: &TypeTuning, point: &Point, target: &Target) -> Option<Kernel> {
    let Value::FromTokens(least) = tuning.rules.get(&Choice::FewStart)?.value else { return None };
    let thresholds = target.small_batches.thresholds.get(&point.shape.ty).filter(|own| decides(own, point))?;
    Some(if point.n >= least { Kernel::MmqFew } else { thresholds.kernel_without_few(point) })
}
