//! Writes GGUF headers, and one whole model.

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

/// Layers of experts with random weights, and a tokenizer of single bytes. It is quick on the CPU.
pub fn tiny_model(name: &str, feed_forward: u64, layers: u64) -> Vec<u8> {
    use rand::{RngExt, SeedableRng};

    const WIDTH: u64 = 256;
    const EXPERTS: u64 = 8;
    let words = ["<unk>", "<s>", "</s>"].map(String::from).into_iter();
    let tokens: Vec<String> = words.chain((0..=255).map(|byte| format!("<0x{byte:02X}>"))).collect();
    let vocabulary = tokens.len() as u64;
    let tagged = |tag: u32, value: &[u8]| [&tag.to_le_bytes(), value].concat();
    let list_of = |count: u64, tag: u32, items: &[u8]| tagged(9, &tagged(tag, &[&count.to_le_bytes(), items].concat()));
    let list = |tag: u32, items: Vec<u8>| list_of(vocabulary, tag, &items);
    let number = |value: u64| tagged(4, &(value as u32).to_le_bytes());
    let token_types = [2i32, 3, 3].into_iter().chain([6; 256]).flat_map(i32::to_le_bytes);
    let keys = [
        ("general.architecture", tagged(8, &string("llama"))),
        ("general.name", tagged(8, &string(name))),
        ("llama.block_count", number(layers)),
        ("llama.context_length", number(4096)),
        ("llama.embedding_length", number(WIDTH)),
        ("llama.feed_forward_length", number(feed_forward)),
        ("llama.attention.head_count", list_of(layers, 4, &4u32.to_le_bytes().repeat(layers as usize))),
        ("llama.attention.layer_norm_rms_epsilon", tagged(6, &1e-5f32.to_le_bytes())),
        ("llama.expert_count", number(EXPERTS)),
        ("llama.expert_used_count", number(2)),
        ("tokenizer.ggml.model", tagged(8, &string("llama"))),
        ("tokenizer.ggml.tokens", list(8, tokens.iter().flat_map(|token| string(token)).collect())),
        ("tokenizer.ggml.token_type", list(5, token_types.collect())),
    ];
    let shared: [(&str, &[u64], u32); 2] = [("token_embd", &[WIDTH, vocabulary], Q4_K), ("output_norm", &[WIDTH], F32)];
    let of_layer: [(&str, &[u64], u32); 10] = [
        ("attn_norm", &[WIDTH], F32),
        ("attn_q", &[WIDTH, WIDTH], Q4_K),
        ("attn_k", &[WIDTH, WIDTH], Q4_K),
        ("attn_v", &[WIDTH, WIDTH], Q4_K),
        ("attn_output", &[WIDTH, WIDTH], Q4_K),
        ("ffn_norm", &[WIDTH], F32),
        ("ffn_gate_inp", &[WIDTH, EXPERTS], F32),
        ("ffn_gate_exps", &[WIDTH, feed_forward, EXPERTS], Q4_K),
        ("ffn_up_exps", &[WIDTH, feed_forward, EXPERTS], Q4_K),
        ("ffn_down_exps", &[feed_forward, WIDTH, EXPERTS], Q4_K),
    ];
    let mut tensors = Vec::from(shared.map(|(name, dimensions, ty)| (name.to_owned(), dimensions, ty)));
    for layer in 0..layers {
        tensors.extend(of_layer.map(|(name, dimensions, ty)| (format!("blk.{layer}.{name}"), dimensions, ty)));
    }

    let counts = [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes());
    let (mut bytes, mut data) = ([b"GGUF".as_slice(), &3u32.to_le_bytes(), &counts.concat()].concat(), Vec::new());
    bytes.extend(keys.into_iter().flat_map(|(key, value)| [string(key), value].concat()));
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(0);
    for (name, dimensions, ty) in tensors {
        bytes.extend([string(&format!("{name}.weight")), (dimensions.len() as u32).to_le_bytes().into()].concat());
        bytes.extend(dimensions.iter().flat_map(|size| size.to_le_bytes()));
        bytes.extend(tagged(ty, &(data.len() as u64).to_le_bytes()));
        for _ in 0..dimensions.iter().product::<u64>() / 256 {
            if ty == F32 {
                data.extend((0..256).flat_map(|_| random.random_range(0.5f32..1.5).to_le_bytes()));
            } else {
                // Two scales in f16 that centre the weights, and the rest of a block.
                data.extend([0x00, 0x08, 0x80, 0x13].into_iter().chain((0..140).map(|_| random.random::<u8>())));
            }
        }
        data.resize(data.len().next_multiple_of(32), 0);
    }
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    [bytes, data].concat()
}
