//! Holds a fresh tuning against the standing one, which our merged patches have put into the tree.
//!
//! Both were fitted against the bare tree. What stands stays unless the fresh one beats it, by the same proof that a
//! change needs against stock. So a second sweep of a GPU seldom writes anything.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::judge::{Judge, Need};
use super::proof::is_clear_gain;
use crate::domain::stats::{self, Estimate, Term};
use crate::domain::{Pick, Point, TypeTuning};
use crate::levers::Part;

/// For one type.
pub struct Challenge<'a> {
    cards: &'a [Judge<'a>],
    standing: &'a TypeTuning,
    /// The standing tuning, with each part of the fresh one that has won.
    pub tuning: TypeTuning,
    pub needs: BTreeSet<Need>,
}

/// What two tunings run at a point where they differ.
struct Pair<'a> {
    judge: &'a Judge<'a>,
    before: Need,
    after: Need,
}

impl<'a> Challenge<'a> {
    pub fn new(cards: &'a [Judge<'a>], fresh: &TypeTuning) -> Challenge<'a> {
        let (space, ty) = (cards[0].case.space, cards[0].case.problem.ty);
        let standing = space.target.standing(ty);
        let mut challenge = Challenge { cards, standing, tuning: standing.clone(), needs: BTreeSet::new() };
        if *standing == TypeTuning::STOCK {
            return Challenge { tuning: fresh.clone(), ..challenge };
        }
        challenge.ask_for_the_baseline();
        let parts = space.parts().into_iter().filter(|part| part.types.contains(&ty)).collect_vec();
        for part in &parts {
            challenge.try_parts(std::slice::from_ref(part), fresh);
        }
        // Some parts win only together.
        challenge.try_parts(&parts, fresh);
        challenge
    }

    /// The report's stock side is what stands.
    fn ask_for_the_baseline(&mut self) {
        let pairs = self.pairs(&TypeTuning::STOCK, self.standing);
        let reported = pairs.iter().filter(|pair| pair.judge.case.problem.reported.contains(&pair.after.point));
        self.needs.extend(reported.flat_map(Pair::missing));
    }

    fn try_parts(&mut self, parts: &[Part], fresh: &TypeTuning) {
        let challenger = parts.iter().fold(self.tuning.clone(), |tuning, part| part.copied(fresh, &tuning));
        if challenger != self.tuning && self.gains(&challenger, &parts[0]) && self.loses_nothing(&challenger) {
            self.tuning = challenger;
        }
    }

    fn gains(&mut self, challenger: &TypeTuning, part: &Part) -> bool {
        let mut terms = Vec::new();
        for card in self.cards {
            let weights = card.case.problem.weights(card.case.evidence, part);
            for pair in pairs_on(card, &self.tuning, challenger) {
                let Some(&time) = weights.get(&pair.after.point) else { continue };
                self.needs.extend(pair.missing());
                // As in the proof, a point without samples counts as gaining nothing.
                let (before, after) = pair.confirmed().unwrap_or_default();
                terms.push(Term { time, before, after });
            }
        }
        is_clear_gain(stats::combined(&terms), self.cards[0].min_gain())
    }

    /// Whichever of the patches that change are applied.
    fn loses_nothing(&mut self, challenger: &TypeTuning) -> bool {
        let mut holds = true;
        for patches in challenger.patches_unlike(self.standing).into_iter().powerset() {
            for pair in self.pairs(self.standing, &self.standing.with_patches_of(challenger, &patches)) {
                let limit = pair.judge.loss_limit();
                let gain = pair.confirmed().map(|(before, after)| stats::between(before, after));
                match gain {
                    _ if pair.judge.case.objection(pair.after.candidate).is_some() => return false,
                    Some(gain) if gain.gain >= limit => continue,
                    Some(gain) if gain.high < limit => return false,
                    Some(_) => self.needs.extend(pair.sides().filter(|need| pair.judge.may_sample(*need))),
                    None => self.needs.extend(pair.missing()),
                }
                holds = false;
            }
        }
        holds
    }

    fn pairs(&self, before: &TypeTuning, after: &TypeTuning) -> Vec<Pair<'a>> {
        self.cards.iter().flat_map(|card| pairs_on(card, before, after)).collect()
    }
}

fn pairs_on<'a>(judge: &'a Judge<'a>, before: &TypeTuning, after: &TypeTuning) -> Vec<Pair<'a>> {
    let case = judge.case;
    let pair_at = |(point, stock): (Point, Pick)| {
        let need = |tuning: &TypeTuning| Need { point, candidate: case.space.candidate(tuning, &point, stock) };
        Pair { judge, before: need(before), after: need(after) }
    };
    case.measured().map(pair_at).filter(|pair| pair.before != pair.after).collect()
}

impl Pair<'_> {
    fn sides(&self) -> impl Iterator<Item = Need> + use<> {
        [self.before, self.after].into_iter()
    }

    fn confirmed(&self) -> Option<(Estimate, Estimate)> {
        self.judge.confirmed(self.before).zip(self.judge.confirmed(self.after))
    }

    /// The sides that have no samples, and can get some.
    fn missing(&self) -> Vec<Need> {
        let is_missing = |need: &Need| self.judge.confirmed(*need).is_none() && self.judge.may_sample(*need);
        self.sides().filter(|need| is_missing(need) && self.judge.case.objection(need.candidate).is_none()).collect()
    }
}
