//! Reading trees of every age.

use mmq_tune::domain::{Row, Width};
use mmq_tune::upstream::dialect::Padding;
use mmq_tune::upstream::table::RowEdit;
use mmq_tune::upstream::{Tree, arch};

use super::support::*;
use crate::support::model_gpu::target;

/// Columns may be padded in another way.
fn words(text: &str) -> Vec<String> {
    text.lines().map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn stock_tables_of_every_age_pass_and_a_row_that_is_set_to_itself_is_written_as_upstream_has_it() {
    has(&tool("check").ok().out, &["10 tables, 2277 rows, 0 faults"]);
    for version in [OLD_TREE, "0.1.159", NEW_TREE, NEWER_TREE, NEWEST_TREE] {
        has(&run(command("check --llama-cpp").arg(tree(version))).ok().out, &[" 0 faults"]);
        let sources = Tree::open(Some(&tree(version))).unwrap();
        for arch in ["sm_61", "sm_90", "gfx942", "gfx1030", "gfx1100", "gfx1201"] {
            let target = target(&sources, arch);
            let mut edits = Vec::new();
            for ((&ty, rows), fallback) in itertools::iproduct!(&target.types, [false, true]) {
                let stock = target.stock(ty, fallback).iter().map(|(&j, &setting)| Row { fallback, j, setting });
                edits.extend(stock.map(|row| RowEdit::set(ty, row, &rows.layout)));
            }
            let file = tree(version).join(CUDA_DIR).join(format!("mmq-config-{}.cuh", target.tables[0].name));
            assert!(edits.len() > 100);
            for (written, upstreams) in words(&target.tables[0].render(&edits)).into_iter().zip(words(&read(file))) {
                assert_eq!(written, upstreams, "{version} {arch}");
            }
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

#[test]
fn dense_matrices_with_short_rows_keep_a_veto_where_another_kernel_takes_small_batches() {
    let guards = |version: &str, arch: &str| -> Vec<String> {
        let line = format!("plan --json --arch {arch} --types q4_K --model Llama-3-8B --llama-cpp");
        let plan = run(command(&line).arg(tree(version))).json();
        let dense = plan["guard_points"].as_array().unwrap().iter().filter(|point| point["op"] == "MUL_MAT");
        dense.map(|point| format!("{} {} {}", point["m"], point["k"], point["J"])).collect()
    };
    assert_eq!(guards(NEWEST_TREE, "sm_90"), ["1024 1024 16", "1024 1024 24", "14336 1024 16", "14336 1024 24"]);
    assert!(guards(NEWEST_TREE, "gfx1100").is_empty() && guards(NEW_TREE, "sm_90").is_empty());
}

/// The journal is a real one: Q4_K on an H100.
#[test]
fn a_run_on_the_newest_tree_names_its_fused_launches_and_short_rows_veto_a_row() {
    let folder = checkout(NEWEST_TREE);
    let journal = std::fs::File::open(repository("tests/fixtures/h100-ggml-1.0.jsonl.zst")).unwrap();
    std::fs::create_dir(folder.path().join("run")).unwrap();
    std::fs::write(folder.path().join("run/run.jsonl"), zstd::decode_all(journal).unwrap()).unwrap();
    has(&tool_in(&folder, "emit run --llama-cpp .").ok().out, &["table.patch, moe.patch"]);
    has(
        &read(folder.path().join("run/report.md")),
        &["The speed of fused launches of q4_K", "but 0.95x | `MUL_MAT(type_a=q4_K,m=512,n=16,k=1024)`"],
    );
    assert!(csv_rows(folder.path().join("run/results.csv")).iter().any(|row| row["base_kernel"] == "mmq-few"));
    tool_in(&folder, "apply run --llama-cpp .").ok();
    tool_in(&folder, "check --llama-cpp .").ok();
}

#[test]
fn real_runs_have_small_patches_and_report_their_unseen_shapes_and_what_those_narrowed() {
    for (patch, text) in mmq_tune::emit::read_patches(&MEASURED).unwrap() {
        crate::support::patches::assert_is_small(&patch.file_name(), &text);
    }
    let report = read(MEASURED_DENSE.join("report.md"));
    has(&report, &["**Checks.**", "19 points that they change were drawn", "4 of 60 points of earlier draws lost"]);
    // The run drew q4_K's last points under rows that the fit does not take, so they vouch for nothing.
    has(&report, &["None were drawn for these rules of q4_K", "An audit of all patches together, for q4_K"]);
    assert!(!report.contains("The best rules for these types together lack"));
}

#[test]
fn a_run_that_lacks_samples_for_its_best_rules_says_what_is_left_to_measure() {
    let folder = scratch();
    let is_kept = |line: &&str| !(line.contains("\"stage\":\"confirm\"") && line.contains("\"mmvq-w"));
    let journal: String = read(MEASURED_DENSE.join("run.jsonl")).split_inclusive('\n').filter(is_kept).collect();
    std::fs::write(folder.path().join("shard.jsonl"), journal).unwrap();
    let line = format!("merge shard.jsonl --out merged --llama-cpp {}", tree(NEWEST_TREE).display());
    let left = ["The best rules for these types together lack about", "timings, of q4_K, q6_K"];
    has(&tool_in(&folder, &line).ok().out, &left);
    has(&read(folder.path().join("merged/report.md")), &left);
    assert!(!folder.path().join("merged/mmvq.patch").exists());
}
