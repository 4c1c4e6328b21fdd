//! `mmq-tune doctor`

mod bug_report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use crate::compile::{self, Compiler};
use crate::gpu::protocol::SelfTest;
use crate::gpu::{Device, client, devices};
use crate::upstream::{Target, Tree, Vendor};
use bug_report::BugReport;

#[derive(clap::Args)]
pub struct Arguments {
    /// A llama.cpp or ggml checkout [default: the bundled sources]
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// The output folder of a sweep that went wrong: write the file for a bug report, with its journal [default: none]
    #[arg(long, value_name = "RUN")]
    run: Option<PathBuf>,
}

/// What has been found so far.
struct Doctor {
    tree: Tree,
    report: BugReport,
    /// The devices that have run the test kernel.
    ready: Vec<Device>,
    /// A runtime lists a GPU that cannot be measured.
    has_failure: bool,
}

/// Says what is there and what is missing. It fails if there are GPUs and none of them is ready.
pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let journal = arguments.run.as_deref().map(bug_report::read_journal).transpose()?;
    let tree = Tree::find(arguments.llama_cpp.as_deref(), None)?;
    let mut doctor = Doctor { tree, report: BugReport::default(), ready: Vec::new(), has_failure: false };
    let amd = if cfg!(feature = "hip") { "with" } else { "without" };
    doctor.say(format!("mmq-tune {}, built {amd} AMD support", env!("CARGO_PKG_VERSION")))?;
    doctor.examine(Vendor::Nvidia, "NVIDIA")?;
    doctor.examine(Vendor::Amd, "AMD")?;
    doctor.name_cache_and_sources()?;
    doctor.conclude()?;

    // HIP may not list a GPU that the kernel has. Beside one that is ready, that is a CPU's graphics, and no fault.
    let is_stuck = doctor.ready.is_empty() && (doctor.has_failure || devices::kernel_runs_an_amd_gpu());
    if is_stuck || doctor.has_failure || journal.is_some() {
        let path = doctor.report.write(journal.as_deref())?;
        super::say(format!(
            "Wrote {} for a bug report. It names paths, with `~` for your home folder.",
            path.display()
        ))?;
    }
    Ok(if is_stuck { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Doctor {
    fn say(&mut self, line: String) -> Result<()> {
        self.report.add_line(&line);
        super::say(line)
    }

    fn examine(&mut self, vendor: Vendor, name: &str) -> Result<()> {
        let compiler = compile::find_compiler(vendor);
        self.say(match &compiler {
            Ok(compiler) => format!("{name} compiler: {} ({})", compiler.version(), compiler.path().display()),
            Err(error) => format!("{name} compiler: {error:#}"),
        })?;
        let compiler = compiler.as_deref().ok();
        self.report.look_for_tools_near(compiler);
        match devices::list(vendor, compile::build_hip_probe) {
            Ok(found) => found.into_iter().try_for_each(|device| self.examine_device(name, device, compiler)),
            Err(error) => self.say(format!("{name} GPU: {error:#}")),
        }
    }

    fn examine_device(&mut self, vendor: &str, device: Device, compiler: Option<&dyn Compiler>) -> Result<()> {
        let sms = device.arch().map(|arch| format!(", {}", arch.describe_sms(device.limits.sms))).unwrap_or_default();
        let sensors = device.reading().map(|reading| format!(", {} MHz, {} °C", reading.mhz, reading.celsius));
        let (memory, sensors) = (bytesize::ByteSize(device.memory_bytes), sensors.unwrap_or_default());
        self.say(format!("{vendor} GPU: {device}{sms}, {memory}, driver {}{sensors}", device.driver))?;
        match compiler.ok_or(anyhow!("it has no compiler")).and_then(|compiler| self.test(&device, compiler)) {
            Ok(()) => {
                self.ready.push(device);
                self.say("  compiled, launched, timed and checked a test kernel".into())
            }
            Err(error) => {
                self.has_failure = true;
                self.say(format!("  cannot be measured: {error:#}"))
            }
        }
    }

    /// Makes the checks that a sweep starts with, then runs a small kernel in a worker.
    fn test(&mut self, device: &Device, compiler: &dyn Compiler) -> Result<()> {
        device.check()?;
        let arch = device.arch()?;
        compiler.supports(arch)?;
        compile::check_device_table(compiler, &self.tree, &Target::new(&self.tree, arch, device.limits)?)?;

        let folder = crate::children::scratch()?;
        let library = compile::build_self_test(compiler, arch, folder.path())?;
        let library_dirs: Vec<PathBuf> = compiler.library_dirs().into_iter().map(Path::to_owned).collect();
        let test = SelfTest { runtime: devices::runtime_of(arch), library };
        client::self_test(test, &device.visibility, &library_dirs)?.map_err(|failure| {
            self.report.add_section(&format!("The worker's log on {device}"), &failure.log);
            anyhow!("on a test kernel, the worker {}", failure.reason)
        })
    }

    fn name_cache_and_sources(&mut self) -> Result<()> {
        let cache = crate::cache::location(std::env::var_os("MMQ_TUNE_CACHE").map(PathBuf::from).as_deref())?;
        self.say(format!("Cache: {}", cache.display()))?;
        let sources = self.tree.sources();
        self.say(format!(
            "Sources: {}, ggml {}, {} tables, fingerprint {}",
            self.tree.name(),
            sources.ggml_version,
            self.tree.table_names().count(),
            sources.fingerprint
        ))
    }

    /// Like a sweep, it takes a discrete GPU before an integrated one.
    fn conclude(&mut self) -> Result<()> {
        self.say(match self.ready.iter().min_by_key(|device| device.integrated) {
            Some(device) => format!("Ready: mmq-tune sweep --arch {} --device {}", device.arch()?, device.ordinal),
            None => "No GPU is ready to measure on. `mmq-tune sweep --replay` runs anywhere.".into(),
        })
    }
}
