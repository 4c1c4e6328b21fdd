//! The files that people commit and attach have no credential, and do not name their author.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::support::*;

const SMALL: &str = "sweep --replay --types q4_K --model Qwen3-30B-A3B --ubatch 128 --levers moe-width";

/// A machine with the user `alice`, whose `HOME` is a link, and whose git reaches only folders.
struct Machine {
    root: TempDir,
}

impl Machine {
    fn new() -> Machine {
        let machine = Machine { root: scratch() };
        std::fs::create_dir_all(machine.path("disk/alice's")).unwrap();
        std::fs::create_dir_all(machine.path("scratch/alice")).unwrap();
        std::os::unix::fs::symlink("disk/alice's", machine.path("alice")).unwrap();
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn tool(&self, line: &str) -> Ran {
        let mut command = command(line);
        command.current_dir(self.path("alice")).env("HOME", self.path("alice")).env("USER", "alice");
        run(command.env("MMQ_TUNE_CACHE", self.path("alice/cache")).env("GIT_ALLOW_PROTOCOL", "file"))
    }

    fn serve(&self, repository: &Path, url: &str) {
        let config = format!("[url \"file://{}\"]\ninsteadOf = \"{url}\"\n", repository.display());
        std::fs::write(self.path("alice/.gitconfig"), config).unwrap();
    }

    #[track_caller]
    fn assert_shareable(&self, folder: &str) {
        for entry in std::fs::read_dir(self.path("alice").join(folder)).unwrap() {
            let (path, words) = (entry.unwrap().path(), ["alice", "S3CRET"]);
            let text = read(&path);
            let leak = text.lines().find(|line| words.iter().any(|word| line.contains(word)));
            assert!(leak.is_none(), "{}: {:.400}", path.display(), leak.unwrap());
        }
    }
}

#[test]
fn a_token_in_a_url_fetches_and_is_written_nowhere() {
    let (machine, repository) = (Machine::new(), git_checkout());
    let urls =
        ["https://S3CRET@host.invalid/a.git", "https://host.invalid/a.git?key=S3CRET", "alice@host.invalid:a.git"];
    for url in urls {
        machine.serve(repository.path(), url);
        let ran = machine.tool(&format!("{SMALL} --llama-cpp={url}@main --out run")).ok();
        assert!(!ran.err.contains("S3CRET") && !ran.out.contains("S3CRET"), "{}", ran.err);
        machine.assert_shareable("run");
        has(&read(machine.path("alice/run/report.md")), &["host.invalid"]);
        machine.tool("emit run").ok();
    }
}

#[test]
fn paths_do_not_name_the_user_and_still_lead_to_the_tree() {
    let machine = Machine::new();
    let in_home = format!("file://{}@main", machine.path("alice/b").display());
    let in_scratch = machine.path("scratch/alice/c").display().to_string();
    for (place, named) in [("alice/a", "a"), ("alice/b", &in_home), ("scratch/alice/c", &in_scratch)] {
        std::fs::rename(git_checkout().keep(), machine.path(place)).unwrap();
        machine.tool(&format!("{SMALL} --llama-cpp {named} --out={}", machine.path("alice/run").display())).ok();
        machine.assert_shareable("run");
        machine.tool("cache clear").ok();
        machine.tool("emit run").ok();
    }
    has(&read(machine.path("alice/run/report.md")), &["--out=~/run", "/scratch/$USER/c"]);
}

#[test]
fn what_an_earlier_journal_has_reaches_neither_a_report_nor_a_copy_nor_doctors_file() {
    let machine = Machine::new();
    let words = format!(r#""sweep","https://S3CRET@host.invalid/a","{}""#, machine.path("alice/m.gguf").display());
    let journal = read(repository("tests/fixtures/journal-v1.jsonl")).replace("\"sweep\"", &words);
    std::fs::write(machine.path("alice/old.jsonl"), journal).unwrap();
    machine.tool("emit old.jsonl --out run").ok();
    machine.assert_shareable("run");

    std::fs::create_dir(machine.path("alice/bug")).unwrap();
    let mut doctor = command("doctor --run ../old.jsonl");
    doctor.current_dir(machine.path("alice/bug")).env("HOME", machine.path("alice")).env("HSA_XNACK", "1");
    doctor.env("MMQ_TUNE_CACHE", "/home/alice/cache").env("NVCC_APPEND_FLAGS", "-DKEY=S3CRET");
    run(doctor.envs(["AMD_API_KEY", "CUDA_LICENSE", "GGML_TOKEN", "MMQ_TUNE_PASS"].map(|name| (name, "S3CRET")))).ok();
    machine.assert_shareable("bug");
    let file = std::fs::read_dir(machine.path("alice/bug")).unwrap().next().unwrap().unwrap();
    has(&read(file.path()), &["HSA_XNACK=1", "NVCC_APPEND_FLAGS is set", "~/m.gguf"]);
}
