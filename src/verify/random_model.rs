//! Writes a blueprint as a GGUF file with random weights.

use std::io::{BufWriter, Write};
use std::rc::Rc;

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::blueprint::{Blueprint, Fill, Tensor, Value, WEIGHT_RANGE};
use super::programs::Programs;
use super::weights::Weights;
use crate::upstream::TypeInfo;
use crate::workload::gguf;
use crate::workload::new_header::{NewKey, new_header, text_bytes};

/// The tree's quantizers are slow, so matrices are drawn from the blocks of this many weights.
const SAMPLE_WEIGHTS: u64 = 1 << 18;

/// The blocks are shuffled once into a pool, and matrices are copied from it in stretches.
const POOL_BYTES: usize = 64 << 20;
const STRETCH_BLOCKS: usize = 1021;
/// A float's block is one weight, and to shuffle them singly takes seconds.
const LEAST_SHUFFLED_WEIGHTS: usize = 16;

const ALIGNMENT: u64 = 32;
const F32: u32 = 0;

/// Random weights of one type, from minus `range` to `range`.
struct Blocks {
    info: TypeInfo,
    range: f32,
    bytes_each: usize,
    pool: Vec<u8>,
}

impl Blocks {
    /// They come from the quantizer of `stock`.
    fn new(info: TypeInfo, range: f32, stock: &Programs) -> Result<Blocks> {
        let sample = stock.sample(info, SAMPLE_WEIGHTS, range)?;
        let count = (SAMPLE_WEIGHTS / u64::from(info.block)) as usize;
        anyhow::ensure!(sample.len() >= count, "the tree's quantizer gave no {} blocks", info.ty);
        let (bytes_each, mut random, mut pool) = (sample.len() / count, Pcg64Mcg::seed_from_u64(1), Vec::new());
        let together = LEAST_SHUFFLED_WEIGHTS.div_ceil(info.block as usize);
        while pool.len() < POOL_BYTES {
            pool.extend(&sample[random.random_range(0..count + 1 - together) * bytes_each..][..together * bytes_each]);
        }
        Ok(Blocks { info, range, bytes_each, pool })
    }
}

/// What a tensor is written from.
enum Content {
    Blocks(Rc<Blocks>),
    Constant(f32),
    Floats { range: f32 },
}

impl Content {
    fn type_id(&self) -> u32 {
        if let Content::Blocks(blocks) = self { blocks.info.id } else { F32 }
    }

    fn bytes(&self, tensor: &Tensor) -> u64 {
        let weights: u64 = tensor.dimensions.iter().copied().map(u64::from).product();
        let Content::Blocks(blocks) = self else { return 4 * weights };
        weights / u64::from(blocks.info.block) * blocks.bytes_each as u64
    }

    fn write(&self, mut bytes: usize, random: &mut Pcg64Mcg, out: &mut impl Write) -> std::io::Result<()> {
        while bytes > 0 {
            let part = match self {
                Content::Blocks(blocks) => {
                    let Blocks { bytes_each, pool, .. } = &**blocks;
                    let first = random.random_range(0..pool.len() / bytes_each - STRETCH_BLOCKS);
                    &pool[first * bytes_each..][..bytes.min(STRETCH_BLOCKS * bytes_each)]
                }
                Content::Constant(value) => &value.to_le_bytes()[..],
                Content::Floats { range } => &random.random_range(-range..*range).to_le_bytes()[..],
            };
            out.write_all(part)?;
            bytes -= part.len();
        }
        Ok(())
    }
}

/// A blueprint, and the content of each of its tensors.
pub struct RandomModel<'a> {
    blueprint: &'a Blueprint<'a>,
    contents: Vec<Content>,
}

/// The kinds are GGUF's: 4 is u32, 5 i32 and 6 f32.
fn new_key<'k>(name: &'k str, value: &Value) -> NewKey<'k> {
    let (kind, value) = match value {
        Value::Number(number) => (4, number.to_le_bytes().into()),
        Value::Float(number) => (6, number.to_le_bytes().into()),
        Value::Text(text) => (gguf::STRING, text_bytes(text)),
        Value::Numbers(numbers) => {
            let head = 5u32.to_le_bytes().into_iter().chain((numbers.len() as u64).to_le_bytes());
            (gguf::ARRAY, head.chain(numbers.iter().flat_map(|number| number.to_le_bytes())).collect())
        }
    };
    NewKey { name, kind, value }
}

impl<'a> RandomModel<'a> {
    pub fn new(blueprint: &'a Blueprint<'a>, weights: &Weights, stock: &Programs) -> Result<RandomModel<'a>> {
        let mut pools: Vec<Rc<Blocks>> = Vec::new();
        let mut blocks = |info: TypeInfo, range: f32| -> Result<Content> {
            let known = pools.iter().position(|blocks| (blocks.info.ty, blocks.range) == (info.ty, range));
            if known.is_none() {
                pools.push(Rc::new(Blocks::new(info, range, stock)?));
            }
            Ok(Content::Blocks(pools[known.unwrap_or(pools.len() - 1)].clone()))
        };
        let mut contents = Vec::new();
        for Tensor { name, dimensions, fill } in &blueprint.tensors {
            let matrix = name.rsplit('.').nth(1).unwrap_or_default();
            contents.push(match *fill {
                Fill::Matrix(layer) => blocks(weights.of(matrix, layer, dimensions[0])?, WEIGHT_RANGE)?,
                Fill::Embeddings(range) => blocks(weights.of_embeddings(dimensions[0])?, range)?,
                Fill::Constant(value) => Content::Constant(value),
                Fill::Random(range) => Content::Floats { range },
            });
        }
        Ok(RandomModel { blueprint, contents })
    }

    pub fn write(&self, file: impl Write) -> std::io::Result<()> {
        let padding = |bytes: u64| vec![0; (bytes.next_multiple_of(ALIGNMENT) - bytes) as usize];
        let (mut out, mut random) = (BufWriter::with_capacity(4 << 20, file), Pcg64Mcg::seed_from_u64(2));
        out.write_all(&self.header()?)?;
        for (tensor, content) in self.blueprint.tensors.iter().zip(&self.contents) {
            content.write(content.bytes(tensor) as usize, &mut random, &mut out)?;
            out.write_all(&padding(content.bytes(tensor)))?;
        }
        out.flush()
    }

    fn header(&self) -> std::io::Result<Vec<u8>> {
        let keys = Vec::from_iter(self.blueprint.keys.iter().map(|(name, value)| new_key(name, value)));
        let (mut tensors, mut offset) = (Vec::new(), 0);
        for (tensor, content) in self.blueprint.tensors.iter().zip(&self.contents) {
            let dimensions = tensor.dimensions.iter().copied().map(u64::from).collect();
            tensors.push(gguf::Tensor { name: tensor.name.clone(), dimensions, type_id: content.type_id(), offset });
            offset += content.bytes(tensor).next_multiple_of(ALIGNMENT);
        }
        new_header(&keys, &tensors, ALIGNMENT)
    }
}
