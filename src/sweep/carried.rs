//! `sweep --from`: what another run decided, to be measured again on this tree and card.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::conclude::{self, Basis};
use crate::domain::{Changes, Policy, QuantType, TableScope, Workload};
use crate::emit;
use crate::journal::Run;
use crate::workload::assemble::SHORT_ROWS;

#[derive(Debug)]
pub struct Carried {
    pub path: PathBuf,
    pub changes: Changes,
    pub policy: Policy,
    pub workload: Workload,
}

impl Carried {
    /// A folder lists its changes, so its tree may be gone. A journal alone, or a folder of the first release, is decided again.
    pub fn read(path: &Path, cache: Option<&Path>) -> Result<Carried> {
        let run = Run::open(path)?;
        let job = run.job()?;
        let policy = emit::read_policy(path)?.unwrap_or(job.policy.clone());
        ensure!(
            policy.scope == TableScope::Family
                || run.cards().map(|card| card.header.card.arch.generation()).all_equal(),
            "{} has the changes of several generations; pass --from one of the runs that it was merged from",
            path.display()
        );
        let decide = || -> Result<Changes> {
            let tree = conclude::measured_tree(&run, None, cache, &Default::default())?;
            Ok(conclude::conclude(&run, &Basis::new(&run, tree)?, &policy)?.generations[0].changes())
        };
        let changes = emit::read_changes(path)?.map_or_else(decide, Ok).with_context(|| {
            format!("{0} does not list its changes; `mmq-tune emit {0} --llama-cpp DIR` adds them", path.display())
        })?;
        ensure!(
            !changes.is_empty(),
            "{} changes nothing, so there is nothing to carry; leave out --from",
            path.display()
        );
        let policy = Policy { types: Vec::new(), only: Vec::new(), ..policy };
        Ok(Carried { path: path.to_owned(), changes, policy, workload: job.workload.clone() })
    }

    /// The other run's workload, with the guards that only this tree needs. `assembled` is this tree's default.
    pub fn workload_beside(&self, assembled: Workload) -> Workload {
        let mut workload = self.workload.clone();
        if !workload.models.iter().any(|model| model.name == SHORT_ROWS) {
            workload.models.extend(assembled.models.into_iter().filter(|model| model.name == SHORT_ROWS));
        }
        workload.keep_types(&assembled.types);
        workload
    }

    /// Leaves `workload` only the types that have a change.
    pub fn narrow(&self, workload: &mut Workload) -> Result<()> {
        let changed: Vec<QuantType> = self.changes.keys().copied().collect();
        workload.keep_types(&changed);
        ensure!(
            !workload.types.is_empty(),
            "{} changes none of these types; choose --types among {}",
            self.path.display(),
            changed.iter().join(", ")
        );
        Ok(())
    }

    /// In its own folder, a sweep would take the run's samples for fresh ones.
    pub fn refuse_as_output(&self, out: &Path) -> Result<()> {
        let own = self.path.canonicalize()?;
        let folder = if own.is_dir() { Some(own.as_path()) } else { own.parent() };
        ensure!(
            out.canonicalize().ok().as_deref() != folder,
            "{} is the run that --from names; choose another folder with --out",
            out.display()
        );
        Ok(())
    }
}
