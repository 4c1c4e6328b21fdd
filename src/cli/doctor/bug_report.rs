//! The one file that a user sends when a GPU does not work.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::compile::Compiler;
use crate::journal::file;

/// How the names of the variables start that steer the runtimes, the compilers, ggml, the loader and us.
/// No other goes into the file, as it may hold a secret.
const VARIABLES: [&str; 16] = [
    "HIP_",
    "HIPCC",
    "HIPCXX",
    "HSA_",
    "ROC_",
    "ROCM_",
    "ROCR_",
    "ROCBLAS_",
    "AMD_",
    "GPU_",
    "CUDA_",
    "CUDACXX",
    "NVCC_",
    "GGML_",
    "LD_",
    "MMQ_TUNE_",
];

/// The vendors' own views of the GPUs.
const TOOLS: [&str; 2] = ["rocminfo", "nvidia-smi"];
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
        for tool in TOOLS {
            let output = self.find(tool).map_or("not installed".into(), |path| output_of(&path, &[]));
            self.add_section(tool, &output);
        }
        if let Some(journal) = journal {
            self.add_section(file::FILE_NAME, journal);
        }
        let write = || -> std::io::Result<PathBuf> {
            let mut file = tempfile::Builder::new().prefix("mmq-tune-doctor-").suffix(".txt").tempfile_in(".")?;
            write!(file, "## mmq-tune doctor\n\n{}{}", self.printed, self.sections)?;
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
    let bytes = std::fs::read(&path)
        .with_context(|| format!("cannot open {}; pass the output folder of a sweep", path.display()))?;
    let plain = zstd::decode_all(bytes.as_slice()).unwrap_or(bytes);
    Ok(String::from_utf8_lossy(&plain).into_owned())
}

fn environment() -> String {
    let lines = std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    lines.filter(|line| VARIABLES.iter().any(|start| line.starts_with(start))).sorted().join("\n")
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
