//! `mmq_config.rs` against the patched C++, whose host code runs here without a GPU.

use std::path::Path;
use std::process::Command;

use itertools::{Itertools, iproduct};
use mmq_tune::domain::Patch;
use strum::VariantArray;

use super::support::*;

/// One line that `selector.cu` prints.
#[derive(Debug, PartialEq)]
struct Pick {
    /// Threads, occupancy and I.
    setting: [u32; 3],
    j: u32,
    stream_k: bool,
    fused: bool,
    takes_mmq: bool,
}

/// Builds `selector.cu` in a checkout, with the patches of the run in `folder` applied.
fn build_selector(root: &Path, folder: &Path) {
    let cuda = root.join(CUDA_DIR);
    let patches = Patch::VARIANTS.iter().map(|patch| folder.join(patch.file_name()));
    patches.filter(|patch| patch.exists()).for_each(|patch| git_apply(root, patch));

    let header = read(cuda.join("mmq.cuh"));
    let name = header.find("static void launch_mul_mat_q(").unwrap();
    let launcher = header[..name].rfind("template <").unwrap()..name + header[name..].find("\n}\n").unwrap() + 3;
    edit(cuda.join("mmq.cuh"), &header[launcher], &read(repository("tests/all/toolchain/support/selector.cuh")));
    // These only launch kernels.
    let launchers = ["quantize_mmq_q8_1_cuda", "quantize_scatter_mmq_q8_1_cuda", "ggml_cuda_launch_mm_ids_helper"];
    edit(cuda.join("mmq.cu"), "#include <cstdint>", &launchers.map(|name| format!("#define {name}(...)\n")).concat());
    std::fs::copy(repository("tests/all/toolchain/support/selector.cu"), cuda.join("selector.cu")).unwrap();
    write_version_header(root);
    let flags =
        ["-c", "-D_GNU_SOURCE", "-Iggml/include", "-Iggml/src", "-include", "ggml-version.h", "ggml/src/ggml.c"];
    run(Command::new("gcc").args(flags).current_dir(root)).ok();

    let instances = ["q4_k", "q8_0"].map(|ty| format!("template-instances/mmq-instance-{ty}.cu"));
    let units = ["selector.cu", "mmq-moe.cu", "mmq-fused.cu"].map(str::to_owned).into_iter().chain(instances);
    let mut compiler = gpu_compiler(root, &["sm_80", "sm_90"]);
    compiler.args(units.map(|unit| cuda.join(unit)).filter(|unit| unit.exists()));
    compiler.args(header.contains("has_fusion").then_some("-DTREE_FUSES"));
    compiler.args(["ggml.o", "ggml/src/ggml-threading.cpp", "-w", "-o", "selector"]);
    run(compiler.args(["-Xlinker=--unresolved-symbols=ignore-all", "-Xlinker=-no-pie"])).ok();
}

/// Each pick with the columns that the activations are padded by, where the program prints those.
fn picks(root: &Path, program: &str, arguments: &[&str]) -> Vec<(Pick, Option<u32>)> {
    let input = std::fs::File::open(root.join("shapes")).unwrap();
    let ran = run(Command::new(root.join(program)).args(arguments).stdin(input)).ok();
    let pick = |line: &str| {
        let numbers: Vec<u32> = line.split(' ').map(|word| word.parse().unwrap()).collect();
        let [threads, occupancy, i, j, stream_k, fused, takes_mmq, ref padding @ ..] = numbers[..] else { panic!() };
        let [stream_k, fused, takes_mmq] = [stream_k, fused, takes_mmq].map(|flag| flag == 1);
        (Pick { setting: [threads, occupancy, i], j, stream_k, fused, takes_mmq }, padding.first().copied())
    };
    ran.out.lines().map(pick).collect()
}

/// Returns what the Rust table picks.
fn agree(version: &str, run_folder: &Path) -> Vec<Pick> {
    let folder = checkout(version);
    let root = folder.path();
    build_selector(root, run_folder);
    std::fs::copy(run_folder.join("mmq_config.rs"), root.join("mmq_config.rs")).unwrap();
    std::fs::copy(repository("tests/all/toolchain/support/selector.rs.in"), root.join("picks.rs")).unwrap();
    run(Command::new("rustc").args(["-Dwarnings", "picks.rs"]).current_dir(root)).ok();

    let tokens = (1..=300).chain([319, 320, 383, 384, 511, 512, 640, 1000, 2048, 2049, 4096]);
    let sizes = [(512, 4096), (1024, 512), (2880, 2048), (4096, 4096), (14336, 1024), (128256, 4096)];
    let shapes =
        iproduct!([8, 12], sizes, [(0, 0), (8, 2), (32, 4), (128, 8), (512, 10)], [0, 1], tokens).collect_vec();
    let lines = shapes
        .iter()
        .map(|(id, (m, k), (experts, used), gated, n)| format!("{id} {m} {k} {n} {experts} {used} {gated}\n"));
    std::fs::write(root.join("shapes"), lines.collect::<String>()).unwrap();

    let rust = picks(root, "picks", &[]);
    let [hopper, ampere] = ["900", "800"].map(|cc| picks(root, "selector", &[cc, "132", "232448"]));
    assert!(rust.len() == shapes.len() && hopper.len() == shapes.len());
    for (((shape, rust), tuned), stock) in shapes.iter().zip(&rust).zip(hopper).zip(ampere) {
        assert_eq!(rust.0, tuned.0, "{shape:?}");
        assert!(stock.0.setting == [256, 1, 128] && stock.0.takes_mmq, "another GPU changed at {shape:?}");
        let gap = |(pick, padding): &(Pick, Option<u32>)| pick.j.saturating_sub(padding.unwrap());
        assert!(gap(&tuned) <= gap(&stock), "the padding is shorter than stock's at {shape:?}");
    }
    rust.into_iter().map(|(pick, _)| pick).collect()
}

#[test]
fn the_rust_table_of_a_replay_picks_what_its_patches_pick() {
    let picks = agree(NEW_TREE, &REPLAYED_WITH_BLAS);
    assert!(picks.iter().any(|pick| pick.setting[0] == 128) && picks.iter().any(|pick| !pick.takes_mmq));
}

#[test]
fn the_rust_table_of_a_real_run_picks_what_its_patches_pick_on_the_newest_tree() {
    let picks = agree(NEWEST_TREE, &MEASURED);
    assert!(picks.iter().any(|pick| pick.fused && pick.setting[0] == 128) && picks.iter().any(|pick| !pick.takes_mmq));
}

#[test]
fn the_manuals_example_compiles_and_prints_what_the_manual_says() {
    let page = read(repository("docs/rust-table.md"));
    let block = |language: &str| page.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0;
    assert_eq!(
        crate::rust_table::run_with(&read(MEASURED_DENSE.join("mmq_config.rs")), block("rust")).out,
        block("text")
    );
}
