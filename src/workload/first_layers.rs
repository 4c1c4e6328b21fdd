//! Writes a GGUF that has only the first layers of another. It says nothing sensible, but launches the same kernels.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use byteorder::{LE, ReadBytesExt};
use itertools::Itertools;

use super::gguf::{ARRAY, Header, Key, LAYERS, PREDICTING_LAYERS, STRING, Tensor};
use super::matrices;
use super::new_header::{NewKey, new_header};

/// An array starts with the kind and the count of its items.
const ARRAY_HEAD_BYTES: usize = 12;

struct Weights {
    tensor: Tensor,
    part: PathBuf,
    /// With their padding.
    bytes: Range<u64>,
}

pub struct FirstLayers {
    /// The first part's.
    header: Header,
    source: PathBuf,
    weights: Vec<Weights>,
    layers: u64,
}

fn open_at(path: &Path, bytes: &Range<u64>) -> Result<impl Read + use<>> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(bytes.start))?;
    Ok(file.take(bytes.end - bytes.start))
}

impl FirstLayers {
    /// `None` unless the model has more than so many, beside those that predict further tokens.
    pub fn of(source: &Path, layers: u64) -> Result<Option<FirstLayers>> {
        let (header, mut weights) = (Header::read(source)?, Vec::new());
        if header.first_of_last_layers(PREDICTING_LAYERS).or(header.model_number(LAYERS)) <= Some(layers) {
            return Ok(None);
        }
        for part in matrices::parts(source) {
            let tensors = Header::read(&part)?.tensors.into_iter().sorted_by_key(|tensor| tensor.offset).collect_vec();
            let ends = tensors.iter().skip(1).map(|next| next.offset).chain([part.metadata()?.len()]);
            let kept = tensors.iter().zip(ends).filter(|(tensor, _)| tensor.layer().is_none_or(|layer| layer < layers));
            weights.extend(kept.map(|(tensor, end)| Weights {
                tensor: tensor.clone(),
                part: part.clone(),
                bytes: tensor.offset..end.max(tensor.offset),
            }));
        }
        Ok(Some(FirstLayers { header, source: source.to_owned(), weights, layers }))
    }

    /// With a hole in place of the weights, which takes no time and tells llama.cpp their sizes.
    pub fn write_outline(&self, path: &Path) -> Result<()> {
        let (header, mut file) = (self.new_header()?, File::create(path)?);
        file.write_all(&header)?;
        Ok(file.set_len(header.len() as u64 + self.weights.iter().map(|one| self.room_of(one)).sum::<u64>())?)
    }

    /// Into the outline. The file gets the model's time, so that it is the same whenever it is written.
    pub fn write_weights(&self, path: &Path) -> Result<()> {
        let (mut file, mut start) = (File::options().write(true).open(path)?, self.new_header()?.len() as u64);
        for weights in &self.weights {
            file.seek(SeekFrom::Start(start))?;
            std::io::copy(&mut open_at(&weights.part, &weights.bytes)?, &mut file)?;
            start += self.room_of(weights);
        }
        Ok(file.set_modified(self.source.metadata()?.modified()?)?)
    }

    fn room_of(&self, weights: &Weights) -> u64 {
        (weights.bytes.end - weights.bytes.start).next_multiple_of(self.header.alignment())
    }

    /// Up to the first weights.
    fn new_header(&self) -> Result<Vec<u8>> {
        let is_kept = |key: &&Key| !key.name.starts_with("split.") && self.own_name(key) != Some(PREDICTING_LAYERS);
        let (mut keys, mut tensors, mut offset) = (Vec::new(), Vec::new(), 0);
        for key in self.header.keys.iter().filter(is_kept) {
            keys.push(NewKey { name: &key.name, kind: key.kind, value: self.new_value(key)? });
        }
        for weights in &self.weights {
            tensors.push(Tensor { offset, ..weights.tensor.clone() });
            offset += self.room_of(weights);
        }
        Ok(new_header(&keys, &tensors, self.header.alignment())?)
    }

    /// What follows the architecture's name.
    fn own_name<'k>(&self, key: &'k Key) -> Option<&'k str> {
        key.name.strip_prefix(self.header.architecture()?)?.strip_prefix('.')
    }

    /// The count of the layers changes, and so does each list with a number for each.
    fn new_value(&self, key: &Key) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        open_at(&self.source, &key.value)?.read_to_end(&mut value)?;
        match self.own_name(key) {
            Some(LAYERS) => value = self.layers.to_le_bytes().into_iter().take(value.len()).collect(),
            Some(_) if key.kind == ARRAY => {
                let mut head = value.as_slice();
                let (kind, count) = (head.read_u32::<LE>()?, head.read_u64::<LE>()?);
                let all = [self.header.model_number(LAYERS), self.header.first_of_last_layers(PREDICTING_LAYERS)];
                if kind != STRING && all.contains(&Some(count)) {
                    value.truncate(ARRAY_HEAD_BYTES + head.len() / count as usize * self.layers as usize);
                    value[size_of::<u32>()..ARRAY_HEAD_BYTES].copy_from_slice(&self.layers.to_le_bytes());
                }
            }
            _ => {}
        }
        Ok(value)
    }
}
