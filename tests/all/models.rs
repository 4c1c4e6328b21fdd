//! GGUF files, mixes and names, through `plan`.

use std::path::Path;

use itertools::Itertools;

use crate::support::gguf::{self, F32, Q4_K, Q5_0, Q5_K, Q8_0};
use crate::support::*;

struct Planned {
    /// `type m×k *count`, sorted.
    shapes: Vec<String>,
    notes: String,
}

fn plan_in(folder: impl AsRef<Path>, flags: &str) -> Planned {
    let plan =
        tool_in(folder, &format!("plan --json --arch sm_86 --ubatch 512 --no-grid --levers dispatch {flags}")).json();
    let describe = |point: &serde_json::Value| {
        format!("{} {}x{} *{}", point["type"].as_str().unwrap(), point["m"], point["k"], point["count"])
    };
    let shapes = plan["points"].as_array().unwrap().iter().map(describe).sorted().dedup().collect();
    Planned { shapes, notes: plan["notes"].to_string() }
}

fn plan_file(header: &[u8], flags: &str) -> Planned {
    let folder = scratch();
    std::fs::write(folder.path().join("m.gguf"), header).unwrap();
    plan_in(&folder, &format!("--model m.gguf {flags}"))
}

fn types(planned: &Planned) -> Vec<&str> {
    planned.shapes.iter().filter_map(|shape| shape.split(' ').next()).dedup().collect()
}

#[test]
fn a_tensor_is_planned_if_llama_cpp_multiplies_a_prompt_by_it_and_noted_if_not() {
    let header = gguf::header(
        &[("demo.block_count", 2), ("demo.nextn_predict_layers", 1), ("demo.vision.block_count", 27)],
        &[
            ("token_embd.weight", &[1024, 9000], Q4_K),
            ("output.weight", &[1024, 9000], Q4_K),
            ("blk.0.shortconv.conv.weight", &[3, 1024], F32),
            ("blk.0.shortconv.in_proj.weight", &[1024, 3072], Q4_K),
            ("blk.0.shortconv.out_proj.weight", &[1024, 1024], Q4_K),
            ("blk.0.attn_compressor_ape.weight", &[1024, 128], Q4_K),
            ("blk.0.attn_k_b.weight", &[256, 512, 16], Q4_K),
            ("blk.0.invented.weight", &[1024, 640], Q4_K),
            ("blk.0.ffn_up.weight", &[1024, 4096], Q4_K),
            ("blk.1.ffn_up.weight", &[1024, 4096], Q4_K),
            ("blk.1.nextn.eh_proj.weight", &[2048, 1024], Q4_K),
        ],
    );
    let planned = plan_file(&header, "");
    assert_eq!(planned.shapes, ["q4_K 1024x1024 *1", "q4_K 3072x1024 *1", "q4_K 4096x1024 *1"]);
    has(
        &planned.notes,
        &[
            "2 tensor(s) of multi-token prediction",
            "looked up: token_embd.weight, blk.N.attn_compressor_ape.weight",
            "no matmul reads: blk.N.shortconv.conv.weight",
            "per attention head or group: blk.N.attn_k_b.weight",
            "takes a newer one): blk.N.invented.weight",
        ],
    );
}

#[test]
fn a_checkouts_own_tables_of_tensors_and_fallbacks_count_before_the_bundled_ones() {
    let folder = bundled_checkout();
    let tensors: [(&str, &[u64], u32); 3] = [
        ("blk.0.invented.weight", &[256, 640], Q4_K),
        ("blk.0.attn_q.weight", &[256, 512], Q4_K),
        ("blk.0.attn_k.weight", &[256, 128], Q4_K),
    ];
    std::fs::write(folder.path().join("m.gguf"), gguf::header(&[], &tensors)).unwrap();
    let fingerprint = || mmq_tune::upstream::Tree::open(Some(folder.path())).unwrap().sources();
    let before = fingerprint();
    assert_eq!(plan_in(&folder, "--llama-cpp . --model m.gguf").shapes, ["q4_K 128x256 *1", "q4_K 512x256 *1"]);

    let arch = "{ LLM_TENSOR_NEW, \"blk.%d.invented\" },\r\n{ LLM_TENSOR_K, \"blk.%d.attn_k\" },\r\n\
                {LLM_TENSOR_NEW, {LLM_TENSOR_LAYER_REPEATING, GGML_OP_MUL_MAT}},\r\n\
                {LLM_TENSOR_K, {LLM_TENSOR_LAYER_REPEATING, GGML_OP_GET_ROWS}},\r\n\
                // {LLM_TENSOR_NEW, {LLM_TENSOR_LAYER_REPEATING, GGML_OP_ADD}},";
    let quant =
        "ggml_type tensor_type_fallback(int t) {\n switch (t) { case GGML_TYPE_Q4_K: return GGML_TYPE_Q4_1; }\n}";
    std::fs::create_dir(folder.path().join("src")).unwrap();
    std::fs::write(folder.path().join("src/llama-arch.cpp"), arch).unwrap();
    std::fs::write(folder.path().join("src/llama-quant.cpp"), quant).unwrap();
    assert_eq!(plan_in(&folder, "--llama-cpp . --model m.gguf").shapes, ["q4_K 512x256 *1", "q4_K 640x256 *1"]);
    assert_eq!(types(&plan_in(&folder, "--llama-cpp . --types Q4_K_M --shape m=128,k=96")), ["q4_1", "q8_0"]);
    assert_eq!(fingerprint(), before);
}

#[test]
fn a_gguf_that_is_no_model_is_called_what_it_is() {
    let folder = scratch();
    let with_tensor = |name: &str| gguf::header(&[], &[(name, &[256, 16], F32)]);
    for (header, words) in [
        (with_tensor("blk.0.attn_q.weight.lora_a"), "is a LoRA adapter"),
        (gguf::with_text("general.type", "adapter"), "is a LoRA adapter"),
        (gguf::with_text("general.architecture", "clip"), "is a multimodal projector"),
        (with_tensor("blk.0.attn_q.weight.in_sum2"), "pass it with --imatrix"),
        (gguf::with_text("general.architecture", "llama"), "no matrices"),
    ] {
        std::fs::write(folder.path().join("m.gguf"), header).unwrap();
        tool_in(&folder, "plan --arch sm_86 --model m.gguf").fails(1, &["m.gguf", words]);
    }
}

#[test]
fn a_mix_has_its_fallback_types_where_rows_need_them() {
    let header = gguf::header(
        &[],
        &[
            ("blk.0.ffn_down.weight", &[1536, 576], Q4_K),
            ("blk.0.attn_qkv.weight", &[1536, 960], Q5_K),
            ("blk.0.attn_q.weight", &[576, 576], Q5_0),
            ("blk.0.attn_v.weight", &[576, 192], Q8_0),
        ],
    );
    assert_eq!(types(&plan_file(&header, "--types Q4_K_M")), ["q4_K", "q5_0", "q5_K", "q8_0"]);
    let one_type = plan_file(&header, "--types q4_K");
    assert_eq!(types(&one_type), ["q4_K"]);
    has(&one_type.notes, &["skipped 1 tensor(s) of type q5_0: it is not among the sweep's --types"]);

    let named = plan_in(scratch(), "--types Q4_K_M --model gpt-oss-20b");
    assert_eq!(types(&named), ["q4_K", "q5_0", "q6_K", "q8_0"]);
    assert!(named.shapes.iter().all(|shape| shape.contains("x2880") != shape.contains("_K")), "{:?}", named.shapes);
    has(&named.notes, &["the mix has them in q5_0, q8_0"]);
    // The recording has no q5_0, and nobody asked for it by name.
    has(&tool("plan --replay --types Q4_K_M").ok().out, &["q6_K"]);
}

#[test]
fn published_names_are_taken_or_answered_with_the_file() {
    let plan = |types: &str| plan_in(scratch(), &format!("--model Llama-3-8B --types {types}"));
    for name in ["Q4_K_M", "Q4_K_L", "i1-Q4_K_M"] {
        assert_eq!(types(&plan(name)), ["q4_K", "q6_K"]);
    }
    assert_eq!(types(&plan("q6_k_l,I1-IQ4_XS")), ["iq4_xs", "q6_K"]);
    has(&plan("IQ2_S").notes, &["holds mostly iq2_xs"]);
    for name in ["UD-Q4_K_XL", "Q3_K_XL"] {
        let ran = tool(&format!("plan --arch sm_86 --types {name}")).fails(2, &["pass the GGUF file with --model"]);
        assert!(!ran.err.contains("did you mean"), "{}", ran.err);
    }
}

#[test]
fn a_name_is_suggested_only_for_a_typo_and_never_for_another_model() {
    for flags in
        ["--model Llama-3.1-8B", "--model gpt-oss-120b", "--model Qwen3.5-35B-A3B", "--model Phi", "--spec everything"]
    {
        let ran = tool(&format!("plan --arch sm_86 {flags}")).fails(2, &["known: "]);
        assert!(!ran.err.contains("did you mean"), "{}", ran.err);
    }
    tool("plan --arch sm_86 --model gemma4-12b").fails(2, &["did you mean `Gemma-4-12B`"]);
    tool("plan --arch sm_86 --types Q4_KM").fails(2, &["did you mean `Q4_K_M`"]);
}

#[test]
fn merged_experts_are_one_matrix_in_the_catalog_and_in_a_file() {
    let named = plan_in(scratch(), "--types q8_0 --model Gemma-4-26B-A4B").shapes;
    assert!(
        named.contains(&"q8_0 1408x2816 *30".into()) && !named.iter().any(|shape| shape.contains(" 704x")),
        "{named:?}"
    );
    let header = gguf::header(
        &[("gemma4.expert_used_count", 8)],
        &[("blk.0.ffn_gate_up_exps.weight", &[2816, 1408, 128], Q8_0)],
    );
    assert_eq!(plan_file(&header, "").shapes, ["q8_0 1408x2816 *1"]);
}

#[test]
fn a_matrix_that_the_graph_groups_or_never_reads_is_not_planned() {
    let grouped = gguf::header(
        &[("deepseek4.attention.output_group_count", 8)],
        &[("blk.0.attn_output_a.weight", &[4096, 8192], Q8_0), ("blk.0.attn_output_b.weight", &[8192, 4096], Q8_0)],
    );
    let planned = plan_file(&grouped, "");
    assert_eq!(planned.shapes, ["q8_0 4096x8192 *1"]);
    has(&planned.notes, &["multiplied in 8 groups: blk.N.attn_output_a.weight"]);

    let names =
        (0..3).cartesian_product(["q", "k", "v"]).map(|(layer, part)| format!("blk.{layer}.attn_{part}.weight"));
    let names = names.collect_vec();
    let size = |name: &str| -> &[u64] { if name.contains("_q") { &[256, 1024] } else { &[256, 128] } };
    let tensors = names.iter().map(|name| (name.as_str(), size(name), Q4_K)).collect_vec();
    let sharing = gguf::header(&[("gemma4.block_count", 3), ("gemma4.attention.shared_kv_layers", 1)], &tensors);
    assert_eq!(plan_file(&sharing, "").shapes, ["q4_K 1024x256 *3", "q4_K 128x256 *4"]);
}

#[test]
fn a_model_of_a_type_that_is_not_tuned_is_told_so_and_types_is_blamed_only_if_it_was_given() {
    const Q8_K: u32 = 15;
    let folder = scratch();
    for (name, ty) in [("other.gguf", Q8_K), ("usual.gguf", Q4_K)] {
        std::fs::write(folder.path().join(name), gguf::header(&[], &[("blk.0.attn_q.weight", &[256, 256], ty)]))
            .unwrap();
    }
    let ran = tool_in(&folder, "plan --arch sm_86 --model other.gguf").fails(1, &["q8_K weights are not tuned"]);
    assert!(!ran.err.contains("--types"), "{}", ran.err);
    tool_in(&folder, "plan --arch sm_86 --model usual.gguf --types q8_0").fails(1, &["check --types"]);
}

#[test]
fn the_first_layers_of_a_model_are_a_model_of_so_many() {
    use mmq_tune::workload::first_layers::FirstLayers;

    let folder = scratch();
    let [whole, short] = ["whole.gguf", "short.gguf"].map(|name| folder.path().join(name));
    std::fs::write(&whole, gguf::tiny_model("mine", 256, 4)).unwrap();
    for layers in 1..4 {
        let first = FirstLayers::of(&whole, layers).unwrap().unwrap();
        first.write_outline(&short).unwrap();
        first.write_weights(&short).unwrap();
        assert!(std::fs::read(&short).unwrap() == gguf::tiny_model("mine", 256, layers), "{layers}");
    }
    assert!(FirstLayers::of(&whole, 4).unwrap().is_none());
}
