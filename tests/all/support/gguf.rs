//! Writes GGUF headers.

pub const F32: u32 = 0;
pub const Q5_0: u32 = 6;
pub const Q8_0: u32 = 8;
pub const Q4_K: u32 = 12;
pub const Q5_K: u32 = 13;
pub const Q6_K: u32 = 14;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A header with a vocabulary, these integer keys and these tensors, each 4096 bytes of data after the last.
pub fn header(keys: &[(&str, u32)], tensors: &[(&str, &[u64], u32)]) -> Vec<u8> {
    let mut bytes = [
        b"GGUF".as_slice(),
        &3u32.to_le_bytes(),
        &(tensors.len() as u64).to_le_bytes(),
        &(keys.len() as u64 + 1).to_le_bytes(),
    ]
    .concat();
    bytes.extend(
        [
            string("tokenizer.ggml.tokens"),
            [9, 0, 0, 0, 8, 0, 0, 0].into(),
            2u64.to_le_bytes().into(),
            string("a"),
            string("bc"),
        ]
        .concat(),
    );
    for (key, value) in keys {
        bytes.extend([string(key), 4u32.to_le_bytes().into(), value.to_le_bytes().into()].concat());
    }
    for (index, (name, dimensions, ty)) in tensors.iter().enumerate() {
        bytes.extend([string(name), (dimensions.len() as u32).to_le_bytes().into()].concat());
        bytes.extend(dimensions.iter().flat_map(|size| size.to_le_bytes()));
        bytes.extend([ty.to_le_bytes().as_slice(), &(4096 * index as u64).to_le_bytes()].concat());
    }
    bytes
}

/// The same with an architecture, as its first key.
pub fn of_architecture(architecture: &str, keys: &[(&str, u32)], tensors: &[(&str, &[u64], u32)]) -> Vec<u8> {
    let plain = header(keys, tensors);
    let key = [string("general.architecture"), 8u32.to_le_bytes().into(), string(architecture)].concat();
    [&plain[..16], &(keys.len() as u64 + 2).to_le_bytes(), &key, &plain[24..]].concat()
}

/// A header with no tensors, and one key with a text.
pub fn with_text(key: &str, text: &str) -> Vec<u8> {
    let start = [b"GGUF".as_slice(), &3u32.to_le_bytes(), &0u64.to_le_bytes(), &1u64.to_le_bytes()].concat();
    [start, string(key), 8u32.to_le_bytes().into(), string(text)].concat()
}

/// An imatrix with one layer's expert counts.
pub fn imatrix(counts: &[f32]) -> Vec<u8> {
    let mut bytes = header(&[], &[("blk.0.ffn_up_exps.weight.counts", &[1, counts.len() as u64], F32)]);
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.extend(counts.iter().flat_map(|count| count.to_le_bytes()));
    bytes
}
