//! Runs of several architectures in one tree, and sweeps of a tree that has our patches. All timings are invented.

use std::path::Path;
use std::sync::LazyLock;

use itertools::Itertools;
use mmq_tune::domain::{Block, Candidate, Family, Kernel, Point, Stage};
use mmq_tune::journal::{Card, Header, Record, Run};
use mmq_tune::levers::Stock;
use mmq_tune::upstream::{Arch, Tree};
use tempfile::TempDir;

use crate::decision::is_small;
use crate::rules::has_wide_conversion;
use crate::support::model_gpu::{ModelGpu, job_on};
use crate::support::*;

const ARCHS: [&str; 3] = ["sm_89", "sm_90", "gfx1100"];

/// A card on which small blocks of MMQ, narrow tiles for experts, BLAS for large batches and `best` are fast.
fn time(best: Block, point: &Point, launch: Candidate) -> f64 {
    match (launch, launch.row()) {
        (_, Some(row)) if point.family() == Family::Moe => 100.0 + f64::from(row.j),
        (_, Some(row)) => f64::from(point.n.div_ceil(row.j) * (row.j + 64)) * if is_small(row) { 0.9 } else { 1.0 },
        _ if launch.is_blas() && point.family() == Family::Dense => {
            if has_wide_conversion(launch) {
                340.0
            } else {
                400.0
            }
        }
        _ if launch.block() == Some(best) => 7.0,
        _ if launch.kernel() == Some(Kernel::Mmvq) => 10.0,
        _ => 1e5,
    }
}

const USUAL: Block = Block { warps: 2, rows: 2 };

/// Sweeps the tree in `checkout`, or the bundled one, into `out`.
fn sweep(checkout: Option<&Path>, arch: &str, best: Block, seed: u64, out: &Path) -> Ran {
    let (stock, arch) = (Stock::new(Tree::open(checkout).unwrap()), arch.parse::<Arch>().unwrap());
    let target = stock.target(arch, arch.nominal_limits()).unwrap();
    let job = job_on(
        &stock.bare,
        &target,
        "--types q4_K --model Llama-3-8B --model Qwen3-30B-A3B --ubatch 1,64,1024 --no-grid",
    );
    let time = |point: &Point, launch: Candidate, _: Stage| Some(time(best, point, launch));
    let log = ModelGpu { noise: 0.003, seed, ..ModelGpu::new(&target, &time) }.resume(&job, &[]).remove(0).log;

    let header = Run::open(&REPLAYED).unwrap().header;
    let card = Card { name: format!("Invented {arch}"), arch, limits: target.limits, ..header.card };
    let mut run = Run::new(Header { card, sources: stock.found.sources().read_by(arch, &stock.found), ..header });
    let ty = job.workload.types[0];
    run.push(Record::Job(job.clone()));
    log.into_iter().for_each(|observation| run.push(Record::Observed(observation)));
    run.push(Record::Done { ty, job: job.digest(ty), gpu_seconds: 0.0 });
    run.save(out).unwrap();
    tool_in(out, "emit .").ok()
}

/// A run of each architecture on the bundled sources, and their merge.
static RUNS: LazyLock<std::path::PathBuf> = LazyLock::new(|| {
    let folder = kept("generations");
    _ = std::fs::remove_dir_all(&folder);
    ARCHS.iter().for_each(|arch| _ = sweep(None, arch, USUAL, 0, &folder.join(arch)));
    tool_in(&folder, "merge sm_90 gfx1100 sm_89 --out merged").ok();
    folder
});

fn apply(checkout: &TempDir, run: &str, flags: &str) -> Ran {
    tool_in(checkout, &format!("apply {} --llama-cpp . {flags}", RUNS.join(run).display()))
}

fn files(checkout: &TempDir) -> String {
    Tree::open(Some(checkout.path())).unwrap().sources().fingerprint
}

fn with(runs: &[&str]) -> TempDir {
    let folder = bundled_checkout();
    runs.iter().for_each(|run| _ = apply(&folder, run, "").ok());
    folder
}

fn patch_names(run: &Path) -> Vec<String> {
    mmq_tune::emit::read_patches(run).unwrap().keys().map(ToString::to_string).collect()
}

#[test]
fn a_merge_has_one_set_of_patches_a_section_for_each_generation_and_each_ones_own_results() {
    let merged = RUNS.join("merged");
    let report = read(merged.join("report.md"));
    has(
        &report,
        &["\n## hopper: Invented sm_90", "\n## rdna3: Invented gfx1100", "\n## ada: ", "\n### Matmul speedup"],
    );
    assert!(
        report.len() <= 62_000 && report.contains("(tflops-rdna3.svg)") && merged.join("tflops-rdna3.svg").exists()
    );
    for (arch, results) in [("sm_90", "results.csv"), ("gfx1100", "results-2.csv"), ("sm_89", "results-3.csv")] {
        assert!(read(RUNS.join(arch).join("results.csv")) == read(merged.join(results)), "{arch}");
    }
    has(&patch_names(&merged).join(" "), &["table", "moe", "dispatch", "mmvq"]);
    tool_in(&merged, "emit . --out ../again").ok();
    assert!(read(RUNS.join("again/report.md")) == report);
    tool_in(&merged, "plan --from . --arch sm_90").fails(1, &["several generations"]);
}

#[test]
fn runs_of_several_architectures_apply_in_any_order_and_each_reverts_alone() {
    let (merged, stock) = (files(&with(&["merged"])), files(&with(&[])));
    for order in [["sm_89", "sm_90", "gfx1100"], ["gfx1100", "sm_90", "sm_89"], ["sm_90", "gfx1100", "sm_89"]] {
        let folder = with(&order);
        assert_eq!(files(&folder), merged, "{order:?}");
        has(&apply(&folder, order[1], "").ok().out, &["Nothing to apply"]);
        has(&apply(&folder, order[0], "--revert").ok().out, &["Still applied, from another run"]);
        assert_eq!(files(&folder), files(&with(&order[1..])), "{order:?}");
        apply(&folder, order[2], "--revert --only mmvq").ok();
        apply(&folder, order[2], "").ok();
        apply(&folder, order[1], "--revert").ok();
        assert_eq!(files(&folder), files(&with(&order[2..])), "{order:?}");
        tool_in(&folder, "apply --revert --llama-cpp .").ok();
        assert_eq!(files(&folder), stock);
    }
    let refused = apply(&with(&["sm_90"]), "merged", "").fails(1, &["another run for this generation", "--revert"]);
    assert!(!refused.err.contains("still fit"));
}

fn with_commits_of(run: &str) -> TempDir {
    let folder = bundled_checkout();
    for name in patch_names(&RUNS.join(run)) {
        git_apply(&folder, RUNS.join(run).join(name + ".patch"));
    }
    folder
}

#[test]
fn on_a_tree_with_our_commits_another_architecture_adds_only_its_own() {
    let (tree, out) = (with_commits_of("sm_90"), scratch());
    has(&tool_in(&tree, "check --llama-cpp .").ok().out, &["sm_90: the tree has its rules of moe.patch", "0 faults"]);
    sweep(Some(tree.path()), "gfx1100", USUAL, 0, out.path());
    for text in mmq_tune::emit::read_patches(out.path()).unwrap().values() {
        assert!(
            !text.contains("a/ggml/src/ggml-cuda/mmvq-config-hopper")
                && !text.contains("\n-    CASE(GGML_TYPE_Q4_K, 1,")
        );
    }
    tool_in(&tree, &format!("apply {} --llama-cpp .", out.path().display())).ok();
    assert_eq!(files(&tree), files(&with(&["sm_90", "gfx1100"])));
}

#[test]
fn the_same_architecture_writes_nothing_unless_it_beats_what_stands() {
    let tree = with_commits_of("sm_90");
    for seed in 1..=2 {
        let out = scratch();
        has(&sweep(Some(tree.path()), "sm_90", USUAL, seed, out.path()).out, &["Nothing changes"]);
        assert!(csv_rows(out.path().join("results.csv")).iter().all(|row| row["speedup"] == "1.0000"));
    }

    let out = scratch();
    sweep(Some(tree.path()), "sm_90", Block { warps: 1, rows: 4 }, 0, out.path());
    assert_eq!(patch_names(out.path()), ["mmvq"]);
    assert_eq!(read(out.path().join("mmvq.patch")).matches("diff --git").count(), 1);
    let rows = csv_rows(out.path().join("results.csv"));
    let changed = rows.iter().filter(|row| row["speedup"] != "1.0000").collect_vec();
    assert!(!changed.is_empty() && changed.iter().all(|row| row["base_block"] == USUAL.to_string()));
}

#[test]
fn the_report_ranks_the_patches_that_stand_alone_and_its_commands_cut_them_out() {
    let report = read(RUNS.join("sm_90/report.md"));
    let section = report.split("## A first pull request").nth(1).unwrap().split("\n## ").next().unwrap();
    let folder = scratch();
    for command in section.split('`').filter_map(|text| text.strip_prefix("mmq-tune emit RUN")) {
        tool_in(&folder, &format!("emit {}{command}", RUNS.join("sm_90").display())).ok();
        let out = folder.path().join(command.rsplit(' ').next().unwrap());
        assert_eq!(patch_names(&out).join("-"), out.file_name().unwrap().to_str().unwrap());
        has(&read(out.join("report.md")), &["--only "]);
        tool_in(bundled_checkout(), &format!("apply {} --llama-cpp .", out.display())).ok();
    }
    assert!(folder.path().join("mmvq").exists() && folder.path().join("dispatch").exists());
}

#[test]
fn each_changed_row_has_its_gain_or_its_reason() {
    for run in [RUNS.join("sm_90"), REPLAYED.clone()] {
        let report = read(run.join("report.md"));
        let rows = report.split("### Changed rows").nth(1).unwrap().split("\n##").next().unwrap();
        assert!(rows.contains("x |") && !rows.contains("–"), "{rows}");
    }
}
