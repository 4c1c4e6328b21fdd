//! The last step of a sweep, which takes all its types together.

use anyhow::Result;
use itertools::Itertools;

use super::{CONFIRM_ROUNDS, Search};
use crate::domain::TypeTuning;
use crate::tune::decide::{decide, explore};
use crate::tune::judge::Case;
use crate::turns;

/// Confirms what pooling the types' rules changes for each, and audits every finished table.
pub fn settle(searches: &mut [Search]) -> Result<()> {
    for _ in 0..CONFIRM_ROUNDS {
        let drafts = explore(&cases(searches));
        if drafts.iter().all(|draft| draft.needs.is_empty()) {
            break;
        }
        let work = searches.iter_mut().zip(drafts);
        turns::each(work, |(search, draft)| search.sample_more(draft.needs.into_iter().collect()))
            .into_iter()
            .collect::<Result<()>>()?;
    }
    let tunings = decide(&cases(searches)).into_iter().map(|decision| decision.tuning).collect_vec();
    turns::each(searches.iter_mut().zip(&tunings), |(search, tuning)| search.audit(tuning)).into_iter().collect()
}

fn cases<'a>(searches: &'a [Search]) -> Vec<Vec<Case<'a>>> {
    searches.iter().map(|search| vec![search.case()]).collect()
}

impl Search<'_> {
    fn audit(&mut self, tuning: &TypeTuning) -> Result<()> {
        if tuning.of_mmq() != TypeTuning::STOCK && self.evidence.audit(tuning).is_none() {
            self.evidence.add(&self.bench.audit(tuning)?);
        }
        Ok(())
    }
}
