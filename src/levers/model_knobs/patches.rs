//! The rules of model knobs as patch files, which apply with a sweep's patches and without them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::write::write;
use crate::domain::{CallRule, ModelKnob, Patch};
use crate::upstream::checkout::Checkout;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;
use crate::upstream::{Arch, Tree, diff};

/// The rules of one knob for one generation.
#[derive(Clone, Copy)]
pub struct Refined<'a> {
    pub arch: Arch,
    pub knob: &'a ModelKnob,
    pub rules: &'a [CallRule],
}

/// `of_sweep` and the patches of `refined`. `tree` has none of them.
pub fn patches(tree: &Tree, of_sweep: BTreeMap<Patch, String>, refined: &[Refined]) -> Result<BTreeMap<Patch, String>> {
    let mut all = of_sweep;
    for patch in Patch::of_refine() {
        let mut source = Edited::new(tree);
        for one in refined.iter().filter(|one| one.knob.patch == patch).sorted_by_key(|one| one.arch.cc()) {
            write(one.knob, one.rules, one.arch, &mut source)
                .with_context(|| format!("cannot write the knob {} for {}", one.knob.name, one.arch))?;
        }
        source.forget_the_unchanged();
        if source.changed.is_empty() {
            continue;
        }
        // Beside another patch's lines, less context lets it apply with or without those.
        let with_context = |context: usize| all.clone().into_iter().chain([(patch, text(&source, context))]).collect();
        let mut versions = (1..=diff::MOST_CONTEXT).rev().map(with_context);
        all = versions.find(|patches| Checkout::takes(tree, patches)).with_context(|| {
            let files = source.changed.keys().join(", ");
            format!("{} would edit lines of {files} that another patch edits; choose another place", patch.file_name())
        })?;
    }
    Ok(all)
}

fn text(source: &Edited, context: usize) -> String {
    let section = |(name, after): (&String, &String)| {
        let path = format!("{}{}", source.tree.prefix, cuda_path(name));
        diff::git_diff(&path, source.tree.cuda_file(name).ok(), Some(after), context)
    };
    source.changed.iter().map(section).collect()
}
