//! A tuning as edits to a tree, and those edits as patch files.

mod dense;
mod dispatch;
mod fit;
mod moe;
mod table;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use itertools::Itertools;
use strum::VariantArray;

use super::edit::Edited;
use super::tree::cuda_path;
use super::tuning::{ClassTuning, TypeTuning};
use super::{Target, Tree, Tuning};
use crate::domain::{Patch, QuantType, TableScope};

pub use fit::drop_unfit;
pub use moe::instance_name as moe_instance_name;
pub use table::tuned_table;

/// What the patches are made from.
#[derive(Clone, Copy)]
pub struct Patcher<'a> {
    pub tree: &'a Tree,
    pub target: &'a Target,
    pub tuning: &'a Tuning,
    pub scope: TableScope,
}

impl<'a> Patcher<'a> {
    /// The tree with `patches` applied. Fails where its code no longer matches what one of them edits.
    pub fn edited(&self, patches: &[Patch]) -> Result<Edited<'a>> {
        let mut source = Edited::new(self.tree);
        for patch in patches {
            match patch {
                Patch::Table => table::edit(self, &mut source)?,
                Patch::Moe => moe::edit(self, &mut source)?,
                Patch::Dense => dense::edit(self, &mut source)?,
                Patch::Dispatch => dispatch::edit(self, &mut source)?,
            }
        }
        Ok(source)
    }

    /// Each type's classes, and whether each is the one with fallback.
    fn classes(&self) -> impl Iterator<Item = (QuantType, bool, &'a ClassTuning)> {
        let of_type = |(ty, tuned): (&'a QuantType, &'a TypeTuning)| {
            tuned.by_fallback().map(|(fallback, class)| (*ty, fallback, class))
        };
        self.tuning.iter().flat_map(of_type)
    }

    /// The text of each patch that changes something.
    ///
    /// Patches that edit neighbouring lines get less context, so that every subset still applies.
    pub fn files(&self) -> Result<BTreeMap<Patch, String>> {
        let mut alone = BTreeMap::new();
        for patch in Patch::VARIANTS {
            alone.insert(*patch, self.edited(&[*patch])?.changed);
        }
        alone.retain(|_, changed| !changed.is_empty());
        let mut files: BTreeMap<Patch, String> = BTreeMap::new();
        for name in alone.values().flat_map(BTreeMap::keys).sorted().dedup() {
            let versions =
                alone.iter().filter_map(|(patch, changed)| Some((*patch, changed.get(name)?.as_str()))).collect_vec();
            let before = self.tree.cuda_file(name).ok();
            let context = self.context_lines(name, before.unwrap_or_default(), &versions)?;
            let path = format!("{}{}", self.tree.prefix, cuda_path(name));
            for (patch, after) in versions {
                files.entry(patch).or_default().push_str(&git_diff(&path, before, after, context));
            }
        }
        Ok(files)
    }

    fn context_lines(&self, name: &str, before: &str, versions: &[(Patch, &str)]) -> Result<usize> {
        let mut expected = Vec::new();
        for subset in versions.iter().powerset().filter(|subset| subset.len() > 1) {
            let together = self.edited(&subset.iter().map(|(patch, _)| *patch).collect_vec())?;
            expected.push((subset, together.text(name)?.to_owned()));
        }
        for context in (1..=3).rev() {
            let apply = |text: String, (_, after): &&(Patch, &str)| {
                diffy::apply(&text, &diffy::DiffOptions::new().set_context_len(context).create_patch(before, after))
                    .ok()
            };
            if expected
                .iter()
                .all(|(subset, text)| subset.iter().try_fold(before.to_owned(), apply).as_ref() == Some(text))
            {
                return Ok(context);
            }
        }
        bail!("the patches edit the same lines of {name}; choose fewer with --levers")
    }
}

fn git_diff(path: &str, before: Option<&str>, after: &str, context: usize) -> String {
    let (mode, old) =
        if before.is_some() { ("", format!("a/{path}")) } else { ("new file mode 100644\n", "/dev/null".into()) };
    let mut options = diffy::DiffOptions::new();
    options.set_context_len(context).set_original_filename(old).set_modified_filename(format!("b/{path}"));
    let patch = options.create_patch(before.unwrap_or_default(), after);
    let hunks = diffy::PatchFormatter::new().suppress_blank_empty(false).fmt_patch(&patch).to_string();
    format!("diff --git a/{path} b/{path}\n{mode}{hunks}")
}

/// One of the C++ templates in `kernels/patches/`, with each `@NAME@` filled in.
fn fill(template: &str, fields: &[(&str, &str)]) -> String {
    fields.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("@{name}@"), value))
}
