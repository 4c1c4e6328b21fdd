//! ROCm's compiler.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use super::{Compiler, KernelResources, Language, ask, code_object, run, strings};
use crate::turns::lock;
use crate::upstream::Arch;

pub struct HipClang {
    path: PathBuf,
    version: String,
    root: PathBuf,
    device_libs: Option<PathBuf>,
    library_dirs: Vec<PathBuf>,
}

fn from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).and_then(|path| std::path::absolute(path).ok())
}

fn hipconfig(flag: &str) -> Option<PathBuf> {
    ask(Path::new("hipconfig"), &[flag]).ok().map(|path| PathBuf::from(path.trim()))
}

/// `/opt/rocm-6.4.1` and the like, newest first.
fn versioned_roots() -> Vec<PathBuf> {
    let entries = std::fs::read_dir("/opt").into_iter().flatten().flatten().map(|entry| entry.path());
    let mut roots: Vec<PathBuf> = entries.filter(|path| path.to_string_lossy().starts_with("/opt/rocm-")).collect();
    roots.sort_by(|a, b| b.cmp(a));
    roots
}

/// Once it is told where ROCm is, clang looks only there. A distribution keeps these libraries with clang's own files.
fn find_device_libs(root: &Path, clang: &Path) -> Option<PathBuf> {
    let of_clang = std::iter::once_with(|| ask(clang, &["-print-resource-dir"]).ok()).flatten();
    let mut places = [root.to_owned()].into_iter().chain(of_clang.map(|dir| PathBuf::from(dir.trim())));
    places.find_map(|place| {
        let dirs = ["amdgcn/bitcode", "lib/amdgcn/bitcode", "lib/llvm/amdgcn/bitcode"].map(|dir| place.join(dir));
        dirs.into_iter().find(|dir| dir.is_dir())
    })
}

impl HipClang {
    pub fn find() -> Result<HipClang> {
        let named = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(from_env);
        let asked = std::iter::once_with(|| hipconfig("--path")).flatten();
        let mut roots = named.chain(asked).chain(["/opt/rocm".into()]).chain(versioned_roots()).chain(["/usr".into()]);
        let root = roots.find(|root| root.join("include/hip/hip_runtime.h").is_file()).context(
            "no HIP compiler: install ROCm 6 or 7 with hipBLAS's headers, and set ROCM_PATH if it is not in /opt/rocm",
        )?;
        let path = match std::env::var_os("HIPCXX") {
            Some(named) => which::which(&named)
                .with_context(|| format!("HIPCXX names {}, which is no program", named.display()))?,
            None => {
                let bundled = ["llvm/bin", "lib/llvm/bin"].map(|dir| root.join(dir));
                let asked = std::iter::once_with(|| hipconfig("--hipclangpath")).flatten();
                let dirs = from_env("HIP_CLANG_PATH").into_iter().chain(bundled).chain(asked);
                let mut places =
                    dirs.map(|dir| dir.join("clang++")).chain(["amdclang++", "clang++"].map(PathBuf::from));
                let found = places.find_map(|place| which::which(place).ok());
                found.with_context(|| {
                    format!("no HIP compiler: ROCm in {} has no clang++; set HIPCXX to one", root.display())
                })?
            }
        };
        let path = std::path::absolute(path)?;
        let banner = ask(&path, &["--version"])?;
        let clang = banner.split_once("clang version ").and_then(|(_, rest)| rest.split_whitespace().next());
        let clang = clang.with_context(|| format!("{} is not clang; set HIPCXX to ROCm's clang++", path.display()))?;
        let header = std::fs::read_to_string(root.join("include/hip/hip_version.h")).unwrap_or_default();
        let part =
            |name: &str| header.split_once(name).and_then(|(_, rest)| rest.split_whitespace().next()).unwrap_or("?");
        let hip = ["HIP_VERSION_MAJOR", "HIP_VERSION_MINOR", "HIP_VERSION_PATCH"].map(part).join(".");

        let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let library_dirs = ["lib", "lib64", &multiarch].map(|dir| root.join(dir));
        Ok(HipClang {
            version: format!("clang {clang}, HIP {hip}"),
            device_libs: from_env("HIP_DEVICE_LIB_PATH").or_else(|| find_device_libs(&root, &path)),
            library_dirs: library_dirs.into_iter().filter(|dir| dir.join("libamdhip64.so").exists()).collect(),
            path,
            root,
        })
    }

    fn runtime_flags(&self) -> Vec<String> {
        let dirs = self.library_dirs.iter().map(|dir| format!("-L{}", dir.display()));
        dirs.chain(strings(&["-shared", "-lamdhip64", "-Wl,-z,lazy,-Bsymbolic,-s"])).collect()
    }

    /// Puts this ROCm's headers before those of a distribution's, as llama.cpp's CMake files do.
    fn include_flag(&self) -> Vec<String> {
        let headers = self.root.join("include");
        // The compiler has this folder already, and the C++ library needs it to come after its own.
        if headers.canonicalize().is_ok_and(|real| real == Path::new("/usr/include")) {
            return Vec::new();
        }
        vec!["-isystem".into(), headers.display().to_string()]
    }

    /// Builds `kernels/hip_probe.cpp` in `folder`.
    pub fn build_probe(&self, folder: &Path) -> Result<PathBuf> {
        std::fs::write(folder.join("hip_probe.cpp"), include_str!("../../kernels/hip_probe.cpp"))?;
        let flags = strings(&["-fPIC", "-D__HIP_PLATFORM_AMD__", "hip_probe.cpp", "-o", "hip_probe.so"]);
        run(&self.path, folder, &[self.include_flag(), flags, self.runtime_flags()].concat())
            .context("cannot build against ROCm's headers")?;
        Ok(folder.join("hip_probe.so"))
    }
}

impl Compiler for HipClang {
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
        let offload = format!("--offload-arch={arch}");
        let gpu =
            ["-x", "hip", "-std=gnu++17", &offload, "-DGGML_USE_HIP", "-DGGML_HIP_NO_VMM", "-D__HIP_PLATFORM_AMD__"];
        let of_language: &[&str] = match language {
            Language::C => &["-x", "c"],
            Language::Cpp => &["-std=gnu++17"],
            Language::Gpu | Language::GpuRows | Language::GpuLibrary => &gpu,
        };
        strings(&[&["-O3", "-fPIC", "-w"], of_language].concat())
    }

    fn location_flags(&self, language: Language) -> Vec<String> {
        if matches!(language, Language::C | Language::Cpp) {
            return Vec::new();
        }
        let mut flags = vec![format!("--rocm-path={}", self.root.display())];
        flags.extend(self.device_libs.iter().map(|dir| format!("--rocm-device-lib-path={}", dir.display())));
        [flags, self.include_flag()].concat()
    }

    /// The clang of ROCm 7 would name a global symbol after the flags and the file's relative path alone.
    fn identity_flags(&self, key: &str) -> Vec<String> {
        vec![format!("-cuid={key}")]
    }

    fn link_flags(&self, _: Arch, blas: bool) -> Vec<String> {
        let has_blas = self.library_dirs.iter().any(|dir| dir.join("libhipblas.so").exists());
        [self.runtime_flags(), Vec::from_iter((blas && has_blas).then(|| "-lhipblas".to_owned()))].concat()
    }

    fn cmake_flags(&self, archs: &[Arch]) -> Vec<String> {
        let compiler = format!("-DCMAKE_HIP_COMPILER={}", self.path.display());
        vec!["-DGGML_HIP=ON".into(), format!("-DGPU_TARGETS={}", itertools::join(archs, ";")), compiler]
    }

    fn cmake_environment(&self) -> Vec<(&'static str, PathBuf)> {
        let device_libs = self.device_libs.clone().map(|dir| ("HIP_DEVICE_LIB_PATH", dir));
        ["ROCM_PATH", "HIP_PATH"].map(|name| (name, self.root.clone())).into_iter().chain(device_libs).collect()
    }

    fn supports(&self, arch: Arch) -> Result<()> {
        ensure!(
            self.root.join("include/hipblas/hipblas.h").is_file(),
            "ROCm in {} lacks hipBLAS's headers: install hipblas-dev (hipblas-devel, libhipblas-dev)",
            self.root.display()
        );
        let cpu = format!("-mcpu={arch}");
        let known = ask(&self.path, &["--target=amdgcn-amd-amdhsa", &cpu, "-nogpulib", "-E", "-x", "c", "/dev/null"]);
        known.map(drop).with_context(|| format!("{} cannot compile for {arch}: install a newer ROCm", self.version))
    }

    fn resources(&self, module: &Path, _: &str) -> Result<KernelResources> {
        /// One for all threads, whose heaps would each keep the room of a module.
        static CONTENT: Mutex<Vec<u8>> = Mutex::new(Vec::new());
        let mut content = lock(&CONTENT);
        content.clear();
        File::open(module)?.read_to_end(&mut content)?;
        code_object::resources(&content).with_context(|| format!("cannot read the code object in {}", module.display()))
    }

    fn count_kernels(&self, module: &Path, _: &str) -> Result<usize> {
        code_object::count_kernels(&std::fs::read(module)?)
    }
}
