//! What Linux tells of AMD GPUs and of memory.

use std::path::{Path, PathBuf};

/// `MMQ_TUNE_SYSFS` stands in for `/sys`, in containers that mount it elsewhere and in tests.
fn root() -> PathBuf {
    std::env::var_os("MMQ_TUNE_SYSFS").map_or("/sys".into(), PathBuf::from)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The number after `key` in a file of `key value` lines.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

/// The PCI address and architecture of each GPU that the amdgpu driver runs.
fn amd_gpus() -> impl Iterator<Item = (String, String)> {
    entries(&root().join("class/kfd/kfd/topology/nodes")).filter_map(|node| {
        let text = std::fs::read_to_string(node.join("properties")).ok()?;
        let (version, location) =
            (field(&text, "gfx_target_version").filter(|version| *version > 0)?, field(&text, "location_id")?);
        let pci =
            format!("{:04x}:{:02x}:{:02x}.0", field(&text, "domain").unwrap_or(0), location >> 8, (location >> 3) & 31);
        Some((pci, format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)))
    })
}

pub fn has_amd_gpu() -> bool {
    amd_gpus().next().is_some()
}

/// The kernel's name for the GPU's architecture, which no environment variable changes.
pub fn silicon_arch(pci: &str) -> Option<String> {
    amd_gpus().find(|(address, _)| address == pci).map(|(_, arch)| arch)
}

/// One of the GPU's hwmon values, such as `temp1_input`.
pub fn hwmon(pci: &str, name: &str) -> Option<u64> {
    let read = |monitor: PathBuf| std::fs::read_to_string(monitor.join(name)).ok()?.trim().parse().ok();
    entries(&root().join("bus/pci/devices").join(pci).join("hwmon")).find_map(read)
}

pub fn available_memory() -> Option<u64> {
    Some(field(&std::fs::read_to_string("/proc/meminfo").ok()?, "MemAvailable:")? << 10)
}
