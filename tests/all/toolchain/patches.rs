//! The patches, against real trees and real compilers.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use itertools::{Itertools, iproduct};
use mmq_tune::domain::{LeverName, Patch, Policy, Tuning};
use mmq_tune::levers;
use mmq_tune::upstream::Tree;

use super::support::*;
use crate::decision::shared_rows;
use crate::support::model_gpu::target;
use crate::support::patches::{assert_the_longest_are_small, everything, patches_of};

fn tuning_for(tree: &Tree, arch: &str) -> Tuning {
    everything(tree, &target(tree, arch), &["q4_K", "f16"].map(|name| name.parse().unwrap()))
}

fn patches_for(checkout: &Path, arch: &str) -> BTreeMap<Patch, String> {
    let tree = Tree::open(Some(checkout)).unwrap();
    let (target, tuning) = (target(&tree, arch), tuning_for(&tree, arch));
    patches_of(&tree, &[(target, tuning)])
}

pub fn apply_text(checkout: &Path, patch: &str, flags: &[&str]) {
    std::fs::write(checkout.join("p.patch"), patch).unwrap();
    run(Command::new("git").args(["apply", "--whitespace=nowarn", "p.patch"]).args(flags).current_dir(checkout)).ok();
}

pub fn patched(version: &str, arch: &str) -> tempfile::TempDir {
    let folder = checkout(version);
    patches_for(folder.path(), arch).values().for_each(|patch| apply_text(folder.path(), patch, &[]));
    folder
}

#[test]
fn every_subset_applies_on_every_age_of_tree_and_leaves_other_gpus_their_tables() {
    for (version, arch) in iproduct!(
        [OLD_TREE, NEW_TREE, NEWER_TREE, NEWEST_TREE],
        ["sm_61", "sm_90", "sm_120", "gfx906", "gfx942", "gfx1010", "gfx1100"]
    ) {
        let folder = checkout(version);
        let patches = patches_for(folder.path(), arch);
        let fuses = [NEWER_TREE, NEWEST_TREE].contains(&version) && ["sm_90", "sm_120"].contains(&arch);
        let has_few = version == NEWEST_TREE && fuses;
        let further = [version != OLD_TREE, version != OLD_TREE, fuses, has_few].map(usize::from);
        assert_eq!(patches.len(), 3 + further.iter().sum::<usize>(), "{version} {arch}");
        // Patches get in each other's way two at a time.
        for first in patches.values() {
            apply_text(folder.path(), first, &[]);
            let others = patches.values().filter(|other| *other != first);
            others.for_each(|second| apply_text(folder.path(), second, &["--check"]));
            apply_text(folder.path(), first, &["-R"]);
        }
        patches.values().for_each(|patch| apply_text(folder.path(), patch, &[]));
        patches.values().rev().for_each(|patch| apply_text(folder.path(), patch, &["-R"]));
        let stock = Tree::open(Some(folder.path())).unwrap();
        assert_eq!(stock.sources(), Tree::open(Some(&tree(version))).unwrap().sources());

        apply_text(folder.path(), &patches[&Patch::Table], &[]);
        let (tuned, ty) = (Tree::open(Some(folder.path())).unwrap(), "q4_K".parse().unwrap());
        for other in ["sm_60", "sm_89", "sm_100", "gfx900", "gfx90a", "gfx1030", "gfx1151", arch] {
            assert_eq!(
                target(&stock, other).stock(ty, false) != target(&tuned, other).stock(ty, false),
                other == arch,
                "{version} {arch} {other}"
            );
        }
        let expected = shared_rows(&tuning_for(&stock, arch)[&ty]).unwrap().clone();
        assert_eq!(*target(&tuned, arch).stock(ty, false), expected);
        tool_in(&folder, "check --llama-cpp .").ok();
    }
}

#[test]
fn the_longest_patches_are_small_on_older_and_newer_trees_too() {
    for version in [OLD_TREE, NEWEST_TREE] {
        assert_the_longest_are_small(&Tree::open(Some(&tree(version))).unwrap());
    }
}

#[test]
fn patches_for_a_crlf_checkout_apply_and_keep_its_line_ends() {
    let folder = checkout(NEW_TREE);
    let files = ["mmq.cu", "mmq.cuh", "mmvq.cu", "ggml-cuda.cu", "mmq-config-rdna3.cuh"]
        .map(|name| folder.path().join(CUDA_DIR).join(name));
    files.iter().for_each(|path| std::fs::write(path, read(path).replace('\n', "\r\n")).unwrap());
    patches_for(folder.path(), "gfx1100").values().for_each(|patch| apply_text(folder.path(), patch, &[]));
    assert!(files.iter().map(read).all(|text| text.matches('\n').count() == text.matches("\r\n").count()));
}

/// The files that the patches change or add, but for the slow `mmvq.cu`.
const PATCHED_UNITS: [&str; 5] = ["mmq.cu", "mmq-moe.cu", "ggml-cuda.cu", "mmvf.cu", "mmf.cu"];

/// The J of the MMQ kernels in the object that was compiled last.
pub fn kernels_in(checkout: &Path) -> Vec<u32> {
    let symbols = run(Command::new("nm").arg(checkout.join("test.o"))).ok().out;
    let kernel = regex::Regex::new(r"9mul_mat_qIL9ggml_type[0-9]+ELi([0-9]+)E").unwrap();
    kernel.captures_iter(&symbols).map(|found| found[1].parse().unwrap()).sorted().dedup().collect()
}

#[test]
fn the_patched_newest_tree_compiles_for_cuda_and_gives_other_gpus_no_new_kernels() {
    let folder = patched(NEWEST_TREE, "sm_90");
    // Without q6_K, a function of mmq-few.cu would be unused, which is a warning.
    keep_small_batch_kernels(folder.path(), &["q4_K", "q6_K"]);
    compile_in_tree(folder.path(), &["sm_90"], &["mmq.cu", "ggml-cuda.cu", "mmq-few.cu"]);
    for unit in ["mmq-moe.cu", "mmq-fused.cu"] {
        compile_in_tree(folder.path(), &["sm_80", "sm_90"], &[unit]);
        assert_eq!(kernels_in(folder.path()), [16, 32], "{unit}");
        compile_in_tree(folder.path(), &["sm_89"], &[unit]);
        assert!(kernels_in(folder.path()).is_empty(), "{unit}");
    }
}

/// That is what the audit of a type that never fuses is built from.
#[test]
fn rules_without_any_row_compile() {
    let folder = checkout(NEWEST_TREE);
    let tree = Tree::open(Some(folder.path())).unwrap();
    let mut tuning = tuning_for(&tree, "sm_90");
    tuning.values_mut().for_each(|own| own.rows.clear());
    patches_of(&tree, &[(target(&tree, "sm_90"), tuning)])
        .values()
        .for_each(|text| apply_text(folder.path(), text, &[]));
    compile_in_tree(folder.path(), &["sm_90"], &["mmq-fused.cu"]);
    assert!(kernels_in(folder.path()).is_empty());
}

#[test]
fn the_patched_tree_compiles_for_several_cuda_archs_in_one_build() {
    compile_in_tree(patched(NEW_TREE, "sm_90").path(), &["sm_80", "sm_90"], &PATCHED_UNITS[..2]);
}

#[test]
fn the_patched_trees_of_other_ages_compile_for_cuda() {
    compile_in_tree(patched(NEWER_TREE, "sm_90").path(), &["sm_90"], &["mmq.cu", "mmq-fused.cu"]);
    compile_in_tree(patched(OLD_TREE, "sm_90").path(), &["sm_90"], &PATCHED_UNITS[..3]);
}

#[test]
fn the_patched_trees_compile_for_hip() {
    let folder = patched(NEW_TREE, "gfx942");
    compile_in_tree(folder.path(), &["gfx942", "gfx1100"], &PATCHED_UNITS[..2]);
    compile_in_tree(folder.path(), &["gfx942"], &PATCHED_UNITS[2..]);
    compile_in_tree(folder.path(), &["gfx942"], &["template-instances/mmq-instance-q4_k.cu"]);
    compile_in_tree(patched(OLD_TREE, "gfx1100").path(), &["gfx1100"], &PATCHED_UNITS[..3]);
    compile_in_tree(patched(NEW_TREE, "sm_90").path(), &["gfx1030"], &PATCHED_UNITS[..2]);
}

#[test]
fn a_table_that_falls_back_compiles_inside_the_tree() {
    let folder = patched(NEW_TREE, "sm_90");
    has(
        &read(folder.path().join(CUDA_DIR).join("mmq-config-hopper.cuh")),
        &["J == 128 && !fallback) { return ggml_cuda_mmq_get_config_ampere(GGML_TYPE_COUNT"],
    );
    assert_eq!(
        read(folder.path().join(CUDA_DIR).join("mmq.cuh"))
            .matches("CUDA_SET_SHARED_MEMORY_LIMIT((mul_mat_q<type, J, fallback")
            .count(),
        1
    );
    compile_in_tree(folder.path(), &["sm_90"], &["template-instances/mmq-instance-q4_k.cu"]);
}

#[test]
fn a_patch_that_no_longer_fits_is_left_out_by_name_and_the_others_are_written() {
    let folder = checkout(NEW_TREE);
    let before = Tree::open(Some(folder.path())).unwrap().sources();
    edit(folder.path().join(CUDA_DIR).join("mmq.cu"), "ne1, ne1};", "ne1, ne11};");
    let (after, file) = (Tree::open(Some(folder.path())).unwrap().sources(), "src/ggml-cuda/mmq.cu");
    std::fs::create_dir(folder.path().join("run")).unwrap();
    std::fs::write(
        folder.path().join("run/run.jsonl"),
        read(REPLAYED.join("run.jsonl")).replacen(&before.kernel_files[file], &after.kernel_files[file], 1),
    )
    .unwrap();
    has(
        &tool_in(&folder, "emit run --llama-cpp .").ok().out,
        &["Left out the lever dense-width", "`ne1, ne1};`", "moe.patch"],
    );
    assert!(!folder.path().join("run/dense.patch").exists());
    git_apply(&folder, "run/moe.patch");
}

#[test]
fn a_lever_that_a_tree_cannot_take_is_known_before_the_search() {
    for (version, arch, unfit) in [
        (NEW_TREE, "sm_90", vec![]),
        (NEW_TREE, "gfx906", vec![]),
        (NEWER_TREE, "sm_90", vec![]),
        (NEWER_TREE, "gfx1100", vec![]),
        (NEWEST_TREE, "sm_90", vec![]),
        (NEWEST_TREE, "gfx1100", vec![]),
        (OLD_TREE, "sm_90", vec![LeverName::DenseWidth]),
    ] {
        let tree = Tree::open(Some(&tree(version))).unwrap();
        let left_out = levers::usable(&tree, &target(&tree, arch), &Policy::default()).1;
        assert_eq!(left_out.iter().map(|one| one.lever).collect_vec(), unfit, "{version} {arch}: {left_out:?}");
    }
}

#[test]
fn a_rename_upstream_leaves_its_lever_out_by_name_and_never_reads_as_a_missing_feature() {
    let folder = checkout(NEWEST_TREE);
    let header = folder.path().join(CUDA_DIR).join("mmq.cuh");
    std::fs::write(&header, read(&header).replace("has_fusion", "with_gate")).unwrap();
    let tree = Tree::open(Some(folder.path())).unwrap();
    let (policy, left_out) = levers::usable(&tree, &target(&tree, "sm_90"), &Policy::default());
    assert!(!policy.levers.contains(&LeverName::Fused) && policy.levers.contains(&LeverName::MoeRows));
    has(&left_out.iter().join("\n"), &["fused is left out", "has_fusion"]);
}
