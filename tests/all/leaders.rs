//! Sweeps of many types, in which the later ones try only what the first three have come to.

use std::collections::BTreeSet;

use itertools::Itertools;
use mmq_tune::domain::{Candidate, Observation, Point, QuantType, RowSet, RowTable, Stage};
use mmq_tune::levers::Space;
use mmq_tune::sweep::plan;

use crate::decision::is_small;
use crate::rules::moe_time;
use crate::support::model_gpu::{ModelGpu, Swept, TREE, job, rules, target};

const FOUR_TYPES: &str = "--types q4_K,q6_K,q8_0,q5_K --model Qwen3-30B-A3B --ubatch 64,512 --no-grid";
const MOE_ROWS: RowSet = RowSet { table: RowTable::Moe, fallback: false };

fn followers(arch: &str, flags: &str) -> String {
    let target = target(&TREE, arch);
    let job = job(&target, flags);
    plan::lineup(Space { target: &target, policy: &job.policy }, &job).followers.iter().join(" ")
}

fn kernels_built(swept: &Swept) -> BTreeSet<Candidate> {
    let of_observation = |observation: &Observation| match observation {
        Observation::Built { rows, .. } => rows.keys().copied().collect(),
        _ => Vec::new(),
    };
    swept.log.iter().flat_map(of_observation).collect()
}

#[test]
fn a_type_follows_only_in_a_usual_search_on_a_charted_gpu_and_where_the_leaders_ran_its_matrices() {
    assert_eq!(followers("sm_90", FOUR_TYPES), "q5_K");
    assert_eq!(followers("sm_90", &format!("{FOUR_TYPES} --exhaustive")), "");
    assert_eq!(followers("gfx1100", FOUR_TYPES), "");
    assert_eq!(followers("sm_90", &format!("{FOUR_TYPES} --shape type_a=q5_K,m=768,k=1024,n_mats=8,n_used=2")), "");
    // Blackwell runs FP4 weights on other instructions.
    let with_fp4 = FOUR_TYPES.replace("q5_K", "q5_K,mxfp4");
    assert_eq!(followers("sm_90", &with_fp4), "q5_K mxfp4");
    assert_eq!(followers("sm_120", &with_fp4), "q5_K");
}

#[test]
fn a_follower_gets_the_leaders_gain_from_a_part_of_the_kernels() {
    let target = target(&TREE, "sm_90");
    let swept = ModelGpu::new(&target, &moe_time).resume(&job(&target, FOUR_TYPES), &[]);
    let (leader, follower) = (&swept[0], &swept[3]);
    assert!(follower.decision.tuning.rows[&MOE_ROWS].values().all(|setting| setting.nthreads == 128));
    assert_eq!(follower.decision.tuning, leader.decision.tuning);
    assert!(2 * kernels_built(follower).len() < kernels_built(leader).len());
}

#[test]
fn a_follower_keeps_no_row_that_only_the_leaders_gain_from() {
    let (target, q5_k): (_, QuantType) = (target(&TREE, "sm_90"), "q5_K".parse().unwrap());
    let time = |point: &Point, launch: Candidate, stage: Stage| {
        let spills = point.shape.ty == q5_k && launch.row().is_some_and(is_small);
        Some(moe_time(point, launch, stage)? * if spills { 3.0 } else { 1.0 })
    };
    let swept = ModelGpu::new(&target, &time).resume(&job(&target, FOUR_TYPES), &[]);
    let has_small_rows = |swept: &Swept| {
        let mut settings = swept.decision.tuning.rows.values().flat_map(|rows| rows.values());
        settings.any(|setting| setting.nthreads == 128)
    };
    assert_eq!(swept.iter().map(has_small_rows).collect_vec(), [true, true, true, false]);
    assert!(!rules(&swept[3].decision.tuning, "moe-width").is_empty());
}
