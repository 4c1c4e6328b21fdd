//! The changes that would gain most on top of a fitted tuning, and that a loss at some point has ruled out.

use itertools::Itertools;

use super::Fitter;
use super::board::{Board, screened_gain};
use crate::domain::{Rule, TypeTuning};
use crate::levers::RuleForm;
use crate::tune::judge::{Outlook, Refusal, times};

/// Another tuning, and what sets it apart in words.
type Alternative = (String, TypeTuning);

impl Fitter<'_> {
    /// At most one for each knob and each row of the type at `index`.
    pub fn refusals(&self, index: usize, tuning: &TypeTuning) -> Vec<Refusal> {
        let board = &self.boards[index];
        let mut groups = self.part.forms_of(board.ty()).map(|form| wider_rules(form, tuning)).collect_vec();
        for set in &self.rows[index].sets {
            for slot in set.slots() {
                let options = set.options(tuning, slot).into_iter();
                groups.push(options.map(|option| (set.describe(&option, slot), option)).collect());
            }
        }
        groups.into_iter().filter_map(|alternatives| refusal(board, tuning, alternatives)).collect()
    }
}

/// `tuning` with one more rule: any value wherever it can hold, or one of its own with one bound a step wider.
fn wider_rules(form: &RuleForm, tuning: &TypeTuning) -> Vec<Alternative> {
    let own = tuning.rules_of(form.knob.name);
    let mut wider = form.values.iter().map(|value| form.widest(*value)).collect_vec();
    for (rule, bound) in own.iter().cartesian_product(&form.bounds) {
        let present = rule.bound(bound.quantity, bound.comparison);
        let next = bound.values.iter().copied().skip_while(|value| Some(*value) != present).nth(1);
        if next.is_some() || !bound.is_required {
            wider.push(rule.clone().with_bound(bound.quantity, bound.comparison, next));
        }
    }
    let with = |rule: Rule| (form.knob.describe(&rule), tuning.with_rules(form.knob.name, [own, &[rule]].concat()));
    wider.into_iter().map(with).collect()
}

/// The alternative that gains most, if it makes some point lose.
fn refusal(board: &Board, tuning: &TypeTuning, alternatives: Vec<Alternative>) -> Option<Refusal> {
    let with_gains = alternatives.into_iter().map(|(words, other)| {
        let differences = board.differences(tuning, &other);
        (screened_gain(&differences), words, differences)
    });
    let tempting = with_gains.filter(|(gain, ..)| *gain >= board.judges[0].min_gain());
    let (gain, change, differences) = tempting.max_by(|(a, ..), (b, ..)| a.total_cmp(b))?;
    let losses = differences.iter().filter_map(|one| match one.entry.outlook(one.after) {
        Outlook::Loss(loss) => Some((loss, one.entry.point)),
        _ => None,
    });
    let (loss, point) = losses.min_by(|(a, _), (b, _)| a.total_cmp(b))?;
    let reason = format!("{} over the points that it changes, but {}", times(gain), times(loss));
    Some(Refusal { change, reason, point: Some(point) })
}
