//! How much of a model's weights a server has left off the GPUs, by its own log.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::journal::verification::NEARLY_PERCENT;
use crate::patterns::regex;
use crate::workload::matrices;

/// With this variable, llama-server logs the size of each buffer of weights.
pub const VERBOSITY: (&str, &str) = ("LLAMA_ARG_LOG_VERBOSITY", "4");

const MEBIBYTE: f64 = (1 << 20) as f64;

/// The model's files less the weights on the GPUs. A draft model there can make it negative.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CpuPart {
    mebibytes: f64,
}

impl CpuPart {
    /// The CPU's own buffers do not tell it: one that maps a file spans the GPU's weights too.
    pub fn of(model: &Path, log: &str) -> Result<CpuPart> {
        let bytes: std::io::Result<u64> = matrices::parts(model).iter().map(|part| Ok(part.metadata()?.len())).sum();
        let buffer = regex(r"(?:CUDA|ROCm)[0-9]\S* model buffer size = *([0-9.]+) MiB");
        let on_gpus: f64 = buffer.captures_iter(log).flat_map(|found| found[1].parse::<f64>()).sum();
        Ok(CpuPart { mebibytes: bytes? as f64 / MEBIBYTE - on_gpus })
    }

    pub fn least(self, other: CpuPart) -> CpuPart {
        CpuPart { mebibytes: self.mebibytes.min(other.mebibytes) }
    }

    /// The MiB by which it exceeds `other`, if that counts as a loss: a short prompt's time grows with it.
    pub fn beyond(self, other: CpuPart) -> Option<f64> {
        let harmless = other.mebibytes.max(0.0) * f64::from(NEARLY_PERCENT) / 100.0;
        Some(self.mebibytes - other.mebibytes).filter(|more| *more > harmless)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_weights_on_gpus_count_and_a_little_more_is_harmless() {
        let model = tempfile::NamedTempFile::new().unwrap();
        model.as_file().set_len(1000 << 20).unwrap();
        let with_second_gpu = |mebibytes: u32| {
            let log = format!(
                "0.01.1 I load_tensors:   CPU_Mapped model buffer size =   990.00 MiB\n\
                 0.01.2 I load_tensors:    CUDA_Host model buffer size =    20.00 MiB\n\
                 0.01.3 I load_tensors:        CUDA0 model buffer size =   400.00 MiB\n\
                 0.01.4 I load_tensors:        CUDA1 model buffer size = {mebibytes:5}.00 MiB\n\
                 0.01.5 I llama_kv_cache:      CUDA0 KV buffer size =    64.00 MiB\n"
            );
            CpuPart::of(model.path(), &log).unwrap()
        };
        let beyond = [300, 200, 190, 180].map(|mebibytes| with_second_gpu(mebibytes).beyond(with_second_gpu(200)));
        assert_eq!(beyond, [None, None, None, Some(20.0)]);
    }
}
