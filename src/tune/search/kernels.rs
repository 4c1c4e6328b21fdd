//! The screening of the other kernels against MMQ.

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::Search;
use crate::domain::stats::gain_of;
use crate::domain::{Candidate, Kernel, Lever, Point, Policy, Stage};
use crate::tune::decide::explore;
use crate::tune::dispatch;
use crate::tune::problem::MMVQ_MAX_N;
use crate::upstream::tuning::TypeTuning;

/// BLAS is tried from the largest n down, in these steps, for as long as it stays within reach.
const BLAS_WAVES: [u32; 4] = [2048, 256, 32, 1];
const BLAS_OUT_OF_REACH: f64 = -0.1;

/// Between two n with different winners, this many more are measured.
const REFINEMENT: u32 = 3;

impl Search<'_> {
    /// Screens the other kernels against stock over the grid of n, then more finely around each crossover.
    pub(super) fn kernels(&mut self) -> Result<()> {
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
            Kernel::Blas => gain_of(self.policy.blas_margin),
            _ => gain_of(self.policy.min_gain),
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
            let too_many_tokens = matches!(kernel, Kernel::Mmvq | Kernel::Mmvf) && point.n > MMVQ_MAX_N;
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
}
