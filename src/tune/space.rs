//! Which rows the levers can bring a point to. Compiling is the cost, so no others are built.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::Problem;
use crate::domain::{Lever, Levers, MAX_J, Point, Row, Rows, Setting, Strategy, select};
use crate::upstream::tuning::{DenseRule, Width};
use crate::upstream::{Target, Vendor, rules};

/// The J that MoE's own rows may have. Finer steps cost kernels in every build, and gain nothing
/// when the tokens per expert vary as they do.
const MOE_J: [u32; 8] = [8, 16, 24, 32, 48, 64, 96, 128];

/// MoE's own rows reach at least this J.
const MOE_SMALLEST_CAP: u32 = 32;

/// Narrow tiles and wide ones favour other geometries. With fallback, one more is legal.
const PILOT_J: [u32; 2] = [16, 96];
const FALLBACK_PILOT_J: u32 = 32;

/// A table's key within one type: fallback and J.
pub type Key = (bool, u32);

/// What a geometry may become at a higher occupancy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hope {
    /// A row of the shared table, which must lose nowhere.
    Shared,
    /// One of MoE's own rows, where the fastest wins.
    Own,
}

/// The J that a point can come to launch.
#[derive(Clone, Debug, Default)]
pub struct Reach {
    /// With stock's J, or with J added. Its settings in the shared table are tuned on this point.
    pub natural: BTreeSet<u32>,
    /// With J dropped from the shared table, or sized against another width.
    pub shifted: BTreeSet<u32>,
    /// In MoE's own rows.
    pub own: BTreeSet<u32>,
}

impl Reach {
    pub fn all(&self) -> impl Iterator<Item = u32> {
        self.natural.iter().merge(&self.shifted).merge(&self.own).copied().dedup()
    }
}

pub struct Space<'a> {
    problem: &'a Problem<'a>,
    levers: &'a Levers,
    strategy: &'a Strategy,
    pub reach: BTreeMap<Point, Reach>,
}

/// Whether an exhaustive run has shown where the winners lie on such a GPU, so that fewer rows need a try.
///
/// On NVIDIA's matrix cores, the geometry that led at occupancy 1 kept its lead. For MoE, the fastest cap was near
/// 64 registers and two per accumulator at every J. Only the loosest cap lost on no dense matrix.
pub fn is_charted(target: &Target) -> bool {
    target.arch.vendor() == Vendor::Nvidia && target.matrix_cores
}

/// The stock rows of a class that fit the device.
pub fn stock_widths(problem: &Problem, fallback: bool) -> BTreeSet<u32> {
    let stock = problem.target.stock(problem.ty, fallback);
    stock.iter().filter(|(j, setting)| problem.target.fits(problem.ty, **j, **setting)).map(|(j, _)| *j).collect()
}

fn legal_widths(problem: &Problem, fallback: bool, widths: impl Iterator<Item = u32>) -> BTreeSet<u32> {
    widths.filter(|j| !rules::geometries(problem.target, problem.ty, fallback, *j).is_empty()).collect()
}

pub fn moe_widths(problem: &Problem, fallback: bool) -> BTreeSet<u32> {
    legal_widths(problem, fallback, MOE_J.into_iter().filter(|_| !problem.target.native_fp4(problem.ty)))
}

/// The sets of J that one move makes of `widths`: adding one that fits a point best, dropping one, or
/// dropping all above one, down to half the widest.
pub fn moves(problem: &Problem, fallback: bool, widths: &BTreeSet<u32>) -> Vec<BTreeSet<u32>> {
    if problem.target.native_fp4(problem.ty) {
        return Vec::new();
    }
    let legal = legal_widths(problem, fallback, (8..=MAX_J).step_by(8));
    let of_class = problem.points.iter().filter(|point| point.fallback() == fallback);
    let best_fits = of_class.filter_map(|point| select(legal.iter().copied(), problem.target.moe_width.of(point)));
    let added = best_fits.filter(|j| !widths.contains(j)).sorted().dedup().map(|j| widths | &BTreeSet::from([j]));
    let dropped = widths.iter().map(|j| widths - &BTreeSet::from([*j]));
    let top = widths.last().copied().unwrap_or(0);
    let capped = widths.range(top / 2..top).map(|cap| widths.range(..=cap).copied().collect());
    added.chain(dropped).chain(capped).filter(|set| !set.is_empty()).unique().collect()
}

/// The first n at which a table with these J would read further past the activations' padding than stock.
pub fn widened_gap(problem: &Problem, fallback: bool, widths: &BTreeSet<u32>) -> Option<u32> {
    let smallest = |j: u32| rules::geometries(problem.target, problem.ty, fallback, j).first().copied();
    let setting = |j: &u32| Some((*j, smallest(*j).or(problem.target.stock(problem.ty, fallback).get(j).copied())?));
    problem.target.widens_padding_gap(
        problem.ty,
        fallback,
        &with_unfit_rows(problem, fallback, widths.iter().filter_map(setting).collect()),
    )
}

/// `rows`, and the stock rows that are too large for this device, which others may still use.
pub fn with_unfit_rows(problem: &Problem, fallback: bool, rows: Rows) -> Rows {
    let stock = problem.target.stock(problem.ty, fallback).iter().map(|(j, setting)| (*j, *setting));
    stock.filter(|(j, setting)| !problem.target.fits(problem.ty, *j, *setting)).chain(rows).collect()
}

impl<'a> Space<'a> {
    /// The space for `points`, at which MMQ runs.
    pub fn new(problem: &'a Problem, levers: &'a Levers, strategy: &'a Strategy, points: &[Point]) -> Space<'a> {
        let mut reach = BTreeMap::new();
        for fallback in [false, true] {
            let stock = stock_widths(problem, fallback);
            let mut sets = if levers.contains(&Lever::Table) && !strategy.null_test {
                moves(problem, fallback, &stock)
            } else {
                Vec::new()
            };
            sets.retain(|set| widened_gap(problem, fallback, set).is_none());
            sets.push(stock.clone());
            // Guards alone give no reason for rows of MoE's own.
            let has_moe =
                problem.workload.points(false).keys().any(|point| point.moe.is_some() && point.fallback() == fallback);
            let own = if has_moe { moe_widths(problem, fallback) } else { BTreeSet::new() };
            for point in points.iter().filter(|point| point.fallback() == fallback) {
                reach.insert(*point, reach_of(problem, levers, point, &stock, &sets, &own));
            }
        }
        Space { problem, levers, strategy, reach }
    }

    /// The keys whose settings are tuned.
    pub fn tuned_keys(&self) -> BTreeSet<Key> {
        let table = self.levers.contains(&Lever::Table);
        let mut keys = BTreeSet::new();
        for (point, reach) in &self.reach {
            let shared = reach.natural.iter().chain(reach.shifted.iter().filter(|_| self.strategy.exhaustive));
            keys.extend(shared.filter(|_| table).chain(&reach.own).map(|j| (point.fallback(), *j)));
        }
        keys
    }

    pub fn stock_row(&self, (fallback, j): Key) -> Option<Row> {
        let setting = *self.problem.target.stock(self.problem.ty, fallback).get(&j)?;
        self.problem.target.fits(self.problem.ty, j, setting).then_some(Row { fallback, j, setting })
    }

    /// The tuned keys at which every geometry is tried. The others try those that do well at the pilots next to them.
    pub fn pilots(&self) -> BTreeSet<Key> {
        let tuned = self.tuned_keys();
        if self.strategy.exhaustive || self.strategy.null_test || !self.strategy.settings.is_empty() {
            return tuned;
        }
        let has_plain = tuned.iter().any(|(fallback, _)| !fallback);
        let wanted = PILOT_J.map(|j| (!has_plain, j)).into_iter().chain([(true, FALLBACK_PILOT_J)]);
        let nearest = |(fallback, j): Key| {
            tuned.iter().filter(|key| key.0 == fallback).min_by_key(|key| key.1.abs_diff(j)).copied()
        };
        wanted.filter_map(nearest).collect()
    }

    /// Stock's rows for every key in reach, and each geometry for the tuned keys.
    pub fn first_rows(&self) -> Vec<Row> {
        self.rows_for(self.tuned_keys())
    }

    /// Stock's rows for every key in reach, and each geometry for `tuned`.
    pub fn rows_for(&self, tuned: BTreeSet<Key>) -> Vec<Row> {
        let keys = self.reach.iter().flat_map(|(point, reach)| reach.all().map(|j| (point.fallback(), j)));
        let rows_of = |(fallback, j): Key| {
            self.settings((fallback, j)).into_iter().map(move |setting| Row { fallback, j, setting })
        };
        keys.unique()
            .filter_map(|key| self.stock_row(key))
            .chain(tuned.into_iter().flat_map(rows_of))
            .sorted()
            .dedup()
            .collect()
    }

    pub fn settings(&self, key: Key) -> Vec<Setting> {
        let Problem { target, ty, .. } = *self.problem;
        if self.strategy.null_test {
            // The bench builds stock's code under this name.
            let renamed =
                |row: Row| Setting { occupancy: row.setting.occupancy % rules::MAX_OCCUPANCY + 1, ..row.setting };
            Vec::from_iter(self.stock_row(key).map(renamed))
        } else if self.strategy.settings.is_empty() {
            rules::geometries(target, ty, key.0, key.1)
        } else {
            self.strategy.settings.iter().copied().filter(|setting| target.fits(ty, key.1, *setting)).collect()
        }
    }

    /// The rows that differ from `row`, which takes `registers` at occupancy 1, by a cap that binds.
    pub fn occupancies(&self, row: Row, registers: u32) -> Vec<Row> {
        let Problem { target, ty, .. } = *self.problem;
        if row.setting.occupancy > 1 || self.strategy.null_test || !self.strategy.settings.is_empty() {
            return Vec::new();
        }
        // With less than half of its registers, a kernel spills too much to win.
        let roomy = |occupancy: &u32| {
            target.arch.register_cap(row.setting.nthreads, *occupancy).is_some_and(|cap| 2 * cap >= registers)
        };
        let occupancies = rules::binding_occupancies(target, ty, row, registers)
            .into_iter()
            .filter(|o| self.strategy.exhaustive || roomy(o));
        occupancies.map(|occupancy| Row { setting: Setting { occupancy, ..row.setting }, ..row }).collect()
    }

    /// Of one geometry's `occupancies`, those worth a try for a row with this hope.
    pub fn likely(&self, mut occupancies: Vec<Row>, hope: Hope) -> Vec<Row> {
        let target = self.problem.target;
        if self.strategy.exhaustive || !is_charted(target) {
            return occupancies;
        }
        let distance = |Row { j, setting, .. }: &Row| {
            let cap = target.arch.register_cap(setting.nthreads, setting.occupancy).unwrap_or(0);
            cap.abs_diff(64 + 2 * setting.i * j / setting.nthreads)
        };
        if hope == Hope::Own {
            occupancies.sort_by_key(distance);
        }
        occupancies.truncate(if hope == Hope::Own { 2 } else { 1 });
        occupancies
    }
}

fn reach_of(
    problem: &Problem,
    levers: &Levers,
    point: &Point,
    stock: &BTreeSet<u32>,
    sets: &[BTreeSet<u32>],
    own: &BTreeSet<u32>,
) -> Reach {
    let pick = |set: &BTreeSet<u32>, width: u32| select(set.iter().copied(), width);
    let stock_width = problem.target.moe_width.of(point);
    let mut widths = vec![stock_width];
    match point.moe {
        Some(_) if levers.contains(&Lever::MoeWidth) => {
            widths.extend(Width::MEANS.iter().chain([&Width::Tokens]).map(|width| width.of(point)));
        }
        None if levers.contains(&Lever::DenseWidth) => {
            widths.extend(DenseRule::ALL.map(|rule| rule.columns(point.m, point.n, problem.target.limits.sms)));
        }
        _ => {}
    }
    let mut reach = Reach::default();
    for set in sets {
        let of_set = if set.is_superset(stock) { &mut reach.natural } else { &mut reach.shifted };
        of_set.extend(pick(set, stock_width));
    }
    reach.shifted.extend(widths.iter().filter_map(|width| pick(stock, *width)));
    if point.moe.is_some() && levers.contains(&Lever::MoeRows) {
        // Sized against n, its own rows are no better than the shared ones, unless that is all there is.
        let worth_it = widths.iter().copied().filter(|width| *width < point.n).minmax().into_option();
        let (narrowest, widest) = worth_it.unwrap_or((point.n, point.n));
        let widest = if levers.contains(&Lever::MoeWidth) { widest.max(Width::MEANS[4].of(point)) } else { widest };
        let lowest = pick(own, narrowest).unwrap_or(0).min(MOE_SMALLEST_CAP);
        reach.own.extend(own.range(lowest..=widest.next_power_of_two().max(16).max(lowest)));
    }
    reach
}
