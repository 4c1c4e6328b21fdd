//! Writes a run into a folder that is not its own: a merged one, or a copy with another decision.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::conclude::{self, Basis};
use super::policy::PolicyOptions;
use super::stored;
use crate::domain::Policy;
use crate::emit;
use crate::journal::merge::{Named, merge};
use crate::journal::{Journal, Run};

/// Returns the summary. With `sets_aside`, a run in `out` that has other samples makes room, and is kept beside the new one.
pub fn merge_into(
    runs: &[PathBuf],
    out: &Path,
    tree: Option<&Path>,
    policy: &PolicyOptions,
    sets_aside: bool,
) -> Result<String> {
    emit::check_folder(out)?;
    let named = |path: &PathBuf| Run::open(path).map(|run| Named { name: path.display().to_string(), run });
    let mut run = merge(runs.iter().map(named).try_collect()?)?;
    let tree = conclude::measured_tree(&run, tree, None, &Default::default())?;
    let (basis, policy) = (Basis::new(&run, tree)?, policy.over(&swept_policy(&run)?));
    let (journal, earlier) = lock_for(&run, &basis, &policy, out)?;
    if let Some(earlier) = &earlier {
        let mut with_its_own = run.clone();
        keep(&mut with_its_own.of_models, &earlier.of_models);
        keep(&mut with_its_own.refinements, &earlier.refinements);
        keep(&mut with_its_own.verifications, &earlier.verifications);
        keep(&mut with_its_own.costs, &earlier.costs);
        if earlier.header.replay || earlier.is_within(&with_its_own) {
            run = with_its_own;
        } else {
            ensure!(
                sets_aside,
                "{} holds samples that these runs lack; choose another folder with --out",
                out.display()
            );
            journal.copy_aside()?;
        }
    }
    write_with_journal(&run, &basis, &policy, out, &journal, earlier.as_ref())
}

/// What was measured of the earlier merge itself stays, and counts as older.
fn keep<T: Clone + PartialEq>(records: &mut Vec<T>, earlier: &[T]) {
    let kept = earlier.iter().filter(|one| !records.contains(one)).cloned().collect_vec();
    records.splice(..0, kept);
}

/// That of the first card, with the levers of all.
pub fn swept_policy(run: &Run) -> Result<Policy> {
    let mut policy = run.job()?.policy.clone();
    for card in run.others.iter().filter(|card| card.header.card.arch.generation() != run.header.card.arch.generation())
    {
        policy.levers.extend(&card.job()?.policy.levers);
    }
    Ok(policy)
}

/// Locks the folder that is to hold `run`, and returns the run that it holds now.
pub fn lock_for(run: &Run, basis: &Basis, policy: &Policy, out: &Path) -> Result<(Journal, Option<Run>)> {
    // What cannot be decided leaves no folder behind.
    basis.done_types(run, policy.scope)?;
    Journal::lock(out)
}

/// Makes `out`, which has `held`, the folder of `run`, and returns the summary. Nothing is written if a user's file is in the way.
pub fn write_with_journal(
    run: &Run,
    basis: &Basis,
    policy: &Policy,
    out: &Path,
    journal: &Journal,
    held: Option<&Run>,
) -> Result<String> {
    let conclusion = conclude::conclude(run, basis, policy)?;
    let outputs = emit::Outputs::new(&conclusion, out)?;
    outputs.keep_earlier(&conclusion, || stored::earlier(held, &basis.stock.found, out))?;
    journal.replace(run)?;
    Ok(emit::summary(&conclusion, out, &outputs.write()?))
}
