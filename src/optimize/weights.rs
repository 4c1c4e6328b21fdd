//! How much of a model's weights the user's settings put on the GPU, and whether they can fit at all.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use itertools::Itertools;

use crate::verify::Settings;
use crate::workload::gguf::Header;
use crate::workload::matrices;

/// The context and the buffers of a small ubatch take at least this much beside the weights.
const WORKING_BYTES: u64 = 512 << 20;

struct Tensor {
    name: String,
    bytes: u64,
}

pub struct Weights {
    tensors: Vec<Tensor>,
    layers: u32,
}

impl Weights {
    pub fn read(model: &Path) -> Result<Weights> {
        let (mut tensors, mut layers) = (Vec::new(), 0);
        for part in matrices::parts(model) {
            let header = Header::read(&part)?;
            layers = layers.max(header.model_number("block_count").unwrap_or(0));
            // Each tensor ends where the next begins.
            let mut end = part.metadata()?.len();
            for tensor in header.tensors.into_iter().sorted_by_key(|tensor| tensor.offset).rev() {
                tensors.push(Tensor { name: tensor.name, bytes: end.saturating_sub(tensor.offset) });
                end = tensor.offset;
            }
        }
        Ok(Weights { tensors, layers: u32::try_from(layers).unwrap_or(u32::MAX) })
    }

    fn bytes(&self, counts: impl Fn(&Tensor) -> bool) -> u64 {
        self.tensors.iter().filter(|tensor| counts(tensor)).map(|tensor| tensor.bytes).sum()
    }

    fn on_gpu(&self, settings: &Settings) -> u64 {
        self.bytes(|tensor| settings.puts_on_gpu(&tensor.name, self.layers))
    }

    /// Whether `settings` keep more there than llama.cpp always does.
    pub fn has_some_on_cpu(&self, settings: &Settings) -> bool {
        !settings.has_known_places() || self.on_gpu(settings) < self.on_gpu(&Settings::default())
    }

    /// Refuses settings that cannot work, and names one that may. `host_bytes` is the memory that is free, if known.
    pub fn check_fit(&self, settings: &Settings, gpu_bytes: u64, host_bytes: Option<u64>) -> Result<()> {
        if !settings.has_known_places() {
            return Ok(());
        }
        let fits = |settings: &Settings| self.on_gpu(settings) + WORKING_BYTES <= gpu_bytes;
        let on_gpu = self.on_gpu(settings);
        if !fits(settings) {
            let with_cpu_experts = |layers: &u32| fits(&settings.clone().with_cpu_moe_layers(*layers));
            let remedy = match (1..=self.layers.min(Settings::ALL_LAYERS)).find(with_cpu_experts) {
                Some(layers) => format!("`-- --n-cpu-moe {layers}`, or more to leave room for a long context"),
                None => format!("`-- -ngl N`, to put only N of its {} layers there", self.layers),
            };
            bail!(
                "the model would put {} on a GPU that has {}; end the command with {remedy}",
                ByteSize(on_gpu),
                ByteSize(gpu_bytes)
            );
        }
        let on_cpu = self.on_gpu(&Settings::default()).saturating_sub(on_gpu);
        ensure!(
            host_bytes.is_none_or(|free| on_cpu <= free),
            "the model would keep {} in the host's memory, of which {} are free, so the disk would set its speed; \
             close other programs, or take a smaller model",
            ByteSize(on_cpu),
            ByteSize(host_bytes.unwrap_or(0))
        );
        Ok(())
    }
}
