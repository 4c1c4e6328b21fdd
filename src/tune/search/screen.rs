//! Screens all that one part could have a point run, on the points that its rules are fitted on.

use anyhow::Result;
use itertools::Itertools;

use super::scout::Finalists;
use super::{Leads, Search};
use crate::domain::{Candidate, Choice, Pick, Point, RowTable, Stage, TypeTuning, Value};
use crate::levers::{Part, RowSpace, Space};
use crate::tune::judge::Need;

/// What is worth screening.
pub struct Shortlist<'a> {
    pub finalists: &'a [Finalists],
    /// Of a follower.
    pub leads: Option<&'a Leads>,
}

impl<'a> Shortlist<'a> {
    /// With every value of every rule.
    pub fn open(finalists: &'a [Finalists]) -> Shortlist<'a> {
        Shortlist { finalists, leads: None }
    }

    /// The leaders' rows were fitted for the leaders' rules, so a follower takes both.
    fn has(&self, part: &Part, choice: Choice, value: Value) -> bool {
        self.leads.is_none_or(|leads| part.rows.is_none() || leads.has_value(choice, value))
    }
}

impl Search<'_> {
    /// `base` is what the earlier parts have decided.
    pub(super) fn screen(&mut self, space: Space, part: &Part, base: &TypeTuning, shortlist: &Shortlist) -> Result<()> {
        // What upstream picks at an extra n is a guess the first time, and known the second.
        for _ in 0..if part.extra_n.is_empty() { 1 } else { 2 } {
            let needs = self.to_screen(space, part, base, shortlist);
            self.check_on_outliers(&needs)?;
            self.once(Stage::Screen, needs)?;
        }
        Ok(())
    }

    fn to_screen(&self, space: Space, part: &Part, base: &TypeTuning, shortlist: &Shortlist) -> Vec<Need> {
        let tunings = match self.case().carried(part, base) {
            Some(carried) => vec![base.clone(), carried],
            None => with_every_value(part, base, shortlist),
        };
        let sets = part
            .rows
            .into_iter()
            .flat_map(RowTable::sets)
            .map(|set| RowSpace::new(space, self.problem.ty, set))
            .collect_vec();
        let mut needs = Vec::new();
        for point in self.problem.fitted.iter().copied().chain(self.problem.extra_points(part)) {
            let stock = self.case().pick(&point);
            if !(part.reaches)(&point, stock) {
                continue;
            }
            let of_rules = tunings.iter().map(|tuning| space.launch(tuning, &point, stock));
            let of_rows = sets.iter().flat_map(|rows| launches_of_rows(rows, shortlist.finalists, &point, stock));
            let launches = of_rules.chain(of_rows).unique().collect_vec();
            // With only the launch that the earlier parts give it, there is nothing to choose.
            if launches.len() > 1 {
                let candidates = launches.into_iter().map(|launch| space.as_candidate(launch, &point, stock));
                needs.extend(
                    candidates
                        .filter(|candidate| *candidate != Candidate::Stock)
                        .map(|candidate| Need { point, candidate }),
                );
            }
        }
        needs
    }
}

/// `base` alone, and with each combination of the part's values that are on the shortlist.
fn with_every_value(part: &Part, base: &TypeTuning, shortlist: &Shortlist) -> Vec<TypeTuning> {
    let mut tunings = vec![base.clone()];
    for form in &part.rules {
        let values = form.values.iter().filter(|value| shortlist.has(part, form.choice, **value));
        for (mut tuning, value) in tunings.clone().into_iter().cartesian_product(values) {
            tuning.rules.insert(form.choice, form.widest(*value));
            tunings.push(tuning);
        }
    }
    tunings
}

fn launches_of_rows(rows: &RowSpace, finalists: &[Finalists], point: &Point, stock: Pick) -> Vec<Candidate> {
    if rows.set.fallback != point.shape.fallback() {
        return Vec::new();
    }
    let reach = rows.reach(point).all;
    let in_reach = finalists.iter().filter(|of_j| of_j.set == rows.set && reach.contains(&of_j.j));
    in_reach.flat_map(|of_j| of_j.settings.iter().map(|setting| rows.launch(of_j.j, *setting, point, stock))).collect()
}
