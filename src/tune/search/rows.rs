//! The race of a type's rows.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::Search;
use super::scout::Scouts;
use crate::domain::{Candidate, Lever, Point, Resources, Row, Setting, Stage};
use crate::tune::space::{Hope, Key, Space};

/// The nearest pilot on each side of a key's J. Without fallback, those with it do not count.
fn next_to(pilots: &BTreeSet<Key>, (fallback, j): Key) -> impl Iterator<Item = Key> {
    let by_j = pilots.iter().copied().filter(|pilot| fallback || !pilot.0).sorted_by_key(|pilot| pilot.1).collect_vec();
    let (below, above) = (by_j.iter().rfind(|pilot| pilot.1 <= j), by_j.iter().find(|pilot| pilot.1 >= j));
    [below.copied(), above.copied()].into_iter().flatten()
}

impl Search<'_> {
    /// The sound rows of a key. Of rows with the same machine code, one stands for all, and stock's before any.
    fn distinct_rows(&self, space: &Space, key: Key) -> Vec<Row> {
        let stock = space.stock_row(key);
        let of_key = self.evidence.built.iter().filter(|(row, _)| (row.fallback, row.j) == key && self.is_sound(**row));
        let identity = |(row, built): &(&Row, &Result<Resources, String>)| {
            let code =
                built.as_ref().ok().and_then(|resources| resources.code.clone()).filter(|_| !self.strategy.null_test);
            (row.setting.nthreads, row.setting.i, row.setting.stream_k, code.ok_or(row.setting.occupancy))
        };
        of_key.sorted_by_key(|(row, _)| Some(**row) != stock).unique_by(identity).map(|(row, _)| *row).collect()
    }

    fn screen_rows(&mut self, wanted: impl IntoIterator<Item = (Point, Row)>) -> Result<()> {
        let wanted =
            wanted.into_iter().map(|(point, row)| (point, false, self.problem.candidate(self.evidence, &point, row)));
        self.once(Stage::Screen, wanted.filter(|(_, _, candidate)| *candidate != Candidate::Stock).collect_vec())
    }

    /// Races the rows on a few scouts: all geometries at the pilot J, the promising ones at the other J, and their
    /// higher occupancies. Then the best run on every point.
    pub(super) fn rows(&mut self) -> Result<()> {
        let space = self.space();
        let pilots = space.pilots();
        self.build(space.rows_for(pilots.clone()))?;
        let (problem, exhaustive) = (self.problem, self.strategy.exhaustive);
        let tunes_table = self.policy.levers.contains(&Lever::Table);
        let scouts: BTreeMap<Key, Scouts> =
            space.tuned_keys().into_iter().map(|key| (key, Scouts::new(&space, key, tunes_table))).collect();
        let scouting = |search: &Search| {
            let of_key = |(key, scouts): (&Key, &Scouts)| {
                iproduct!(scouts.points().collect_vec(), search.distinct_rows(&space, *key))
            };
            scouts.iter().flat_map(of_key).collect_vec()
        };

        let promising = |search: &Search, key: &Key| {
            let mut rows = search.distinct_rows(&space, *key);
            // After a resume, higher occupancies are there already, and must not change the choice.
            rows.retain(|row| row.setting.occupancy == 1 || Some(*row) == space.stock_row(*key));
            if exhaustive {
                rows.into_iter().map(|row| (row, Hope::Own)).collect()
            } else {
                scouts[key].promising(problem, search.evidence, &rows)
            }
        };
        let loosest = |row: Row| Row { setting: Setting { occupancy: 1, ..row.setting }, ..row };

        self.screen_rows(scouting(self).into_iter().filter(|(_, row)| pilots.contains(&(row.fallback, row.j))))?;
        let mut others = Vec::new();
        for &(fallback, j) in scouts.keys().filter(|key| !pilots.contains(key)) {
            let good = next_to(&pilots, (fallback, j))
                .flat_map(|pilot| promising(self, &pilot))
                .map(|(row, _)| loosest(row).setting)
                .collect_vec();
            let (likely, rest): (Vec<Setting>, Vec<Setting>) =
                space.settings((fallback, j)).into_iter().partition(|setting| good.contains(setting));
            others.extend(if likely.is_empty() { rest } else { likely }.into_iter().map(|setting| Row {
                fallback,
                j,
                setting,
            }));
        }
        self.build(others)?;
        self.screen_rows(scouting(self))?;

        let mut tighter = Vec::new();
        for (row, hope) in scouts.keys().flat_map(|key| promising(self, key)) {
            if let Some(Ok(resources)) = self.evidence.built.get(&loosest(row)) {
                tighter.extend(space.likely(space.occupancies(loosest(row), resources.registers), hope));
            }
        }
        self.build(tighter)?;
        self.bench.scouting_is_over();
        self.screen_rows(scouting(self))?;

        let mut finalists: BTreeMap<Key, [Vec<Row>; 2]> = BTreeMap::new();
        for (key, scouts) in &scouts {
            let rows = self.distinct_rows(&space, *key);
            let chosen = [
                scouts.shared_finalists(problem, self.policy, self.evidence, &rows),
                scouts.own_finalists(problem, self.evidence, &rows),
            ];
            finalists.insert(*key, if exhaustive { [rows, Vec::new()] } else { chosen });
        }
        let mut wanted = Vec::new();
        for (point, reach) in &space.reach {
            for key in reach.all().map(|j| (point.fallback(), j)) {
                let [shared, own] = finalists.get(&key).cloned().unwrap_or_default();
                let own = own.into_iter().filter(|_| reach.own.contains(&key.1));
                wanted.extend(space.stock_row(key).into_iter().chain(shared).chain(own).map(|row| (*point, row)));
            }
        }
        self.screen_rows(wanted)
    }
}
