//! What became of the changes that `sweep --from` carried over.

use itertools::Itertools;

use super::Findings;
use crate::domain::Change;
use crate::levers::{describe, knob_named};

/// How many of the changes still win, and a sentence for each of the others.
pub struct Outcome {
    kept: usize,
    pub lost: Vec<String>,
}

impl Outcome {
    /// `None` if the run carried nothing over.
    pub fn of(findings: &Findings) -> Option<Outcome> {
        let (carried, now) = (findings.job.strategy.carried.as_ref()?, findings.changes());
        let mut outcome = Outcome { kept: 0, lost: Vec::new() };
        for (ty, changes) in carried.iter().filter(|(ty, _)| findings.tuning.contains_key(ty)) {
            for change in changes {
                let rule_now = match change {
                    Change::Rule { knob, .. } => knob_named(knob).and_then(|knob| {
                        let rules = findings.tuning[ty].rules.get(&knob.name)?;
                        Some(rules.iter().map(|rule| knob.describe(rule)).join(", and "))
                    }),
                    Change::Row { .. } | Change::NoRow { .. } => None,
                };
                match rule_now {
                    _ if now.get(ty).is_some_and(|now| now.contains(change)) => outcome.kept += 1,
                    Some(rule) => outcome.lost.push(format!("{ty}: {} is now {rule}", describe(change))),
                    None => outcome.lost.push(format!("{ty}: dropped {}", describe(change))),
                }
            }
        }
        Some(outcome)
    }

    pub fn heading(&self) -> String {
        format!("Kept {} of the other run's {} changes.", self.kept, self.kept + self.lost.len())
    }
}
