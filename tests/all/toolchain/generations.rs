//! One tree for several generations, and our own patches as part of stock, on real trees and with real compilers.

use std::path::Path;

use itertools::{Itertools, iproduct};
use mmq_tune::domain::{Patch, Policy, QuantType, Tuning, TypeTuning};
use mmq_tune::journal::Run;
use mmq_tune::levers::{self, Stock};
use mmq_tune::upstream::{Arch, Limits, Target, Tree};
use tempfile::TempDir;

use super::amd::on_test_gpu;
use super::launches::{TYPES, build, built_tree_agrees};
use super::patches::{apply_text, kernels_in};
use super::support::*;
use crate::support::patches::{everything, patchers, patches_of};

fn stock_in(checkout: impl AsRef<Path>) -> Stock {
    Stock::new(Tree::open(Some(checkout.as_ref())).unwrap())
}

/// With the limits of the test runtimes' devices.
fn target(stock: &Stock, arch: &str) -> Target {
    let parsed: Arch = arch.parse().unwrap();
    let nominal = parsed.nominal_limits();
    let of_cuda = Limits { sms: 132, shared_per_block: 227 << 10, ..nominal };
    stock.target(parsed, if arch.starts_with("gfx") { Limits { sms: 48, ..nominal } } else { of_cuda }).unwrap()
}

/// Every rule and table, for types that differ from one architecture to the next.
fn run_for(stock: &Stock, arch: &str) -> (Target, Tuning) {
    let target = target(stock, arch);
    let names = if ["sm_90", "gfx1100"].contains(&arch) { ["q4_K", "q6_K", "f16"] } else { ["q8_0", "q4_K", "bf16"] };
    let tuning = everything(&stock.bare, &target, &names.map(|name| name.parse::<QuantType>().unwrap()));
    (target, tuning)
}

fn add(checkout: &TempDir, archs: &[&str], only: &[Patch]) {
    let stock = stock_in(checkout);
    let runs = archs.iter().map(|arch| run_for(&stock, arch)).collect_vec();
    let patches = patches_of(&stock.found, &runs).into_iter().filter(|(patch, _)| only.contains(patch));
    patches.for_each(|(_, text)| apply_text(checkout.path(), &text, &[]));
}

fn left_out(stock: &Stock, arch: &str) -> Vec<String> {
    levers::usable(&stock.bare, &target(stock, arch), &Policy::default()).1.iter().map(ToString::to_string).collect()
}

fn but_the_table() -> &'static [Patch] {
    &Patch::OF_SWEEP[1..]
}

#[track_caller]
fn assert_same_files(one: &Tree, other: &Tree, what: &str) {
    assert!(one.files.keys().eq(other.files.keys()), "{what}");
    for (path, text) in &one.files {
        assert!(*text == other.files[path], "{what}: {path}\n{}", diffy::create_patch(text, &other.files[path]));
    }
}

#[test]
fn merged_patches_are_read_back_whole_and_leave_upstreams_tree_on_every_age() {
    for (version, arch) in iproduct!([OLD_TREE, NEW_TREE, NEWER_TREE, NEWEST_TREE], ["sm_90", "sm_120", "gfx1100"]) {
        let (folder, what) = (checkout(version), format!("{version} {arch}"));
        let upstream = stock_in(&folder);
        let (_, tuning) = run_for(&upstream, arch);
        add(&folder, &[arch], but_the_table());
        let stock = stock_in(&folder);
        assert_eq!(left_out(&stock, arch), left_out(&upstream, arch), "{what}");
        let expected: Tuning = tuning.iter().map(|(ty, all)| (*ty, all.only(but_the_table()))).collect();
        assert_eq!(target(&stock, arch).standing, expected, "{what}");
        assert!(target(&stock, "sm_89").standing.is_empty());
        if [NEWER_TREE, NEWEST_TREE].contains(&version) {
            assert_same_files(&upstream.found, &stock.bare, &what);
        }
        assert!(patches_of(&stock.found, &[(target(&stock, arch), expected)]).is_empty(), "{what}");
    }
}

#[test]
fn generations_that_are_merged_one_after_another_give_the_tree_that_they_give_together() {
    let (together, in_turn) = (checkout(NEWEST_TREE), checkout(NEWEST_TREE));
    add(&together, &["sm_80", "sm_90", "sm_120", "gfx1100"], but_the_table());
    for arch in ["gfx1100", "sm_90", "sm_120", "sm_80"] {
        add(&in_turn, &[arch], but_the_table());
    }
    assert_same_files(&stock_in(&together).found, &stock_in(&in_turn).found, "in turn");

    // Rules that lose to none go, and their files with them.
    let stock = stock_in(&together);
    let runs = ["sm_80", "sm_90", "sm_120", "gfx1100"].map(|arch| (target(&stock, arch), Tuning::new()));
    patches_of(&stock.found, &runs).values().for_each(|text| apply_text(together.path(), text, &[]));
    assert_same_files(&stock_in(tree(NEWEST_TREE)).found, &stock_in(&together).found, "without any");
}

#[test]
fn every_lever_works_beside_any_of_todays_patches_or_of_the_released_ones() {
    let subsets = Patch::OF_SWEEP.iter().map(|patch| vec![*patch]).chain([Patch::OF_SWEEP.to_vec()]);
    for (is_released, subset) in iproduct!([false, true], subsets) {
        let folder = checkout(NEWEST_TREE);
        if is_released {
            let released = repository("tests/fixtures/patches-d948ab2");
            subset.iter().for_each(|patch| git_apply(&folder, released.join(patch.file_name())));
        } else {
            add(&folder, &["sm_90"], &subset);
        }
        let (before, what) = (stock_in(&folder), format!("{subset:?}, released: {is_released}"));
        for arch in ["sm_90", "sm_89", "gfx1100"] {
            let works = |stock: &Stock| levers::usable(&stock.bare, &target(stock, arch), &Policy::default());
            let mut expected = works(&stock_in(tree(NEWEST_TREE)));
            // That patch has stream-k fill the occupancy for any work, which leaves its lever nothing to do.
            if is_released && subset.contains(&Patch::Table) && arch == "sm_90" {
                expected.0.levers.remove(&mmq_tune::domain::LeverName::StreamK);
            }
            assert_eq!(works(&before), expected, "{what} {arch}");
        }
        add(&folder, &["sm_89", "gfx1100"], &Patch::OF_SWEEP);
        let [before, after] = [&before, &stock_in(&folder)].map(|stock| target(stock, "sm_90"));
        assert!(after.unreadable.is_empty(), "{what}: {:?}", after.unreadable);
        assert_eq!(before.standing, after.standing, "{what}");
        assert!(before.types.keys().all(|ty| before.stock(*ty, false) == after.stock(*ty, false)), "{what}");
        let is_all_stock =
            subset == [Patch::Dequantize] || (is_released && matches!(subset[..], [Patch::Table | Patch::Few]));
        assert_eq!(before.standing.values().all(|tuned| *tuned == TypeTuning::STOCK), is_all_stock, "{what}");
    }
}

#[test]
fn code_that_a_lever_cannot_read_stops_that_lever_alone() {
    for (file, from, to, levers) in [
        ("mmq.cu", "nsplits *= 2", "nsplits *= 3", &["dense-width"][..]),
        ("mmq.cu", "return of_mean(", "return 1 + of_mean(", &["moe-width", "moe-rows"]),
        ("mmq-fused.cu", "J += 8", "J += 16", &["fused"]),
        ("mmq.cu", "op && n_experts == 0", "op && n_experts < 2", &["dispatch", "blas-type"]),
        ("convert-blas.cuh", "8*i < k", "8*i <= k", &["dequantize"]),
        ("mmvq-config-hopper.cuh", "CASE(1, false", "CASE(ONE, false", &["mmvq"]),
        ("mmq-few.cu", "min_ncols > 0", "min_ncols > 1", &["few"]),
    ] {
        let folder = checkout(NEWEST_TREE);
        add(&folder, &["sm_90"], &Patch::OF_SWEEP);
        edit(folder.path().join(CUDA_DIR).join(file), from, to);
        let said = left_out(&stock_in(&folder), "sm_89");
        let expected = levers.iter().map(|lever| format!("the lever {lever} is left out: the tree has a "));
        assert!(
            said.len() == levers.len() && expected.zip(&said).all(|(start, line)| line.starts_with(&start)),
            "{said:?}"
        );
        add(&folder, &["sm_89"], &Patch::OF_SWEEP);
    }
}

#[test]
fn a_sweep_runs_on_a_tree_with_merged_patches_and_audits_them() {
    let folder = checkout(NEW_TREE);
    add(&folder, &["sm_90", "gfx1100"], &[Patch::Moe, Patch::Dense]);
    let line = "sweep --types q4_K --levers table --no-grid --shape m=256,n=32,k=512 --llama-cpp . --out out";
    has(&run(&mut on_test_gpu(&folder, line, &[])).ok().out, &["Wrote out"]);
    has(&read(folder.path().join("out/report.md")), &["They are part of stock"]);
    assert!(!folder.path().join("out/moe.patch").exists() && !folder.path().join("out/dense.patch").exists());
}

const NVIDIA: [&str; 3] = ["sm_80", "sm_90", "sm_120"];
const AMD: [&str; 2] = ["gfx1100", "gfx1201"];

/// Patched for five generations, with a Rust table that has them and stock's for `other`.
fn shared_tree(other: &str) -> TempDir {
    let folder = checkout(NEWEST_TREE);
    let stock = stock_in(&folder);
    let mut runs = NVIDIA.iter().chain(&AMD).map(|arch| run_for(&stock, arch)).collect_vec();
    patches_of(&stock.found, &runs).values().for_each(|text| apply_text(folder.path(), text, &[]));
    runs.push((target(&stock, other), Tuning::new()));
    let header = Run::open(&REPLAYED).unwrap().header;
    let tables = patchers(&stock.bare, &runs).into_iter().map(|patcher| (patcher, &header)).collect_vec();
    std::fs::write(folder.path().join("mmq_config.rs"), mmq_tune::emit::rust_table::render(&tables)).unwrap();
    folder
}

#[test]
fn in_one_cuda_build_each_device_launches_what_its_own_run_says_and_another_what_stock_does() {
    let folder = shared_tree("sm_100");
    let archs = [&NVIDIA[..], &["sm_100"]].concat();
    build(folder.path(), &archs, &TYPES);
    archs.iter().for_each(|arch| built_tree_agrees(folder.path(), arch, &["mmvq fused", "mmq32 "]));
}

#[test]
fn in_one_hip_build_each_device_launches_what_its_own_run_says_and_another_what_stock_does() {
    let folder = shared_tree("gfx1151");
    let archs = [&AMD[..], &["gfx1151"]].concat();
    build(folder.path(), &archs, &TYPES);
    archs.iter().for_each(|arch| built_tree_agrees(folder.path(), arch, &["mmvq", "mmq32 "]));
}

#[test]
fn a_tree_for_five_generations_compiles_for_each_vendors_at_once_without_a_warning() {
    let folder = shared_tree("sm_100");
    keep_small_batch_kernels(folder.path(), &[]);
    compile_in_tree(folder.path(), &NVIDIA, &["mmq.cu", "mmvq.cu", "mmq-fused.cu", "mmq-moe.cu"]);
    assert_eq!(kernels_in(folder.path()), [16, 32]);
    for unit in ["mmq.cu", "mmvq.cu", "mmq-fused.cu", "mmq-moe.cu"] {
        let mut compiler = gpu_compiler(folder.path(), &AMD);
        // Some of these invented bounds contradict each other.
        compiler.args(["-Wall", "-Werror", "-Wno-unused-function", "-Wno-tautological-overlap-compare"]);
        run(compiler.args(["-fsyntax-only", &format!("{CUDA_DIR}/{unit}")])).ok();
    }
}
