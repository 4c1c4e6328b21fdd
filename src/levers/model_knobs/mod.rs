//! The knobs that `refine` tunes. Ours are data in `sweeps/knobs/`, in the same form as a user's.

mod file;
mod patches;
mod write;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::domain::{ModelKnob, Patch};
use crate::upstream::edit::Edited;
use crate::upstream::{Arch, Tree};
use file::Listed;

pub use file::BACK_END;
pub use patches::{Refined, patches};
pub use write::{conditions, instance, prelude, probe, write};

const OURS: [(Patch, &str); 4] = [
    (Patch::Attention, include_str!("../../../sweeps/knobs/attention.toml")),
    (Patch::DeltaNet, include_str!("../../../sweeps/knobs/delta-net.toml")),
    (Patch::Prefetch, include_str!("../../../sweeps/knobs/prefetch.toml")),
    (Patch::Norm, include_str!("../../../sweeps/knobs/norm.toml")),
];

const MAX_FILE_MIB: u64 = 1;

/// Knobs, before they are held against a tree and a GPU.
pub struct KnobList(Vec<Listed>);

/// What a list has for one GPU on one tree.
#[derive(Default)]
pub struct Offered {
    pub knobs: Vec<ModelKnob>,
    pub left_out: Vec<UnfitKnob>,
}

/// A knob that is for this GPU, and does not fit the tree.
pub struct UnfitKnob {
    pub name: String,
    pub patch: Patch,
    pub reason: String,
}

/// Each has a patch of its name.
pub fn levers() -> Vec<Patch> {
    OURS.iter().map(|(patch, _)| *patch).collect()
}

impl KnobList {
    /// Those of our `levers`, and those in the user's file.
    pub fn new(levers: &[Patch], users: Option<&Path>) -> Result<KnobList> {
        let mut all = Vec::new();
        for (patch, text) in OURS {
            all.extend(file::parse(text, patch)?);
        }
        if let Some(path) = users {
            let read = crate::files::read_text(path, MAX_FILE_MIB).and_then(|text| file::parse(&text, Patch::Knobs));
            all.extend(read.with_context(|| format!("cannot read the knobs in {}", path.display()))?);
        }
        let repeated = all.iter().map(|one| &one.knob.name).duplicates().join(", ");
        ensure!(repeated.is_empty(), "mmq-tune has a knob named {repeated} already; give yours another name");
        all.retain(|one| one.knob.patch == Patch::Knobs || levers.contains(&one.knob.patch));
        Ok(KnobList(all))
    }

    pub fn offered(&self, tree: &Tree, arch: Arch) -> Offered {
        let mut offered = Offered::default();
        for listed in &self.0 {
            match for_gpu(listed, tree, arch) {
                Ok(knob) => offered.knobs.extend(knob),
                Err(error) => {
                    let ModelKnob { name, patch, .. } = listed.knob.clone();
                    let line = if patch == Patch::Knobs { format!("line {}: ", listed.line) } else { String::new() };
                    offered.left_out.push(UnfitKnob { name, patch, reason: format!("{line}{error:#}") });
                }
            }
        }
        offered
    }
}

/// With only the values that are for `arch`. `None` if there is none.
fn for_gpu(listed: &Listed, tree: &Tree, arch: Arch) -> Result<Option<ModelKnob>> {
    let program = tree.program()?;
    let holds = |test: &Option<String>| -> Result<bool> {
        let Some(test) = test else { return Ok(true) };
        let value = program.run(&format!("return {test};"), &[("cc", arch.cc())]).and_then(|value| value.int());
        Ok(value.with_context(|| format!("cannot evaluate `gpus = \"{test}\"`"))? != 0)
    };
    let mut knob = ModelKnob { values: Vec::new(), ..listed.knob.clone() };
    for (value, gpus) in listed.knob.values.iter().zip(&listed.gpus_of_values) {
        knob.values.extend((holds(&listed.gpus)? && holds(gpus)?).then(|| value.clone()));
    }
    if knob.values.is_empty() {
        return Ok(None);
    }
    write::check_anchors(&knob, &Edited::new(tree))?;
    Ok(Some(knob))
}

impl std::fmt::Display for UnfitKnob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the knob {} does not fit this tree: {}", self.name, self.reason)
    }
}
