//! Hands what the leaders of a measured sweep have come to over to its followers, which run in other threads.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Result;

use super::plan;
use super::running::Sweep;
use crate::domain::QuantType;
use crate::tune::{Case, Evidence, Leads, Problem};

pub struct Leaders<'a> {
    sweep: &'a Sweep<'a>,
    leads: BTreeMap<QuantType, OnceLock<Leads>>,
}

impl<'a> Leaders<'a> {
    pub fn new(sweep: &'a Sweep<'a>) -> Leaders<'a> {
        let types = plan::lineup(sweep.space, sweep.job).leaders;
        Leaders { sweep, leads: types.into_iter().map(|ty| (ty, OnceLock::new())).collect() }
    }

    /// The search of `ty` is over, which matters only if it is a leader.
    pub fn hear_of(&self, ty: QuantType, evidence: &Evidence) {
        let Some(leads) = self.leads.get(&ty) else { return };
        let problem = Problem::new(&self.sweep.job.workload, &self.sweep.job.strategy, ty);
        leads.get_or_init(|| Leads::of(Case { space: self.sweep.space, problem: &problem, evidence }));
    }

    /// Fails if the sweep stops first.
    pub fn wait(&self) -> Result<Leads> {
        while self.leads.values().any(|leads| leads.get().is_none()) {
            self.sweep.stop.check()?;
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(Leads::join(self.leads.values().filter_map(OnceLock::get)))
    }
}
