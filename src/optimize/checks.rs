//! What can be told of a model and a command line before llama-server is built. The server judges all else.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::served::Served;
use crate::domain::QuantType;
use crate::patterns::regex;
use crate::upstream::Tree;
use crate::verify::{Settings, Sources};
use crate::workload::gguf::Header;
use crate::workload::matrices;

const ARCHITECTURES: &str = "src/llama-arch.cpp";
const NEWER_TREE: &str = "pass a newer llama.cpp with --llama-cpp, or --update, or take another file";

/// Fails if this llama.cpp cannot load the file.
pub fn check_file(served: &Served, tree: &Tree, sources: &Sources) -> Result<()> {
    // The types that ggml.h has retired stand in comments.
    let declared = crate::upstream::blank_comments(tree.file("include/ggml.h")?);
    let ids = regex(r"GGML_TYPE_(\w+)\s*=\s*([0-9]+)");
    let ids =
        ids.captures_iter(&declared).filter(|found| &found[1] != "COUNT").flat_map(|found| found[2].parse::<u32>());
    let ids = ids.collect_vec();
    for part in matrices::parts(&served.file) {
        let (header, file) = (Header::read(&part)?, part.display());
        if let Some(tensor) = header.tensors.iter().find(|tensor| !ids.contains(&tensor.type_id)) {
            anyhow::bail!("{file} has weights of type {}, which {} lacks; {NEWER_TREE}", tensor.type_id, tree.name());
        }
        if let Some((name, known)) = header.architecture().zip(sources.text(ARCHITECTURES)) {
            ensure!(
                known.contains(&format!("\"{name}\"")),
                "{file} has the architecture `{}`, which {} lacks; {NEWER_TREE}",
                crate::names::shorten(name),
                tree.name()
            );
        }
    }
    Ok(())
}

/// Fails if the line cannot work on so many GPUs.
pub fn check_line(Served { line, .. }: &Served, gpus: usize) -> Result<()> {
    let overrides = line.values_of(&["-ot", "--override-tensor"]).flat_map(|all| all.split(','));
    for buffer in overrides.filter_map(|one| Some(one.rsplit_once('=')?.1)) {
        let number =
            regex(r"^(?:CUDA|ROCm)([0-9]+)$").captures(buffer).and_then(|found| found[1].parse::<usize>().ok());
        let shown = line.variable("GGML_CUDA_DEVICES").and_then(|count| count.parse().ok()).unwrap_or(gpus);
        ensure!(
            number.map_or(regex(r"^(CPU|RPC)|_Host$").is_match(buffer), |number| number < shown),
            "-ot names the buffer `{}`; take CPU, or CUDA or ROCm with a number below {shown}",
            crate::names::shorten(buffer)
        );
    }
    ensure!(
        !Settings::parse(&line.shared_words())?.quantizes_values_without_flash_attention(),
        "a quantized -ctv needs flash attention; leave out `-fa off`, or -ctv"
    );
    Ok(())
}

/// The options that have CMake compile attention for these caches too. It would convert any other to f16, slowly.
pub fn options_for_caches(caches: &[[QuantType; 2]], sources: &Sources) -> Vec<String> {
    let text = |path: &str| sources.text(path).unwrap_or_default().into_owned();
    let (options, functions) = (text("ggml/CMakeLists.txt"), text("ggml/cmake/common.cmake"));
    let pairs = caches.iter().map(|[keys, values]| format!("{keys}-{values}").to_lowercase());
    let Some(usual) = regex(r#"GGML_CUDA_FA_QUANTS "([^"]+)""#).captures(&options) else {
        let is_usual = |pair: String| ["f16-f16", "bf16-bf16", "q4_0-q4_0", "q8_0-q8_0"].contains(&pair.as_str());
        return Vec::from_iter((!pairs.clone().all(is_usual)).then(|| "GGML_CUDA_FA_ALL_QUANTS=ON".to_owned()));
    };
    let possible =
        regex(r"set\(FA_TYPES ([^)]+)\)").captures(&functions).map_or(String::new(), |found| found[1].to_owned());
    let is_possible = |pair: &String| pair.split('-').all(|ty| possible.split_whitespace().contains(&ty));
    let all = usual[1].split(';').map(str::to_owned).chain(pairs.filter(is_possible)).unique().join(";");
    Vec::from_iter((all != usual[1]).then(|| format!("GGML_CUDA_FA_QUANTS={all}")))
}
