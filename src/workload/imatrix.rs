//! Real routing, from the expert counts of an imatrix.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use byteorder::{LE, ReadBytesExt};
use itertools::Itertools;

use super::gguf::{Header, Tensor};
use crate::domain::{MAX_EXPERTS, Recorded};

/// A timing cycles through no more routings than this, so no more layers are kept.
const MAX_LAYERS: usize = 16;

/// Reads the counts of some layers.
pub fn read(path: &Path) -> Result<Recorded> {
    let remedy = "--imatrix takes the GGUF form; `llama-imatrix --in-file OLD.dat -o NEW.gguf` converts the older one";
    let header = Header::read(path).context(remedy)?;
    let counts =
        header.tensors.iter().filter(|tensor| tensor.name.contains("_exps") && tensor.name.ends_with(".counts"));
    // A layer's gate, up and down share one routing.
    let layers = counts.unique_by(|tensor| tensor.name.split(".ffn_").next()).collect_vec();
    ensure!(
        !layers.is_empty(),
        "{} has no expert counts (`*_exps.weight.counts`); pass the imatrix of a MoE model",
        path.display()
    );

    let mut file = File::open(path)?;
    let read = |tensor: &&Tensor| {
        read_counts(&mut file, tensor).with_context(|| format!("{}: cannot read {}", path.display(), tensor.name))
    };
    let mut layers: Vec<Vec<f32>> = layers.iter().step_by(layers.len().div_ceil(MAX_LAYERS)).map(read).try_collect()?;
    layers.retain(|counts| counts.iter().any(|count| *count > 0.0));
    ensure!(!layers.is_empty(), "all expert counts in {} are zero; collect the imatrix again", path.display());
    ensure!(
        layers.iter().map(Vec::len).all_equal(),
        "the layers in {} differ in their number of experts",
        path.display()
    );
    Ok(Recorded { layers })
}

fn read_counts(file: &mut File, tensor: &Tensor) -> Result<Vec<f32>> {
    let experts = tensor.dimensions.iter().fold(1, |product: u64, next| product.saturating_mul(*next));
    ensure!(
        tensor.type_id == 0 && experts <= MAX_EXPERTS.into(),
        "it is not a list of at most {MAX_EXPERTS} f32 counts"
    );
    let mut counts = vec![0.0; experts as usize];
    file.seek(SeekFrom::Start(tensor.offset))?;
    file.read_f32_into::<LE>(&mut counts).context("the file ends early; download it again")?;
    ensure!(counts.iter().all(|count| count.is_finite() && *count >= 0.0), "a count is negative or not a number");
    Ok(counts)
}
