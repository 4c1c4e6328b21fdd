//! NVIDIA's compiler.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::{Compiler, KernelResources, Language, ask, kernel_key, strings};
use crate::domain::Resources;
use crate::patterns::regex;
use crate::upstream::Arch;

/// What ptxas starts its report of a kernel with.
const KERNEL_REPORT: &str = "Compiling entry function";

pub struct Nvcc {
    path: PathBuf,
    version: String,
    library_dirs: Vec<PathBuf>,
    /// What `CUDAHOSTCXX` names, which CMake gives nvcc too.
    host_compiler: Option<PathBuf>,
}

impl Nvcc {
    pub fn find() -> Result<Nvcc> {
        let path = match std::env::var_os("CUDACXX") {
            Some(named) => which::which(&named)
                .with_context(|| format!("CUDACXX names {}, which is no program", named.display()))?,
            None => {
                let roots = ["CUDA_PATH", "CUDA_HOME"].iter().filter_map(std::env::var_os).map(PathBuf::from);
                let usual = ["/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc"].map(PathBuf::from);
                let mut places = roots.map(|root| root.join("bin/nvcc")).chain([PathBuf::from("nvcc")]).chain(usual);
                places.find_map(|place| which::which(place).ok()).context(
                    "no CUDA compiler: install the CUDA toolkit (12 or 13), then put nvcc on PATH or set CUDACXX to it",
                )?
            }
        };
        let path = std::path::absolute(path)?;
        let banner = ask(&path, &["--version"])?;
        let number = banner.split_once(", V").and_then(|(_, rest)| rest.split_whitespace().next());
        let version =
            format!("nvcc {}", number.with_context(|| format!("{} is not nvcc; set CUDACXX to nvcc", path.display()))?);
        let real = path.canonicalize()?;
        let root = real.ancestors().nth(2).unwrap_or(Path::new("/"));
        let has_runtime = |dir: &PathBuf| dir.join("libcudart.so").exists();
        let library_dirs = ["lib64", "lib"].iter().map(|dir| root.join(dir)).filter(has_runtime).collect();
        Ok(Nvcc { path, version, library_dirs, host_compiler: host_compiler()? })
    }

    fn host_flag(&self) -> Option<String> {
        self.host_compiler.as_ref().map(|path| format!("-ccbin={}", path.display()))
    }

    /// From CUDA 12.8 on.
    fn can_compress(&self) -> bool {
        ask(&self.path, &["--help"]).is_ok_and(|help| help.contains("--compress-mode"))
    }
}

fn host_compiler() -> Result<Option<PathBuf>> {
    let Some(named) = std::env::var_os("CUDAHOSTCXX").filter(|named| !named.is_empty()) else { return Ok(None) };
    let path = which::which(&named)
        .with_context(|| format!("CUDAHOSTCXX names {}, which is no program; set it to a g++", named.display()))?;
    Ok(Some(std::path::absolute(path)?))
}

/// The cause and the remedy, if `log` shows that the machine's compiler or C library is too new for nvcc.
pub fn too_new_for_nvcc(log: &str) -> Option<String> {
    // CMake wraps the lines that it quotes.
    let log = log.split_whitespace().join(" ");
    if let Some(found) = regex(r"gcc versions later than ([0-9]+) are not supported").captures(&log) {
        return Some(format!(
            "this gcc is too new for nvcc, which takes gcc {0} at most; install g++-{0} and set CUDAHOSTCXX to it, or \
             install a newer CUDA toolkit",
            &found[1]
        ));
    }
    if log.contains("unsupported GNU version") || log.contains("unsupported clang version") {
        return Some("nvcc does not support this host compiler; set CUDAHOSTCXX to an older g++".into());
    }
    (log.contains("mathcalls.h") && log.contains("exception specification is incompatible")).then(|| {
        "this glibc is too new for nvcc: both declare functions such as cospi or rsqrt, and another gcc does not help. \
         Install a newer CUDA toolkit and set CUDACXX to its nvcc, or mend the toolkit's crt/math_functions.h as \
         llama.cpp's docs/build.md shows"
            .into()
    })
}

/// Blackwell's FP4 instructions need the architecture-specific target, which upstream's CMake picks too.
fn target(arch: Arch) -> String {
    format!("{}{}", arch.cc() / 10, if arch.generation() == "blackwell" { "a" } else { "" })
}

fn gencode(arch: Arch) -> String {
    format!("-gencode=arch=compute_{0},code=sm_{0}", target(arch))
}

impl Compiler for Nvcc {
    fn path(&self) -> &Path {
        &self.path
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn library_dirs(&self) -> Vec<&Path> {
        self.library_dirs.iter().map(PathBuf::as_path).collect()
    }

    fn code_flags(&self, arch: Arch, language: Language) -> Vec<String> {
        // nvcc's -O level is the host's alone.
        let level = if language == Language::GpuRows { "-O0" } else { "-O3" };
        let mut flags = strings(&[level, "-Xcompiler=-fPIC", "-Wno-deprecated-gpu-targets", &gencode(arch)]);
        flags.extend(strings(match language {
            Language::C => &[],
            Language::Cpp => &["-std=c++17"],
            _ => &["-std=c++17", "-use_fast_math", "-extended-lambda", "-DGGML_CUDA_NO_VMM", "-Xptxas=-v"],
        }));
        flags.extend(
            (language == Language::GpuLibrary && self.can_compress()).then(|| "-compress-mode=size".to_owned()),
        );
        flags.extend(self.host_flag());
        flags
    }

    fn location_flags(&self, _: Language) -> Vec<String> {
        Vec::new()
    }

    fn identity_flags(&self, _: &str) -> Vec<String> {
        Vec::new()
    }

    fn link_flags(&self, arch: Arch, blas: bool) -> Vec<String> {
        let mut flags = strings(&["-shared", "-cudart=shared", "-Wno-deprecated-gpu-targets", &gencode(arch)]);
        flags.extend(strings(&["-Xlinker=-z,lazy,-Bsymbolic,-s"]));
        flags.extend(blas.then(|| "-lcublas".to_owned()));
        flags.extend(self.host_flag());
        flags
    }

    fn cmake_flags(&self, archs: &[Arch]) -> Vec<String> {
        let targets = archs.iter().map(|arch| format!("{}-real", target(*arch))).join(";");
        let compiler = format!("-DCMAKE_CUDA_COMPILER={}", self.path.display());
        let toolkit = format!("-DCUDAToolkit_ROOT={}", self.path.ancestors().nth(2).unwrap_or(&self.path).display());
        vec!["-DGGML_CUDA=ON".into(), format!("-DCMAKE_CUDA_ARCHITECTURES={targets}"), compiler, toolkit]
    }

    fn cmake_environment(&self) -> Vec<(&'static str, PathBuf)> {
        self.host_compiler.iter().map(|path| ("CUDAHOSTCXX", path.clone())).collect()
    }

    fn supports(&self, arch: Arch) -> Result<()> {
        let remedy = if arch.cc() < 750 { "CUDA 12, the last to support it" } else { "a newer CUDA toolkit" };
        ensure!(
            ask(&self.path, &["--list-gpu-code"])?.split_whitespace().any(|code| code == arch.to_string()),
            "{} cannot compile for {arch}: install {remedy}, and set CUDACXX to its nvcc",
            self.version
        );
        Ok(())
    }

    fn resources(&self, _: &Path, log: &str) -> Result<KernelResources> {
        let mut found = KernelResources::new();
        for report in log.split(KERNEL_REPORT).skip(1) {
            let Some(key) = report.lines().next().and_then(kernel_key) else { continue };
            let number_before = |words: &str| report.split_once(words)?.0.rsplit(' ').next()?.parse::<u32>().ok();
            let registers = number_before(" registers").context("ptxas reported no register count")?;
            let spills = number_before(" bytes spill stores").unwrap_or(0).div_ceil(4);
            found.insert(key, Resources { registers, spills, code: None });
        }
        Ok(found)
    }

    fn count_kernels(&self, _: &Path, log: &str) -> Result<usize> {
        Ok(log.matches(KERNEL_REPORT).count())
    }
}
