//! The search of one type: what to build and measure next. It asks only for what the evidence lacks, and so resumes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use itertools::{Itertools, iproduct};

use super::decide::{decide, explore};
use super::judge::row_objection;
use super::scout::Scouts;
use super::space::{Hope, Key, Space};
use super::{Bench, Evidence, Policy, Problem, Request, Strategy, dispatch};
use crate::journal::Stage;
use crate::upstream::tuning::TypeTuning;
use crate::upstream::{Candidate, Kernel, Lever, Levers, Row, Setting, rules};
use crate::workload::{Moe, Point, Routing};

/// Every fifth point also times stock against itself.
const TWIN_SPACING: usize = 5;

/// Confirming one proposal can bring up the next; after this many rounds, what is proven stands.
const CONFIRM_ROUNDS: usize = 12;

/// BLAS is tried from the largest n down, in these steps, for as long as it stays within reach.
const BLAS_WAVES: [u32; 4] = [2048, 256, 32, 1];
const BLAS_OUT_OF_REACH: f64 = -0.1;

/// Between two n with different winners, this many more are measured.
const REFINEMENT: u32 = 3;

struct Search<'a> {
    problem: &'a Problem<'a>,
    policy: &'a Policy,
    strategy: &'a Strategy,
    evidence: &'a mut Evidence,
    bench: &'a mut dyn Bench,
}

/// A candidate at a point, and whether to launch it from the host.
type Wanted = (Point, bool, Candidate);

pub fn search(
    problem: &Problem,
    policy: &Policy,
    strategy: &Strategy,
    evidence: &mut Evidence,
    bench: &mut dyn Bench,
) -> Result<()> {
    let mut search = Search { problem, policy, strategy, evidence, bench };
    // These compile while the harness does, before we can see where MMQ runs.
    let space = search.space();
    search.build(space.rows_for(space.pilots()))?;
    if !problem.ty.is_float() {
        let stock = TypeTuning::default();
        search.audit(&stock)?;
        if let Some(fault) = search.evidence.audits.get(&stock.mmq_digest()).and_then(|audit| audit.fault.as_ref()) {
            bail!(
                "the unchanged {} table {fault}; mmq-tune cannot tune a tree that it does not understand",
                problem.ty
            );
        }
    }
    search.baseline()?;
    search.rows()?;
    if policy.levers.contains(&Lever::Dispatch) {
        search.kernels()?;
    }
    search.confirm()?;
    let tuning = decide(problem, policy, search.evidence).tuning;
    if tuning.changes_mmq() { search.audit(&tuning) } else { Ok(()) }
}

/// Confirms here all that another card has confirmed, so that a merge can judge that card's changes on this one.
pub fn confirm_as(
    other: &Evidence,
    problem: &Problem,
    policy: &Policy,
    evidence: &mut Evidence,
    bench: &mut dyn Bench,
) -> Result<()> {
    let mut search = Search { problem, policy, strategy: &Strategy::default(), evidence, bench };
    let can_run = |point: &Point, candidate: Candidate| match candidate {
        Candidate::Row(row) => problem.target.fits(problem.ty, row.j, row.setting) && rules::is_legal(problem.target, problem.ty, row),
        _ => candidate != Candidate::Twin,
    } && problem.series.contains(&point.with_n(1));
    let trials = other.points.iter().flat_map(|(point, at)| at.trials.iter().map(move |trial| (*point, trial)));
    let confirmed =
        trials.filter(|(point, (candidate, trial))| trial.confirmed(false).is_some() && can_run(point, **candidate));
    let synchronizes = |point: &Point, candidate: Candidate| matches!(candidate, Candidate::Kernel(kernel) if dispatch::synchronizes(point, kernel));
    search.once(
        Stage::Confirm,
        confirmed.map(|(point, (candidate, _))| (point, synchronizes(&point, *candidate), *candidate)).collect_vec(),
    )
}

/// Small operations that no tile fits evenly: ragged in n, in k, and with fallback in m; for MoE, with empty experts.
fn gate_points(problem: &Problem, fallback: bool) -> [Point; 2] {
    let dense = Point { ty: problem.ty, m: if fallback { 296 } else { 384 }, k: 1280, moe: None, n: 139 };
    [
        dense,
        Point { moe: Some(Moe { experts: 12, used: 2, shared: fallback, routing: Routing::Sparse }), n: 251, ..dense },
    ]
}

/// The nearest pilot on each side of a key's J. Without fallback, those with it do not count.
fn next_to(pilots: &BTreeSet<Key>, (fallback, j): Key) -> impl Iterator<Item = Key> {
    let by_j = pilots.iter().copied().filter(|pilot| fallback || !pilot.0).sorted_by_key(|pilot| pilot.1).collect_vec();
    let (below, above) = (by_j.iter().rfind(|pilot| pilot.1 <= j), by_j.iter().find(|pilot| pilot.1 >= j));
    [below.copied(), above.copied()].into_iter().flatten()
}

impl<'a> Search<'a> {
    fn space(&self) -> Space<'a> {
        let points = self
            .problem
            .points
            .iter()
            .filter(|point| self.problem.runs_mmq(self.evidence, point))
            .copied()
            .collect_vec();
        Space::new(self.problem, &self.policy.levers, self.strategy, &points)
    }

    fn build(&mut self, mut rows: Vec<Row>) -> Result<()> {
        rows.retain(|row| !self.evidence.built.contains_key(row));
        if !rows.is_empty() {
            self.evidence.add(&self.bench.build(&rows.into_iter().sorted().dedup().collect_vec())?);
        }
        Ok(())
    }

    fn audit(&mut self, tuning: &TypeTuning) -> Result<()> {
        if !self.evidence.audits.contains_key(&tuning.mmq_digest()) {
            self.evidence.add(&self.bench.audit(tuning)?);
        }
        Ok(())
    }

    /// Runs `wanted`, one batch per point and timing mode. Stock is in every batch.
    fn measure(&mut self, stage: Stage, wanted: impl IntoIterator<Item = Wanted>) -> Result<()> {
        let wanted: BTreeSet<Wanted> = wanted.into_iter().collect();
        let request = |((point, direct), group): ((Point, bool), _)| {
            let candidates = Iterator::map(group, |(_, _, candidate): Wanted| candidate)
                .filter(|candidate| *candidate != Candidate::Stock);
            Request { point, stage, direct, candidates: candidates.collect() }
        };
        let requests =
            wanted.into_iter().chunk_by(|(point, direct, _)| (*point, *direct)).into_iter().map(request).collect_vec();
        if !requests.is_empty() {
            self.evidence.add(&self.bench.measure(&requests)?);
        }
        Ok(())
    }

    /// Runs those of `wanted` that have not been through `stage`. Rows are built and gated first.
    fn once(&mut self, stage: Stage, wanted: impl IntoIterator<Item = Wanted>) -> Result<()> {
        let is_new = |(point, _, candidate): &Wanted| {
            !self.evidence.has(point, stage, *candidate) && !self.evidence.is_skipped(point)
        };
        let wanted = wanted.into_iter().filter(is_new).collect_vec();
        let wanted = if stage == Stage::Gate { wanted } else { self.admit(wanted)? };
        self.measure(stage, wanted)
    }

    /// Drops the rows that do not compile or fail the gate: no row is timed before it has been seen to be right.
    fn admit(&mut self, mut wanted: Vec<Wanted>) -> Result<Vec<Wanted>> {
        let row_of = |(_, _, candidate): &Wanted| if let Candidate::Row(row) = candidate { Some(*row) } else { None };
        let rows = wanted.iter().filter_map(row_of).unique().collect_vec();
        self.build(rows.clone())?;
        let gates = rows
            .iter()
            .filter(|row| self.is_sound(**row))
            .flat_map(|row| gate_points(self.problem, row.fallback).map(|point| (point, false, Candidate::Row(*row))));
        self.once(Stage::Gate, gates.collect_vec())?;
        wanted.retain(|wanted| row_of(wanted).is_none_or(|row| self.is_sound(row)));
        Ok(wanted)
    }

    fn is_sound(&self, row: Row) -> bool {
        self.evidence.built.contains_key(&row) && row_objection(self.problem, self.policy, self.evidence, row).is_none()
    }

    /// Stock's kernel and time at every point, and the noise floor. A point that was skipped gets another try.
    fn baseline(&mut self) -> Result<()> {
        let candidate =
            |index: usize| if index.is_multiple_of(TWIN_SPACING) { Candidate::Twin } else { Candidate::Stock };
        let points = self
            .problem
            .points
            .iter()
            .enumerate()
            .filter(|(_, point)| !self.evidence.has(point, Stage::Confirm, Candidate::Stock));
        self.measure(Stage::Confirm, points.map(|(index, point)| (*point, false, candidate(index))).collect_vec())
    }

    /// The sound rows of a key. Of rows with the same machine code, one stands for all, and stock's before any.
    fn distinct_rows(&self, space: &Space, key: Key) -> Vec<Row> {
        let stock = space.stock_row(key);
        let of_key = self.evidence.built.iter().filter(|(row, _)| (row.fallback, row.j) == key && self.is_sound(**row));
        let identity = |(row, built): &(&Row, &Result<crate::compile::Resources, String>)| {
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
    fn rows(&mut self) -> Result<()> {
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

    /// Screens the other kernels against stock over the grid of n, then more finely around each crossover.
    fn kernels(&mut self) -> Result<()> {
        let levers = self.policy.levers.iter().copied().filter(|lever| *lever != Lever::Dispatch).collect();
        let tuning = explore(self.problem, &Policy { levers, ..self.policy.clone() }, self.evidence).0.tuning;
        for moe in [false, true] {
            let series = dispatch::series(self.problem, self.evidence, moe);
            let grid = dispatch::grid(self.problem, self.evidence, moe);
            self.screen_kernels(&tuning, &series, &grid)?;
            let crossovers = grid.iter().tuple_windows().filter(|(low, high)| {
                series.iter().any(|series| {
                    self.winner(&tuning, &series.with_n(**low)) != self.winner(&tuning, &series.with_n(**high))
                })
            });
            let wide = crossovers.filter(|(low, high)| 4 * (*high - *low) > **low);
            let between = wide
                .flat_map(|(low, high)| (1..=REFINEMENT).map(move |step| low + (high - low) * step / (REFINEMENT + 1)));
            self.screen_kernels(&tuning, &series, &between.dedup().collect_vec())?;

            let blas = Candidate::Kernel(Kernel::Blas);
            let screened =
                |point: &Point| self.evidence.trial(point, blas).is_some_and(|trial| trial.screened().is_some());
            let largest =
                series.iter().filter_map(|series| grid.iter().rev().map(|n| series.with_n(*n)).find(screened));
            self.once(Stage::Outliers, largest.map(|point| (point, false, blas)).collect_vec())?;
        }
        Ok(())
    }

    fn screened_gain(&self, tuning: &TypeTuning, point: &Point, kernel: Kernel) -> Option<f64> {
        let candidate = *dispatch::candidates(self.problem, tuning, point, kernel).first()?;
        let screened = self.evidence.trial(point, candidate).and_then(|trial| trial.screened()).map(|(gain, _)| gain);
        screened.or((self.evidence.kernel(point) == Some(kernel)).then_some(0.0))
    }

    /// The fastest kernel in screening, with BLAS held to its margin.
    fn winner(&self, tuning: &TypeTuning, point: &Point) -> Option<Kernel> {
        let stock = self.evidence.kernel(point)?;
        let hurdle = |kernel: Kernel| match kernel {
            _ if kernel == stock => 0.0,
            Kernel::Blas => super::stats::gain_of(self.policy.blas_margin),
            _ => super::stats::gain_of(self.policy.min_gain),
        };
        let scored = |kernel: Kernel| Some((kernel, self.screened_gain(tuning, point, kernel)? - hurdle(kernel)));
        dispatch::kernels(self.problem)
            .into_iter()
            .filter_map(scored)
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(kernel, _)| kernel)
    }

    fn screen_kernels(&mut self, tuning: &TypeTuning, series: &[Point], grid: &[u32]) -> Result<()> {
        let wanted = |search: &Search, point: Point, kernel: Kernel| {
            let candidates = dispatch::candidates(search.problem, tuning, &point, kernel);
            let other = search.evidence.kernel(&point) != Some(kernel);
            let too_many_tokens = matches!(kernel, Kernel::Mmvq | Kernel::Mmvf) && point.n > super::problem::MMVQ_MAX_N;
            candidates
                .into_iter()
                .filter(move |_| other && !too_many_tokens)
                .map(move |candidate| (point, dispatch::synchronizes(&point, kernel), candidate))
        };
        let mut within_reach = series.to_vec();
        for (wave, lowest) in BLAS_WAVES.iter().enumerate() {
            let ns = grid
                .iter()
                .filter(|n| *n >= lowest && (wave == 0 || **n < BLAS_WAVES[wave - 1]))
                .copied()
                .collect_vec();
            let points = iproduct!(&within_reach, &ns).map(|(series, n)| series.with_n(*n));
            self.once(Stage::Screen, points.flat_map(|point| wanted(self, point, Kernel::Blas)).collect_vec())?;
            let lost = |series: &Point| {
                let gain = |n: &u32| self.screened_gain(tuning, &series.with_n(*n), Kernel::Blas);
                ns.first().and_then(gain).is_some_and(|gain| gain < BLAS_OUT_OF_REACH)
            };
            within_reach.retain(|series| self.strategy.exhaustive || !lost(series));
        }
        let [small, large, _] = dispatch::kernels(self.problem);
        let points = iproduct!(series, grid, [small, large])
            .flat_map(|(series, n, kernel)| wanted(self, series.with_n(*n), kernel));
        self.once(Stage::Screen, points.collect_vec())
    }

    /// The sets of levers that `emit --levers` can decide from this run alone, at their best.
    fn lever_sets(&self) -> Vec<Levers> {
        let all = &self.policy.levers;
        let usual = [
            &[Lever::MoeWidth][..],
            &[Lever::Table, Lever::MoeWidth],
            &[Lever::MoeWidth, Lever::MoeRows],
            &[Lever::Dispatch],
        ];
        let subsets = all
            .iter()
            .copied()
            .powerset()
            .filter(|set| self.strategy.exhaustive || set.len() == all.len() || usual.contains(&&set[..]));
        subsets.map(Levers::from_iter).collect()
    }

    fn confirm(&mut self) -> Result<()> {
        let mut open = self.lever_sets();
        for _ in 0..CONFIRM_ROUNDS {
            let needs_of = |levers: &Levers| {
                explore(self.problem, &Policy { levers: levers.clone(), ..self.policy.clone() }, self.evidence).1
            };
            let needs = open.iter().map(needs_of).collect_vec();
            // What one set asks for can overturn another that had settled, so the run's own set is always looked at again.
            open = open
                .into_iter()
                .zip(&needs)
                .filter(|(levers, needs)| !needs.is_empty() || *levers == self.policy.levers)
                .map(|(levers, _)| levers)
                .collect();
            let wanted = self
                .admit(needs.into_iter().flatten().map(|need| (need.point, need.direct, need.candidate)).collect())?;
            if wanted.is_empty() {
                break;
            }
            self.measure(Stage::Confirm, wanted)?;
        }
        Ok(())
    }
}
