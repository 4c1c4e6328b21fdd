//! Has every type's finished tuning audited, and chooses the points for that.

use anyhow::Result;
use itertools::Itertools;

use super::Search;
use crate::domain::{Pick, Point, Tuning, TypeTuning};
use crate::tune::AuditRequest;
use crate::tune::decide::propose;
use crate::turns;

/// A type that fails goes back to stock, which can change the rules of the others. Those are audited in turn.
pub fn audit_all(searches: &mut [Search]) -> Result<()> {
    loop {
        let decisions = propose(&searches.iter().map(|search| vec![search.case()]).collect_vec());
        let types = searches.iter().map(|search| search.problem.ty);
        let tuning: Tuning = types.zip(decisions.into_iter().map(|decision| decision.tuning)).collect();
        let passed: Vec<bool> =
            turns::each(&mut *searches, |search| search.audit(&tuning)).into_iter().try_collect()?;
        if !passed.contains(&false) {
            return Ok(());
        }
    }
}

impl Search<'_> {
    /// Says whether nothing new speaks against this type's part of `tuning`.
    fn audit(&mut self, tuning: &Tuning) -> Result<bool> {
        let own = &tuning[&self.problem.ty];
        if own == self.case().standing() || self.evidence.audit(own).is_some() {
            return Ok(true);
        }
        let request = AuditRequest { tuning: tuning.clone(), points: self.telling_points(own) };
        self.evidence.add(&self.bench.audit(&request)?);
        Ok(self.evidence.audit(own).is_none_or(|audit| audit.fault.is_none()))
    }

    /// Of the measured points that are alike in their kind, in stock's kernel and in what `tuning` launches, the
    /// smallest and the largest. A rule's bounds lie between such groups.
    fn telling_points(&self, tuning: &TypeTuning) -> Vec<(Point, Pick)> {
        let groups = self.case().measured().into_group_map_by(|(point, stock)| {
            (point.shape.op.name(), stock.kernel, stock.fused, self.space.launch(tuning, point, *stock))
        });
        let ends = groups.into_values().flat_map(|group| {
            let ends = group.into_iter().minmax_by(|(a, _), (b, _)| a.flops().total_cmp(&b.flops())).into_option();
            ends.into_iter().flat_map(|(smallest, largest)| [smallest, largest])
        });
        ends.sorted_by_key(|(point, _)| *point).dedup().collect()
    }
}
