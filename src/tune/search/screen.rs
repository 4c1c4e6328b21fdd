//! Screens all that one part could have a point run, on the points that its rules are fitted on.

use anyhow::Result;
use itertools::Itertools;

use super::scout::Finalists;
use super::{Leads, Search};
use crate::domain::{Candidate, Pick, Point, RowTable, Stage, TypeTuning, Value};
use crate::levers::{Knob, Part, RowSpace, Space};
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
    fn has(&self, part: &Part, knob: &Knob, value: Value) -> bool {
        self.leads.is_none_or(|leads| part.rows.is_none() || leads.has_value(knob, value))
    }
}

impl Search<'_> {
    /// `base` is what the earlier parts have decided.
    pub(super) fn screen(&mut self, space: Space, part: &Part, base: &TypeTuning, shortlist: &Shortlist) -> Result<()> {
        let base = &part.removed_from(base);
        self.screen_once(space, part, base, shortlist)?;
        // What upstream picks at an extra n was a guess the first time, and is known now.
        self.screen_once(space, part, base, shortlist)
    }

    fn screen_once(&mut self, space: Space, part: &Part, base: &TypeTuning, shortlist: &Shortlist) -> Result<()> {
        let needs = self.to_screen(space, part, base, shortlist);
        self.check_on_outliers(&needs)?;
        self.once(Stage::Screen, needs)
    }

    fn to_screen(&self, space: Space, part: &Part, base: &TypeTuning, shortlist: &Shortlist) -> Vec<Need> {
        let tunings = match self.case().carried(part, base) {
            Some(carried) => vec![base.clone(), carried],
            None => part.with_every_value(self.problem.ty, base, |knob, value| shortlist.has(part, knob, value)),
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
            if !part.reaches(space.target, &point, stock) {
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

fn launches_of_rows(rows: &RowSpace, finalists: &[Finalists], point: &Point, stock: Pick) -> Vec<Candidate> {
    if rows.set.fallback != point.shape.fallback() {
        return Vec::new();
    }
    let reach = rows.reach(point).all;
    let in_reach = finalists.iter().filter(|of_j| of_j.set == rows.set && reach.contains(&of_j.j));
    in_reach
        .flat_map(|of_j| of_j.settings.iter().flat_map(|setting| rows.launches(of_j.j, *setting, point, stock)))
        .collect()
}
