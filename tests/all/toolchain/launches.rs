//! `launch` of `mmq_config.rs` against the launches that a tree's whole back end makes on a test runtime.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use itertools::{Itertools, iproduct};
use mmq_tune::domain::{TableScope, Tuning};
use mmq_tune::journal::Run;
use mmq_tune::levers::Patcher;
use mmq_tune::upstream::{Arch, Limits, Target, Tree};
use regex::Regex;

use super::support::*;
use super::{amd, cuda};

pub const TYPES: [&str; 4] = ["q4_K", "q6_K", "q8_0", "iq3_s"];

/// Links the back end's host code with `launches.cpp`. No device code is generated, so this is quick.
/// With no `archs`, it is for CUDA, by a compiler that does not list them.
pub fn build(root: &Path, archs: &[&str], types: &[&str]) {
    let is_amd = is_amd(archs);
    write_version_header(root);
    keep_small_batch_kernels(root, types);
    let patched = ["ggml-cuda", "mmq", "mmq-moe", "mmq-fused", "mmq-few", "mmvq", "mmvf", "mmf", "convert"];
    let instances = types.iter().map(|ty| format!("template-instances/mmq-instance-{}", ty.to_lowercase()));
    compile_host_code(root, archs, patched.into_iter().map(String::from).chain(instances));
    let script = "g++ -Iggml/include \"$0\" *.o \"$2\"/*.o \"$2\"/ggml/src/*.o \"$1\" -no-pie \
                  -Wl,-z,muldefs,--unresolved-symbols=ignore-all -o launches";
    let runtime = if is_amd { amd::RUNTIME.clone() } else { cuda::RUNTIME.join("libcuda.so") };
    let program = repository("tests/all/toolchain/support/launches.cpp");
    let shared = unpatched_objects(root, is_amd);
    run(Command::new("sh").args(["-c", script]).arg(program).arg(runtime).arg(shared).current_dir(root)).ok();
}

/// It reads a file once, and so takes a third of nvcc's time. The audits in `cuda.rs` run host code from nvcc.
fn clang_for_cuda(root: &Path, archs: &[&str]) -> Command {
    let toolkit = toolchains().join("cuda-13/targets/x86_64-linux");
    // Clang includes this header of cuRAND in every file. It also registers kernels only if it is given device code.
    let empty = "curand_mtgp32_kernel.h";
    std::fs::write(root.join(empty), "").unwrap();
    let mut clang = Command::new(toolchains().join("clang-22/bin/clang++-22"));
    clang.args(["-x", "cuda", "-fPIC", "-Xclang", "-fcuda-include-gpubinary", "-Xclang", empty]);
    clang.arg(format!("--cuda-path={}", toolkit.display())).arg("-I").arg(toolkit.join("include/cccl"));
    clang.args(archs.iter().map(|arch| format!("--offload-arch={arch}")));
    clang.args(archs.is_empty().then_some("-U__CUDA_ARCH_LIST__"));
    clang.arg("-I.").args(SOURCE_FLAGS).current_dir(root);
    clang
}

fn compile_host_code(root: &Path, archs: &[&str], units: impl Iterator<Item = String>) {
    let mut compiler = if is_amd(archs) { gpu_compiler(root, archs) } else { clang_for_cuda(root, archs) };
    compiler.args(["--cuda-host-only", "-w", "-DGGML_CUDA_NO_VMM", "-DGGML_CUDA_PEER_MAX_BATCH_SIZE=128", "-c"]);
    run(compiler.args(units.map(|unit| root.join(CUDA_DIR).join(unit + ".cu")).filter(|unit| unit.exists()))).ok();
}

/// A checkout with the objects that no patch changes. Trees of one age share them.
fn unpatched_objects(root: &Path, is_amd: bool) -> PathBuf {
    static BUILT: Mutex<BTreeMap<(bool, bool), PathBuf>> = Mutex::new(BTreeMap::new());
    let is_newest = root.join(CUDA_DIR).join("mmq-few.cu").exists();
    let compile = || {
        let folder = kept(&format!("unpatched-objects-{is_newest}-{is_amd}"));
        _ = std::fs::remove_dir_all(&folder);
        let sources = checkout(if is_newest { NEWEST_TREE } else { NEW_TREE });
        run(Command::new("cp").arg("-r").arg(sources.path()).arg(&folder)).ok();
        write_version_header(&folder);
        let units = ["mmid", "quantize", "unary", "binbcast", "add-id", "fwht", "getrows"].map(String::from);
        compile_host_code(&folder, &[if is_amd { "gfx1100" } else { "sm_90" }], units.into_iter());
        let flags = "-c -fPIC -D_GNU_SOURCE -DGGML_SCHED_MAX_COPIES=1 -I../include -include ggml-version.h";
        let base = ["ggml.c", "ggml-alloc.c", "ggml-backend.cpp", "ggml-backend-meta.cpp", "ggml-threading.cpp"];
        run(Command::new("gcc").args(flags.split(' ')).args(base).current_dir(folder.join("ggml/src"))).ok();
        folder
    };
    BUILT.lock().unwrap().entry((is_newest, is_amd)).or_insert_with(compile).clone()
}

/// `program`, set to read `lines` and to print its launches.
pub fn reading(root: &Path, program: &str, arch: &str, lines: String) -> Command {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(lines.as_bytes()).and_then(|()| input.rewind()).unwrap();
    let mut command = Command::new(root.join(program));
    command.env("TEST_PRINT_LAUNCHES", "1").env("TEST_HIP_DEVICES", arch).env("TMPDIR", root);
    command.env("TEST_CUDA_MAJOR", arch.trim_start_matches("sm_").strip_suffix('0').unwrap_or("9"));
    command.args((program == "table").then_some(arch)).env("LD_LIBRARY_PATH", &*cuda::RUNTIME).stdin(input);
    command
}

fn answers(root: &Path, program: &str, arch: &str, lines: String) -> String {
    run(&mut reading(root, program, arch, lines)).ok().out
}

/// A kernel's mangled name becomes the words that `launches.rs.in` prints.
pub fn in_plain_words(printed: &str) -> String {
    let names = [
        (r"\w*9mul_mat_qI\w*?ELi(\d+)ELb\dEL9ggml_prec\d+ELb1\w*", "mmq${1} fused"),
        (r"\w*9mul_mat_qI\w*?ELi(\d+)\w*", "mmq${1}"),
        (r"\w*mul_mat_q_few\w*", "few"),
        (r"\w*mul_mat_vec_q(_moe)?IL9ggml_type\d+ELi\d+ELb1\w*", "mmvq fused"),
        (r"\w*mul_mat_vec_q\w*", "mmvq"),
    ];
    names.iter().fold(printed.to_owned(), |text, (name, words)| {
        Regex::new(name).unwrap().replace_all(&text, *words).into_owned()
    })
}

/// Holds the `mmq_config.rs` in `root` against the tree there, and sees that each of `kernels` came up.
fn agree(root: &Path, arch: &str, kernels: &[&str]) {
    build(root, &[arch], &TYPES);
    built_tree_agrees(root, arch, kernels);
}

/// The same for a tree that [`build`] has built, on a device of `arch`.
pub fn built_tree_agrees(root: &Path, arch: &str, kernels: &[&str]) {
    std::fs::copy(repository("tests/all/toolchain/support/launches.rs.in"), root.join("table.rs")).unwrap();
    run(Command::new("rustc").args(["-Dwarnings", "--edition=2021", "table.rs"]).current_dir(root)).ok();

    let tokens = (1..=26).chain([32, 33, 48, 64, 100, 128, 129, 256, 300, 512, 1000, 2048]);
    let sizes = [(512, 256), (2048, 768), (768, 2048), (2880, 1792), (4096, 4096), (14336, 4096), (4096, 14336)];
    let shapes = iproduct!(TYPES, sizes, [(0, 0), (8, 2), (128, 8)], 0..3, tokens);
    let mut cases =
        shapes.map(|(ty, (m, k), (all, used), op, n)| (ty, format!("{m} {k} {n} {all} {used} {op}"))).collect_vec();
    let table = answers(root, "table", arch, cases.iter().map(|(ty, rest)| format!("{ty} {rest}\n")).collect());
    assert_eq!(table.lines().count(), cases.len());
    // That path reads the experts of each token, which no kernel has written here.
    let mut expected = table.lines();
    cases.retain(|_| expected.next() != Some("by expert"));
    let expected = table.lines().filter(|line| *line != "by expert");

    let tree = Tree::open(Some(root)).unwrap();
    let id = |ty: &str| tree.type_info(ty.parse().unwrap()).unwrap().id;
    let lines = cases.iter().map(|(ty, rest)| format!("{} {rest}\n", id(ty))).collect();
    let launched = in_plain_words(&answers(root, "launches", arch, lines));
    let both = cases.iter().zip_eq(expected.zip_eq(launched.lines()));
    let wrong = both.filter(|(_, (expected, launched))| expected != launched).collect_vec();
    let some = wrong.iter().step_by(wrong.len() / 20 + 1).map(|one| format!("{one:?}")).join("\n");
    assert!(wrong.is_empty(), "{arch}: {} answers differ from the launch, among them:\n{some}", wrong.len());
    kernels.iter().for_each(|kernel| assert!(launched.contains(kernel), "no {kernel}"));
}

fn agree_with_patches(version: &str, run_folder: &Path, kernels: &[&str]) {
    let folder = checkout(version);
    run(command("apply --llama-cpp .").arg(run_folder).current_dir(&folder)).ok();
    std::fs::copy(run_folder.join("mmq_config.rs"), folder.path().join("mmq_config.rs")).unwrap();
    agree(folder.path(), "sm_90", kernels);
}

#[test]
fn the_table_of_a_real_run_knows_every_launch_of_the_patched_newest_tree() {
    let kernels = ["mmvq fused", "few", "mmq128 ", "mmq48 fused", "blas"];
    agree_with_patches(NEWEST_TREE, &MEASURED, &kernels);
}

#[test]
fn a_replay_s_table_knows_every_launch_of_the_patched_bundled_tree() {
    agree_with_patches(NEW_TREE, &REPLAYED_WITH_BLAS, &["mmvq fused", "mmq128 ", "blas"]);
}

#[test]
fn a_table_knows_the_launches_of_gcn_which_has_rules_of_its_own() {
    let folder = checkout(NEWEST_TREE);
    let (tree, arch) = (Tree::open(Some(folder.path())).unwrap(), "gfx906".parse::<Arch>().unwrap());
    let target = Target::new(&tree, arch, Limits { sms: 48, ..arch.nominal_limits() }).unwrap();
    let patcher = Patcher { tree: &tree, target: &target, tuning: &Tuning::new(), scope: TableScope::default() };
    let header = Run::open(&REPLAYED).unwrap().header;
    std::fs::write(folder.path().join("mmq_config.rs"), mmq_tune::emit::rust_table::render(&[(patcher, &header)]))
        .unwrap();
    agree(folder.path(), "gfx906", &["mmvq fused", "mmq64 "]);
}
