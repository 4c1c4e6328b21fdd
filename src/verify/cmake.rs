//! Builds llama.cpp with its own CMake files, in the cache.
//!
//! Stock and patched take turns in one source folder and one build folder, so the second build compiles only
//! what the patches touch, and an interrupted one goes on. What each produces is kept under its sources' hash.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use super::sources::{CopyFor, Sources};
use crate::children;
use crate::compile::{Compiler, FLAG_VARIABLES, too_new_for_nvcc};
use crate::digest::digest;
use crate::upstream::Arch;

/// What differs from llama.cpp's defaults, other than the GPU. None of it changes a kernel.
const FLAGS: [&str; 8] = [
    "-DCMAKE_BUILD_TYPE=Release",
    // A program finds its libraries beside itself and in the toolkit. The search path that CMake gives a program
    // until it is installed has an empty entry too, which means the folder that the program is started in.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "-DGGML_CUDA_NCCL=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_CURL=OFF",
];

const CMAKE_VARIABLES: [&str; 9] =
    ["CC", "CXX", "CUDAHOSTCXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "HIPFLAGS", "LDFLAGS", "CMAKE_TOOLCHAIN_FILE"];

pub const DRIVER: &str = "mmq-tune-driver";
pub const LLAMA_BENCH: &str = "llama-bench";
pub const PERPLEXITY: &str = "llama-perplexity";
pub const SERVER: &str = "llama-server";
pub const FIT: &str = "llama-fit-params";
pub const CLI: &str = "llama-cli";
pub const BACKEND_OPS: &str = "test-backend-ops";

/// CMake or a compiler has failed.
#[derive(Debug)]
pub struct Unbuilt {
    side: &'static str,
}

impl std::fmt::Display for Unbuilt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot build {} llama.cpp", self.side)
    }
}

pub struct BuildFolder {
    folder: PathBuf,
    flags: Vec<String>,
    environment: Vec<(&'static str, PathBuf)>,
    jobs: usize,
    _lock: File,
}

/// Fails, with the remedy, if a program that the build needs is missing.
pub fn check_tools() -> Result<()> {
    which::which("cmake").context("llama.cpp is built with CMake; install cmake and put it on PATH")?;
    which::which("ninja")
        .or(which::which("make"))
        .context("CMake needs ninja or make; install one and put it on PATH")?;
    Ok(())
}

/// The build options that the environment gives, as `NAME=value`. CMake reads its own only in a new build folder.
fn options_in_environment() -> impl Iterator<Item = String> {
    let names = CMAKE_VARIABLES.into_iter().chain(FLAG_VARIABLES);
    names.filter_map(|name| Some(format!("{name}={}", std::env::var_os(name)?.display())))
}

impl BuildFolder {
    /// `archs` has at least one. `definitions` are the user's, and overrule ours.
    pub fn open(
        cache: &Path,
        compiler: &dyn Compiler,
        archs: &[Arch],
        definitions: &[String],
        jobs: usize,
    ) -> Result<BuildFolder> {
        check_tools()?;
        let mut flags = [FLAGS.map(str::to_owned).to_vec(), compiler.cmake_flags(archs)].concat();
        flags.extend(definitions.iter().map(|definition| format!("-D{definition}")));
        flags.extend(which::which("ninja").is_ok().then(|| "-GNinja".to_owned()));
        // A build folder holds its own path, so a cache that has moved gets another.
        let parts = [flags.join(" "), compiler.version().to_owned(), cache.display().to_string()];
        let key = digest(parts.into_iter().chain(options_in_environment()));
        let folder = cache.join(format!("{}-{key}", archs[0]));
        let lock = std::fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join("lock")))
            .with_context(|| format!("cannot write {}; pass --cache DIR", folder.display()))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            crate::note("waiting for another mmq-tune to finish its builds");
            lock.lock()?;
        }
        Ok(BuildFolder { folder, flags, environment: compiler.cmake_environment(), jobs, _lock: lock })
    }

    pub fn has_built(&self, sources: &Sources, programs: &[&str]) -> bool {
        let kept = self.folder.join(sources.digest());
        programs.iter().all(|program| kept.join(program).exists())
    }

    /// The folder of `programs` and their libraries, built from `sources`.
    pub fn build(&self, side: &'static str, sources: &Sources, programs: &[&str]) -> Result<PathBuf> {
        let kept = self.folder.join(sources.digest());
        if self.has_built(sources, programs) {
            return Ok(kept);
        }
        crate::note(&format!("building {side} llama.cpp in {}", self.folder.display()));
        let mut compile = self.cmake()?;
        compile.args(["--build", "build", "--parallel", &self.jobs.to_string(), "--target"]).args(programs);
        let build =
            self.configure(sources, programs, CopyFor::Build).and_then(|build| self.run(compile).map(|()| build));
        let build = build.context(Unbuilt { side })?;

        let staged = self.folder.join("staged");
        // Two of a library's three names are links, which stay links.
        let mut copy = children::command("cp")?;
        copy.arg("-RP").arg(build.join("bin")).arg(&staged);
        for stale in [&staged, &kept] {
            _ = std::fs::remove_dir_all(stale);
        }
        self.run(copy)?;
        std::fs::rename(&staged, &kept)?;
        Ok(kept)
    }

    /// Returns CMake's folder, which is then set up for `sources`.
    pub fn configure(&self, sources: &Sources, programs: &[&str], copy_for: CopyFor) -> Result<PathBuf> {
        let (source, build) = (self.folder.join("source"), self.folder.join("build"));
        sources
            .mirror(&source, copy_for)
            .with_context(|| format!("cannot copy the sources to {}", source.display()))?;

        let mut configure = self.cmake()?;
        configure.args(["-S", "source", "-B", "build"]).args(&self.flags).arg("-DCMAKE_EXPORT_COMPILE_COMMANDS=ON");
        let (tools, tests) = (sources.has_llama_bench(), programs.contains(&BACKEND_OPS));
        let parts =
            [("COMMON", tools || tests), ("TOOLS", tools), ("TESTS", tests), ("SERVER", programs.contains(&SERVER))];
        configure.args(parts.map(|(part, is_built)| format!("-DLLAMA_BUILD_{part}={}", u8::from(is_built))));
        let driver = source.join("mmq-tune/driver.cmake");
        configure.arg(format!("-DCMAKE_PROJECT_llama.cpp_INCLUDE={}", driver.display()));
        self.run(configure).map(|()| build)
    }

    fn cmake(&self) -> Result<Command> {
        let mut command = children::command("cmake")?;
        // CMake would otherwise stamp the build with the commit of a repository around the cache.
        command.current_dir(&self.folder).env("GIT_CEILING_DIRECTORIES", &self.folder).envs(self.environment.clone());
        Ok(command)
    }

    /// Logs a step's output, and shows how far it is now and then.
    fn run(&self, mut command: Command) -> Result<()> {
        let path = self.folder.join("build.log");
        let mut log = File::create(&path)?;
        let (reader, writer) = std::io::pipe()?;
        let spawned = command.stdout(writer.try_clone()?).stderr(writer).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        drop(command);
        let (mut shown, mut lines) = (std::time::Instant::now(), Vec::new());
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            writeln!(log, "{line}").with_context(|| format!("cannot write {}", path.display()))?;
            if let Some((step, _)) = line.split_once("] Building").filter(|_| shown.elapsed().as_secs() >= 15) {
                crate::note(&format!("  {step}]"));
                shown = std::time::Instant::now();
            }
            lines.push(line);
        }
        if child.wait()?.success() {
            return Ok(());
        }
        // The linker names its cause before it says "error".
        let is_complaint = crate::patterns::regex(r"[eE]rror\b|\bld: |undefined reference");
        let from_error = lines.iter().skip_while(|line| !is_complaint.is_match(line));
        let errors = from_error.take(8).map(|line| line.chars().take(300).collect::<String>()).join("\n");
        let cause = too_new_for_nvcc(&lines.join("\n")).unwrap_or(errors);
        bail!("{} has the whole log, and the same command resumes:\n{cause}", path.display())
    }
}
