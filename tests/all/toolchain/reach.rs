//! What the widest rules reach in a tree's whole back end, held against stock on a test runtime.

use std::sync::LazyLock;

use itertools::{Itertools, iproduct};
use mmq_tune::domain::{LeverName, Patch, Policy, QuantType};
use mmq_tune::levers;
use mmq_tune::upstream::Tree;
use tempfile::TempDir;

use super::launches::{build, in_plain_words, reading};
use super::support::*;
use crate::support::model_gpu::target;
use crate::support::patches::{patches_of, widest};

const TYPES: [&str; 3] = ["q6_K", "iq4_nl", "nvfp4"];

/// As `launches.cpp` numbers them.
#[derive(Clone, Copy, Debug)]
enum Operation {
    Alone = 0,
    Gated = 2,
    Scaled,
    GatedAndScaled,
    Batched,
    StridedKeys,
}

/// A type, m and k, n, all and used experts, and the operation.
type Case = (&'static str, (u32, u32), u32, (u32, u32), Operation);

const DENSE: (u32, u32) = (0, 0);

struct BackEnd(TempDir);

impl BackEnd {
    /// With the widest rules for sm_90 in `patches`, compiled for `archs`.
    fn new(patches: &[Patch], archs: &[&str]) -> BackEnd {
        let folder = checkout(NEWEST_TREE);
        let tree = Tree::open(Some(folder.path())).unwrap();
        let target = target(&tree, "sm_90");
        let types: Vec<QuantType> = TYPES.iter().chain(&["bf16"]).map(|ty| ty.parse().unwrap()).collect();
        let tuning = widest(&tree, &target, &types).into_iter().map(|(ty, all)| (ty, all.only(patches))).collect();
        for (_, text) in patches_of(&tree, &[(target, tuning)]) {
            std::fs::write(folder.path().join("one.patch"), text).unwrap();
            run(std::process::Command::new("git").args(["apply", "one.patch"]).current_dir(&folder)).ok();
        }
        build(folder.path(), archs, &TYPES);
        BackEnd(folder)
    }

    /// For each case, what it launches and allocates on a GPU of this major version.
    fn on(&self, major: &str, cases: &[Case]) -> Vec<String> {
        let tree = Tree::open(Some(self.0.path())).unwrap();
        let line = |(ty, (m, k), n, (all, used), operation): &Case| {
            let id = tree.type_info(ty.parse().unwrap()).unwrap().id;
            format!("{id} {m} {k} {n} {all} {used} {}\n", *operation as u32)
        };
        let mut command = reading(self.0.path(), "launches", "sm_90", cases.iter().map(line).collect());
        command.arg("apart").env("TEST_PRINT_DETAILS", "1").env("TEST_CUDA_MAJOR", major);
        // The first line also has the memory of the tensors.
        in_plain_words(&run(&mut command).ok().out).replacen("bytes", "tensors", 1).lines().map(String::from).collect()
    }

    fn launches(&self, major: &str, cases: &[Case]) -> Vec<String> {
        let without_memory = |line: &String| line.split(';').filter(|entry| !entry.starts_with("bytes")).join(";");
        self.on(major, cases).iter().map(without_memory).collect()
    }
}

/// The shared table cannot see what it serves, and is measured on every kind instead.
fn all_but_the_table() -> Vec<Patch> {
    Patch::OF_SWEEP.iter().copied().filter(|patch| *patch != Patch::Table).collect()
}

static STOCK: LazyLock<BackEnd> = LazyLock::new(|| BackEnd::new(&[], &["sm_90"]));
static PATCHED: LazyLock<BackEnd> = LazyLock::new(|| BackEnd::new(&all_but_the_table(), &["sm_90"]));

fn cases(types: &[&'static str], experts: &[(u32, u32)], operations: &[Operation]) -> Vec<Case> {
    let (sizes, tokens) = ([(2048, 256), (4096, 4096)], [1, 2, 5, 8, 12, 24, 32, 100, 512, 2048]);
    iproduct!(types.iter().copied(), sizes, tokens, experts.iter().copied(), operations.iter().copied()).collect()
}

fn usual_cases() -> Vec<Case> {
    cases(&TYPES, &[DENSE, (32, 4)], &[Operation::Alone, Operation::Gated])
}

#[track_caller]
fn assert_same(cases: &[Case], stock: Vec<String>, patched: Vec<String>) {
    let both = cases.iter().zip_eq(stock.iter().zip_eq(&patched));
    let wrong = both.filter(|(_, (stock, patched))| stock != patched).map(|one| format!("{one:?}")).join("\n");
    assert!(wrong.is_empty(), "these differ from stock:\n{wrong}");
}

#[test]
fn attention_and_scaled_weights_launch_what_stock_does_where_usual_weights_do_not() {
    let mut unusual = cases(&TYPES, &[DENSE], &[Operation::Batched, Operation::StridedKeys]);
    // For 2 to 8 tokens, upstream leaves the scale to a launch of its own, after a usual matmul.
    let scaled = cases(&["nvfp4"], &[DENSE], &[Operation::Scaled, Operation::GatedAndScaled]);
    unusual.extend(scaled.into_iter().filter(|(_, _, n, ..)| !(2..=8).contains(n)));
    assert_same(&unusual, STOCK.launches("9", &unusual), PATCHED.launches("9", &unusual));

    let (stock, patched) = (STOCK.launches("9", &usual_cases()), PATCHED.launches("9", &usual_cases()));
    assert!(2 * stock.iter().zip(&patched).filter(|(stock, patched)| stock != patched).count() > stock.len());
}

/// Upstream makes up an operation for each expert, and gives it no sources.
#[test]
fn experts_that_are_multiplied_one_by_one_launch_what_stock_does() {
    let cases: Vec<Case> = ["f32", "f16", "bf16"].map(|ty| (ty, (4096, 4096), 600, (8, 4), Operation::Alone)).into();
    assert_same(&cases, STOCK.launches("9", &cases), PATCHED.launches("9", &cases));
}

#[test]
fn work_that_moves_to_blas_accumulates_in_32_bits_and_takes_at_most_512_mib_more_at_any_size() {
    let sizes = [(4096, 4096), (14336, 4096), (28672, 8192), (8192, 28672), (53248, 16384), (248320, 5120)];
    let operations = [Operation::Alone, Operation::Gated];
    let cases: Vec<Case> = iproduct!(TYPES, sizes, [512, 2048, 16384, 65536], [DENSE], operations).collect();
    let mebibytes = |line: &str| {
        let asked_for = line.split(';').filter_map(|entry| entry.strip_prefix("bytes ")?.parse::<f64>().ok());
        // This pool asks for 5% more than it needs.
        asked_for.sum::<f64>() / 1.05 / f64::from(1 << 20)
    };
    let mut most = 0.0_f64;
    for (case, (stock, patched)) in cases.iter().zip_eq(STOCK.on("9", &cases).iter().zip_eq(&PATCHED.on("9", &cases))) {
        let extra = mebibytes(patched) - mebibytes(stock);
        assert!(extra <= 512.0 && !patched.contains("bits 16"), "{case:?} takes {extra} MiB more: {patched}");
        most = most.max(extra);
    }
    assert!(most > 400.0, "no case came near the bound: {most} MiB");
}

#[test]
fn a_later_gpu_gets_no_rule_and_gets_stream_k_s_blocks_with_the_rows_that_they_are_for() {
    let usual = usual_cases();
    assert_same(&usual, STOCK.launches("11", &usual), PATCHED.launches("11", &usual));

    let (table, at_the_row) =
        (BackEnd::new(&[Patch::Table], &["sm_90"]), [("q6_K", (4096, 4096), 32, DENSE, Operation::Alone)]);
    assert_ne!(table.launches("9", &at_the_row), STOCK.launches("9", &at_the_row));
    assert_eq!(table.launches("9", &at_the_row), table.launches("11", &at_the_row));
}

/// MMF has no code for bf16 there.
#[test]
fn a_build_for_an_older_gpu_launches_on_the_tuned_one_what_stock_does() {
    let mut cases = usual_cases();
    cases.push(("bf16", (512, 256), 64, (32, 4), Operation::Alone));
    let launches = |patches: &[Patch]| BackEnd::new(patches, &["sm_75"]).launches("9", &cases);
    assert_same(&cases, launches(&[]), launches(&Patch::OF_SWEEP));
}

#[test]
fn a_compiler_that_lists_no_architectures_gets_upstreams_kernels_for_experts_and_fused_ones() {
    let own_tables = BackEnd::new(&[Patch::Moe, Patch::Fused], &[]);
    assert_same(&usual_cases(), STOCK.launches("9", &usual_cases()), own_tables.launches("9", &usual_cases()));
}

#[test]
fn a_new_caller_upstream_stops_the_levers_that_would_reach_it_by_name() {
    for (function, stopped, working) in [
        ("ggml_cuda_should_use_mmq", LeverName::Dispatch, LeverName::Mmvq),
        ("ggml_cuda_mmq_fusion_is_efficient", LeverName::Fused, LeverName::MoeRows),
        ("ggml_cuda_mul_mat_vec_q", LeverName::Mmvq, LeverName::Table),
        ("ggml_cuda_mul_mat_q", LeverName::MoeWidth, LeverName::Mmvq),
        ("ggml_cuda_should_use_mmq_few", LeverName::Few, LeverName::Table),
        ("ggml_cuda_mul_mat_cublas", LeverName::Dequantize, LeverName::Table),
    ] {
        let folder = checkout(NEWEST_TREE);
        let text = format!("// {function}() is named here.\nvoid novel() {{\n    {function}(something);\n}}\n");
        std::fs::write(folder.path().join(CUDA_DIR).join("novel.cu"), text).unwrap();
        let tree = Tree::open(Some(folder.path())).unwrap();
        let (policy, left_out) = levers::usable(&tree, &target(&tree, "sm_90"), &Policy::default());
        assert!(!policy.levers.contains(&stopped) && policy.levers.contains(&working), "{function}");
        has(&left_out.iter().join("\n"), &[&format!("novel.cu has a new call of `{function}`, in `novel`")]);
    }
}
