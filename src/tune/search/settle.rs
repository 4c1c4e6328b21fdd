//! The last step of a sweep, which takes all its types together.

use anyhow::Result;
use itertools::Itertools;

use super::{CONFIRM_ROUNDS, Search, audit};
use crate::domain::TypeTuning;
use crate::levers::Part;
use crate::tune::challenge::Challenge;
use crate::tune::decide::{Draft, decide_part};
use crate::tune::judge::{Judge, Mode};
use crate::turns;

/// Samples for a later part can overturn an earlier one, which is rare.
const MOST_PASSES: usize = 4;

/// Confirms what pooling the types' rules changes for each and what beats the standing rules, and audits the patches.
pub fn settle(searches: &mut [Search]) -> Result<()> {
    let parts = searches.first().map_or(Vec::new(), |search| search.space.parts());
    for _ in 0..MOST_PASSES {
        let (mut tunings, mut has_measured) = (vec![TypeTuning::STOCK; searches.len()], false);
        for part in &parts {
            has_measured |= confirm_pooled(searches, part, &mut tunings)?;
        }
        let challenged =
            turns::each(searches.iter_mut().zip(&tunings), |(search, fresh)| confirm_challenge(search, fresh));
        has_measured |= challenged.into_iter().collect::<Result<Vec<bool>>>()?.contains(&true);
        if !has_measured {
            break;
        }
    }
    audit::audit_all(searches)
}

/// Adds `part` to `tunings`. Says whether that took more samples.
fn confirm_pooled(searches: &mut [Search], part: &Part, tunings: &mut Vec<TypeTuning>) -> Result<bool> {
    let (base, mut has_measured) = (tunings.clone(), false);
    for _ in 0..CONFIRM_ROUNDS {
        let judges = searches.iter().map(|search| vec![Judge::new(search.case(), Mode::Exploring)]).collect_vec();
        let mut drafts = base.iter().cloned().map(Draft::starting_from).collect_vec();
        decide_part(part, &judges, &mut drafts);
        *tunings = drafts.iter().map(|draft| draft.decision.tuning.clone()).collect();
        if drafts.iter().all(|draft| draft.needs.is_empty()) {
            break;
        }
        has_measured = true;
        let work = searches.iter_mut().zip(drafts).filter(|(_, draft)| !draft.needs.is_empty());
        let sampled = turns::each(work, |(search, draft)| search.sample_more(draft.needs.into_iter().collect()));
        sampled.into_iter().collect::<Result<()>>()?;
    }
    Ok(has_measured)
}

/// Measures what it takes to hold `fresh` against the standing tuning. Says whether that took any samples.
fn confirm_challenge(search: &mut Search, fresh: &TypeTuning) -> Result<bool> {
    for round in 0..CONFIRM_ROUNDS {
        let needs = Challenge::new(&[Judge::new(search.case(), Mode::Exploring)], fresh).needs;
        if needs.is_empty() {
            return Ok(round > 0);
        }
        search.sample_more(needs.into_iter().collect())?;
    }
    Ok(true)
}
