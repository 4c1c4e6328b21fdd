//! The last step of a sweep, which takes all its types together.

use anyhow::Result;
use itertools::Itertools;

use super::screen::Shortlist;
use super::{CONFIRM_ROUNDS, Search, audit};
use crate::domain::TypeTuning;
use crate::levers::Part;
use crate::tune::challenge::Challenge;
use crate::tune::decide::{Draft, decide_part};
use crate::tune::judge::{Judge, Mode};
use crate::turns;

/// A loss on unseen shapes narrows a rule, which then needs unseen shapes again. After so many draws the rules stand.
const MOST_DRAWS: usize = 6;
/// Samples for a later part can overturn an earlier one, which is rare.
const MOST_PASSES: usize = MOST_DRAWS + 4;

/// Fits and confirms the rules of all types, tries them on shapes that they have never seen, and audits the patches.
pub fn settle(searches: &mut [Search]) -> Result<()> {
    let types = searches.len();
    for pass in 0..MOST_PASSES {
        let Pass { tunings, has_measured } = confirm_all(searches)?;
        let has_drawn =
            pass < MOST_DRAWS && on_each(searches, &tunings, |search, tuning| search.try_unseen_shapes(tuning, types))?;
        if !has_measured && !has_drawn {
            break;
        }
    }
    audit::audit_all(searches)
}

/// The end of one pass through the parts.
struct Pass {
    /// One for each type.
    tunings: Vec<TypeTuning>,
    has_measured: bool,
}

/// Runs `step` for all types side by side. Says whether it says so for any.
fn on_each<'a>(
    searches: &mut [Search<'a>],
    tunings: &[TypeTuning],
    step: impl Fn(&mut Search<'a>, &TypeTuning) -> Result<bool> + Sync,
) -> Result<bool> {
    let answers = turns::each(searches.iter_mut().zip(tunings), |(search, tuning)| step(search, tuning));
    Ok(answers.into_iter().collect::<Result<Vec<bool>>>()?.contains(&true))
}

/// Measures until each part in turn needs nothing more.
fn confirm_all(searches: &mut [Search]) -> Result<Pass> {
    let parts = searches.first().map_or(Vec::new(), |search| search.space.parts());
    let (mut fresh, mut has_measured) = (vec![TypeTuning::STOCK; searches.len()], false);
    for part in &parts {
        has_measured |= confirm_part(searches, part, &mut fresh)?;
    }
    has_measured |= on_each(searches, &fresh, confirm_challenge)?;
    let against_standing = |(search, fresh): (&Search, &TypeTuning)| {
        Challenge::new(&[Judge::new(search.case(), Mode::Final)], fresh).tuning
    };
    Ok(Pass { tunings: searches.iter().zip(&fresh).map(against_standing).collect(), has_measured })
}

/// Adds `part` to `tunings`. Says whether that took more samples.
fn confirm_part(searches: &mut [Search], part: &Part, tunings: &mut Vec<TypeTuning>) -> Result<bool> {
    // A threshold was screened against the kernels that each type had chosen by itself, and now faces those of all.
    on_each(searches, tunings, |search, base| {
        let is_revisited = part.rows.is_none() && part.types.contains(&search.problem.ty);
        is_revisited.then(|| search.screen(search.space, part, base, &Shortlist::open(&[]))).transpose().map(|_| false)
    })?;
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
