//! Reads a GGUF file's header, and none of its weights.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use byteorder::{LE, ReadBytesExt};

/// The largest models have a few thousand tensors and under a hundred keys.
const MAX_TENSORS: u64 = 1 << 17;
const MAX_KEYS: u64 = 1 << 16;
const MAX_NAME_BYTES: u64 = 1024;
/// Vocabularies and merge lists have under a million strings.
const MAX_STRINGS: u64 = 1 << 24;

/// The keys whose text is kept. They say what kind of file this is.
const TEXT_KEYS: [&str; 2] = ["general.type", "general.architecture"];

/// These keys follow the architecture's name. The layers that predict further tokens come last.
pub const LAYERS: &str = "block_count";
pub const PREDICTING_LAYERS: &str = "nextn_predict_layers";

pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The row length first.
    pub dimensions: Vec<u64>,
    pub type_id: u32,
    /// From the start of the file.
    pub offset: u64,
}

#[derive(Clone, Debug)]
pub struct Key {
    pub name: String,
    pub kind: u32,
    /// Where its value lies in the file.
    pub value: Range<u64>,
}

#[derive(Debug, Default)]
pub struct Header {
    /// Those of one file: [`Header::extend`] adds none.
    pub keys: Vec<Key>,
    /// The keys with integer values; for an array of integers, its largest.
    pub numbers: BTreeMap<String, u64>,
    /// The values of [`TEXT_KEYS`].
    pub texts: BTreeMap<String, String>,
    pub tensors: Vec<Tensor>,
}

struct Reader<R> {
    input: BufReader<R>,
    length: u64,
    position: u64,
}

impl Tensor {
    pub fn has_several_rows(&self) -> bool {
        self.dimensions.iter().skip(1).any(|size| *size > 1)
    }

    /// The 7 of `blk.7.attn_q.weight`.
    pub fn layer(&self) -> Option<u64> {
        self.name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
    }
}

impl Header {
    pub fn read(path: &Path) -> Result<Header> {
        ensure!(
            path.is_file() || !path.exists(),
            "{} is a folder, a pipe or a device; pass a .gguf file",
            path.display()
        );
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        Header::parse(file).with_context(|| format!("cannot read {} as GGUF", path.display()))
    }

    pub fn parse(mut input: impl Read + Seek) -> Result<Header> {
        let length = input.seek(SeekFrom::End(0))?;
        input.rewind()?;
        Reader { input: BufReader::new(input), length, position: 0 }.header()
    }

    /// Adds another part of a split model.
    pub fn extend(&mut self, part: Header) -> Result<()> {
        self.numbers.extend(part.numbers);
        self.texts.extend(part.texts);
        self.tensors.extend(part.tensors);
        ensure!(
            self.tensors.len() as u64 <= MAX_TENSORS && self.numbers.len() as u64 <= MAX_KEYS,
            "the parts are past the limit of {MAX_TENSORS} tensors and {MAX_KEYS} keys; check that they are one model's"
        );
        Ok(())
    }

    /// Each tensor's weights start at a multiple of it.
    pub fn alignment(&self) -> u64 {
        self.numbers.get("general.alignment").map_or(32, |alignment| (*alignment).clamp(1, 1 << 20))
    }

    pub fn architecture(&self) -> Option<&str> {
        self.texts.get("general.architecture").map(String::as_str)
    }

    /// Where the last layers begin, whose number is the value of the key `<architecture>.name`.
    pub fn first_of_last_layers(&self, name: &str) -> Option<u64> {
        let layers = self.model_number(name).filter(|layers| *layers > 0)?;
        self.model_number(LAYERS)?.checked_sub(layers)
    }

    /// The value of the key `<architecture>.name`.
    pub fn model_number(&self, name: &str) -> Option<u64> {
        let ends_in_name = |key: &str| key.strip_suffix(name).is_some_and(|start| start.ends_with('.'));
        // A longer key is that of a part of the model, such as `gemma3.vision.block_count`.
        self.numbers
            .iter()
            .filter(|(key, _)| ends_in_name(key))
            .min_by_key(|(key, _)| key.len())
            .map(|(_, value)| *value)
    }
}

/// The bytes of a value of fixed size, and whether it is an integer.
fn scalar(kind: u32) -> Result<(usize, bool)> {
    Ok(match kind {
        0 | 1 | 7 => (1, true),
        2 | 3 => (2, true),
        4..=6 => (4, kind != 6),
        10..=12 => (8, kind != 12),
        _ => bail!("it has a value of unknown kind {kind}, so it is damaged; download it again"),
    })
}

impl<R: Read + Seek> Reader<R> {
    fn header(mut self) -> Result<Header> {
        ensure!(
            self.length >= 4 && self.uint(4)?.to_le_bytes().starts_with(b"GGUF"),
            "it does not start with `GGUF`; pass a .gguf model file"
        );
        let version = self.uint(4)?;
        ensure!(matches!(version, 2 | 3), "its version is {version}; little-endian versions 2 and 3 are supported");
        let (tensors, keys) = (self.count("tensors", MAX_TENSORS)?, self.count("keys", MAX_KEYS)?);

        let mut header = Header::default();
        for _ in 0..keys {
            let (name, kind, start) = (self.name()?, self.uint(4)? as u32, self.position);
            if kind == STRING && TEXT_KEYS.contains(&name.as_str()) {
                header.texts.insert(name.clone(), self.name()?);
            } else {
                header.numbers.extend(self.value(kind)?.map(|number| (name.clone(), number)));
            }
            header.keys.push(Key { name, kind, value: start..self.position });
        }
        for _ in 0..tensors {
            let (name, rank) = (self.name()?, self.uint(4)?);
            ensure!(rank <= 4, "tensor {name} claims {rank} dimensions, so it is damaged; download it again");
            let dimensions = (0..rank).map(|_| self.uint(8)).collect::<Result<_>>()?;
            header.tensors.push(Tensor { name, dimensions, type_id: self.uint(4)? as u32, offset: self.uint(8)? });
        }
        let alignment = header.alignment();
        for tensor in &mut header.tensors {
            tensor.offset = tensor.offset.saturating_add(self.position.next_multiple_of(alignment));
        }
        Ok(header)
    }

    /// Accounts for `bytes` more of the file, which must have them.
    fn claim(&mut self, bytes: u64) -> Result<()> {
        ensure!(
            bytes <= self.length - self.position,
            "it ends inside its header, after {} bytes; download it again",
            self.length
        );
        self.position += bytes;
        Ok(())
    }

    fn uint(&mut self, bytes: usize) -> Result<u64> {
        self.claim(bytes as u64)?;
        Ok(self.input.read_uint::<LE>(bytes)?)
    }

    fn skip(&mut self, bytes: u64) -> Result<()> {
        self.claim(bytes)?;
        Ok(self.input.seek_relative(bytes as i64)?)
    }

    fn count(&mut self, what: &str, most: u64) -> Result<u64> {
        let count = self.uint(8)?;
        ensure!(
            count <= most,
            "it claims {count} {what}, past the limit of {most}, so it is damaged; download it again"
        );
        Ok(count)
    }

    fn name(&mut self) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes in a name", MAX_NAME_BYTES)? as usize];
        self.claim(bytes.len() as u64)?;
        self.input.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn skip_string(&mut self) -> Result<()> {
        let bytes = self.uint(8)?;
        self.skip(bytes)
    }

    fn value(&mut self, kind: u32) -> Result<Option<u64>> {
        /// Arrays with a value per layer are read; longer ones are skipped.
        const MAX_LAYERS: u64 = 1024;
        let (kind, count) = if kind == ARRAY { (self.uint(4)? as u32, self.uint(8)?) } else { (kind, 1) };
        if kind == STRING {
            ensure!(count <= MAX_STRINGS, "it claims {count} strings in a list, so it is damaged; download it again");
            return (0..count).try_for_each(|_| self.skip_string()).map(|()| None);
        }
        match scalar(kind)? {
            (bytes, true) if count <= MAX_LAYERS => {
                (0..count).try_fold(None, |most, _| Ok(most.max(Some(self.uint(bytes)?))))
            }
            (bytes, _) => self.skip(count.saturating_mul(bytes as u64)).map(|()| None),
        }
    }
}
