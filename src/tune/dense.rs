//! Decides whether dense matrices with few tiles get narrower ones, in one class.

use itertools::Itertools;

use super::judge::{Judge, Voter};
use crate::upstream::tuning::{ClassTuning, DenseRule};

pub fn decide(judge: &mut Judge, class: &ClassTuning, fallback: bool, voters: &[Voter]) -> Option<DenseRule> {
    let dense = voters.iter().filter(|voter| voter.point.moe.is_none()).copied().collect_vec();
    let with = |rule: DenseRule| ClassTuning { dense: Some(rule), ..class.clone() };
    let describe = |rule: DenseRule| {
        format!("dense{}: a tile per {} SMs", if fallback { " (fallback)" } else { "" }, rule.sms_per_tile)
    };
    let before = judge.class_cost(class, &dense);
    let mut options = Vec::new();
    for rule in DenseRule::ALL {
        let tuned = with(rule);
        let choices = dense.iter().map(|voter| (*voter, judge.candidate(&tuned, &voter.point))).collect_vec();
        judge.note_if_refused(describe(rule), choices.into_iter());
        options.push((judge.class_cost(&tuned, &dense), rule));
    }
    let ranked = options.into_iter().filter(|(cost, _)| *cost < before).sorted_by(|a, b| a.0.total_cmp(&b.0));
    ranked.map(|(_, rule)| rule).find(|rule| {
        let (change, tuned) = (describe(*rule), with(*rule));
        judge.loses_nothing(&change, &tuned, fallback, voters) && judge.gains(&change, class, &tuned, &dense)
    })
}
