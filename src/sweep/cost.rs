//! What each patch of a run adds to llama.cpp's build: kernels, compile time and library size.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use itertools::Itertools;

use crate::compile::{self, CostMeter};
use crate::digest::digest;
use crate::domain::{BuildCost, Patch};
use crate::emit::Findings;
use crate::journal::cost::PatchCost;
use crate::turns::{self, Turns};
use crate::upstream::edit::Edited;

/// A source file within the folder of GPU kernels, with one patch applied or none.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Compilation {
    name: String,
    patch: Option<Patch>,
}

/// Compiles each patch alone, and the same files in stock.
pub fn measure(findings: &Findings, jobs: usize) -> Result<Vec<PatchCost>> {
    let arch = findings.target.arch;
    let compiler = compile::find_compiler(arch.vendor())?;
    compiler.supports(arch)?;

    let mut sources = BTreeMap::from([(None, Edited::new(findings.tree))]);
    let mut by_patch: BTreeMap<Patch, Vec<Compilation>> = BTreeMap::new();
    for &patch in findings.patches.keys() {
        let source = findings.patcher().edited(&[patch])?;
        by_patch.insert(patch, compilations(findings, patch, &source));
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
            hash: digest([&findings.patches[&patch]]),
            compiler: compiler.version().to_owned(),
            stock: side(None),
            patched: side(Some(patch)),
        }
    };
    Ok(by_patch.iter().map(cost_of).collect())
}

/// The source files that the patch edits or adds. Where it changes a type's rows in the shared table, that type's MMQ too.
fn compilations(findings: &Findings, patch: Patch, source: &Edited) -> Vec<Compilation> {
    let edited = source.changed.keys().filter(|name| name.ends_with(".cu")).cloned();
    let with_rows =
        findings.tuning.iter().filter(|(_, tuned)| patch == Patch::Table && tuned.patches().contains(&patch));
    let instances = with_rows.map(|(ty, _)| format!("template-instances/mmq-instance-{ty}.cu").to_lowercase());
    let mut all = Vec::new();
    for name in edited.chain(instances) {
        if findings.tree.cuda_file(&name).is_ok() {
            all.push(Compilation { name: name.clone(), patch: None });
        }
        all.push(Compilation { name, patch: Some(patch) });
    }
    all
}
