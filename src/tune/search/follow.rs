//! A sweep of many types searches only the first few in full, the *leaders*. The types differ in how they load a tile,
//! and hardly in which tile is best, so a *follower* tries only the rows that the leaders have come to.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;

use super::Search;
use super::race::{Race, races};
use super::screen::Shortlist;
use crate::domain::{
    Candidate, Change, LeverName, Levers, Point, QuantType, Row, RowTable, Shape, Strategy, Value, Workload,
};
use crate::levers::{Knob, Space};
use crate::tune::{Case, decide};

const LEADERS: usize = 3;

/// Which types of a sweep lead, and which follow. Any other is searched in full, and nothing waits for it.
#[derive(Debug, Default)]
pub struct Lineup {
    pub leaders: Vec<QuantType>,
    pub followers: Vec<QuantType>,
}

impl Lineup {
    /// `types` are in the sweep's order. A type follows only if each of its points is a leader's too, which in a GGUF
    /// of mixed types it is not.
    pub fn new(space: Space, workload: &Workload, strategy: &Strategy, types: &[QuantType]) -> Lineup {
        if *strategy != Strategy::default() || !space.is_charted() {
            return Lineup::default();
        }
        let mut with_rows = types.iter().copied().filter(|ty| space.has_usual_rows(*ty));
        let leaders = with_rows.by_ref().take(LEADERS).collect_vec();
        let points: BTreeSet<Point> = workload.all_points();
        let is_led = |point: &Point| {
            leaders.iter().any(|&ty| points.contains(&Point { shape: Shape { ty, ..point.shape }, ..*point }))
        };
        let followers =
            with_rows.filter(|ty| points.iter().filter(|point| point.shape.ty == *ty).all(is_led)).collect_vec();
        if followers.is_empty() { Lineup::default() } else { Lineup { leaders, followers } }
    }
}

/// Runs the searches of `lineup`'s followers after all others, which suits a bench that nothing else waits for.
pub fn run_in_turn(searches: &mut [Search], lineup: &Lineup) -> Result<()> {
    let (mut followers, mut others): (Vec<_>, Vec<_>) =
        searches.iter_mut().partition(|search| lineup.followers.contains(&search.problem.ty));
    others.par_iter_mut().try_for_each(|search| search.run())?;
    let leaders = others.iter().filter(|search| lineup.leaders.contains(&search.problem.ty));
    let leads = Leads::join(&leaders.map(|search| Leads::of(search.case())).collect_vec());
    followers.par_iter_mut().try_for_each(|search| search.follow(|| Ok(leads.clone())))
}

/// The changes that one or more leaders make.
#[derive(Clone, Debug, Default)]
pub struct Leads(Vec<Change>);

impl Leads {
    /// Of a leader whose search is over.
    pub fn of(case: Case) -> Leads {
        Leads(case.space.changes(case.problem.ty, &decide(&[vec![case]])[0].tuning))
    }

    pub fn join<'a>(all: impl IntoIterator<Item = &'a Leads>) -> Leads {
        Leads(all.into_iter().flat_map(|leads| leads.0.iter().cloned()).collect())
    }

    pub(super) fn has_value(&self, wanted: &Knob, value: Value) -> bool {
        self.0.iter().any(
            |change| matches!(change, Change::Rule { knob, rule } if knob == wanted.name.name && rule.value == value),
        )
    }

    /// Whether they change the race's row, or drop a row whose points may then come to its J.
    fn reach(&self, race: &Race) -> bool {
        let drops_a_row = self.0.iter().any(|change| matches!(change, Change::NoRow { .. }));
        !self.kernels(race).is_empty() || (drops_a_row && race.set().table == RowTable::Shared)
    }

    /// The leaders' rows for a race that are legal in its type.
    fn kernels(&self, race: &Race) -> Vec<Candidate> {
        let is_for_race =
            |table: RowTable, row: Row| (table, row.fallback, row.j) == (race.set().table, race.set().fallback, race.j);
        let settings = self.0.iter().filter_map(|change| match *change {
            Change::Row { table, row } if is_for_race(table, row) && !race.scouts.is_empty() => Some(row.setting),
            _ => None,
        });
        // A type that needs more registers than the leaders may do better with no cap on them.
        let with_uncapped = settings.flat_map(|setting| [setting, setting.geometry()]);
        let kernels = with_uncapped.map(|setting| race.rows.kernel(race.j, setting));
        kernels.filter(|kernel| race.rows.may_hold(*kernel)).collect()
    }
}

impl Search<'_> {
    /// In place of [`Search::run`]. `leads` may wait for the leaders, so all that does not need them comes first.
    pub fn follow(&mut self, leads: impl FnOnce() -> Result<Leads>) -> Result<()> {
        self.bench.scouting_is_over(&[]);
        self.audit_stock()?;
        self.time_stock()?;
        let levers = &self.space.policy.levers;
        self.search_own_levers(levers & &Levers::from([LeverName::Mmvq]), &Shortlist::open(&[]))?;

        let (leads, races) = (leads()?, races(&self.case(), self.space));
        self.build(races.iter().flat_map(|race| leads.kernels(race).into_iter().chain(race.stock_kernel())).collect())?;
        let led = races.iter().filter(|race| leads.reach(race)).collect_vec();
        self.run_on_scouts(&led)?;
        let finalists = led.iter().map(|race| self.finalists(race, 1)).collect_vec();
        self.search_own_levers(levers.clone(), &Shortlist { finalists: &finalists, leads: Some(&leads) })
    }
}
