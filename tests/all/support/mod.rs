pub mod gguf;
pub mod model_gpu;
pub mod patches;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

pub const CUDA_DIR: &str = "ggml/src/ggml-cuda";

pub fn scratch() -> TempDir {
    tempfile::tempdir().unwrap()
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A folder that lasts between test runs.
pub fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// The bundled kernel sources as a checkout, to edit.
pub fn bundled_checkout() -> TempDir {
    let folder = scratch();
    for (name, text) in &model_gpu::TREE.files {
        let path = folder.path().join("ggml").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

/// Replaces the first `from` in a file, which must have one.
pub fn edit(path: impl AsRef<Path>, from: &str, to: &str) {
    let text = read(&path);
    assert!(text.contains(from), "{} has no `{from}`", path.as_ref().display());
    std::fs::write(path, text.replacen(from, to, 1)).unwrap();
}

pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Ran {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self
    }

    /// It ended with this code and said all of this, without a panic.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Ran {
        let said = format!("{}{}", self.out, self.err);
        assert!(self.code == Some(code) && !said.contains("panicked"), "exit {:?}: {said}", self.code);
        has(&said, words);
        self
    }

    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok().out).unwrap()
    }
}

#[track_caller]
pub fn has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no `{word}` in: {}", text.chars().take(6000).collect::<String>());
    }
}

pub fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { code: output.status.code(), out: text(&output.stdout), err: text(&output.stderr) }
}

/// The binary, with the words of `line` as its arguments. It sees no NVIDIA GPU, even where there is one.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mmq-tune"));
    command.args(shlex::split(line).unwrap()).env("MMQ_TUNE_CACHE", kept("cache")).env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub fn tool(line: &str) -> Ran {
    tool_in(scratch(), line)
}

pub fn tool_in(folder: impl AsRef<Path>, line: &str) -> Ran {
    run(command(line).current_dir(&folder))
}

pub fn csv_rows(path: impl AsRef<Path>) -> Vec<HashMap<String, String>> {
    csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}

pub fn git(folder: &TempDir, line: &str) -> Ran {
    let mut git = Command::new("git");
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").args(["-c", "user.name=Test", "-c", "user.email=test@example.com"]);
    run(git.args(line.split(' ')).current_dir(folder)).ok()
}

/// The same as [`bundled_checkout`], with one commit.
pub fn git_checkout() -> TempDir {
    let folder = bundled_checkout();
    for line in ["init -q -b main", "add .", "commit -qm stock"] {
        git(&folder, line);
    }
    folder
}

pub fn git_apply(checkout: impl AsRef<Path>, patch: impl AsRef<OsStr>) {
    run(Command::new("git").args(["apply", "--whitespace=nowarn"]).arg(patch).current_dir(&checkout)).ok();
}

/// A journal of an invented card, on which BLAS takes `factor` times as long.
pub fn with_slower_blas(journal: &str, factor: u64) -> String {
    let slowed = |line: &str| {
        let mut record: serde_json::Value = serde_json::from_str(line).unwrap();
        let candidates = record.get_mut("ns").and_then(|ns| ns.as_object_mut()).into_iter().flatten();
        let of_blas = candidates.filter(|(name, _)| name.starts_with("blas"));
        for ns in of_blas.flat_map(|(_, samples)| samples.as_array_mut().unwrap()) {
            *ns = (ns.as_u64().unwrap() * factor).into();
        }
        record.to_string().replace("H100 80GB HBM3", "H200") + "\n"
    };
    journal.lines().map(slowed).collect()
}

/// An H100 run that timed every row. It has fewer levers than the bundled recording, and replays much sooner.
pub const EXHAUSTIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/h100-exhaustive.jsonl.zst");

/// The folder of one replay of it, for the tests that only read it.
pub static REPLAYED: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = kept("replayed");
    _ = std::fs::remove_dir_all(&folder);
    run(command(&format!("sweep --replay {EXHAUSTIVE} --out")).arg(&folder)).ok();
    folder
});

/// The same for the bundled recording, which has timed BLAS in bf16 and so gives it work.
#[cfg(feature = "hip")]
pub static REPLAYED_WITH_BLAS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = kept("replayed-with-blas");
    _ = std::fs::remove_dir_all(&folder);
    run(command("sweep --replay --types q4_K,q8_0 --out").arg(&folder)).ok();
    folder
});

/// A run folder as d09c09b wrote it, less the outputs that no command reads: 25 types on an H100 and ggml 0.26.
pub static RELEASED_RUN: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = kept("released-run");
    _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    for entry in std::fs::read_dir(repository("tests/fixtures/run-d09c09b")).unwrap() {
        let (name, bytes) = entry.map(|entry| (entry.file_name(), std::fs::read(entry.path()).unwrap())).unwrap();
        match name.to_str().unwrap().strip_suffix(".zst") {
            Some(plain) => std::fs::write(folder.join(plain), zstd::decode_all(bytes.as_slice()).unwrap()).unwrap(),
            None => std::fs::write(folder.join(name), bytes).unwrap(),
        }
    }
    folder
});
