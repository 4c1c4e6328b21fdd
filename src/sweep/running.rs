//! What the searches of a measured sweep share: the compiler, the GPUs, the journal and the progress bars.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::Options;
use super::progress::Progress;
use super::stop::Stop;
use crate::compile::{Builder, Compiler, Rejected};
use crate::domain::QuantType;
use crate::gpu::Device;
use crate::gpu::client::Client;
use crate::gpu::protocol::Setup;
use crate::journal::{Job, Journal, Run};
use crate::levers::Space;
use crate::turns::{Turn, Turns, lock};
use crate::upstream::Tree;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Sweep<'a> {
    pub options: &'a Options,
    pub tree: &'a Tree,
    /// Its policy is the job's, without the levers that do not fit the tree.
    pub space: Space<'a>,
    pub job: &'a Job,
    /// The runs that `--confirm` names.
    pub peers: &'a [Run],
    pub compiler: &'a dyn Compiler,
    pub builder: &'a Builder<'a>,
    pub journal: &'a Journal,
    pub progress: Progress,
    pub stop: &'a Stop,
    /// Where workers keep their quantized weights.
    pub samples: &'a Path,
    pub gpus: Vec<Gpu>,
    /// The locks that keep other runs off the GPUs, taken when the first is needed.
    pub reserved: OnceLock<Vec<File>>,
    pub harness: Shared<PathBuf>,
    pub float_kernels: Shared<PathBuf>,
    /// Held while an audit builds what all types share, which the others then find in the cache.
    pub building_patched: Mutex<()>,
    pub mmvq_blocks: BTreeMap<QuantType, Shared<Compiled>>,
}

/// A module, or the compiler's complaint.
pub type Compiled = Result<PathBuf, String>;

/// What one thread builds while the others wait for it.
pub struct Shared<T>(OnceLock<Result<T, String>>);

impl<T> Default for Shared<T> {
    fn default() -> Shared<T> {
        Shared(OnceLock::new())
    }
}

impl<T: Clone> Shared<T> {
    pub fn get(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        self.0.get_or_init(|| build().map_err(|error| format!("{error:#}"))).clone().map_err(|error| anyhow!(error))
    }
}

/// Who gets the GPU first, before the order of the types decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A few timings that pick the rows to compile next. Were they to queue behind the earlier types' long stages,
    /// the cores would idle, and then the GPU while the cores catch up.
    CoresWait,
    Usual,
}

type Rank = (Urgency, usize);

pub struct Gpu {
    device: Device,
    turns: Turns<Rank>,
    client: OnceLock<Mutex<Client>>,
}

impl Gpu {
    pub fn new(device: Device) -> Gpu {
        Gpu { device, turns: Turns::new(1), client: OnceLock::new() }
    }
}

impl Sweep<'_> {
    pub fn harness(&self) -> Result<PathBuf> {
        self.harness.get(|| self.builder.harness())
    }

    pub fn mmvq_blocks(&self, ty: QuantType) -> Result<Compiled> {
        self.mmvq_blocks[&ty].get(|| match self.builder.mmvq_blocks(ty) {
            Ok(module) => Ok(Ok(module)),
            Err(error) => error.downcast().map(|Rejected(complaint)| Err(complaint)),
        })
    }

    /// The worker of a GPU, with `harness` loaded, for one type at a time.
    pub fn client<'g>(
        &self,
        gpu: &'g Gpu,
        ty: QuantType,
        urgency: Urgency,
        harness: &Path,
    ) -> (Turn<'g, Rank>, MutexGuard<'g, Client>) {
        self.reserved.get_or_init(|| {
            let devices = self.gpus.iter().map(|gpu| &gpu.device);
            crate::gpu::lock::reserve(devices, |line| self.progress.say(line), || self.stop.check().is_ok())
        });
        let client = gpu.client.get_or_init(|| {
            let library_dirs = self.compiler.library_dirs().into_iter().map(PathBuf::from).collect();
            Mutex::new(Client::new(
                self.setup(&gpu.device, harness.to_owned()),
                library_dirs,
                self.options.timeout.unwrap_or(DEFAULT_TIMEOUT),
            ))
        });
        let (turn, mut client) = (gpu.turns.take((urgency, self.builder.rank(ty))), lock(client));
        client.take_harness(harness);
        (turn, client)
    }

    fn setup(&self, device: &Device, harness: PathBuf) -> Setup {
        let types = self.job.own_types().into_iter().flat_map(|ty| self.tree.type_info(ty));
        Setup {
            runtime: crate::gpu::devices::runtime_of(self.space.target.arch),
            visibility: device.visibility.clone(),
            pci: device.pci.clone(),
            cache_bytes: device.limits.cache_bytes,
            memory_limit: device.memory_limit().min(self.options.max_memory.map_or(u64::MAX, |size| size.as_u64())),
            harness,
            recorded: self.job.workload.recorded.clone(),
            samples: self.samples.to_owned(),
            type_ids: types.map(|info| info.id).collect(),
        }
    }
}
