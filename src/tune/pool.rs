//! Has the types share their rules. A type keeps a rule of its own only where that pays for its lines.

use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::fit::{Fitted, Fitter, PartRules};
use crate::domain::{Comparison, Rule, TypeTuning};

/// What one more rule must save, as a share of one type's time, summed over the types that take it.
const RULE_PRICE: f64 = 0.01;

/// The tuning of each fitter's type, given what each has `fitted` by itself.
pub fn pool(fitters: &[Fitter], fitted: &[Fitted], most_rules: Option<usize>) -> Vec<TypeTuning> {
    let own_rules = fitters.iter().zip(fitted).map(|(fitter, own)| fitter.rules_of(&own.tuning)).collect_vec();
    let mut options = own_rules.iter().filter(|rules| !rules.is_empty()).unique().cloned().collect_vec();
    if options.len() <= 1 {
        return fitted.iter().map(|own| own.tuning.clone()).collect();
    }
    let cautious = options.iter().map(|option| options.iter().fold(option.clone(), most_cautious));
    let is_too_narrow = |rule: &Rule| rule.when.iter().any(|condition| rule.names_one_value(condition.quantity));
    let cautious = cautious.filter(|rules| !rules.values().any(is_too_narrow)).collect_vec();
    options = options.into_iter().chain(cautious).unique().collect();

    // What each type would make of each option, if it can take it at all.
    let outcomes: Vec<Vec<Option<Fitted>>> = (fitters, fitted, &own_rules)
        .into_par_iter()
        .map(|(fitter, own, own_rules)| {
            let adopt = |rules: &PartRules| {
                if rules == own_rules { Some(own.clone()) } else { fitter.adopt(rules, &own.tuning) }
            };
            options.iter().map(adopt).collect()
        })
        .collect();

    let chosen = match most_rules {
        Some(most_rules) => share(fitters, &outcomes, most_rules),
        None => fitted.iter().zip(&outcomes).map(|(own, of_type)| best_for_one_type(own, of_type)).collect(),
    };
    chosen.into_iter().map(|fitted| fitted.tuning).collect()
}

/// A fit is a local search, so another type's rules may suit a type better than its own.
fn best_for_one_type(own: &Fitted, outcomes: &[Option<Fitted>]) -> Fitted {
    outcomes.iter().flatten().fold(own, |best, other| if other.cost < best.cost { other } else { best }).clone()
}

/// Takes options one by one, each for the types that it helps.
fn share(fitters: &[Fitter], outcomes: &[Vec<Option<Fitted>>], most_rules: usize) -> Vec<Fitted> {
    let options = outcomes[0].len();
    let mut chosen = fitters.iter().map(Fitter::unchanged).collect_vec();
    for taken in 0..most_rules {
        let least = if taken == 0 { 0.0 } else { RULE_PRICE };
        let savings = (0..options).map(|option| (option, saving(&chosen, outcomes, option)));
        // The last rule goes to the types that have none yet, before it gives another a little more.
        let urgency = |option: usize| {
            if taken + 1 == most_rules { first_rules(fitters, &chosen, outcomes, option) } else { 0 }
        };
        // Of equal options, the first type's goes first.
        let paying = savings.filter(|(_, saving)| *saving > least).rev();
        let best = paying.max_by(|a, b| urgency(a.0).cmp(&urgency(b.0)).then(a.1.total_cmp(&b.1)));
        let Some((option, _)) = best else { break };
        for (current, of_type) in chosen.iter_mut().zip(outcomes) {
            if let Some(better) = of_type[option].as_ref().filter(|outcome| outcome.cost < current.cost) {
                *current = better.clone();
            }
        }
    }
    chosen
}

fn saving(chosen: &[Fitted], outcomes: &[Vec<Option<Fitted>>], option: usize) -> f64 {
    let of_types = chosen
        .iter()
        .zip(outcomes)
        .filter_map(|(current, of_type)| Some(current.cost - of_type[option].as_ref()?.cost));
    of_types.filter(|saving| *saving > 0.0).sum()
}

/// How many types that have no rule would gain from `option`.
fn first_rules(fitters: &[Fitter], chosen: &[Fitted], outcomes: &[Vec<Option<Fitted>>], option: usize) -> usize {
    let without_rule = izip!(fitters, chosen, outcomes).filter(|(fitter, current, _)| current.tuning == fitter.base);
    without_rule
        .filter(|(_, current, of_type)| of_type[option].as_ref().is_some_and(|one| one.cost < current.cost))
        .count()
}

/// `rules`, narrowed to where those of `other` with the same values hold too.
fn most_cautious(mut rules: PartRules, other: &PartRules) -> PartRules {
    for (choice, rule) in &mut rules {
        let Some(other) = other.get(choice).filter(|other| other.value == rule.value) else { continue };
        for condition in &other.when {
            let bounds = rule.bound(condition.quantity, condition.comparison).into_iter().chain([condition.bound]);
            let tightest = if condition.comparison == Comparison::AtLeast { bounds.max() } else { bounds.min() };
            *rule = rule.clone().with_bound(condition.quantity, condition.comparison, tightest);
        }
    }
    rules
}
