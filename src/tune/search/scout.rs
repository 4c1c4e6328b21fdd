//! Runs the races of a type's rows on their scouts. Compiling is the cost, so each step builds only what the step
//! before has shown to be promising.

use anyhow::Result;
use itertools::Itertools;

use super::Search;
use super::race::{self, Race, races};
use crate::domain::stats::mean;
use crate::domain::{Candidate, Point, RowSet, RowTable, Setting, Stage};
use crate::tune::evidence::Screened;
use crate::tune::judge::Need;

/// A higher occupancy can make up a loss of this much.
const RECOVERABLE: f64 = -0.2;
/// A row for the shared table that loses this much more than is allowed at a scout will be refused anyway.
const HOPELESS: f64 = -0.02;
/// For the shared table, and in a table of our own for each group of scouts.
const FINALISTS: usize = 2;

/// The settings of one J that go on to every point that can reach it.
pub struct Finalists {
    pub set: RowSet,
    pub j: u32,
    pub settings: Vec<Setting>,
}

/// A setting's gains on some scouts.
struct Standing {
    setting: Setting,
    mean: f64,
    /// At the scout where its best sample is lowest.
    worst: f64,
}

impl Search<'_> {
    pub(super) fn scout(&mut self) -> Result<Vec<Finalists>> {
        let races = races(&self.case(), self.space);
        let (pilots, others): (Vec<&Race>, Vec<&Race>) =
            races.iter().partition(|race| race::tries_all(race, self.strategy));
        self.build(race::first_kernels(&races, self.strategy))?;
        self.run_on_scouts(&pilots)?;
        self.build(others.iter().flat_map(|race| self.geometries_from_pilots(race, &pilots)).collect())?;
        self.run_on_scouts(&others)?;
        let last = races.iter().flat_map(|race| self.higher_occupancies(race)).collect_vec();
        self.bench.scouting_is_over(&last);
        self.search_while_rows_compile()?;
        self.build(last)?;
        self.run_on_scouts(&races.iter().collect_vec())?;
        Ok(races.iter().map(|race| self.finalists(race, FINALISTS)).collect())
    }

    pub(super) fn run_on_scouts(&mut self, races: &[&Race]) -> Result<()> {
        let mut needs = Vec::new();
        for race in races {
            for (point, setting) in race.scouts.iter().flatten().cartesian_product(self.entrants(race)) {
                needs.extend(
                    self.candidates_at(race, setting, point).map(|candidate| Need { point: *point, candidate }),
                );
            }
        }
        needs.retain(|need| need.candidate != Candidate::Stock);
        self.once(Stage::Screen, needs)
    }

    fn candidates_at(&self, race: &Race, setting: Setting, point: &Point) -> impl Iterator<Item = Candidate> {
        let stock = self.case().pick(point);
        let launches = race.rows.launches(race.j, setting, point, stock);
        launches.into_iter().map(move |launch| self.space.as_candidate(launch, point, stock))
    }

    /// The best of the ways in which a setting can be launched at `point`.
    fn screened_at(&self, race: &Race, setting: Setting, point: &Point) -> Option<Screened> {
        let each =
            self.candidates_at(race, setting, point).filter_map(|candidate| self.evidence.screened(point, candidate));
        each.max_by(|a, b| a.median.total_cmp(&b.median))
    }

    /// The settings that have been built for a race and are sound. Of those with the same machine code, one stands
    /// for all, and stock's before any.
    fn entrants(&self, race: &Race) -> Vec<Setting> {
        let mut entrants = Vec::new();
        for (&kernel, built) in &self.evidence.built {
            let row =
                kernel.row().filter(|row| race.rows.kernel(race.j, row.setting) == kernel && self.is_sound(kernel));
            if let (Some(row), Ok(resources)) = (row.filter(|row| race.rows.launches_as_is(row.setting)), built) {
                entrants.push((row.setting, resources.code.clone().filter(|_| !self.strategy.null_test)));
            }
        }
        entrants.sort_by_key(|(setting, _)| Some(race.rows.kernel(race.j, *setting)) != race.stock_kernel());
        let distinct =
            entrants.into_iter().unique_by(|(setting, code)| (setting.geometry(), code.clone().ok_or(*setting)));
        distinct.map(|(setting, _)| setting).collect()
    }

    /// Those of `settings` that have been screened on all of `scouts`, the best first.
    fn standings(&self, race: &Race, scouts: &[Point], settings: &[Setting]) -> Vec<Standing> {
        let standing = |&setting: &Setting| {
            let at_scouts = scouts.iter().map(|point| self.screened_at(race, setting, point));
            let gains: Vec<Screened> = at_scouts.collect::<Option<_>>()?;
            let worst = gains.iter().map(|screened| screened.best).reduce(f64::min)?;
            Some(Standing { setting, worst, mean: mean(gains.iter().map(|screened| screened.median)) })
        };
        settings.iter().filter_map(standing).sorted_by(|a, b| b.mean.total_cmp(&a.mean)).collect()
    }

    /// A row of the shared table must serve all scouts at once. In our own tables, each family has its say.
    fn groups(race: &Race) -> Vec<Vec<Point>> {
        if race.set().table == RowTable::Shared { vec![race.scouts.concat()] } else { race.scouts.clone() }
    }

    /// The geometries worth trying at other J and higher occupancies.
    fn promising(&self, race: &Race) -> Vec<Setting> {
        let mut settings = self.entrants(race);
        // After a resume, higher occupancies are there already, and must not change the choice.
        settings.retain(|setting| {
            setting.occupancy == 1 || Some(race.rows.kernel(race.j, *setting)) == race.stock_kernel()
        });
        if !self.strategy.exhaustive {
            let count = if self.space.is_charted() { 1 } else { 2 };
            let may_recover =
                |standing: &Standing| race.set().table != RowTable::Shared || standing.worst > RECOVERABLE;
            let leaders = Self::groups(race).into_iter().flat_map(|scouts| {
                self.standings(race, &scouts, &settings).into_iter().filter(may_recover).take(count)
            });
            settings = leaders.map(|standing| standing.setting).collect();
        }
        settings.into_iter().map(Setting::geometry).unique().collect()
    }

    /// The geometries that do well at the nearest pilot of the same table on each side, or all if none is legal here.
    fn geometries_from_pilots(&self, race: &Race, pilots: &[&Race]) -> Vec<Candidate> {
        let related = pilots
            .iter()
            .filter(|pilot| pilot.set().table == race.set().table && (race.set().fallback || !pilot.set().fallback));
        let below = related.clone().filter(|pilot| pilot.j <= race.j).max_by_key(|pilot| pilot.j);
        let above = related.filter(|pilot| pilot.j >= race.j).min_by_key(|pilot| pilot.j);
        let good = below.into_iter().chain(above).flat_map(|pilot| self.promising(pilot)).collect_vec();
        let (likely, rest): (Vec<Candidate>, Vec<Candidate>) = race
            .first_kernels(self.strategy)
            .into_iter()
            .partition(|kernel| kernel.row().is_some_and(|row| good.contains(&row.setting)));
        if likely.is_empty() { rest } else { likely }
    }

    fn higher_occupancies(&self, race: &Race) -> Vec<Candidate> {
        let mut kernels = Vec::new();
        for geometry in self.promising(race).into_iter().filter(|_| !race.scouts.is_empty()) {
            let Some(Ok(resources)) = self.evidence.built.get(&race.rows.kernel(race.j, geometry)) else { continue };
            let mut settings = race.rows.occupancies(race.j, geometry, resources.registers, self.strategy);
            if self.space.is_charted() && !self.strategy.exhaustive {
                settings = race.rows.likely(race.j, settings);
            }
            kernels.extend(settings.iter().map(|setting| race.rows.kernel(race.j, *setting)));
            // A row of the shared table is also compiled for the launches that upstream fuses.
            for (setting, point) in settings.into_iter().cartesian_product(&race.points) {
                kernels.extend(self.candidates_at(race, setting, point).filter(|launch| launch.is_fused()));
            }
        }
        kernels.into_iter().unique().collect()
    }

    /// Upstream's setting, and the `count` best others.
    pub(super) fn finalists(&self, race: &Race, count: usize) -> Finalists {
        let of_race = |settings: Vec<Setting>| Finalists { set: race.set(), j: race.j, settings };
        let stock = race.rows.stock_setting(race.j);
        let mut entrants = self.entrants(race);
        entrants.retain(|setting| {
            Some(race.rows.kernel(race.j, *setting)) != race.stock_kernel() && !race.scouts.is_empty()
        });
        if self.strategy.exhaustive {
            return of_race(stock.into_iter().chain(entrants).collect());
        }
        let mut finalists = Vec::from_iter(stock);
        for scouts in Self::groups(race) {
            let mut standings = self.standings(race, &scouts, &entrants);
            if race.set().table == RowTable::Shared {
                let (slack, allowed) =
                    (2.0 * self.evidence.screening_noise(), self.space.policy.max_regression / 100.0);
                standings.retain(|standing| standing.worst > HOPELESS - allowed - slack && standing.mean > -slack);
            }
            let settings = standings.iter().map(|standing| standing.setting);
            let of_each_size =
                settings.clone().unique_by(|setting| setting.i).filter(|_| race.rows.must_match_plain_rows());
            finalists.extend(settings.take(count).chain(of_each_size));
        }
        of_race(finalists.into_iter().unique().collect())
    }
}
