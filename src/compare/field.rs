//! The names of a record's fields, which differ between the formats of one tool.

pub const MODEL: &str = "model_type";
pub const MODEL_SIZE: &str = "model_size";
pub const MODEL_PARAMETERS: &str = "model_n_params";
pub const MODEL_FILE: &str = "model_filename";
pub const MODEL_FOLDER: &str = "model_folder";
pub const TEST: &str = "test";
pub const BACKEND: &str = "backend_name";
pub const OPERATION: &str = "op_name";
pub const OPERATION_PARAMETERS: &str = "op_params";
pub const BUILD: &str = "build_commit";

/// The tokens that are in the context before a test of llama-sweep-bench.
pub const DEPTH: &str = "n_kv";

/// The markdown heading above a table of llama-batched-bench, which itself names no model.
pub const HEADING: &str = "heading";

/// How many times a test of llama-batched-bench has appeared so far, under one heading and with the same settings.
pub const RUN: &str = "run";

/// The name under which a column of any format is kept and printed.
pub fn name_of(title: &str) -> String {
    let title = title.trim().trim_matches(['*', '`']).to_lowercase();
    let name = match title.as_str() {
        "model" => MODEL,
        "size" => MODEL_SIZE,
        "params" => MODEL_PARAMETERS,
        "backend" => "backends",
        "ngl" => "n_gpu_layers",
        "threads" => "n_threads",
        "fa" => "flash_attn",
        "sm" => "split_mode",
        "mmap" => "use_mmap",
        "dev" => "devices",
        "pl" => "b",
        "s_pp t/s" => "speed_pp",
        "s_tg t/s" => "speed_tg",
        _ => return title,
    };
    name.to_owned()
}

/// Settings that keep the name that their file gives them, short in markdown and long in the other formats.
const SYNONYMS: [[&str; 2]; 11] = [
    ["dio", "use_direct_io"],
    ["embd", "embeddings"],
    ["fitc", "fit_min_ctx"],
    ["fitt", "fit_target"],
    ["lm", "load_mode"],
    ["nkvo", "no_kv_offload"],
    ["noh", "no_host"],
    ["nopo", "no_op_offload"],
    ["ot", "tensor_buft_overrides"],
    ["rpk", "repack"],
    ["ts", "tensor_split"],
];

/// What another format calls the same setting.
pub fn synonym(name: &str) -> Option<&'static str> {
    SYNONYMS.into_iter().find(|names| names.contains(&name))?.into_iter().find(|other| *other != name)
}

/// Where a field's column stands. The order is that of llama.cpp's `compare-llama-bench.py`, with the test last.
pub fn position(name: &str) -> usize {
    match name {
        "gpu_info" | BACKEND | HEADING => 0,
        MODEL | OPERATION => 1,
        MODEL_SIZE => 2,
        MODEL_PARAMETERS => 3,
        MODEL_FOLDER => 4,
        MODEL_FILE => 5,
        "pp" => 7,
        "tg" => 8,
        "b" | DEPTH => 9,
        TEST | OPERATION_PARAMETERS => 10,
        _ => 6,
    }
}
