//! The tree with all patches applied, as an audit builds it.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{Patcher, dispatch, lever_of, usable};
use crate::domain::{Patch, Policy};
use crate::upstream::edit::Edited;

pub struct Audited<'a> {
    /// With a few lines more, which tell the harness what is launched.
    pub source: Edited<'a>,
    /// The source files whose stock objects do not serve.
    pub rebuilt: BTreeSet<String>,
}

impl<'a> Patcher<'a> {
    pub fn audited(&self) -> Result<Audited<'a>> {
        let mut source = self.edited(&Patch::OF_SWEEP)?;
        let mut rebuilt: BTreeSet<String> = source.changed.keys().cloned().collect();
        for predicate in dispatch::PREDICATES.iter().filter(|predicate| predicate.takes_operation(&source)) {
            rebuilt.extend(predicate.callers.files().map(str::to_owned));
        }
        // Whether gate and up fuse depends on the shared table.
        rebuilt.extend(self.target.dialect.has_fusion.then(|| "mmq.cu".to_owned()));
        for name in usable(self.tree, self.target, &Policy::default()).0.levers {
            lever_of(name.patch()).observe(name, &mut source)?;
        }
        Ok(Audited { source, rebuilt })
    }
}
