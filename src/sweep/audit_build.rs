//! Builds what an audit of one type runs: the harness and the kernels, with all patches applied.

use std::path::PathBuf;

use anyhow::Result;

use super::running::Sweep;
use crate::compile::TunedTable;
use crate::domain::{Patch, QuantType, Tuning, TypeTuning};
use crate::levers::{Audited, Patcher};
use crate::turns::lock;

pub struct AuditBuild {
    pub harness: PathBuf,
    /// The module of the type's whole MMQ, or the float kernels. A type that only MMVQ runs has neither.
    pub table: Option<PathBuf>,
    /// The module of its MMVQ, if the patches change that.
    pub mmvq: Option<PathBuf>,
}

impl Sweep<'_> {
    fn patcher<'t>(&'t self, tuning: &'t Tuning) -> Patcher<'t> {
        Patcher { tree: self.tree, target: self.space.target, tuning, scope: self.space.policy.scope }
    }

    /// The three compile side by side.
    pub fn build_for_audit(&self, ty: QuantType, tuning: &Tuning) -> Result<AuditBuild> {
        let (builder, Audited { source, rebuilt }) = (self.builder, self.patcher(tuning).audited()?);
        let variant = builder.variant(source, rebuilt)?;
        let shared = || -> Result<(PathBuf, Option<PathBuf>)> {
            // The patched harness shares most of its objects with stock's.
            let stock = self.harness()?;
            let _alone = lock(&self.building_patched);
            let harness = if tuning.is_empty() { stock } else { builder.harness_of(&variant)? };
            Ok((harness, ty.is_float().then(|| builder.float_kernels_of(&variant)).transpose()?))
        };
        std::thread::scope(|scope| {
            let mmq = scope.spawn(|| self.space.target.types.contains_key(&ty).then(|| self.mmq(ty, tuning)));
            let mmvq = scope.spawn(|| builder.changed_mmvq(&variant, ty));
            let (harness, floats) = shared()?;
            let mmq = mmq.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).transpose()?;
            let mmvq = mmvq.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(AuditBuild { harness, table: mmq.or(floats), mmvq })
        })
    }

    /// The module has every type's rules, as the patches do, and the rows of `ty` alone.
    fn mmq(&self, ty: QuantType, tuning: &Tuning) -> Result<PathBuf> {
        let without_rows = |other: &TypeTuning| TypeTuning { rules: other.rules.clone(), ..TypeTuning::STOCK };
        let of_type = |(&other, own): (&QuantType, &TypeTuning)| {
            (other, if other == ty { own.clone() } else { without_rows(own) })
        };
        let tuning: Tuning = tuning.iter().map(of_type).collect();
        let patcher = self.patcher(&tuning);
        let table = TunedTable {
            whole: patcher.edited(&Patch::OF_MMQ)?,
            shared: patcher.edited_for_shared_rows()?,
            rebuilt_rows: patcher.rows_to_rebuild(ty),
        };
        self.builder.tuned_table(ty, table)
    }
}
