//! Writes a blueprint as a GGUF file with random weights.

use std::io::{BufWriter, Write};

use anyhow::Result;
use byteorder::{LE, WriteBytesExt};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::blueprint::{Blueprint, Fill, Tensor, Value};
use super::programs::Programs;
use crate::upstream::TypeInfo;

/// The tree's quantizers are slow, so matrices are drawn from the blocks of this many weights.
const SAMPLE_WEIGHTS: u64 = 1 << 18;

/// The blocks are shuffled once into a pool, and matrices are copied from it in stretches.
const POOL_BYTES: usize = 64 << 20;
const STRETCH_BLOCKS: usize = 1021;

const ALIGNMENT: u64 = 32;
const F32: u32 = 0;

pub struct Blocks {
    info: TypeInfo,
    bytes_each: usize,
    pool: Vec<u8>,
}

impl Blocks {
    /// They come from the quantizer of `stock`.
    pub fn new(info: TypeInfo, stock: &Programs) -> Result<Blocks> {
        let sample = stock.sample(info, SAMPLE_WEIGHTS)?;
        let count = (SAMPLE_WEIGHTS / u64::from(info.block)) as usize;
        anyhow::ensure!(sample.len() >= count, "the tree's quantizer gave no {} blocks", info.ty);
        let (bytes_each, mut random, mut pool) = (sample.len() / count, Pcg64Mcg::seed_from_u64(1), Vec::new());
        while pool.len() < POOL_BYTES {
            pool.extend(&sample[random.random_range(0..count) * bytes_each..][..bytes_each]);
        }
        Ok(Blocks { info, bytes_each, pool })
    }
}

fn write_text(out: &mut Vec<u8>, text: &str) -> std::io::Result<()> {
    out.write_u64::<LE>(text.len() as u64)?;
    out.write_all(text.as_bytes())
}

/// The kinds are GGUF's: 4 is u32, 5 i32, 6 f32, 8 a string and 9 an array.
fn write_value(out: &mut Vec<u8>, value: &Value) -> std::io::Result<()> {
    match value {
        Value::Number(number) => out.write_u32::<LE>(4).and_then(|()| out.write_u32::<LE>(*number)),
        Value::Float(number) => out.write_u32::<LE>(6).and_then(|()| out.write_f32::<LE>(*number)),
        Value::Text(text) => out.write_u32::<LE>(8).and_then(|()| write_text(out, text)),
        Value::Numbers(numbers) => {
            [9, 5].into_iter().try_for_each(|kind| out.write_u32::<LE>(kind))?;
            out.write_u64::<LE>(numbers.len() as u64)?;
            numbers.iter().try_for_each(|number| out.write_u32::<LE>(*number))
        }
    }
}

/// A matrix takes the first of `types` whose blocks fit its rows.
pub fn write(blueprint: &Blueprint, types: &[Blocks], file: impl Write) -> std::io::Result<()> {
    let blocks_of = |tensor: &Tensor| {
        let fits = |blocks: &&Blocks| tensor.dimensions[0].is_multiple_of(blocks.info.block);
        types.iter().find(fits).filter(|_| matches!(tensor.fill, Fill::Quantized))
    };
    let bytes_of = |tensor: &Tensor| {
        let weights: u64 = tensor.dimensions.iter().copied().map(u64::from).product();
        blocks_of(tensor).map_or(4 * weights, |of| weights / u64::from(of.info.block) * of.bytes_each as u64)
    };
    let padding = |bytes: u64| vec![0; (bytes.next_multiple_of(ALIGNMENT) - bytes) as usize];

    let (mut header, mut offset) = (b"GGUF\x03\0\0\0".to_vec(), 0);
    header.write_u64::<LE>(blueprint.tensors.len() as u64)?;
    header.write_u64::<LE>(blueprint.keys.len() as u64)?;
    for (key, value) in &blueprint.keys {
        write_text(&mut header, key)?;
        write_value(&mut header, value)?;
    }
    for tensor in &blueprint.tensors {
        write_text(&mut header, &tensor.name)?;
        header.write_u32::<LE>(tensor.dimensions.len() as u32)?;
        tensor.dimensions.iter().try_for_each(|length| header.write_u64::<LE>((*length).into()))?;
        header.write_u32::<LE>(blocks_of(tensor).map_or(F32, |blocks| blocks.info.id))?;
        header.write_u64::<LE>(offset)?;
        offset += bytes_of(tensor).next_multiple_of(ALIGNMENT);
    }

    let (mut out, mut random) = (BufWriter::with_capacity(4 << 20, file), Pcg64Mcg::seed_from_u64(2));
    out.write_all(&header)?;
    out.write_all(&padding(header.len() as u64))?;
    for tensor in &blueprint.tensors {
        let mut left = bytes_of(tensor) as usize;
        while left > 0 {
            let float;
            let part = match (blocks_of(tensor), tensor.fill) {
                (Some(Blocks { bytes_each, pool, .. }), _) => {
                    let first = random.random_range(0..pool.len() / bytes_each - STRETCH_BLOCKS);
                    &pool[first * bytes_each..][..left.min(STRETCH_BLOCKS * bytes_each)]
                }
                (None, fill) => {
                    float = match fill {
                        Fill::Constant(value) => value,
                        Fill::Random(range) => random.random_range(-range..range),
                        Fill::Quantized => return Err(std::io::Error::other(format!("no type fits {}", tensor.name))),
                    }
                    .to_le_bytes();
                    &float
                }
            };
            out.write_all(part)?;
            left -= part.len();
        }
        out.write_all(&padding(bytes_of(tensor)))?;
    }
    out.flush()
}
