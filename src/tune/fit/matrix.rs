//! What each value of one knob would do at each point of one type, with all other knobs as they are.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::board::{Board, Duty, Entry};
use crate::domain::{Condition, Point, QuantType, Rule, TypeTuning, Value};
use crate::levers::{Bound, Part, RuleForm};

/// The costs at one point. An objection is part of them.
pub struct Line {
    pub without_rule: f64,
    /// For each value of the form, unless the knob leaves the point to the next rule.
    pub with_value: Vec<Option<f64>>,
}

pub struct Matrix {
    pub ty: QuantType,
    /// Only the points at which some value changes something.
    pub lines: Vec<Line>,
    /// For each region, the lines within it. `None` where this type has not been measured for such a rule.
    pub within: Vec<Option<Vec<usize>>>,
    /// Another run's rules, if only those are tried.
    carried: Option<Vec<Rule>>,
}

/// The conditions of a rule, without its value.
pub type Region = Vec<Condition>;

/// Beside those that are required.
const MOST_CONDITIONS: usize = 3;

/// Every region that a rule of `form` may have. Those with fewer conditions come first, and then the more cautious.
pub fn regions(form: &RuleForm) -> Vec<Region> {
    let (required, free): (Vec<&Bound>, Vec<&Bound>) = form.bounds.iter().partition(|bound| bound.is_required);
    let mut regions = Vec::new();
    for chosen in free.into_iter().powerset().take_while(|chosen| chosen.len() <= MOST_CONDITIONS) {
        let each_bound = required.iter().chain(&chosen).map(|bound| bound.values.iter().map(|value| bound.at(*value)));
        regions.extend(each_bound.multi_cartesian_product().map(|region| region.into_iter().sorted().collect_vec()));
    }
    regions.retain(|region| {
        let rule = Rule { value: Value::YES, when: region.clone() };
        !region.iter().any(|condition| rule.names_one_value(condition.quantity))
    });
    regions
}

impl Matrix {
    pub fn new(part: &Part, form: &RuleForm, regions: &[Region], board: &Board, tuning: &TypeTuning) -> Matrix {
        let name = form.knob.name;
        let without = board.both(tuning.with_rules(name, Vec::new()));
        let always = |value: &Value| board.both(tuning.with_rules(name, vec![Rule::always(*value)]));
        let with_each = form.values.iter().map(always).collect_vec();

        let (mut entries, mut lines): (Vec<&Entry>, Vec<Line>) = (Vec::new(), Vec::new());
        for entry in &board.entries {
            let (target, before) = (entry.judge.case.space.target, entry.runs(&without));
            let is_in_scope = form.knob.in_scope(&entry.point, target.limits.sms);
            let applies = |value: &Value| is_in_scope && (form.knob.applies)(target, &entry.point, *value);
            let after =
                form.values.iter().zip(&with_each).map(|(value, with)| applies(value).then(|| entry.runs(with)));
            let after = after.collect_vec();
            if after.iter().flatten().any(|runs| *runs != before) {
                let cost = |runs| board.score_at(entry, runs).strict_cost();
                lines.push(Line {
                    without_rule: cost(before),
                    with_value: after.iter().map(|runs| runs.map(cost)).collect(),
                });
                entries.push(entry);
            }
        }

        let carried = board.case().carried(part, &board.base).map(|carried| carried.rules_of(name).to_vec());
        let widest = carried.clone().unwrap_or_else(|| vec![form.widest(form.values[0])]);
        let unmeasured = unmeasured_thresholds(form, board, &entries, &tuning.with_rules(name, widest));
        let is_measured = |region: &&Region| !region.iter().any(|condition| unmeasured.contains(condition));
        let at_each_line = |one: &Condition| {
            (*one, entries.iter().map(|entry| one.holds(&entry.point, entry.judge.case.space.sms())).collect())
        };
        let holds: BTreeMap<Condition, Vec<bool>> = regions.iter().flatten().unique().map(at_each_line).collect();
        let lines_within = |region: &Region| {
            let mut within = (0..lines.len()).collect_vec();
            for holds_at in region.iter().map(|condition| &holds[condition]) {
                within.retain(|line| holds_at[*line]);
            }
            within
        };
        Matrix {
            ty: board.ty(),
            within: regions.iter().map(|region| Some(region).filter(is_measured).map(lines_within)).collect(),
            carried,
            lines,
        }
    }

    /// A carried rule is timed only where it holds, so nothing would show a loss beyond that.
    pub fn allows(&self, value: Value, region: &Region) -> bool {
        let Some(carried) = &self.carried else { return true };
        let rule = Rule { value, when: region.clone() };
        carried.iter().any(|widest| rule.lies_within(widest))
    }
}

/// A threshold may lie only at an n at which every shape that it is fitted on has been measured, or is one that the
/// rule cannot change there. `widest` has the knob's rules that reach furthest.
fn unmeasured_thresholds(form: &RuleForm, board: &Board, entries: &[&Entry], widest: &TypeTuning) -> Vec<Condition> {
    let (case, without) = (board.case(), widest.with_rules(form.knob.name, Vec::new()));
    let is_missing = |point: Point| {
        let launch = |tuning: &TypeTuning| case.space.launch(tuning, &point, case.pick(&point));
        case.evidence.pick(&point).is_none() && case.problem.may_probe(&point) && launch(widest) != launch(&without)
    };
    let fitted =
        entries.iter().filter(|entry| entry.duty == Duty::Fit).map(|entry| entry.point.shape).unique().collect_vec();
    let thresholds = form.bounds.iter().filter(|bound| bound.is_threshold());
    let mut conditions = thresholds.flat_map(|bound| bound.values.iter().map(|n| bound.at(*n))).collect_vec();
    conditions.retain(|condition| fitted.iter().any(|shape| is_missing(shape.at(condition.bound))));
    conditions
}
