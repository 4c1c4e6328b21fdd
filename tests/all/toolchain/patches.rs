//! The patches, against real trees and real compilers.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use itertools::{Itertools, iproduct};
use mmq_tune::domain::{Kernel, Patch, QuantType, Rows, TableScope};
use mmq_tune::upstream::patch::Patcher;
use mmq_tune::upstream::tuning::{ClassTuning, DenseRule, DispatchRule, MoeRule, TypeTuning, Width};
use mmq_tune::upstream::{Target, Tree, Tuning, rules};

use super::support::*;
use crate::support::model_gpu::target;

/// A tuning of q8_0 and f16 that uses every edit that a patch can make.
fn everything(target: &Target, dense: bool) -> Tuning {
    let ty: QuantType = "q8_0".parse().unwrap();
    let small = |j: u32| (j, *rules::geometries(target, ty, false, j).iter().find(|setting| setting.i == 64).unwrap());
    let mut table: Rows = target.stock(ty, false).clone().into_iter().filter(|(j, _)| *j <= 32).collect();
    table.extend([small(16)]);
    let moe =
        |rows| Some(MoeRule { width: Width::Mean { percent: 150 }, rows, experts: 32..=512, max_n: 2048, min_k: 512 });
    let classes = [
        ClassTuning {
            table: Some(table),
            moe: moe(Some([small(16), small(32)].into())),
            dense: dense.then_some(DenseRule { sms_per_tile: 4 }),
        },
        ClassTuning { moe: moe(None), ..Default::default() },
    ];
    let rules = |kernels: [Kernel; 3]| {
        let rule = |(kernel, experts)| DispatchRule {
            kernel,
            experts,
            size: 1..=1 << 26,
            n: if kernel == Kernel::Blas { 300..=u32::MAX } else { 4..=8 },
        };
        iproduct!(kernels, [None, Some(32..=64)]).map(rule).collect()
    };
    Tuning::from([
        (ty, TypeTuning { classes, dispatch: rules([Kernel::Mmq, Kernel::Mmvq, Kernel::Blas]) }),
        (
            "f16".parse().unwrap(),
            TypeTuning { dispatch: rules([Kernel::Mmf, Kernel::Mmvf, Kernel::Blas]), ..Default::default() },
        ),
    ])
}

fn patches_for(checkout: &Path, arch: &str, dense: bool) -> BTreeMap<Patch, String> {
    let tree = Tree::open(Some(checkout)).unwrap();
    let target = target(&tree, arch);
    Patcher { tree: &tree, target: &target, tuning: &everything(&target, dense), scope: TableScope::Generation }
        .files()
        .unwrap()
}

fn apply_text(checkout: &Path, patch: &str, flags: &[&str]) {
    std::fs::write(checkout.join("p.patch"), patch).unwrap();
    run(Command::new("git").args(["apply", "--whitespace=nowarn", "p.patch"]).args(flags).current_dir(checkout)).ok();
}

fn patched(version: &str, arch: &str) -> tempfile::TempDir {
    let folder = checkout(version);
    patches_for(folder.path(), arch, version != OLD_TREE)
        .values()
        .for_each(|patch| apply_text(folder.path(), patch, &[]));
    folder
}

#[test]
fn every_subset_applies_on_every_age_of_tree_and_leaves_other_gpus_their_tables() {
    for (version, arch) in iproduct!(
        [OLD_TREE, NEW_TREE, NEWEST_TREE],
        ["sm_61", "sm_90", "sm_120", "gfx906", "gfx942", "gfx1010", "gfx1100"]
    ) {
        let folder = checkout(version);
        let patches = patches_for(folder.path(), arch, version != OLD_TREE);
        assert_eq!(patches.len(), if version != OLD_TREE { 4 } else { 3 });
        for subset in patches.values().powerset() {
            subset.iter().for_each(|patch| apply_text(folder.path(), patch, &[]));
            subset.iter().rev().for_each(|patch| apply_text(folder.path(), patch, &["-R"]));
        }
        let stock = Tree::open(Some(folder.path())).unwrap();
        assert_eq!(stock.sources(), Tree::open(Some(&tree(version))).unwrap().sources());

        apply_text(folder.path(), &patches[&Patch::Table], &[]);
        let (tuned, ty) = (Tree::open(Some(folder.path())).unwrap(), "q8_0".parse().unwrap());
        for other in ["sm_60", "sm_89", "sm_100", "gfx900", "gfx90a", "gfx1030", "gfx1151", arch] {
            assert_eq!(
                target(&stock, other).stock(ty, false) != target(&tuned, other).stock(ty, false),
                other == arch,
                "{version} {arch} {other}"
            );
        }
        assert_eq!(
            Some(target(&tuned, arch).stock(ty, false)),
            everything(&target(&stock, arch), false)[&ty].classes[0].table.as_ref()
        );
        tool_in(&folder, "check --llama-cpp .").ok();
    }
}

#[test]
fn patches_for_a_crlf_checkout_apply_and_keep_its_line_ends() {
    let folder = checkout(NEW_TREE);
    let files = ["mmq.cu", "mmq.cuh", "ggml-cuda.cu", "mmq-config-rdna3.cuh"]
        .map(|name| folder.path().join(CUDA_DIR).join(name));
    files.iter().for_each(|path| std::fs::write(path, read(path).replace('\n', "\r\n")).unwrap());
    patches_for(folder.path(), "gfx1100", true).values().for_each(|patch| apply_text(folder.path(), patch, &[]));
    assert!(files.iter().map(read).all(|text| text.matches('\n').count() == text.matches("\r\n").count()));
}

const PATCHED_UNITS: [&str; 3] = ["mmq.cu", "mmq-moe-q8_0.cu", "ggml-cuda.cu"];

#[test]
fn the_patched_tree_compiles_for_several_cuda_archs_in_one_build() {
    compile_in_tree(patched(NEW_TREE, "sm_90").path(), &["sm_80", "sm_90"], &PATCHED_UNITS);
}

#[test]
fn the_patched_old_tree_compiles_for_cuda() {
    compile_in_tree(patched(OLD_TREE, "sm_90").path(), &["sm_90"], &PATCHED_UNITS);
}

#[test]
fn the_patched_newest_tree_compiles_for_cuda() {
    compile_in_tree(patched(NEWEST_TREE, "sm_90").path(), &["sm_90"], &PATCHED_UNITS);
}

#[test]
fn the_patched_trees_compile_for_hip() {
    let folder = patched(NEW_TREE, "gfx942");
    compile_in_tree(folder.path(), &["gfx942", "gfx1100"], &PATCHED_UNITS);
    compile_in_tree(folder.path(), &["gfx942"], &["template-instances/mmq-instance-q8_0.cu"]);
    compile_in_tree(patched(OLD_TREE, "gfx1100").path(), &["gfx1100"], &PATCHED_UNITS);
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
    compile_in_tree(folder.path(), &["sm_90"], &["template-instances/mmq-instance-q8_0.cu"]);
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
        &["Left out dense.patch: mmq.cu no longer has `ne1, ne1};`", "moe.patch", "dispatch.patch"],
    );
    assert!(!folder.path().join("run/dense.patch").exists());
    git_apply(&folder, "run/moe.patch");
}

#[test]
fn a_lever_that_a_tree_cannot_take_is_known_before_the_search() {
    for (version, arch, unfit) in [
        (NEW_TREE, "sm_90", vec![]),
        (NEW_TREE, "gfx906", vec![]),
        (NEWEST_TREE, "sm_90", vec![]),
        (OLD_TREE, "sm_90", vec![Patch::Dense]),
    ] {
        let (tree, mut levers) =
            (Tree::open(Some(&tree(version))).unwrap(), mmq_tune::domain::Policy::default().levers);
        let dropped =
            mmq_tune::upstream::patch::drop_unfit(&tree, &target(&tree, arch), TableScope::Generation, &mut levers);
        assert_eq!(
            (dropped.iter().map(|(patch, _)| *patch).collect_vec(), levers.len()),
            (unfit.clone(), 5 - unfit.len())
        );
    }
}

/// Builds `selector.cu` in a checkout with the replay's patches applied.
fn build_selector(root: &Path) {
    let cuda = root.join(CUDA_DIR);
    for patch in ["table", "moe", "dense", "dispatch"]
        .map(|name| REPLAYED.join(format!("{name}.patch")))
        .iter()
        .filter(|patch| patch.exists())
    {
        git_apply(root, patch);
    }
    let between = |text: &str, from: &str, to: &str| text[text.find(from).unwrap()..text.find(to).unwrap()].to_owned();
    std::fs::write(
        cuda.join("rule.inc"),
        between(&read(cuda.join("ggml-cuda.cu")), "enum ggml_cuda_mul_mat_kernel", "static void ggml_cuda_mul_mat("),
    )
    .unwrap();
    let header = read(cuda.join("mmq.cuh"));
    let launcher =
        between(&header, "static void launch_mul_mat_q(", "template <ggml_type type, bool fallback, ggml_prec");
    edit(
        cuda.join("mmq.cuh"),
        &launcher,
        &format!("void unused();\n{}", read(repository("tests/all/toolchain/support/selector.cuh"))),
    );
    // These two only launch kernels.
    edit(
        cuda.join("mmq.cu"),
        "#include <cstdint>",
        &["quantize_mmq_q8_1_cuda", "quantize_scatter_mmq_q8_1_cuda", "ggml_cuda_launch_mm_ids_helper"]
            .map(|name| format!("#define {name}(...)\n"))
            .concat(),
    );
    std::fs::copy(repository("tests/all/toolchain/support/selector.cu"), cuda.join("selector.cu")).unwrap();
    std::fs::write(root.join("ggml/src/ggml-version.h"), "#define GGML_VERSION \"\"\n#define GGML_COMMIT \"\"\n")
        .unwrap();
    run(Command::new("gcc")
        .args(["-c", "-D_GNU_SOURCE", "-Iggml/include", "-Iggml/src", "ggml/src/ggml.c"])
        .current_dir(root))
    .ok();

    let units = [
        "selector.cu",
        "template-instances/mmq-instance-q4_k.cu",
        "template-instances/mmq-instance-q8_0.cu",
        "mmq-moe-q4_k.cu",
        "mmq-moe-q8_0.cu",
    ];
    let mut compiler = gpu_compiler(root, &["sm_80", "sm_90"]);
    compiler.args(units.map(|unit| cuda.join(unit))).args([
        "ggml.o",
        "ggml/src/ggml-threading.cpp",
        "-w",
        "-o",
        "selector",
    ]);
    run(compiler.args(["-Xlinker=--unresolved-symbols=ignore-all", "-Xlinker=-no-pie"])).ok();
}

#[test]
fn the_rust_table_picks_what_the_patched_cpp_picks_and_no_gap_in_the_padding_widens() {
    let folder = checkout(NEW_TREE);
    let root = folder.path();
    build_selector(root);
    std::fs::copy(REPLAYED.join("mmq_config.rs"), root.join("mmq_config.rs")).unwrap();
    std::fs::copy(repository("tests/all/toolchain/support/selector.rs.in"), root.join("picks.rs")).unwrap();
    run(Command::new("rustc").args(["-Dwarnings", "picks.rs"]).current_dir(root)).ok();

    let tokens = (1..=300).chain([319, 320, 383, 384, 511, 512, 640, 1000, 2048, 2049, 4096]);
    let shapes =
        iproduct!([8, 12], [512, 1024, 2880, 4096, 128256], [(0, 0), (8, 2), (32, 4), (128, 8), (512, 10)], tokens)
            .collect_vec();
    std::fs::write(
        root.join("shapes"),
        shapes.iter().map(|(id, m, (experts, used), n)| format!("{id} {m} 4096 {n} {experts} {used}\n")).join(""),
    )
    .unwrap();
    let picks = |program: &str, arguments: &[&str]| -> Vec<Vec<u32>> {
        let ran = run(Command::new(root.join(program))
            .args(arguments)
            .stdin(std::fs::File::open(root.join("shapes")).unwrap()))
        .ok();
        ran.out.lines().map(|line| line.split(' ').map(|word| word.parse().unwrap()).collect()).collect()
    };
    let (rust, hopper, ampere) = (
        picks("picks", &[]),
        picks("selector", &["900", "132", "232448"]),
        picks("selector", &["800", "132", "232448"]),
    );
    assert!(rust.len() == shapes.len() && hopper.len() == shapes.len());
    assert!(rust.iter().any(|pick| pick[0] == 128) && rust.iter().any(|pick| pick[5] == Kernel::Blas as u32));
    for (((shape, rust), tuned), stock) in shapes.iter().zip(rust).zip(hopper).zip(ampere) {
        assert_eq!((&rust[..5], rust[5]), (&tuned[..5], tuned[6]), "{shape:?}");
        assert_eq!((&stock[..3], stock[6]), ([256, 1, 128].as_slice(), 0), "another GPU changed at {shape:?}");
        let gap = |pick: &[u32]| pick[3].saturating_sub(pick[5]);
        assert!(
            gap(&tuned) <= if tuned[6] == Kernel::Mmq as u32 && shape.3 <= 8 { 0 } else { gap(&stock) },
            "{shape:?}"
        );
    }
}
