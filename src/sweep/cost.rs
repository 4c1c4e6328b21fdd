//! What each patch of a run adds to llama.cpp's build: kernels, compile time and library size.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;

use crate::compile::{self, CostMeter};
use crate::digest::digest;
use crate::domain::{BuildCost, Patch};
use crate::journal::cost::PatchCost;
use crate::patterns::regex;
use crate::turns::{self, Turns};
use crate::upstream::checkout::Checkout;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;
use crate::upstream::{Arch, Tree};

/// A source file within the folder of GPU kernels, with one patch applied or none.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Compilation {
    name: String,
    patch: Option<Patch>,
}

/// Compiles each patch alone, and the same files in stock. `tree` has none of the patches.
pub fn measure(patches: &BTreeMap<Patch, String>, tree: &Tree, arch: Arch, jobs: usize) -> Result<Vec<PatchCost>> {
    let compiler = compile::find_compiler(arch.vendor())?;
    compiler.supports(arch)?;

    let mut sources = BTreeMap::from([(None, Edited::new(tree))]);
    let mut by_patch: BTreeMap<Patch, Vec<Compilation>> = BTreeMap::new();
    for (&patch, text) in patches {
        let source = with_patch(tree, patch, text)?;
        by_patch.insert(patch, compilations(patch, text, &source));
        sources.insert(Some(patch), source);
    }

    let distinct: BTreeSet<&Compilation> = by_patch.values().flatten().collect();
    crate::note(&format!("compiling {} files for {arch}", distinct.len()));
    let (meter, cores) = (CostMeter { compiler: &*compiler, arch }, Turns::new(jobs));
    let measured = turns::each(distinct, |one| {
        let _turn = cores.take(());
        meter.measure(&sources[&one.patch], &one.name).map(|cost| (one, cost))
    });
    let costs: BTreeMap<&Compilation, BuildCost> = measured.into_iter().try_collect()?;

    let cost_of = |(&patch, all): (&Patch, &Vec<Compilation>)| {
        let side = |side: Option<Patch>| all.iter().filter(|one| one.patch == side).map(|one| costs[one]).sum();
        PatchCost {
            patch,
            hash: digest([&patches[&patch]]),
            compiler: compiler.version().to_owned(),
            stock: side(None),
            patched: side(Some(patch)),
        }
    };
    Ok(by_patch.iter().map(cost_of).collect())
}

fn with_patch<'a>(tree: &'a Tree, patch: Patch, text: &str) -> Result<Edited<'a>> {
    let (mut source, kernel_folder) = (Edited::new(tree), format!("{}{}", tree.prefix, cuda_path("")));
    for (path, text) in Checkout::changes_of(tree, patch, text)? {
        source.write(path.trim_start_matches(&kernel_folder), text.unwrap_or_default());
    }
    Ok(source)
}

/// The source files that the patch edits or adds. Where it changes a type's rows in the shared table, that type's MMQ too.
fn compilations(patch: Patch, text: &str, source: &Edited) -> Vec<Compilation> {
    let edited = source.changed.keys().filter(|name| name.ends_with(".cu")).cloned();
    let changed_lines = text.lines().filter(|line| patch == Patch::Table && line.starts_with(['+', '-']));
    let type_name = regex(r"GGML_TYPE_(\w+)");
    let types = changed_lines.flat_map(|line| type_name.captures_iter(line)).map(|found| found[1].to_lowercase());
    let instances = types.unique().map(|ty| format!("template-instances/mmq-instance-{ty}.cu"));
    let instances = instances.filter(|name| source.tree.cuda_file(name).is_ok());
    let mut all = Vec::new();
    for name in edited.chain(instances) {
        if source.tree.cuda_file(&name).is_ok() {
            all.push(Compilation { name: name.clone(), patch: None });
        }
        all.push(Compilation { name, patch: Some(patch) });
    }
    all
}
