//! From a journal to its outputs: decide every type that is done, and write.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use crate::emit::{self, Findings, TypeFindings};
use crate::journal::Run;
use crate::tune::{self, Evidence, Policy, Problem};
use crate::upstream::patch::{self, Patcher};
use crate::upstream::{Target, Tree, Tuning};

pub struct Written {
    /// What to tell the user.
    pub summary: String,
    /// Ctrl-C ended the sweep before all types were done.
    pub interrupted: bool,
}

/// The tree that `run` was measured on: the one at `root`, or else the one that the journal names.
pub fn measured_tree(run: &Run, root: Option<&Path>) -> Result<Tree> {
    let root: Option<PathBuf> = root.map(Path::to_owned).or(run.job()?.tree.clone());
    let remedy =
        "pass the sources that were measured with --llama-cpp, with no patch applied (`apply --revert` takes them out)";
    let tree = Tree::open(root.as_deref()).with_context(|| format!("cannot read the run's sources; {remedy}"))?;
    let changed = run.header.sources.changed_files(&tree.sources());
    ensure!(
        changed.is_empty(),
        "{} differs from the measured sources in {}; {remedy}",
        tree.name(),
        changed.iter().join(", ")
    );
    Ok(tree)
}

/// Decides under `policy`. A lever whose patch does not fit the tree is left out, and the rest decided without it.
pub fn findings<'a>(run: &'a Run, tree: &'a Tree, target: &'a Target, policy: &Policy) -> Result<Findings<'a>> {
    let job = run.job()?;
    let done = job.workload.types.iter().filter(|ty| run.is_done(job, **ty)).collect_vec();
    ensure!(!done.is_empty(), "no type of this run is done yet; run its sweep again to resume it");
    let evidence = |ty: &&_| (Problem::new(target, &job.workload, **ty), Evidence::new(run.records(**ty)));
    let inputs: Vec<(Problem, Evidence)> = done.par_iter().map(evidence).collect();

    let mut policy = policy.clone();
    let mut left_out = patch::drop_unfit(tree, target, policy.scope, &mut policy.levers);
    loop {
        let decisions: Vec<_> =
            inputs.par_iter().map(|(problem, evidence)| tune::decide(problem, &policy, evidence)).collect();
        let tuning: Tuning = inputs
            .iter()
            .zip(&decisions)
            .map(|((problem, _), decision)| (problem.ty, decision.tuning.clone()))
            .collect();
        let patcher = Patcher { tree, target, tuning: &tuning, scope: policy.scope };
        let unfit = patcher.drop_unfit(&mut policy.levers);
        if !unfit.is_empty() {
            left_out.extend(unfit);
            continue;
        }
        let patches = patcher.files()?;
        let types = inputs
            .into_iter()
            .zip(decisions)
            .map(|((problem, evidence), decision)| TypeFindings::new(problem, evidence, decision));
        return Ok(Findings { run, job, tree, target, policy, types: types.collect(), tuning, patches, left_out });
    }
}

pub fn write(run: &Run, tree: &Tree, policy: &Policy, out: &Path) -> Result<Written> {
    let target = Target::new(tree, run.header.card.arch, run.header.card.limits)?;
    let findings = findings(run, tree, &target, policy)?;
    let files = emit::write(&findings, out)?;
    Ok(Written { summary: emit::summary(&findings, out, &files), interrupted: false })
}
