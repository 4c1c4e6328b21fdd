//! Screens all that one part could have a point run, on the points that its rules are fitted on.

use anyhow::Result;
use itertools::Itertools;

use super::Search;
use super::scout::Finalists;
use crate::domain::{Candidate, Pick, Point, RowTable, Stage, TypeTuning};
use crate::levers::{Part, RowSpace, Space};
use crate::tune::judge::Need;

impl Search<'_> {
    /// `base` is what the earlier parts have decided.
    pub(super) fn screen(
        &mut self,
        space: Space,
        part: &Part,
        base: &TypeTuning,
        finalists: &[Finalists],
    ) -> Result<()> {
        // What upstream picks at an extra n is a guess the first time, and known the second.
        for _ in 0..if part.extra_n.is_empty() { 1 } else { 2 } {
            let needs = self.to_screen(space, part, base, finalists);
            self.check_on_outliers(&needs)?;
            self.once(Stage::Screen, needs)?;
        }
        Ok(())
    }

    fn to_screen(&self, space: Space, part: &Part, base: &TypeTuning, finalists: &[Finalists]) -> Vec<Need> {
        let tunings = match self.case().carried(part, base) {
            Some(carried) => vec![base.clone(), carried],
            None => with_every_value(part, base),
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
            let of_rows = sets.iter().flat_map(|rows| launches_of_rows(rows, finalists, &point, stock));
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

/// `base` alone, and with each combination of the part's values.
fn with_every_value(part: &Part, base: &TypeTuning) -> Vec<TypeTuning> {
    let mut tunings = vec![base.clone()];
    for form in &part.rules {
        for (mut tuning, value) in tunings.clone().into_iter().cartesian_product(&form.values) {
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
