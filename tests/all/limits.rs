//! Inputs that are small on disk and huge once read. Each is refused within 2 GB.

use std::path::Path;
use std::process::Command;

use crate::support::*;

fn capped(folder: impl AsRef<Path>, line: &str) -> Ran {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -v 2000000 && exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_mmq-tune")]);
    let ran = run(shell.args(line.split(' ')).current_dir(&folder).env("CUDA_VISIBLE_DEVICES", ""));
    assert!(ran.out.len() + ran.err.len() < 5000, "the message repeats the input");
    ran
}

#[test]
fn a_journal_that_unpacks_to_gigabytes_or_never_ends_is_refused() {
    let folder = scratch();
    let journal = read(repository("tests/fixtures/journal-v1.jsonl"));
    let batch = journal.lines().find(|line| line.starts_with("{\"at\"")).unwrap();
    let pack = |text: &str| zstd::encode_all(text.as_bytes(), 1).unwrap();
    let mebibyte = pack(&format!("{batch}\n").repeat((1 << 20) / batch.len()));
    std::fs::write(folder.path().join("run.jsonl.zst"), [pack(&journal), mebibyte.repeat(700)].concat()).unwrap();
    for line in ["emit .", "doctor --run ."] {
        capped(&folder, line).fails(1, &["run.jsonl.zst", "larger than the limit", "zstd -d"]);
    }

    std::fs::File::create(folder.path().join("run.jsonl")).unwrap().set_len(600 << 20).unwrap();
    capped(&folder, "emit .").fails(1, &["limit of 512 MiB"]);
    capped(scratch(), "emit /dev/zero --out out").fails(1, &["no journal"]);
}

#[test]
fn a_spec_of_repeated_ranges_or_with_no_end_is_refused() {
    let folder = scratch();
    for (spec, words) in [
        (format!("ubatch = '{}'", "1-16384,".repeat(12_000)), "limit of 1024 in a list"),
        (format!("ubatch = [{}]", "'1-16384',".repeat(10_000)), "limit of 4096 values"),
        (format!("ubatch = [{}]", "'1-16384,1-16384',".repeat(4000)), "limit of 256"),
        (format!("model = '{}'", "x".repeat(2 << 20)), "limit of 1 MiB"),
    ] {
        std::fs::write(folder.path().join("s.toml"), spec).unwrap();
        capped(&folder, "plan --arch sm_90 --spec s.toml").fails(1, &[words]);
    }
    capped(&folder, "plan --arch sm_90 --spec /dev/zero").fails(1, &["limit of 1 MiB"]);
    for flag in ["--model", "--imatrix"] {
        capped(&folder, &format!("plan --arch sm_90 {flag} /dev/zero")).fails(1, &["a device; pass a .gguf file"]);
    }
}

#[test]
fn a_row_that_is_too_long_too_deep_or_grows_without_end_is_refused() {
    let folder = bundled_checkout();
    let cuda = folder.path().join(CUDA_DIR);
    let macros: String = (1..40).map(|level| format!("#define M{level} M{0} + M{0}\n", level - 1)).collect();
    let functions =
        "int twice(int n) { return n ? twice(n - 1) + twice(n - 1) : 1; }\nint again(int n) { return again(n); }";
    let header = read(cuda.join("mmq.cuh"));
    std::fs::write(cuda.join("mmq.cuh"), format!("{header}\n#define M0 0\n{macros}{functions}\n")).unwrap();
    let table = read(cuda.join("mmq-config-gcn.cuh"));
    for (nthreads, words) in [
        (format!("{}256", "0+".repeat(100_000)), "limit of 20000 tokens"),
        (format!("{}256", "0+".repeat(5000)), "limit of 2000 operators"),
        (format!("{}256", "0+".repeat(1500)), "limit of 400 levels"),
        (format!("{}256{}", "(".repeat(5000), ")".repeat(5000)), "nests too deeply"),
        ("M39".into(), "limit of 20000 tokens"),
        ("twice(40)".into(), "limit of 100000 steps"),
        ("again(1)".into(), "limit of 400 levels"),
    ] {
        std::fs::write(cuda.join("mmq-config-gcn.cuh"), table.replacen(" 256,", &format!(" {nthreads},"), 1)).unwrap();
        capped(&folder, "plan --arch gfx906 --llama-cpp .").fails(1, &["mmq-config-gcn.cuh:2: ", words]);
    }
}
