//! `check`, and reading trees of every age.

use mmq_tune::upstream::dialect::Padding;
use mmq_tune::upstream::tuning::Width;
use mmq_tune::upstream::{Tree, arch};

use crate::support::model_gpu::target;
use crate::support::*;

#[test]
fn stock_tables_of_every_age_pass_and_are_written_back_byte_for_byte() {
    has(&tool("check").ok().out, &["10 tables, 2277 rows, 0 faults"]);
    for version in [OLD_TREE, "0.1.159", NEW_TREE] {
        has(&run(command("check --llama-cpp").arg(tree(version))).ok().out, &[" 0 faults"]);
        for table in Tree::open(Some(&tree(version))).unwrap().tables().unwrap().into_iter().map(Result::unwrap) {
            assert_eq!(
                table.render(&[]),
                read(tree(version).join(CUDA_DIR).join(format!("mmq-config-{}.cuh", table.name)))
            );
        }
    }
}

#[test]
fn each_arch_gets_the_table_and_moe_width_that_its_tree_gives_it() {
    let (old, new) = (Tree::open(Some(&tree(OLD_TREE))).unwrap(), Tree::open(None).unwrap());
    let newest = Tree::open(Some(&tree(NEWEST_TREE))).unwrap();
    let mean = Width::Mean { percent: 100 };
    for (name, old_table, new_table, new_width) in [
        ("sm_60", "pascal", "pascal-older", Width::Tokens),
        ("sm_61", "pascal", "pascal-dp4a", Width::Tokens),
        ("sm_70", "ampere", "ampere", Width::Tokens),
        ("sm_100", "ampere", "ampere", Width::Tokens),
        ("sm_121", "blackwell", "blackwell", Width::Tokens),
        ("gfx803", "rdna2", "gcn", Width::Tokens),
        ("gfx90a:sramecc+:xnack-", "cdna", "cdna", Width::Tokens),
        ("gfx1010", "rdna2", "rdna2", Width::Tokens),
        ("GFX1100", "rdna3", "rdna3", mean),
        ("gfx1151", "rdna3-5", "rdna3-5", mean),
        ("gfx1201", "rdna4", "rdna4", mean),
    ] {
        let (old, new, newest) = (target(&old, name), target(&new, name), target(&newest, name));
        assert_eq!(
            (&*newest.tables[0].name, newest.moe_width, newest.dialect.padding),
            (new_table, mean, Padding::Tile),
            "{name}"
        );
        let fuses = ["sm_100", "sm_121"].contains(&name);
        assert_eq!((new.fused.len(), newest.fused.len()), (0, if fuses { 6 } else { 0 }), "{name}");
        assert_eq!(
            (&*old.tables[0].name, old.moe_width, old.dialect.padding),
            (old_table, Width::Tokens, Padding::DenseTokens),
            "{name}"
        );
        assert_eq!(
            (&*new.tables[0].name, new.moe_width, new.dialect.padding),
            (new_table, new_width, Padding::Tokens),
            "{name}"
        );
    }
    assert!(arch::ALL.iter().all(|arch| target(&new, &arch.to_string()).types.len() == 22));
    let owned = ["sm_61", "sm_90", "sm_120", "gfx906", "gfx942", "gfx1010", "gfx1030", "gfx1100"]
        .map(|name| target(&new, name).owns_table());
    assert_eq!(owned, [true, false, true, false, false, false, true, true]);
}

#[test]
fn a_tree_from_before_the_tables_and_a_folder_that_is_no_tree_are_refused() {
    run(command("check --llama-cpp").arg(tree("0.1.153"))).fails(1, &["before llama.cpp had MMQ tables", "ggml 0.19"]);
    tool("sweep --llama-cpp .").fails(1, &["has no ggml/src/ggml-cuda"]);
    tool("plan --llama-cpp nowhere").fails(1, &["nowhere is not a folder"]);
}

/// What `check` says when the first row of a table is replaced.
fn with_first_row(table: &str, row: &str) -> Ran {
    let folder = checkout(NEW_TREE);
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
    with_first_row("gcn", "#if 0").fails(1, &["mmq-config-gcn.cuh:2: expected a CASE row", "#if 0"]);
}

#[test]
fn a_type_left_without_a_usable_row_is_found() {
    let folder = checkout(NEW_TREE);
    let path = folder.path().join(CUDA_DIR).join("mmq-config-ampere.cuh");
    let keep =
        |line: &&str| !line.contains("GGML_TYPE_Q5_1") && (!line.contains("TYPE_Q8_0") || line.contains("128, 128,"));
    std::fs::write(&path, read(&path).lines().filter(keep).collect::<Vec<_>>().join("\n")).unwrap();
    tool_in(&folder, "check --llama-cpp .")
        .fails(1, &["q5_1 has no usable row", "q8_0 has no usable row without fallback: one must fit 48 KiB"]);
}

#[test]
fn a_hand_edited_table_reads_as_the_compiler_reads_it() {
    let folder = checkout(NEW_TREE);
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
    let folder = checkout(NEW_TREE);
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
