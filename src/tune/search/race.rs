//! A race: the settings that compete for one J of one set of rows, and the few points that they compete on.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::domain::{Candidate, Point, RowSet, RowTable, Strategy};
use crate::levers::{Part, RowSpace, Space};
use crate::tune::Case;

/// For dense operations, and again for MoE.
const SCOUTS: usize = 3;
/// Narrow tiles and wide ones favour other geometries. With fallback, one more is legal.
const PILOT_J: [u32; 2] = [16, 96];
const FALLBACK_PILOT_J: [u32; 1] = [32];

pub struct Race<'a> {
    pub rows: RowSpace<'a>,
    pub j: u32,
    /// The fitted points that can come to launch this J.
    pub points: Vec<Point>,
    /// The *scouts*: a few of the points that typically launch it, in a group for dense and one for MoE.
    /// A race without any has only upstream's setting.
    pub scouts: Vec<Vec<Point>>,
    /// Every geometry is tried at a pilot. The other races try those that do well at the pilots next to them.
    pub is_pilot: bool,
}

impl Race<'_> {
    pub fn set(&self) -> RowSet {
        self.rows.set
    }

    pub fn stock_kernel(&self) -> Option<Candidate> {
        self.rows.stock_setting(self.j).map(|setting| self.rows.kernel(self.j, setting))
    }

    /// Each geometry at occupancy 1, or what the strategy names in their place.
    pub fn first_kernels(&self, strategy: &Strategy) -> Vec<Candidate> {
        let settings = self.rows.first_settings(self.j, strategy).into_iter().filter(|_| !self.scouts.is_empty());
        settings.map(|setting| self.rows.kernel(self.j, setting)).collect()
    }
}

/// The races of every table that `space` lets a sweep fill.
pub fn races<'a>(case: &Case, space: Space<'a>) -> Vec<Race<'a>> {
    let mut races = Vec::new();
    for part in space.parts().iter().filter(|part| part.types.contains(&case.problem.ty)) {
        for set in part.rows.into_iter().flat_map(RowTable::sets) {
            races.extend(of_set(case, part, &RowSpace::new(space, case.problem.ty, set)));
        }
    }
    races
}

fn of_set<'a>(case: &Case, part: &Part, rows: &RowSpace<'a>) -> Vec<Race<'a>> {
    let is_reached = |point: &&Point| {
        point.shape.fallback() == rows.set.fallback
            && !case.evidence.is_skipped(point)
            && part.reaches(case.space.target, point, case.pick(point))
    };
    let (mut all, mut typical) = (BTreeMap::<u32, Vec<Point>>::new(), BTreeMap::<u32, Vec<Point>>::new());
    for point in case.problem.fitted.iter().filter(is_reached) {
        let reach = rows.reach(point);
        reach.all.iter().for_each(|j| all.entry(*j).or_default().push(*point));
        reach.typical.iter().for_each(|j| typical.entry(*j).or_default().push(*point));
    }
    let mut races = Vec::new();
    for (j, points) in all {
        // A table of our own has no stock row to fall back on, so each of its J is raced.
        let raced_on = typical.get(&j).or((rows.set.table != RowTable::Shared).then_some(&points));
        races.push(Race {
            rows: rows.clone(),
            j,
            scouts: raced_on.map(|points| scouts(points)).unwrap_or_default(),
            points,
            is_pilot: false,
        });
    }
    for wanted in if rows.set.fallback { &FALLBACK_PILOT_J[..] } else { &PILOT_J } {
        let raced = races.iter_mut().filter(|race| !race.scouts.is_empty());
        raced.min_by_key(|race| race.j.abs_diff(*wanted)).into_iter().for_each(|race| race.is_pilot = true);
    }
    races
}

/// Of each family, points spread evenly from the least work to the most.
fn scouts(points: &[Point]) -> Vec<Vec<Point>> {
    let by_work =
        points.iter().copied().sorted_by(|a, b| a.family().cmp(&b.family()).then(a.flops().total_cmp(&b.flops())));
    let spread =
        |family: &[Point]| (0..SCOUTS).map(|index| family[index * (family.len() - 1) / (SCOUTS - 1)]).dedup().collect();
    by_work.collect_vec().chunk_by(|a, b| a.family() == b.family()).map(spread).collect()
}

/// Whether a race tries every geometry.
pub fn tries_all(race: &Race, strategy: &Strategy) -> bool {
    race.is_pilot || strategy.exhaustive || strategy.null_test || !strategy.settings.is_empty()
}

/// What can be compiled before anything has been timed.
pub fn first_kernels(races: &[Race], strategy: &Strategy) -> Vec<Candidate> {
    let of_pilots = races.iter().filter(|race| tries_all(race, strategy)).flat_map(|race| race.first_kernels(strategy));
    races.iter().filter_map(Race::stock_kernel).chain(of_pilots).collect()
}
