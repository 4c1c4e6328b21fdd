//! `optimize` from end to end: a sweep on the test runtime, real CMake, and llama.cpp's CPU server with an invented clock.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use itertools::Itertools;
use mmq_tune::domain::ModelObservation::{Calls, Trial};
use mmq_tune::journal::Run;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::amd::on_test_gpu;
use super::refine::toy_bench;
use super::support::*;

const SPEC: &str = r#"
types = "q4_K"
levers = ["table", "dispatch"]
ubatch = [64, 8192]
no-grid = true
setting = ["nthreads=64,I=32"]
"#;
const KNOBS: &str = "[knob.columns]\nfile = 'toy.cu'\nfind = 'toy_columns = 4'\ntry = ['toy_columns = 2']\n";
/// It leaves us no setting to choose, which is quicker.
const SETTLED: &str = "GGML_OP_OFFLOAD_MIN_BATCH=32 GGML_CUDA_GRAPH_OPT=0 -ub 512 -c 512 -np 1";
const GAINING: [(&str, &str); 2] = [("TEST_SPEED", "1500"), ("TEST_HOST_SPEED", "1200")];

/// A folder with a tree, `my model.gguf` and a spec for a short sweep.
fn owners_folder() -> TempDir {
    let folder = toy_bench();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("my model.gguf"), gguf::tiny_model("mine", 256, 1)).unwrap();
    std::fs::write(path("short.toml"), SPEC).unwrap();
    std::fs::create_dir(path("cache")).unwrap();
    std::os::unix::fs::symlink(kept("cache/modules"), path("cache/modules")).unwrap();
    folder
}

fn optimize(folder: &TempDir, flags: &str, environment: &[(&str, &str)]) -> Ran {
    let short = "--llama-cpp 'llama é' --cache cache --spec short.toml --ubatch 512,1024,2048 --rounds 2 --jobs 2";
    run(on_test_gpu(folder, &format!("optimize --prefix bin {short} {flags}"), environment).env("TEST_ONE_CACHE", "1"))
}

fn starts(folder: &TempDir) -> Vec<String> {
    read(folder.path().join("starts")).lines().map(str::to_owned).collect()
}

/// Has a script's server answer, among libraries that it must not load. Returns how the server was started.
fn answer_of(folder: &TempDir, script: &str) -> String {
    let downloads = scratch();
    std::fs::write(downloads.path().join("libclock.so"), "not a library").unwrap();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("exec {script} --port {port}")]).current_dir(&downloads).stderr(Stdio::null());
    let mut server = command.env("LD_LIBRARY_PATH", downloads.path()).env("TMPDIR", folder.path()).spawn().unwrap();
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let ask = |_| {
        std::thread::sleep(Duration::from_millis(100));
        let request = agent.post(format!("http://127.0.0.1:{port}/completion")).header("Authorization", "Bearer k3y");
        request.send_json(json!({"prompt": "hello", "n_predict": 3, "grammar": "root ::= [a-z]{9}"})).ok()
    };
    let answer: Option<Value> = (0..300).find_map(ask).map(|mut answer| answer.body_mut().read_json().unwrap());
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!(answer.expect("no answer")["tokens_predicted"], 3);
    starts(folder).pop().unwrap()
}

/// How many pairs of a model and a build `refine` has taken samples of.
fn stamps_of_refined(folder: &TempDir) -> usize {
    let run = Run::open(&folder.path().join("bin/tuning")).unwrap();
    let stamps = run.of_models.iter().map(|(Calls { model, .. } | Trial { model, .. })| model);
    stamps.unique().count()
}

fn printed_script(ran: &Ran) -> &str {
    ran.out.lines().last().unwrap()
}

fn speeds(model: &Value, test: &str) -> [f64; 3] {
    let test = model["tests"].as_array().unwrap().iter().find(|one| one["test"] == test).expect(test);
    ["stock", "stock_with_settings", "patched_with_settings"]
        .map(|column| (test[column].as_f64().unwrap() * 10.0).round() / 10.0)
}

#[test]
fn a_pasted_command_line_gets_settings_patches_and_a_script() {
    let folder = owners_folder();
    let path = |name: &str| folder.path().join(name);
    let listing = || run(Command::new("find").arg(path("llama é")).args(["-printf", "%p %T@\n"])).out;
    let before = listing();
    std::fs::write(path("knobs.toml"), KNOBS).unwrap();
    let line = "MINE='a b' ./llama-server -m 'my model.gguf' -md 'my model.gguf' -c 8192 -np 2 --jinja -ngl auto \
                --flash-attn -ctk Q8_0 -ot 'attn_k=cpu' -d 300 --host 127.0.0.1 --port=9 --api-key k3y";
    let flags = format!("--knobs knobs.toml -D 'TEST_OPTION=, my option' -- {line}");
    let machine = [&GAINING[..], &[("TEST_SLOW_BUS", "1"), ("TEST_MOST_UBATCH", "1024")]].concat();

    let first = optimize(&folder, &flags, &machine).ok();
    has(&first.err, &["should take about", "building stock", "-ub 2048\n  that is left out", "out of memory"]);
    has(
        &first.out,
        &[
            "The build has table.patch, dispatch.patch, knobs.patch.",
            "my-model, with -ub 1024, GGML_OP_OFFLOAD_MIN_BATCH=129:",
            "Left out GGML_CUDA_GRAPH_OPT=1: it is slower at tg64 @ d300",
        ],
    );
    assert_eq!(listing(), before);
    let timed = starts(&folder);
    let is_ours = |start: &String| start.contains("[--host] [127.0.0.1]") && !start.contains("[9]");
    assert!(timed[..timed.len() - 1].iter().all(|start| is_ours(start) && start.contains("[-np] [2]")), "{timed:?}");
    let shared = [read(path("bin/tuning/report.md")), read(path("bin/tuning/run.jsonl")), first.err.clone()];
    has(&shared[0], &["by llama-server", "## Tuned on whole models\n\nEach knob alone, on stock,", "--on-stock"]);
    assert!(shared.iter().all(|text| !text.contains("k3y")));
    let mode = |name: &str| path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!([mode("bin/start-my-model"), mode("bin/.mmq-tune-models")], [0o700, 0o600]);

    // The prefix knows all that, and measures nothing again.
    std::fs::write(path("bin/notes.txt"), "mine").unwrap();
    let again = optimize(&folder, "--json", &machine);
    assert!(!again.err.contains("building") && !again.err.contains("round 1"), "{}", again.err);
    let model = &again.json()["models"][0];
    // 64 tokens take 1538.4 ms with copied weights and 722.4 ms on the CPU, in the model and again in its draft.
    assert_eq!(speeds(model, "pp64"), [20.8, 44.3, 66.4]);
    assert_eq!(read(path("bin/notes.txt")), "mine");

    std::fs::rename(path("cache"), path("gone")).unwrap();
    has(
        &answer_of(&folder, printed_script(&first)),
        &[
            "table 1, host 1, my option HIP_VISIBLE_DEVICES=0 GGML_OP_OFFLOAD_MIN_BATCH=129 MINE=a b [-m]",
            "[-ngl] [auto] [--flash-attn] [on] [-ctk] [q8_0] [-ot] [attn_k=CPU] [--host]",
            "[--port] [9] [--api-key] [k3y] [-ub] [1024]",
        ],
    );
}

#[test]
fn what_loses_or_is_wrong_or_stays_in_doubt_is_left_out() {
    let folder = owners_folder();
    let path = |name: &str| folder.path().join(name);
    let with = |threads: u32, environment: &[(&str, &str)]| {
        optimize(&folder, &format!("--model 'my model.gguf' -- {SETTLED} -t {threads}"), environment).ok()
    };

    let slower = with(1, &[("TEST_SPEED", "900"), ("TEST_HOST_SPEED", "1200")]);
    has(&slower.out, &["Left out table.patch: for my-model, it is slower at pp64: 0.90x", "1.20x"]);
    has(&answer_of(&folder, printed_script(&slower)), &["table 0, host 1"]);
    // Stock takes turns with each of the three builds anew.
    assert_eq!(slower.err.matches("round 1: stock").count(), 3, "{}", slower.err);

    // Another model under the same name is not one that was timed.
    std::fs::copy(path("my model.gguf"), path("download")).unwrap();
    std::fs::rename(path("download"), path("my model.gguf")).unwrap();
    let noisy = with(1, &[("TEST_SPEED", "1400"), ("TEST_HOST_SPEED", "983"), ("TEST_NOISE", "28")]);
    has(&noisy.out, &["Left out dispatch.patch: for my-model, 16 rounds rule out no loss at tg8", "1.40x"]);

    // Nor is a build with other options, under other variables, or of a tree that has changed outside ggml.
    for (speed, variable) in [("1300", ("CXXFLAGS", "-DOTHER")), ("1250", ("GGML_CUDA_DISABLE_GRAPHS", "1"))] {
        has(&with(1, &[("TEST_SPEED", speed), variable]).out, &[&format!("1.{}x", &speed[1..3])]);
    }
    edit(path("llama é/shim.cpp"), "#include \"llama.h\"", "// pulled\n#include \"llama.h\"");
    let harmful = with(1, &[&GAINING[..], &[("TEST_HARM", "1")]].concat());
    has(
        &harmful.out,
        &["Left out table.patch: for my-model, with a cache of iq4_nl without flash attention, it fails"],
    );

    let wrong = with(2, &[("TEST_LOGITS", "1")]);
    has(&wrong.out, &["Left out table.patch: for my-model, its logits differ", "so this is stock llama.cpp"]);
    has(&answer_of(&folder, printed_script(&wrong)), &["table 0, host 0"]);

    // This knob's variant compiles, and its patch breaks another file.
    std::fs::write(path("knobs.toml"), KNOBS).unwrap();
    let refusal = "file(READ ggml/src/ggml-cuda/toy.cu TOY_TEXT)\nif (TOY_TEXT MATCHES \"toy_columns = 2\")\n\
                   target_compile_options(llama PRIVATE -include missing.h)\nendif()\nif (LLAMA_BUILD_TOOLS)";
    edit(path("llama é/CMakeLists.txt"), "if (LLAMA_BUILD_TOOLS)", refusal);
    let unbuilt = optimize(&folder, "--knobs knobs.toml", &GAINING).ok();
    has(&unbuilt.out, &["Left out knobs.patch: it does not compile", "missing.h", "has table.patch, dispatch.patch."]);

    // With a stock server at hand, it refuses a line before any long step, and the prefix stays as it is.
    let kept = read(path("bin/.mmq-tune-models"));
    let refused = optimize(&folder, "--model 'my model.gguf' -- --no-such-flag", &[]);
    let refused = refused.fails(1, &["stock llama-server cannot serve my-model", "invalid argument: --no-such-flag"]);
    assert!(!refused.err.contains("patch") && read(path("bin/.mmq-tune-models")) == kept, "{}", refused.err);

    std::fs::remove_file(path("bin/llama-cli")).unwrap();
    std::fs::write(path("bin/llama-cli"), "my own build").unwrap();
    optimize(&folder, "", &[]).fails(1, &["has llama-cli, which mmq-tune did not put there"]);
    assert_eq!(read(path("bin/llama-cli")), "my own build");
}

#[test]
fn on_a_small_gpu_the_cpus_noise_costs_no_patch_and_other_noise_no_build() {
    let folder = owners_folder();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("large.gguf"), gguf::tiny_model("large", 256, 3)).unwrap();
    std::fs::write(path("knobs.toml"), KNOBS).unwrap();
    let room = gguf::tiny_model("large", 256, 2).len().to_string();
    let with = |line: &str, noise: &[(&str, &str)]| {
        let host = [("TEST_SPEED", "1400"), ("TEST_SLOW_BUS", "1"), ("TEST_GPU_BYTES", &room)];
        optimize(&folder, &format!("--knobs knobs.toml -- {line} -m large.gguf"), &[&host, noise].concat()).ok()
    };

    let ran = with("GGML_CUDA_GRAPH_OPT=0 -c 2048 -np 1", &[("TEST_NOISE", "300"), ("TEST_DISPLACED", "600")]);
    has(&ran.err, &["large: its first 2 layers fit", "columns: 1 rule(s) in knobs.patch", "trial 1: patched -ub 1024"]);
    // A ubatch that gains nowhere is not worth a word.
    assert!(!ran.out.contains("-ub 1024"), "{}", ran.out);
    has(
        &ran.out,
        &[
            "Left out table.patch, dispatch.patch, knobs.patch: for large, timed as large-first-2-layers, \
             the times vary too much to rule out a loss at tg32",
            "large, with GGML_OP_OFFLOAD_MIN_BATCH=129:",
        ],
    );
    let is_untimed = |line: &&str| line.contains("tg32") && line.matches('–').count() == 3;
    assert_eq!(ran.out.lines().filter(is_untimed).count(), 2, "{}", ran.out);
    // Stock is installed, so the setting's speed stands once, and not as a patched one too.
    let short_prompt = ran.out.lines().find(|line| line.trim_start().starts_with("pp64")).unwrap();
    assert_eq!(short_prompt.split_whitespace().position(|cell| cell == "–"), Some(3), "{short_prompt}");
    let builds = ["building stock", "building patched"].map(|words| ran.err.matches(words).count());
    assert!(builds == [1, 1] && !ran.err.contains("round 5"), "{}", ran.err);
    has(&answer_of(&folder, printed_script(&ran)), &["table 0, host 0"]);

    let written_at =
        || run(Command::new("find").arg(path("cache/builds")).args(["-name", "toy.cu", "-printf", "%T@"])).out;
    let first_written = written_at();

    // Neither a ubatch that displaces weights nor one lucky start gets as far as the rounds.
    let ran = with("-c 2048 -np 1 -lv 1 --log-disable", &[("TEST_HOST_SPEED", "1040"), ("TEST_CPU_NOISE", "100")]);
    has(&ran.err, &["trial 2: patched GGML_OP_OFFLOAD_MIN_BATCH=129 GGML_CUDA_GRAPH_OPT=1"]);
    has(
        &ran.out,
        &[
            "The build has table.patch, dispatch.patch, knobs.patch.",
            "large, with GGML_OP_OFFLOAD_MIN_BATCH=129:\nLeft out -ub 1024: it pushes",
            "Timed as large-first-2-layers, none loses:\n  tg32: 1.04x",
        ],
    );
    assert!(starts(&folder).iter().all(|start| !start.contains("[-lv]") && !start.contains("[--log-disable]")));
    assert!(["on stock", "round 3", "-ub 2048"].iter().all(|words| !ran.err.contains(words)), "{}", ran.err);

    // To refine on stock has left the patched kernel's file alone, which the next build would else compile again.
    has(&ran.err, &["compiling the probes"]);
    assert!(!first_written.is_empty() && written_at() == first_written);

    // The GPU part would not show what patches cost by the room that they take.
    let line = "GGML_OP_OFFLOAD_MIN_BATCH=32 GGML_CUDA_GRAPH_OPT=0 -ub 512 -c 2048 -np 1";
    let greedy = with(line, &[("TEST_HOST_SPEED", "1080"), ("TEST_CPU_NOISE", "400"), ("TEST_GREEDY", "1")]);
    has(&greedy.out, &["for large, the times vary too much"]);

    // After one bad start the interval stays wide, but the mean recovers.
    std::fs::remove_file(path("starts")).unwrap();
    let unlucky = with(&format!("{line} --seed 2"), &[("TEST_HOST_SPEED", "1040"), ("TEST_BAD_START", "340")]);
    has(&unlucky.out, &["The build has table.patch, dispatch.patch, knobs.patch."]);
    assert!(unlucky.err.contains("round 6") && !unlucky.err.contains("round 7"), "{}", unlucky.err);

    let slower = with(&format!("{line} --seed 1"), &[("TEST_HOST_SPEED", "980"), ("TEST_CPU_NOISE", "50")]);
    has(
        &slower.out,
        &["Left out dispatch.patch: for large, timed as large-first-2-layers, it is slower at tg32: 0.98x"],
    );
    assert_eq!(run(Command::new("find").arg(path("cache/builds")).args(["-name", "*.gguf"])).out, "");
}

#[test]
fn a_second_model_joins_the_prefix_and_an_update_carries_the_tuning() {
    let folder = owners_folder();
    let path = |name: &str| folder.path().join(name);
    std::fs::write(path("other.gguf"), gguf::tiny_model("other", 512, 1)).unwrap();
    let slow_at_first = [&GAINING[..], &[("TEST_COLD_START", "1")]].concat();
    std::fs::write(path("knobs.toml"), KNOBS).unwrap();
    let first = optimize(&folder, &format!("--knobs knobs.toml --model 'my model.gguf' -- {SETTLED}"), &slow_at_first);
    has(&first.ok().out, &["The build has table.patch, dispatch.patch, knobs.patch."]);
    let (refined_alone, first_table) = (stamps_of_refined(&folder), read(path("bin/tuning/table.patch")));
    // This batch reaches another row.
    edit(path("short.toml"), "[64, 8192]", "[64, 128, 8192]");
    let line = format!("LLAMA_ARG_CACHE_TYPE_K=q4_0 LLAMA_ARG_CACHE_TYPE_V=q8_0 {SETTLED} -ctv f16");
    let joined = optimize(&folder, &format!("--model other.gguf -- {line}"), &GAINING).ok();
    has(&joined.out, &["\nmy-model, with", "\nother, with", "q4_0 and f16 cache"]);
    has(&read(path("bin/tuning/results.csv")), &["MUL_MAT_ID,q4_K,256,256,", "MUL_MAT_ID,q4_K,256,512,"]);
    let first_round_of = |model: &str| joined.err.find(&format!("{model}, round 1")).expect(model);
    assert!(first_round_of("other") < first_round_of("my-model"), "{}", joined.err);
    // The first model's samples of the knob still count, although the build has changed.
    assert_ne!(read(path("bin/tuning/table.patch")), first_table);
    assert_eq!((refined_alone, stamps_of_refined(&folder)), (1, 2));
    let mine = answer_of(&folder, path("bin/start-my-model").to_str().unwrap());
    assert!(mine.contains("table 1, host 1") && !mine.contains("q4_0"), "{mine}");

    edit(path("llama é").join(CUDA_DIR).join("quantize.cu"), "#include", "static int pulled;\n#include");
    optimize(&folder, "", &GAINING).fails(1, &["have changed since they were tuned; pass --update"]);
    let uneven = [&GAINING[..], &[("TEST_BUSY_SPELL", "1"), ("TEST_DRAFT_LUCK", "1")]].concat();
    let updated = optimize(&folder, "--update", &uneven).ok();
    has(
        &updated.out,
        &["The build has table.patch, dispatch.patch, knobs.patch.", "\nmy-model, with", "\nother, with"],
    );
    has(&read(path("bin/tuning/report.md")), &["--from=bin/tuning/carried"]);
    // Both servers have had the same tokens, although one has repeated the prompts before more often.
    let deep_generation = updated.out.lines().filter(|line| line.contains("tg8 @"));
    assert_eq!(deep_generation.filter(|line| line.contains("1.20x (1.20 to 1.20)")).count(), 2, "{}", updated.out);

    std::fs::remove_file(path("other.gguf")).unwrap();
    has(&optimize(&folder, "", &GAINING).ok().err, &["other.gguf is gone"]);
    assert!(!path("bin/start-other").exists() && path("bin/start-my-model").exists());

    let held = std::fs::File::open(path("bin")).unwrap();
    held.lock().unwrap();
    optimize(&folder, "", &[]).fails(1, &["another mmq-tune is working on"]);
}

#[test]
fn gpus_of_two_generations_each_get_a_tuning_in_one_build() {
    let folder = owners_folder();
    let machine = [&GAINING[..], &[("TEST_HIP_DEVICES", "gfx1100,gfx1036i,gfx1151")]].concat();
    let both = optimize(&folder, &format!("--model 'my model.gguf' -- {SETTLED}"), &machine).ok();
    let patch = read(folder.path().join("bin/tuning/merged/table.patch"));
    has(&patch, &["mmq-config-rdna3.cuh", "mmq-config-rdna3-5.cuh"]);
    has(&answer_of(&folder, printed_script(&both)), &["table 1, host 1 HIP_VISIBLE_DEVICES=0,2 "]);
}

#[test]
fn all_that_is_missing_shows_before_any_long_step() {
    let folder = checkout(NEW_TREE);
    let path = |name: &str| folder.path().join(name);
    let write_model = |name: &str, architecture: &str, ty: u32| {
        let tensors: [(&str, &[u64], u32); 2] =
            [("blk.0.attn_q.weight", &[256, 256], gguf::Q4_K), ("blk.0.attn_k.weight", &[256, 256], ty)];
        let header = gguf::of_architecture(architecture, &[], &tensors);
        std::fs::write(path(name), [header, vec![0; 1 << 20]].concat()).unwrap();
    };
    write_model("small.gguf", "llama", gguf::Q4_K);
    write_model("foreign-type.gguf", "llama", 139);
    write_model("unknown.gguf", "of-next-year", gguf::Q4_K);
    let outside = scratch();
    let optimize = |flags: &str, environment: &[(&str, &str)]| {
        let line = format!(
            "optimize --llama-cpp . --jobs 1 --cache {0}/cache --prefix {0}/bin {flags}",
            outside.path().display()
        );
        run(&mut on_test_gpu(&folder, &line, environment))
    };

    let refusals = [
        ("", "name a model with --model, or with -m"),
        ("--model Llama-3-8B", "needs its weights"),
        ("--model small.gguf -- -m small.gguf", "named both with --model and after `--`"),
        ("-- small.gguf", "pass llama-server's command line there"),
        ("-- HIP_VISIBLE_DEVICES=0 llama-server -m small.gguf", "pass --device"),
        ("--model small.gguf -- -ngl", "-ngl needs a value"),
        ("--model small.gguf -- -ot attn=FOO", "names the buffer `FOO`"),
        ("--model small.gguf -- -ot attn=ROCm1", "a number below 1"),
        ("--model small.gguf -- -ctv q8_0 -fa off", "needs flash attention"),
        ("--model small.gguf -- LLAMA_ARG_FLASH_ATTN=off -ctv q8_0", "needs flash attention"),
    ];
    refusals.iter().for_each(|(flags, cause)| _ = optimize(flags, &[]).fails(1, &[cause]));
    optimize("--model small.gguf -D GGML_CUDA_GRAPHS", &[]).fails(2, &["write NAME=VALUE"]);
    let only_a_shell = scratch();
    for program in ["sh", "nice", "ld", "rm", "sleep"] {
        std::os::unix::fs::symlink(which::which(program).unwrap(), only_a_shell.path().join(program)).unwrap();
    }
    optimize("--model small.gguf", &[("PATH", only_a_shell.path().to_str().unwrap())]).fails(1, &["install cmake"]);
    optimize("--model small.gguf", &[]).fails(1, &["no include/llama.h"]);
    let mut copy = Command::new("cp");
    run(copy.arg("-r").args(["include", "src"].map(|part| tree(NEW_TREE).join(part))).arg(folder.path())).ok();
    optimize("--model small.gguf", &[]).fails(1, &["lacks the sources of llama-server"]);
    run(Command::new("cp").arg("-r").arg(repository("tests/all/toolchain/support/llama/.")).arg(folder.path())).ok();
    optimize("--model foreign-type.gguf", &[]).fails(1, &["weights of type 139", "pass a newer llama.cpp"]);
    optimize("--model unknown.gguf", &[]).fails(1, &["the architecture `of-next-year`"]);
    optimize("--model small.gguf --out run", &[]).fails(1, &["lies within the checkout"]);
    assert!(!outside.path().join("bin").exists() && !path("run").exists());
}
