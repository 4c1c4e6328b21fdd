//! How a search asks its bench. No row or block is timed before it has been built and seen to be right.

use std::collections::BTreeSet;

use anyhow::Result;
use itertools::Itertools;

use super::Search;
use crate::domain::{Activations, Candidate, Experts, Kernel, Op, Point, QuantType, Routing, Shape, Stage};
use crate::tune::Request;
use crate::tune::judge::{Judge, Mode, Need};

/// Enough to bring a close call to the most samples that it may have.
const MOST_REPEATS: usize = 7;

/// Small operations that no tile fits evenly: ragged in n, in k, and with fallback in m; for MoE, with empty experts.
fn first_checks_of_row(ty: QuantType, kernel: Candidate) -> [Point; 2] {
    let fallback = kernel.row().is_some_and(|row| row.fallback);
    let activations = if fallback || kernel.is_fused() { Activations::Shared } else { Activations::PerExpert };
    let ops = [Op::MulMat, Op::MulMatId(Experts { count: 12, used: 2, activations })];
    let [dense, moe] = ops.map(|op| Shape {
        ty,
        m: if fallback { 296 } else { 384 },
        k: 1280,
        op: if kernel.is_fused() { op.gated() } else { op },
    });
    [dense.at(139), moe.at(251).with_routing(Routing::Sparse)]
}

/// A small operation that takes the same kernel of MMVQ as `point`. Every block divides its m, and none its k.
fn first_check_of_block(point: Point) -> Point {
    let experts = Experts { count: 12, used: 2, activations: Activations::Shared };
    Shape { ty: point.shape.ty, m: 296, k: 5376, op: point.shape.op.with_experts(experts) }.at(point.n)
}

impl Search<'_> {
    pub(super) fn build(&mut self, kernels: Vec<Candidate>) -> Result<()> {
        let missing = kernels
            .into_iter()
            .filter(|kernel| !self.evidence.built.contains_key(kernel))
            .sorted()
            .dedup()
            .collect_vec();
        if !missing.is_empty() {
            self.evidence.add(&self.bench.build(&missing)?);
        }
        Ok(())
    }

    /// Runs `needs`, one batch per point. Stock is in every batch.
    pub(super) fn measure(&mut self, stage: Stage, needs: Vec<Need>) -> Result<()> {
        let mut requests = Vec::new();
        for (point, of_point) in &BTreeSet::from_iter(needs).into_iter().chunk_by(|need| need.point) {
            let candidates = of_point.map(|need| need.candidate).filter(|candidate| *candidate != Candidate::Stock);
            requests.push(Request { point, stage, candidates: candidates.collect() });
        }
        if !requests.is_empty() {
            self.evidence.add(&self.bench.measure(&requests)?);
        }
        Ok(())
    }

    /// Runs those of `needs` that have not been through `stage`.
    pub(super) fn once(&mut self, stage: Stage, mut needs: Vec<Need>) -> Result<()> {
        needs.retain(|need| self.is_new(stage, need));
        let admitted = self.admit(needs)?;
        self.measure(stage, admitted)
    }

    /// Takes confirmation samples, whether or not there are some already. Close calls get more until they are settled,
    /// which is quicker than a fit between each two.
    pub(super) fn sample_more(&mut self, needs: Vec<Need>) -> Result<()> {
        let mut open = self.admit(needs)?;
        for _ in 0..MOST_REPEATS {
            self.measure(Stage::Confirm, open.clone())?;
            let judge = Judge::new(self.case(), Mode::Exploring);
            open.retain(|need| judge.confirmed(*need).is_some() && judge.wants_samples(*need));
        }
        Ok(())
    }

    /// Runs each way of BLAS that would take over from another kernel on activations with outliers: once per shape,
    /// since the length of the rows decides whether f16 overflows.
    pub(super) fn check_on_outliers(&mut self, needs: &[Need]) -> Result<()> {
        let takes_over =
            |need: &&Need| need.candidate.is_blas() && self.case().pick(&need.point).kernel != Kernel::Blas;
        let lone = needs.iter().filter(takes_over).map(|need| Need { point: need.point.lone(), ..*need });
        let largest = lone.sorted().rev().unique_by(|need| (need.point.shape, need.candidate));
        self.once(Stage::Outliers, largest.collect())
    }

    pub(super) fn is_new(&self, stage: Stage, need: &Need) -> bool {
        !self.evidence.has(&need.point, stage, need.candidate) && !self.evidence.is_skipped(&need.point)
    }

    /// Builds and checks the rows and blocks among `needs`, and drops every candidate that has failed.
    fn admit(&mut self, mut needs: Vec<Need>) -> Result<Vec<Need>> {
        let kernels = needs
            .iter()
            .map(|need| need.candidate)
            .filter(|candidate| candidate.row().is_some())
            .unique()
            .collect_vec();
        self.build(kernels.clone())?;
        let sound = kernels.into_iter().filter(|kernel| self.is_sound(*kernel));
        let of_rows = sound.flat_map(|candidate| {
            first_checks_of_row(self.problem.ty, candidate).map(|point| Need { point, candidate })
        });
        let blocks = needs.iter().filter(|need| need.candidate.block().is_some() && self.is_sound(need.candidate));
        let checks = of_rows.chain(blocks.map(|need| Need { point: first_check_of_block(need.point), ..*need }));
        self.measure(Stage::FirstCheck, checks.filter(|need| self.is_new(Stage::FirstCheck, need)).collect())?;
        needs.retain(|need| self.is_sound(need.candidate));
        Ok(needs)
    }

    pub(super) fn is_sound(&self, candidate: Candidate) -> bool {
        let is_built = candidate.row().is_none() || self.evidence.built.contains_key(&candidate);
        is_built && self.case().objection(candidate).is_none()
    }
}
