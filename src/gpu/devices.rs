//! Lists the GPUs and picks the one to measure on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::sensors::Sensors;
use super::{Visibility, runtime, sysfs};
use crate::domain::Reading;
use crate::upstream::{Arch, Limits, Vendor};

/// Every GPU that ggml supports has this much for a block, and MMQ does not run with less.
const LEAST_SHARED_BYTES: u32 = 48 << 10;

/// Builds `kernels/hip_probe.cpp` in a folder and returns the library, through which AMD devices are described.
pub type BuildProbe = fn(&Path) -> Result<PathBuf>;

#[derive(Clone, Debug)]
pub struct Device {
    /// As the runtime counts, after `CUDA_VISIBLE_DEVICES` or `HIP_VISIBLE_DEVICES`.
    pub ordinal: u32,
    pub visibility: Visibility,
    pub name: String,
    /// As the runtime spells it: `gfx90a:sramecc+:xnack-`.
    pub arch_name: String,
    pub pci: String,
    pub driver: String,
    pub memory_bytes: u64,
    /// In GB/s. HIP's figures do not give it.
    pub bandwidth: Option<u32>,
    /// It shares the host's memory.
    pub integrated: bool,
    pub limits: Limits,
}

impl Device {
    pub fn arch(&self) -> Result<Arch> {
        self.arch_name.parse().with_context(|| format!("cannot tell the architecture of {self}"))
    }

    pub fn reading(&self) -> Option<Reading> {
        Sensors::new(&self.pci).read()
    }

    /// How much it may allocate. An integrated GPU leaves half of the free memory to the compilers and the desktop.
    pub fn memory_limit(&self) -> u64 {
        sysfs::available_memory().filter(|_| self.integrated).map_or(u64::MAX, |free| free / 2)
    }

    /// The silicon's architecture, where `HSA_OVERRIDE_GFX_VERSION` makes it report another.
    pub fn overridden_from(&self) -> Option<String> {
        std::env::var_os("HSA_OVERRIDE_GFX_VERSION")?;
        sysfs::silicon_arch(&self.pci).filter(|silicon| !self.arch_name.starts_with(silicon))
    }

    /// Fails if what the runtime says of it cannot be what its kernels should be tuned for.
    pub fn check(&self) -> Result<()> {
        let reported = self.arch()?;
        if let Some(silicon) = self.overridden_from() {
            ensure!(
                silicon.parse::<Arch>().is_ok_and(|silicon| silicon.generation() == reported.generation()),
                "HSA_OVERRIDE_GFX_VERSION makes this {silicon} pass for a {reported}, which has other tables, so its \
                 results would be filed under the wrong one; unset it, or set it within the same generation"
            );
        }
        ensure!(
            self.limits.shared_per_block >= LEAST_SHARED_BYTES,
            "{self} reports too little shared memory: {} B a block, where MMQ needs {LEAST_SHARED_BYTES} and a {reported} \
             has {}; some drivers get this wrong, so try another release than {}",
            self.limits.shared_per_block,
            reported.nominal_limits().shared_per_block,
            self.driver
        );
        Ok(())
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "device {}: {} ({}{})",
            self.ordinal,
            self.name,
            self.arch_name,
            if self.integrated { ", integrated" } else { "" }
        )
    }
}

pub fn list(vendor: Vendor, probe: BuildProbe) -> Result<Vec<Device>> {
    runtime::open(vendor)?.devices(probe)
}

/// Whether or not HIP can see it.
pub fn kernel_runs_an_amd_gpu() -> bool {
    sysfs::has_amd_gpu()
}

/// The runtime that times `arch`'s kernels: its vendor's. `MMQ_TUNE_RUNTIME=hip` picks HIP for any, which lets
/// `scripts/hip-over-cuda.sh` run the HIP back end on an NVIDIA card.
pub fn runtime_of(arch: Arch) -> Vendor {
    if std::env::var_os("MMQ_TUNE_RUNTIME").is_some_and(|name| name == "hip") { Vendor::Amd } else { arch.vendor() }
}

/// The devices of `arch`'s vendor; with no `arch`, of the first vendor that has any.
fn candidates(arch: Option<Arch>, probe: BuildProbe) -> Result<Vec<Device>> {
    let vendors = match arch.map(Arch::vendor) {
        Some(Vendor::Amd) => [Vendor::Amd, Vendor::Nvidia],
        _ => [Vendor::Nvidia, Vendor::Amd],
    };
    list(vendors[0], probe).or_else(|error| match (list(vendors[1], probe), arch) {
        (Ok(others), None) => Ok(others),
        (Ok(others), Some(arch)) => {
            Err(error.context(format!("{arch} is wanted, but this machine has {}", others.iter().join("; "))))
        }
        (Err(amd), None) if kernel_runs_an_amd_gpu() => Err(amd),
        (Err(_), _) => Err(error.context("no GPU to measure on")),
    })
}

/// The device numbered `ordinal`, or else the first, if it is of one of `archs`.
pub fn choose_for(archs: &[Arch], ordinal: Option<u32>, probe: BuildProbe) -> Result<Device> {
    let found = archs.iter().map(|arch| choose(Some(*arch), ordinal.as_slice(), probe));
    let chosen = found.find_or_first(Result::is_ok).context("no architecture was named")?;
    Ok(chosen.with_context(|| format!("the run is for {}", archs.iter().dedup().join(" and ")))?.remove(0))
}

/// The devices numbered `ordinals`. With none, those that llama-server takes: all, or all discrete ones if there is any.
pub fn for_a_server(ordinals: &[u32], probe: BuildProbe) -> Result<Vec<Device>> {
    let usual = candidates(None, probe)?.into_iter().min_set_by_key(|device| device.integrated);
    let ordinals = crate::arguments::or(ordinals.to_vec(), usual.iter().map(|device| device.ordinal).collect());
    ensure!(!ordinals.is_empty(), "no GPU to measure on: the driver lists none");
    ordinals.into_iter().unique().map(|ordinal| choose(None, &[ordinal], probe)).flatten_ok().collect()
}

/// The devices numbered `ordinals`; with none, the first of `arch`, a discrete one before an integrated one.
pub fn choose(arch: Option<Arch>, ordinals: &[u32], probe: BuildProbe) -> Result<Vec<Device>> {
    let all = candidates(arch, probe)?;
    let present = all.iter().join("; ");
    let is_wanted = |device: &Device| arch.is_none_or(|arch| device.arch().is_ok_and(|own| own == arch));
    let numbered = |ordinal: &u32| {
        all.iter()
            .find(|device| device.ordinal == *ordinal)
            .with_context(|| format!("there is no device {ordinal}; found {present}"))
    };
    let mut chosen: Vec<&Device> = ordinals.iter().unique().map(numbered).try_collect()?;
    if ordinals.is_empty() {
        chosen.extend(all.iter().min_by_key(|device| (!is_wanted(device), device.integrated)));
    }
    ensure!(!chosen.is_empty(), "no GPU to measure on: the driver lists none");
    for device in &chosen {
        if let Some(arch) = arch.filter(|_| !is_wanted(device)) {
            bail!(
                "{arch} is wanted, but {device} is not one; pick another with --device, or sweep with no --arch (found {present})"
            );
        }
        device.check()?;
    }
    ensure!(
        chosen.iter().map(|device| (&device.name, device.limits)).all_equal(),
        "the chosen devices differ ({present}); sweep each kind into a folder of its own"
    );
    Ok(chosen.into_iter().cloned().collect())
}
