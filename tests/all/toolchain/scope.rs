//! Which GPUs a tuned table reaches, under each `--scope`. The samples are invented.

use mmq_tune::domain::QuantType;
use mmq_tune::journal::record::FORMAT;
use mmq_tune::journal::{Card, Header, Journal, Record};
use mmq_tune::upstream::Tree;
use tempfile::TempDir;

use super::support::*;
use crate::decision::with_factor;
use crate::support::model_gpu::{ModelGpu, job_on, target};

fn q4_k() -> QuantType {
    "q4_K".parse().unwrap()
}

/// A checkout with a sweep of `arch` applied. The smallest blocks were the fastest.
fn swept(version: &str, arch: &str, flags: &str) -> TempDir {
    let folder = checkout(version);
    let tree = Tree::open(Some(folder.path())).unwrap();
    let target = target(&tree, arch);
    let job =
        job_on(&tree, &target, &format!("--types q4_K --levers table --no-grid --shape m=256,n=32,k=512 {flags}"));
    let time = with_factor(&target, |_, row, _| Some(0.5 + f64::from(row.setting.nthreads) / 1024.0));
    let log = ModelGpu::new(&target, &time).resume(&job, &[]).remove(0).log;

    let (name, driver, compiler) = ("Model".into(), String::new(), String::new());
    let card = Card { name, arch: target.arch, driver, limits: target.limits, bandwidth: None, overridden_from: None };
    let header =
        Header { format: FORMAT, tool: "0.1.0".into(), card, compiler, sources: tree.sources(), replay: false };
    let done = Record::Done { ty: q4_k(), job: job.digest(q4_k()), gpu_seconds: 0.0 };
    let records = [Record::Header(header), Record::Job(job)].into_iter().chain(log.into_iter().map(Record::Observed));
    let (journal, _) = Journal::lock(&folder.path().join("run")).unwrap();
    records.chain([done]).for_each(|record| journal.append(&record).unwrap());
    drop(journal);

    for line in ["emit run", "apply run", "check"] {
        tool_in(&folder, &format!("{line} --llama-cpp .")).ok();
    }
    folder
}

/// Those of `archs` whose rows differ from stock's.
fn reached<'a>(version: &str, folder: &TempDir, archs: &[&'a str]) -> Vec<&'a str> {
    let (stock, tuned) = (Tree::open(Some(&tree(version))).unwrap(), Tree::open(Some(folder.path())).unwrap());
    let differs = |arch: &&str| target(&stock, arch).stock(q4_k(), false) != target(&tuned, arch).stock(q4_k(), false);
    archs.iter().copied().filter(differs).collect()
}

#[test]
fn a_shared_table_is_edited_only_for_the_family_and_the_report_names_the_others() {
    for (version, arch, table, relative) in [
        (NEW_TREE, "gfx90a", "cdna", "gfx942"),
        (NEW_TREE, "gfx1010", "rdna2", "gfx1030"),
        (NEWEST_TREE, "gfx1170", "rdna3-5", "gfx1151"),
    ] {
        let archs = [arch, relative, "gfx906", "gfx1100"];
        assert_eq!(reached(version, &swept(version, arch, ""), &archs), [arch]);

        let folder = swept(version, arch, "--scope family");
        assert_eq!(reached(version, &folder, &archs), [arch, relative]);
        let patch = read(folder.path().join("run/table.patch"));
        assert!(patch.matches("diff --git").count() == 1 && patch.contains(&format!("mmq-config-{table}.cuh")));
        let report = read(folder.path().join("run/report.md"));
        assert!(report.lines().any(|line| line.contains(relative) && line.contains("which share the table")));
    }
}

#[test]
fn a_table_that_a_generation_owns_is_still_shared_with_those_that_borrow_it() {
    let folder = swept(NEWEST_TREE, "gfx1151", "");
    has(&read(folder.path().join("run/report.md")), &["gfx1170, gfx1171, which share the table"]);
}

/// In the oldest tree GCN reads RDNA2's table, and 64 threads are a single wave to it.
#[test]
fn a_row_that_is_illegal_on_another_reader_of_the_table_stays_out() {
    let has_64_threads = |version: &str, arch: &str, flags: &str| {
        let tuned = Tree::open(Some(swept(version, arch, flags).path())).unwrap();
        target(&tuned, arch).stock(q4_k(), false).values().any(|setting| setting.nthreads == 64)
    };
    assert!(has_64_threads(NEW_TREE, "gfx1030", "--scope family") && has_64_threads(OLD_TREE, "gfx1010", ""));
    assert!(!has_64_threads(OLD_TREE, "gfx1010", "--scope family") && !has_64_threads(OLD_TREE, "gfx1030", ""));
}
