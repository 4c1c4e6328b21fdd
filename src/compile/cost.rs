//! Compiles one of upstream's source files as its own build does, to see what that costs. Nothing is cached.

use anyhow::{Context, Result};

use super::process::{run, run_timed};
use super::{Compiler, Language, compile_flags, overlay, strings};
use crate::domain::BuildCost;
use crate::upstream::Arch;
use crate::upstream::edit::Edited;
use crate::upstream::tree::cuda_path;

#[derive(Clone, Copy)]
pub struct CostMeter<'a> {
    pub compiler: &'a dyn Compiler,
    pub arch: Arch,
}

impl CostMeter<'_> {
    /// `name` is within the folder of GPU kernels.
    pub fn measure(&self, source: &Edited, name: &str) -> Result<BuildCost> {
        let (CostMeter { compiler, arch }, scratch) = (*self, overlay::write(source)?);
        let (folder, library) = (scratch.path(), scratch.path().join("unit.so"));
        let flags = compile_flags(compiler, arch, &cuda_path(name), Language::GpuLibrary, "unit.o");
        let compiled = run_timed(compiler.path(), folder, &flags).with_context(|| format!("cannot compile {name}"))?;
        let flags = [strings(&["unit.o", "-o", "unit.so"]), compiler.link_flags(arch, false)].concat();
        run(compiler.path(), folder, &flags).with_context(|| format!("cannot link {name}"))?;
        Ok(BuildCost {
            kernels: compiler.count_kernels(&library, &compiled.log)?.try_into()?,
            seconds: compiled.cpu_time.as_secs_f32(),
            bytes: library.metadata()?.len(),
        })
    }
}
