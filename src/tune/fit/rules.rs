//! Fits one knob's rules to all types at once.
//!
//! The rules are a list, of which the first that holds decides. It grows by the rule that saves most, as long as that
//! pays for its line, and each rule is then chosen again given the others. Every value is tried in every region, so
//! the result does not depend on where a search began.

use itertools::Itertools;
use rayon::prelude::*;

use super::board::Board;
use super::matrix::{self, Matrix, Region};
use super::price;
use crate::domain::{Rule, Tuning};
use crate::levers::{MOST_NAMED_TYPES, Part, RuleForm};

/// Each round grows the list, and then revises it.
const ROUNDS: usize = 2;
/// Prices end a list long before this.
const MOST_RULES: usize = 12;
/// Screening cannot tell two rules apart that differ by this share of the time that they change.
const TIE: f64 = 0.001;

/// A rule by its indices: of its value in the form, of its region, and of its types' matrices.
#[derive(Clone, PartialEq)]
struct Listed {
    value: usize,
    region: usize,
    types: Vec<usize>,
}

/// A rule that could take one place in the list.
struct Offer {
    rule: Listed,
    /// What it saves, less its price.
    profit: f64,
    /// What the points that it changes cost without it.
    changed_cost: f64,
    named_types: usize,
}

/// What one value in one region does for one type.
#[derive(Clone, Copy, Default)]
struct Effect {
    saving: f64,
    changed_cost: f64,
}

struct ListFit<'a> {
    form: &'a RuleForm,
    regions: Vec<Region>,
    matrices: Vec<Matrix>,
    /// The number of types that come to the knob's site, swept or not.
    seen_types: usize,
    min_gain: f64,
}

/// `tuning` with the best rules for `form` in place of those that it has. Only the types of `boards` may have one.
pub fn refit(part: &Part, form: &RuleForm, boards: &[&Board], mut tuning: Tuning) -> Tuning {
    let Some(first) = boards.first() else { return tuning };
    let regions = matrix::regions(form);
    let matrices = boards.par_iter().map(|board| Matrix::new(part, form, &regions, board, &tuning[&board.ty()]));
    let fit = ListFit {
        form,
        matrices: matrices.collect(),
        regions,
        seen_types: (form.knob.site.sees)(first.case().space.target).len(),
        min_gain: first.judges[0].min_gain(),
    };
    let list = fit.best_list();
    for (index, Matrix { ty, .. }) in fit.matrices.iter().enumerate() {
        let own = list.iter().filter(|listed| listed.types.contains(&index)).map(|listed| fit.rule(listed));
        tuning.insert(*ty, tuning[ty].with_rules(form.knob.name, own.collect()));
    }
    tuning
}

impl ListFit<'_> {
    fn rule(&self, listed: &Listed) -> Rule {
        Rule { value: self.form.values[listed.value], when: self.regions[listed.region].clone() }
    }

    fn best_list(&self) -> Vec<Listed> {
        let mut list = Vec::new();
        for _ in 0..ROUNDS {
            let before = list.clone();
            while list.len() < MOST_RULES && self.grow(&mut list) {}
            if list.len() < 2 || list == before {
                break;
            }
            self.revise(&mut list);
        }
        list
    }

    /// Adds a rule for what the others leave, or an exception in front of them. Says whether any pays.
    fn grow(&self, list: &mut Vec<Listed>) -> bool {
        let places = [0, list.len()].into_iter().dedup();
        let offers = places.filter_map(|place| Some((place, self.best_at(list, place)?)));
        let Some((place, offer)) = offers.max_by(|(_, a), (_, b)| a.profit.total_cmp(&b.profit)) else { return false };
        list.insert(place, offer.rule);
        true
    }

    /// An early rule was a compromise between points that later rules have since taken.
    fn revise(&self, list: &mut Vec<Listed>) {
        for place in (0..list.len()).rev() {
            list.remove(place);
            if let Some(offer) = self.best_at(list, place) {
                list.insert(place, offer.rule);
            }
        }
    }

    /// The rule that pays most at `place`. Among those that tie with it, the simplest.
    fn best_at(&self, list: &[Listed], place: usize) -> Option<Offer> {
        let at_lines: Vec<_> =
            (0..self.matrices.len()).into_par_iter().map(|ty| self.at_lines(ty, list, place)).collect();
        let in_region = |region: usize| self.offers_in(region, &at_lines);
        let mut offers: Vec<Offer> = (0..self.regions.len()).into_par_iter().flat_map_iter(in_region).collect();
        // Two equal rules would be written as one, with a longer list of types.
        offers.retain(|offer| {
            list.iter().all(|other| (other.value, other.region) != (offer.rule.value, offer.rule.region))
        });

        let best = offers.iter().max_by(|a, b| a.profit.total_cmp(&b.profit))?;
        let least_profit = best.profit - TIE * best.changed_cost.min(1.0);
        let ties = offers.into_iter().filter(|offer| offer.profit >= least_profit);
        ties.min_by_key(|offer| {
            (self.regions[offer.rule.region].len(), offer.rule.value, offer.rule.region, offer.named_types)
        })
    }

    /// What each line of a type costs under `list`, or `None` if a rule before `place` takes it.
    fn open_costs(&self, ty: usize, list: &[Listed], place: usize) -> Vec<Option<f64>> {
        let Matrix { lines, within, .. } = &self.matrices[ty];
        let mut costs = lines.iter().map(|line| Some(line.without_rule)).collect_vec();
        for (position, listed) in list.iter().enumerate().rev().filter(|(_, listed)| listed.types.contains(&ty)) {
            for &line in within[listed.region].iter().flatten() {
                if let Some(cost) = lines[line].with_value[listed.value] {
                    costs[line] = (position >= place).then_some(cost);
                }
            }
        }
        costs
    }

    /// What a rule at `place` would do at each line of a type, for each value in turn. Most of a fit's time goes to
    /// summing these, so they lie side by side.
    fn at_lines(&self, ty: usize, list: &[Listed], place: usize) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (line, before) in self.matrices[ty].lines.iter().zip(self.open_costs(ty, list, place)) {
            effects.extend(line.with_value.iter().map(|after| match before.zip(*after) {
                Some((before, after)) if after != before => Effect { saving: before - after, changed_cost: before },
                _ => Effect::default(),
            }));
        }
        effects
    }

    /// For each value that pays in `region`.
    fn offers_in(&self, region: usize, at_lines: &[Vec<Effect>]) -> Vec<Offer> {
        let by_type = self.matrices.iter().zip(at_lines).map(|(matrix, lines)| self.effects(matrix, region, lines));
        let by_type = by_type.collect_vec();
        let offer = |value: usize| {
            let effects = by_type.iter().map(|by_value| by_value[value]).collect_vec();
            let offers =
                self.sets_of_types(&effects).map(|types| self.offer(Listed { value, region, types }, &effects));
            offers.into_iter().flatten().max_by(|a, b| a.profit.total_cmp(&b.profit))
        };
        (0..self.form.values.len()).filter_map(offer).collect()
    }

    /// For each value. `None` if the type may not have such a rule, or would be slower on the whole.
    fn effects(&self, matrix: &Matrix, region: usize, at_lines: &[Effect]) -> Vec<Option<Effect>> {
        let values = self.form.values.len();
        let Some(within) = &matrix.within[region] else { return vec![None; values] };
        let mut effects = vec![Effect::default(); values];
        for line in within {
            for (effect, at_line) in effects.iter_mut().zip(&at_lines[line * values..][..values]) {
                effect.saving += at_line.saving;
                effect.changed_cost += at_line.changed_cost;
            }
        }
        let if_usable = |(effect, value): (Effect, _)| {
            let is_harmless = effect.saving >= -TIE * effect.changed_cost;
            (is_harmless && matrix.allows(value, &self.regions[region])).then_some(effect)
        };
        effects.into_iter().zip(self.form.values.iter().copied()).map(if_usable).collect()
    }

    /// The two ways to say which types a rule is for: name those that gain most, or name the exceptions.
    fn sets_of_types(&self, effects: &[Option<Effect>]) -> [Vec<usize>; 2] {
        let saving = |ty: &usize| effects[*ty].map_or(0.0, |effect| effect.saving);
        let usable = effects.iter().positions(Option::is_some).collect_vec();
        let paying = usable.iter().copied().filter(|ty| saving(ty) > price::TYPE_NAME);
        let by_saving = paying.sorted_by(|a, b| saving(b).total_cmp(&saving(a)));
        [by_saving.take(self.most_named_types()).sorted().collect(), usable]
    }

    /// A sweep that leaves out more types than a rule may name has no choice but to name its own.
    fn most_named_types(&self) -> usize {
        let has_most_types = self.matrices.len() + MOST_NAMED_TYPES >= self.seen_types;
        if has_most_types { MOST_NAMED_TYPES } else { usize::MAX }
    }

    /// `None` unless the rule pays for its line, and gains what any change must.
    fn offer(&self, rule: Listed, effects: &[Option<Effect>]) -> Option<Offer> {
        let own = rule.types.iter().filter_map(|ty| effects[*ty]);
        let saving: f64 = own.clone().map(|effect| effect.saving).sum();
        let changed_cost: f64 = own.map(|effect| effect.changed_cost).sum();
        let named_types = price::named_types(rule.types.len(), self.seen_types);
        let profit =
            saving - price::of_rule(price::free_conditions(self.form, &self.regions[rule.region]), named_types);
        let gains_enough = f64::ln(changed_cost / (changed_cost - saving)) >= self.min_gain;
        (profit > 0.0 && gains_enough && named_types <= self.most_named_types()).then_some(Offer {
            rule,
            profit,
            changed_cost,
            named_types,
        })
    }
}
