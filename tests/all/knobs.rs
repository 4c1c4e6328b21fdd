//! Files of knobs, and `refine`'s search on invented, noisy timings.

use std::collections::BTreeMap;

use anyhow::Result;
use itertools::{Itertools, iproduct};
use mmq_tune::domain::{Call, CallRule, ModelKnob, ModelObservation, Step};
use mmq_tune::levers::model_knobs::KnobList;
use mmq_tune::tune::refine::{Calls, Model, ModelBench, ModelEvidence, Outcome, Reach, Refining, Variant};
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::parsers::seeded;
use crate::support::model_gpu::TREE;
use crate::support::*;

const KNOB: &str = r#"version = 1

[knob.mine]
file = "ggml/src/ggml-cuda/fattn.cu"
function = "ggml_cuda_get_best_fattn_kernel"
below = "const bool can_use_vector_kernel = …;"
kinds = { keys = "K->type" }
sizes = { depth = "K->ne[1]", tokens = "Q->ne[1]" }
try = ["return BEST_FATTN_KERNEL_TILE;", "return BEST_FATTN_KERNEL_VEC;"]
"#;

fn check(text: &str) -> Ran {
    let folder = scratch();
    std::fs::write(folder.path().join("knobs.toml"), text).unwrap();
    tool_in(&folder, "check --arch sm_90 --knobs knobs.toml")
}

#[test]
fn a_file_as_people_save_it_gives_the_same_knobs() {
    let clean = check(KNOB).ok().out;
    has(&clean, &["mine (2 values)"]);
    let as_on_windows = format!("\u{feff}{}", KNOB.replace('\n', "\r\n").replace('/', "\\\\"));
    let as_typed = KNOB.replace("version = 1", "").replace("ggml/src/ggml-cuda/", "").replace("bool can", "bool   can");
    for text in [as_on_windows, as_typed, KNOB.replace("[knob.", "[knobs.")] {
        assert_eq!(check(&text).ok().out, clean);
    }
}

#[test]
fn a_bad_file_gets_its_line_and_the_cause() {
    let unreadable: [(&str, &str, &[&str]); 9] = [
        ("version = 1", "version = 2", &["its version is 2"]),
        ("try = [", "try = ", &["line 9"]),
        ("function =", "funktion =", &["line 5", "unknown field `funktion`"]),
        ("below =", "find = 'x'\nbelow =", &["line 3", "exactly one of `find`, `above` and `below`"]),
        ("ggml-cuda/fattn.cu", "ggml-cuda/../../../secret.cu", &["line 3", "directly in ggml/src/ggml-cuda"]),
        ("fattn.cu", "ggml-cuda.cu", &["line 3", "move the code to another file"]),
        ("kinds =", "rule = '@cod@'\nkinds =", &["line 3", "has @cod@"]),
        ("kinds =", "ranges = { a = 'a', b = 'b' }\nkinds =", &["line 3", "the limit of 3"]),
        ("knob.mine", "knob.attention-kernel", &["give yours another name"]),
    ];
    unreadable.iter().for_each(|(from, to, cause)| _ = check(&KNOB.replace(from, to)).fails(1, cause));
    check("").fails(1, &["it has no knob"]);

    for (from, to) in [("can_use_vector", "cannot_use_vector"), ("get_best", "get_worst"), ("fattn.cu", "gone.cu")] {
        has(&check(&KNOB.replace(from, to)).fails(1, &[]).out, &["the knob mine does not fit this tree: line 3: ", to]);
    }
}

fn list_of(text: &str) -> Result<KnobList> {
    let folder = scratch();
    std::fs::write(folder.path().join("knobs.toml"), text).unwrap();
    KnobList::new(&[], Some(&folder.path().join("knobs.toml")))
}

fn steps() -> Vec<Step> {
    let caches = ["f16", "q8_0"].map(|name| [name.parse().unwrap(); 2]);
    let small = iproduct!(caches, [0, 8192, 32768], [1, 2, 8, 512]).chain([(caches[0], 0, 2048)]);
    small.map(|(cache, depth, tokens)| Step { cache, depth, tokens }).sorted().collect()
}

fn call_at(step: Step) -> Call {
    Call {
        kind: vec![step.cache[0].to_string()],
        sizes: vec![(step.depth + step.tokens.max(256)).into(), step.tokens.into()],
    }
}

/// The true speedup of each value at each step. `None` is a crash.
type Truth = BTreeMap<(Step, usize), Option<f32>>;

fn speedup(truth: &Truth, rules: &[CallRule], step: Step) -> Option<f32> {
    rules.iter().find(|rule| rule.holds(&call_at(step))).map_or(Some(1.0), |rule| truth[&(step, rule.value)])
}

struct Invented<'a> {
    truth: &'a Truth,
    noise: Pcg64Mcg,
    journal: Vec<ModelObservation>,
}

impl ModelBench for Invented<'_> {
    fn calls(&mut self, _: usize, step: Step) -> Result<Outcome<Vec<Calls>>> {
        Ok(Ok(vec![vec![(call_at(step), 32)]]))
    }

    fn prepare(&mut self, _: &[&Variant]) -> Result<()> {
        Ok(())
    }

    fn time(&mut self, reach: &Reach, variant: Option<&Variant>) -> Result<Outcome<f32>> {
        let speedup = speedup(self.truth, variant.map_or(&[], |variant| &variant.rules), reach.step);
        Ok(speedup.map(|speedup| 100.0 * speedup * self.noise.random_range(0.99..1.01)).ok_or("crashed".into()))
    }

    fn keep(&mut self, observation: &ModelObservation) -> Result<()> {
        self.journal.push(observation.clone());
        Ok(())
    }

    fn say(&self, _: &str) {}
}

/// The rules, and what was measured beyond `earlier`.
fn refine(truth: &Truth, earlier: &[ModelObservation]) -> (Vec<CallRule>, Vec<ModelObservation>) {
    let knobs: Vec<ModelKnob> = list_of(KNOB).unwrap().offered(&TREE, "sm_90".parse().unwrap()).knobs;
    let models = [Model { title: "invented".into(), stamp: "stamp".into(), steps: steps() }];
    let mut bench = Invented { truth, noise: Pcg64Mcg::seed_from_u64(0), journal: Vec::new() };
    let mut refining =
        Refining { knobs: &knobs, models: &models, evidence: ModelEvidence::new(earlier), bench: &mut bench };
    (refining.run().unwrap().knobs.remove(0).rules, bench.journal)
}

fn truth_of(speedup: impl Fn(Step, usize) -> Option<f32>) -> Truth {
    iproduct!(steps(), 0..2).map(|(step, value)| ((step, value), speedup(step, value))).collect()
}

#[test]
fn a_gain_at_depth_gets_one_rule_that_is_open_in_size_and_closed_in_kind() {
    let gains = |step: Step| step.cache[0].to_string() == "q8_0" && step.depth > 0 && step.tokens <= 2;
    let truth = truth_of(|step, value| Some(if value == 1 && gains(step) { 1.3 } else { 0.9 }));
    let (rules, journal) = refine(&truth, &[]);
    let [rule] = &rules[..] else { panic!("{rules:?}") };
    let holds = |cache: &str, cells: u64, tokens: u64| {
        rule.holds(&Call { kind: vec![cache.into()], sizes: vec![cells, tokens] })
    };
    assert!(rule.value == 1 && holds("q8_0", 8192, 1) && holds("q8_0", 1 << 20, 2));
    assert!(!holds("q8_0", 4096, 1) && !holds("q8_0", 8192, 3) && !holds("f16", 8192, 1) && !holds("q4_0", 8192, 1));
    assert_eq!(refine(&truth, &journal), (rules, Vec::new()));
}

#[test]
fn noise_gives_no_rule_nor_does_a_gain_at_one_depth_short_of_the_deepest() {
    assert_eq!(refine(&truth_of(|_, _| Some(1.0)), &[]).0, []);
    for depth in [0, 8192] {
        assert_eq!(refine(&truth_of(|step, _| Some(if step.depth == depth { 1.1 } else { 0.9 })), &[]).0, []);
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_step_loses_or_crashes_under_the_rules_and_a_large_gain_is_taken(
        speedups in prop::collection::vec(prop::option::weighted(0.98, 0.9f32..1.2), 2 * steps().len()),
    ) {
        let truth: Truth = iproduct!(steps(), 0..2).zip(speedups).collect();
        let (rules, _) = refine(&truth, &[]);
        let with_rules = steps().into_iter().map(|step| speedup(&truth, &rules, step)).collect_vec();
        prop_assert!(with_rules.iter().all(|speedup| speedup.is_some_and(|speedup| speedup > 0.98)), "{with_rules:?}");
        let never_crashes = truth.values().all(Option::is_some);
        let gains_at_the_end = truth.iter().any(|((step, _), speedup)| (step.depth, step.tokens) == (32768, 1) && *speedup > Some(1.1));
        prop_assert!(!never_crashes || !gains_at_the_end || with_rules.iter().flatten().any(|speedup| *speedup > 1.05));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_without_a_panic(cut in 0..KNOB.len(), length in 0..12usize, put in "[@…'\"\\\\(){}=.,a-z0-9 \n]{0,4}") {
        let damaged: String = KNOB.chars().take(cut).chain(put.chars()).chain(KNOB.chars().skip(cut + length)).collect();
        match list_of(&damaged) {
            Ok(list) => {
                let offered = list.offered(&TREE, "sm_90".parse().unwrap());
                prop_assert_eq!(offered.knobs.len() + offered.left_out.len(), 1);
            }
            Err(error) => prop_assert!(error.to_string().contains("knobs.toml")),
        }
    }
}
