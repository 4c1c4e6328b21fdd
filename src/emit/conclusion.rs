//! A whole run, decided: the findings of each generation, and the one set of patches that serves them all.

use std::collections::BTreeMap;

use super::{Findings, PatchSet};
use crate::domain::Patch;
use crate::journal::Run;

pub struct Conclusion<'a> {
    pub run: &'a Run,
    /// Only a merged run has several. Each has the patches that it would have by itself.
    pub generations: Vec<Findings<'a>>,
    pub patches: BTreeMap<Patch, String>,
}

impl<'a> Conclusion<'a> {
    pub fn patch_set(&self) -> PatchSet<'a, '_> {
        PatchSet::new(self.run, &self.patches)
    }
}
