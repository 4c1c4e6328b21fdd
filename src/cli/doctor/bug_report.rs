//! The one file that a user sends when a GPU does not work.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::compile::{Compiler, FLAG_VARIABLES};
use crate::journal::file::{self, Text};
use crate::shareable;

/// The variables whose values are known to be harmless: numbers, switches and folders. No other value is written.
const SHOWN_VARIABLES: &[&str] = &[
    "AMD_LOG_LEVEL",
    "AMD_SERIALIZE_KERNEL",
    "CUDACXX",
    "CUDAHOSTCXX",
    "CUDA_DEVICE_ORDER",
    "CUDA_HOME",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "GGML_CUDA_DISABLE_FUSION",
    "GGML_CUDA_DISABLE_GRAPHS",
    "GGML_CUDA_ENABLE_UNIFIED_MEMORY",
    "GPU_DEVICE_ORDINAL",
    "GPU_MAX_HW_QUEUES",
    "HIPCXX",
    "HIP_DEVICE_LIB_PATH",
    "HIP_LAUNCH_BLOCKING",
    "HIP_PATH",
    "HIP_PLATFORM",
    "HIP_VISIBLE_DEVICES",
    "HSA_ENABLE_SDMA",
    "HSA_OVERRIDE_GFX_VERSION",
    "HSA_XNACK",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "MMQ_TUNE_CACHE",
    "MMQ_TUNE_RUNTIME",
    "MMQ_TUNE_SYSFS",
    "NVCC_CCBIN",
    "ROCBLAS_TENSILE_LIBPATH",
    "ROCBLAS_USE_HIPBLASLT",
    "ROCM_PATH",
    "ROCR_VISIBLE_DEVICES",
];

/// The vendors' own views of the GPUs. With no flags, `nvidia-smi` would list everyone's processes.
const TOOLS: [(&str, &[&str]); 2] = [
    ("rocminfo", &[]),
    ("nvidia-smi", &["--query-gpu=index,name,driver_version,memory.total,memory.used,compute_mode", "--format=csv"]),
];
/// They can hang on a GPU that has.
const TOOL_SECONDS: &str = "20";

#[derive(Default)]
pub struct BugReport {
    /// What `doctor` has printed.
    printed: String,
    sections: String,
    /// Where a tool may be that is not on `PATH`.
    tool_dirs: Vec<PathBuf>,
}

impl BugReport {
    pub fn add_line(&mut self, line: &str) {
        self.printed += &format!("{line}\n");
    }

    pub fn add_section(&mut self, title: &str, text: &str) {
        self.sections += &format!("\n## {title}\n\n{}\n", text.trim_end());
    }

    pub fn look_for_tools_near(&mut self, compiler: Option<&dyn Compiler>) {
        let libraries = compiler.map(Compiler::library_dirs).unwrap_or_default();
        self.tool_dirs.extend(libraries.into_iter().map(|dir| dir.with_file_name("bin")));
    }

    /// Writes it into the working directory, under a name that is free, and returns that name.
    pub fn write(mut self, journal: Option<&str>) -> Result<PathBuf> {
        self.add_section("Environment", &environment());
        self.add_section("uname -srm", &output_of(Path::new("uname"), &["-srm"]));
        for (tool, flags) in TOOLS {
            let output = self.find(tool).map_or("not installed".into(), |path| output_of(&path, flags));
            // That line has the card's serial number.
            self.add_section(tool, &output.lines().filter(|line| !line.contains("Uuid:")).join("\n"));
        }
        if let Some(journal) = journal {
            self.add_section(file::FILE_NAME, journal);
        }
        let write = || -> std::io::Result<PathBuf> {
            let mut file = tempfile::Builder::new().prefix("mmq-tune-doctor-").suffix(".txt").tempfile_in(".")?;
            write!(
                file,
                "## mmq-tune doctor\n\n{}{}",
                shareable::text(&self.printed),
                shareable::text(&self.sections)
            )?;
            Ok(file.keep()?.1.file_name().unwrap_or_default().into())
        };
        write().context("cannot write the file for a bug report; run doctor in a folder that you can write to")
    }

    fn find(&self, tool: &str) -> Option<PathBuf> {
        which::which(tool).ok().or_else(|| self.tool_dirs.iter().find_map(|dir| which::which(dir.join(tool)).ok()))
    }
}

/// The text as it is, since a journal that we cannot parse may be the fault.
pub fn read_journal(run: &Path) -> Result<String> {
    let path = if run.is_dir() { file::in_folder(run) } else { run.to_owned() };
    let file = File::open(&path)
        .with_context(|| format!("cannot open {}; pass the output folder of a sweep", path.display()))?;
    let mut bytes = Vec::new();
    Text::of(&path, file)
        .and_then(|mut text| Ok(text.read_to_end(&mut bytes)?))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// A compiler's flags may define anything, so the file says only that there are some.
fn environment() -> String {
    let line = |name: &str| {
        let value = std::env::var_os(name)?;
        let is_shown = SHOWN_VARIABLES.contains(&name);
        Some(if is_shown { format!("{name}={}", value.display()) } else { format!("{name} is set") })
    };
    SHOWN_VARIABLES.iter().copied().chain(FLAG_VARIABLES).unique().filter_map(line).join("\n")
}

/// All that a tool prints, and how it failed if it did.
fn output_of(tool: &Path, flags: &[&str]) -> String {
    let run = || -> Result<String> {
        let output = crate::children::command("timeout")?
            .args(["-sKILL", "--foreground", TOOL_SECONDS])
            .arg(tool)
            .args(flags)
            .output()?;
        let failure = if output.status.success() { String::new() } else { output.status.to_string() };
        Ok(format!("{}{failure}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat())))
    };
    run().unwrap_or_else(|error| format!("cannot run {}: {error:#}", tool.display()))
}
