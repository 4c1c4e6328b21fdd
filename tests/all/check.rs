//! `check`, on edited copies of the bundled sources.

use crate::support::*;

/// What `check` says when the first row of a table is replaced.
fn with_first_row(table: &str, row: &str) -> Ran {
    let folder = bundled_checkout();
    let path = folder.path().join(CUDA_DIR).join(format!("mmq-config-{table}.cuh"));
    edit(&path, read(&path).lines().nth(1).unwrap(), row);
    tool_in(&folder, "check --llama-cpp .")
}

#[test]
fn each_rule_is_reported_with_its_file_and_line() {
    for (table, fields, reason) in [
        ("ampere", "128, 1, 128, 8, @, true, true", "I must be 16 per warp"),
        ("ampere", "512, 1, 256, 56, @, false, false", "I must divide 128"),
        ("ampere", "256, 1, 128, 136, @, true, true", "at most 128"),
        ("ampere", "32, 1, 32, 8, @, false, true", "two warps"),
        ("ampere", "128, 1, 64, 8, @, true, true", "sets both limits from one"),
        ("ampere", "256, 1, 128, 16, @, true, true", "duplicate key"),
        ("ampere", "256, 9, 128, 8, @, true, true", "occupancy must be at most 8"),
        ("rdna3", "128, 2, 64, 24, @, false, true", "J must be a multiple of 16"),
        ("cdna", "256, 1, 128, 16, @, true, true", "64 for 256 threads"),
        ("rdna2", "512, 2, 128, 24, @, false, true", "multiple of the 16 warps"),
        ("rdna2", "512, 2, 32, 48, @, false, true", "64 rows loaded at once"),
        ("gcn", "256, 2, 32, 8, @, false, true", "warp size, 64"),
        ("pascal-dp4a", "96, 2, 96, 24, @, true, true", "even number of warps"),
        (
            "rdna4",
            "128, 2, 64, 16, GGML_CUDA_MMQ_SRAM_LAYOUT_Q6_K, MMQ_ITER_K, false, true",
            "sram_layout follows the type",
        ),
        ("rdna4", "128, 2, 64, 16, GGML_CUDA_MMQ_SRAM_LAYOUT_Q8_0, 512, false, true", "K_vram follows the type"),
        ("rdna4", "128, 2, 64, 16, @, maybe, true", "not true or false"),
        ("rdna4", "128, 2, 64, @, false, true", "9 fields"),
    ] {
        let row =
            format!("    CASE(GGML_TYPE_Q1_0, {});", fields.replace('@', "GGML_CUDA_MMQ_SRAM_LAYOUT_Q8_0, MMQ_ITER_K"));
        let line = if reason == "duplicate key" {
            3
        } else if reason.contains("limits") {
            7
        } else {
            2
        };
        with_first_row(table, &row).fails(1, &[&format!("{CUDA_DIR}/mmq-config-{table}.cuh:{line}: "), reason]);
    }
    with_first_row("gcn", "#ifdef __HIP__").fails(1, &["mmq-config-gcn.cuh:2: expected a CASE row", "#ifdef __HIP__"]);
}

#[test]
fn a_type_left_without_a_usable_row_is_found() {
    let folder = bundled_checkout();
    let path = folder.path().join(CUDA_DIR).join("mmq-config-ampere.cuh");
    let keep =
        |line: &&str| !line.contains("GGML_TYPE_Q5_1") && (!line.contains("TYPE_Q8_0") || line.contains("128, 128,"));
    std::fs::write(&path, read(&path).lines().filter(keep).collect::<Vec<_>>().join("\n")).unwrap();
    tool_in(&folder, "check --llama-cpp .")
        .fails(1, &["q5_1 has no usable row", "q8_0 has no usable row without fallback: one must fit 48 KiB"]);
    // MMVQ still runs it.
    for flags in ["--types Q5_1", "--shape type_a=q5_1,m=128,k=256"] {
        let plan = tool_in(&folder, &format!("plan --json --arch sm_86 --llama-cpp . {flags}")).json();
        let points = plan["points"].as_array().unwrap();
        assert!(!points.is_empty() && points.iter().all(|point| point["n"].as_u64().unwrap() <= 8), "{flags}");
    }
}

#[test]
fn a_hand_edited_table_reads_as_the_compiler_reads_it() {
    let folder = bundled_checkout();
    let path = folder.path().join(CUDA_DIR).join("mmq-config-rdna3.cuh");
    let row = read(&path).lines().find(|line| line.contains("Q4_K") && line.contains(" 48,")).unwrap().to_owned();
    edit(&path, &row, &format!("//{row}\n/* nor this:\n{row} */"));
    let text = read(&path)
        .replace(", 64,", ",64 , /* é */")
        .replace("CASE(GGML_TYPE_Q6_K,", "CASE (\n\tGGML_TYPE_Q6_K,")
        .replace(");\n", "); // ok\n");
    std::fs::write(&path, format!("\u{feff}// CASE(x)\n\n{text}").replace('\n', "\r\n")).unwrap();
    has(&tool_in(&folder, "check --llama-cpp .").ok().out, &["2276 rows, 0 faults"]);
    assert_eq!(
        tool_in(&folder, "plan --json --arch gfx1100 --llama-cpp . --shape type_a=q4_K,m=256,n=48,k=256").json()["points"]
            [0]["J"],
        64
    );
}

#[test]
fn a_new_table_and_type_need_no_change_and_unknown_code_is_refused_by_name() {
    let folder = bundled_checkout();
    let (ggml, cuda) = (folder.path().join("ggml"), folder.path().join(CUDA_DIR));
    edit(ggml.join("include/ggml.h"), "GGML_TYPE_COUNT ", "GGML_TYPE_Q7_X = 77,\nGGML_TYPE_COUNT ");
    edit(
        ggml.join("src/ggml.c"),
        "    [GGML_TYPE_I8] = {",
        "[GGML_TYPE_Q7_X] = { .type_name = \"q7_X\", .blck_size = 2*QK8_0, },\n[GGML_TYPE_I8] = {",
    );
    let row = "CASE(GGML_TYPE_Q7_X, 128, 1, 64, 40, GGML_CUDA_MMQ_SRAM_LAYOUT_Q8_0, 256, false, false);";
    let table = format!(
        "auto ggml_cuda_mmq_get_config_lovelace(int a) {{ {row} return ggml_cuda_mmq_get_config_ampere(type, J, fallback); }}"
    );
    std::fs::write(cuda.join("mmq-config-lovelace.cuh"), table).unwrap();
    let choice = "    if (blackwell_mma_available(cc)) {";
    edit(
        cuda.join("mmq.cuh"),
        choice,
        &format!(
            "if (cc == GGML_CUDA_CC_ADA_LOVELACE) return ggml_cuda_mmq_get_config_lovelace(type, J, fallback);\n{choice}"
        ),
    );
    let plan = tool_in(&folder, "plan --json --arch sm_89 --llama-cpp . --shape type_a=Q7_X,m=256,n=100,k=64").json();
    assert_eq!(
        (&plan["table"], &plan["points"][0]["type"], &plan["points"][0]["J"]),
        (&"lovelace".into(), &"q7_X".into(), &40.into())
    );

    edit(cuda.join("mmq.cuh"), choice, "if (some_new_test(cc)) {");
    tool_in(&folder, "plan --arch sm_90 --llama-cpp .").fails(1, &["some_new_test"]);
    edit(cuda.join("mmq.cuh"), "if (some_new_test(cc)) {", choice);
    edit(cuda.join("mmq.cu"), "ne02 - 1) / ne02;", "ne02 - 1) / ne02 + 5;");
    tool_in(&folder, "plan --arch gfx1100 --llama-cpp .").fails(1, &["MoE's width rule"]);
}

/// The J of the stock row that 40 tokens of q4_K launch.
fn launched_j(checkout: &tempfile::TempDir, arch: &str) -> serde_json::Value {
    let line = format!("plan --json --no-grid --arch {arch} --llama-cpp . --shape type_a=q4_K,m=256,n=40,k=256");
    tool_in(checkout, &line).json()["points"][0]["J"].clone()
}

#[test]
fn a_table_that_cannot_be_read_stops_only_the_gpus_that_use_it() {
    let folder = bundled_checkout();
    let cuda = folder.path().join(CUDA_DIR);
    let table = "auto ggml_cuda_mmq_get_config_mine(ggml_type type, int J, bool fallback) {\n\
                 if (J > 48) { return ggml_cuda_mmq_get_config_rdna3(type, J, fallback); }\n\
                 return ggml_cuda_mmq_get_config_gcn(type, J, fallback);\n}\n";
    std::fs::write(cuda.join("mmq-config-mine.cuh"), table).unwrap();
    edit(cuda.join("mmq.cuh"), "return ggml_cuda_mmq_get_config_rdna2(", "return ggml_cuda_mmq_get_config_mine(");
    let cdna = std::fs::read(cuda.join("mmq-config-cdna.cuh")).unwrap();
    std::fs::write(cuda.join("mmq-config-cdna.cuh"), [b"// Andr\xe9\n", cdna.as_slice()].concat()).unwrap();

    assert_eq!((launched_j(&folder, "sm_86"), launched_j(&folder, "gfx1100")), (40.into(), 48.into()));
    tool_in(&folder, "plan --arch gfx1030 --llama-cpp .").fails(1, &["mmq-config-mine.cuh:2: expected a CASE row"]);
    tool_in(&folder, "plan --arch gfx942 --llama-cpp .").fails(1, &["mmq-config-cdna.cuh:1: this line is not UTF-8"]);
    tool_in(&folder, "check --llama-cpp .")
        .fails(1, &["mmq-config-mine.cuh:2: ", "could not check this table", "11 tables", "0 faults, 2 not checked"]);

    // An edit to RDNA 3's table would reach the GPUs of the unreadable one.
    let tree = mmq_tune::upstream::Tree::open(Some(folder.path())).unwrap();
    let shares =
        |tree| model_gpu::target(tree, "gfx1100").shared_with.iter().any(|(arch, _)| arch.to_string() == "gfx1030");
    assert!(shares(&tree) && !shares(&model_gpu::TREE));
}

#[test]
fn literals_conditions_and_further_functions_read_as_the_compiler_reads_them() {
    let folder = bundled_checkout();
    let path = folder.path().join(CUDA_DIR).join("mmq-config-ampere.cuh");
    let stock = read(&path);
    let is_row = |line: &&str| line.contains("Q4_K") && line.contains(" 40,") && line.ends_with("false);");
    let row = stock.lines().find(is_row).unwrap();
    let with = |text: &str| stock.replace(row, &text.replace('@', row));
    let function = |name: &str, body: &str| {
        format!("constexpr auto ggml_cuda_mmq_get_config_{name}(ggml_type type, int J, bool fallback) {{\n{body}\n}}\n")
    };
    let closing = stock.lines().rfind(|line| line.contains("return")).unwrap();
    let other = function("ampere_more", &format!("{row}\n{closing}"));
    let spelled = row.replace("256, 1, 128,  40", "256u, 0b1, (1 << 7), 050UL").replace("true", "!false");
    assert_ne!(spelled, row);

    for (text, j) in [
        (with(&spelled), 40),
        (with("#if 0\n@\nnot code\n#if 1\n@\n#endif\n#endif"), 48),
        (with("#if 0 // off\n#elif 2 > 1\n@\n#else\n@\n#endif").replace('\n', "\r\n"), 40),
        (with("#ifdef MY_OPTION\n@\n#endif"), 48),
        (format!("#pragma once\n#define MY_ROWS 1\n{}", with("#if defined(MY_ROWS) && \\\n MY_ROWS\n@\n#endif")), 40),
        (format!("#ifndef GGML_MINE_CUH\n#define GGML_MINE_CUH\n{stock}#endif\nint helper() {{ return 1; }}\n"), 40),
        (format!("{other}{}", with("")), 48),
        (
            format!(
                "{other}{}",
                with("").replace(closing, "return ggml_cuda_mmq_get_config_ampere_more(type, J, fallback);")
            ),
            40,
        ),
    ] {
        std::fs::write(&path, &text).unwrap();
        assert_eq!(launched_j(&folder, "sm_86"), j, "{text}");
        has(&tool_in(&folder, "check --llama-cpp .").ok().out, &[" 0 faults"]);
    }
}
