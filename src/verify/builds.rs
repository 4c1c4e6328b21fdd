//! Builds of llama.cpp for some GPUs, with the programs that a purpose needs.

use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use super::cmake::{BACKEND_OPS, BuildFolder, CLI, DRIVER, FIT, LLAMA_BENCH, PERPLEXITY, SERVER};
use super::programs::{Flags, Programs};
use super::sources::{CopyFor, Sources};
use super::{Machine, backend_ops, perplexity};
use crate::cache::{Part, Root};
use crate::compile::variant::VariantCompiler;
use crate::compile::{self, Compiler};
use crate::gpu::{Device, devices};
use crate::journal::Run;
use crate::upstream::Arch;

const FIT_SOURCE: &str = "tools/fit-params/CMakeLists.txt";

/// What `optimize` installs.
pub const INSTALLED: [&str; 3] = [SERVER, CLI, LLAMA_BENCH];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// All that a reviewer asks for.
    #[default]
    Evidence,
    /// What an owner runs. `optimize` times its servers itself.
    Install,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Side {
    Stock,
    Patched,
}

/// One for each side.
#[derive(Default)]
pub struct Sides<T> {
    pub stock: T,
    pub patched: T,
}

pub struct Builds {
    pub device: Device,
    archs: Vec<Arch>,
    definitions: Vec<String>,
    pub cache: Root,
    compiler: Box<dyn Compiler>,
    pub jobs: usize,
    purpose: Purpose,
}

impl Machine {
    /// For a GPU of one of the run's architectures.
    pub fn builds_for(&self, run: &Run, purpose: Purpose) -> Result<Builds> {
        let archs = run.cards().map(|run| run.header.card.arch).collect_vec();
        let device = devices::choose_for(&archs, self.device, compile::build_hip_probe)?;
        self.builds_on(device, purpose)
    }

    /// Fails, with the remedy, if a tool is missing.
    pub fn builds_on(&self, device: Device, purpose: Purpose) -> Result<Builds> {
        let archs =
            self.archs.iter().copied().chain([device.arch()?]).sorted_by_key(|arch| arch.cc()).dedup().collect_vec();
        let compiler = compile::find_compiler(device.arch()?.vendor())?;
        archs.iter().try_for_each(|arch| compiler.supports(*arch))?;
        super::cmake::check_tools()?;
        let (cache, jobs) = (Root::open(self.cache.as_deref())?, crate::arguments::jobs(self.jobs));
        Ok(Builds { device, archs, definitions: self.definitions.clone(), cache, compiler, jobs, purpose })
    }
}

impl Builds {
    /// All that a later call may need, since going back to this side would compile the patched files twice more.
    fn programs(&self, side: Side, sources: &Sources) -> Vec<&'static str> {
        if self.purpose == Purpose::Install {
            let fit = sources.text(FIT_SOURCE).map(|_| FIT);
            return [DRIVER].into_iter().chain(INSTALLED).chain(fit).collect();
        }
        let wanted = [
            (DRIVER, true),
            (LLAMA_BENCH, sources.has_llama_bench()),
            (PERPLEXITY, sources.has_llama_bench() && sources.text(perplexity::SOURCE).is_some()),
            (BACKEND_OPS, side == Side::Patched && sources.text(backend_ops::SOURCE).is_some()),
        ];
        wanted.into_iter().filter_map(|(program, is_wanted)| is_wanted.then_some(program)).collect_vec()
    }

    fn build_folder(&self) -> Result<BuildFolder> {
        BuildFolder::open(&self.cache.folder(Part::Builds), &*self.compiler, &self.archs, &self.definitions, self.jobs)
    }

    pub fn has(&self, side: Side, sources: &Sources) -> Result<bool> {
        Ok(self.build_folder()?.has_built(sources, &self.programs(side, sources)))
    }

    /// It compiles as the build of `sources` has, for as long as the folder is held.
    pub fn variant_compiler(&self, side: Side, sources: &Sources) -> Result<(BuildFolder, VariantCompiler<'_>)> {
        let folder = self.build_folder()?;
        let configured = folder.configure(sources, &self.programs(side, sources), CopyFor::Variants)?;
        Ok((folder, VariantCompiler::new(&*self.compiler, self.device.arch()?, &configured)?))
    }

    pub(super) fn build_both(&self, sources: Sides<Sources>, flags: &Flags) -> Result<Sides<Programs>> {
        Ok(Sides {
            stock: self.build(Side::Stock, &sources.stock, flags.clone())?,
            patched: self.build(Side::Patched, &sources.patched, flags.clone())?,
        })
    }

    pub fn build(&self, side: Side, sources: &Sources, flags: Flags) -> Result<Programs> {
        Ok(Programs {
            side: side.into(),
            folder: self.build_folder()?.build(side.into(), sources, &self.programs(side, sources))?,
            library_dirs: self.compiler.library_dirs().into_iter().map(Path::to_owned).collect(),
            gpu: self.device.visibility.clone(),
            llama_bench: sources.has_llama_bench(),
            flags,
        })
    }
}
