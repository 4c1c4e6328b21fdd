//! `compare`, on real output of llama-bench and on invented tables.

use std::io::Write;
use std::str::FromStr;

use mmq_tune::compare::{Threshold, parse};
use proptest::prelude::*;
use serde_json::json;

use crate::support::*;

const BASE: &str = "\
ggml_cuda_init: found 1 CUDA devices:
| model | size | backend | n_ubatch | test | t/s |
| --- | ---: | --- | ---: | ---: | ---: |
| m Q4_K - Medium | 1 GiB | CUDA | 16 | pp512 | 100.00 ± 2.00 |
| m Q4_K - Medium | 1 GiB | CUDA | 64 | pp512 @ d512 | 200.00 ± 0.20 |
| m Q4_K - Medium | 1 GiB | CUDA | 99 | tg128 | 50.00 ± 0.10 |

build: abc1234 (1)
";

const BATCHED: &str = "\
main: n_kv_max = 4096, n_batch = 2048, n_ubatch = 512

|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|   128 |      8 |    1 |    136 |    0.200 |   640.00 |    0.200 |    40.00 |    0.400 |   340.00 |
|   128 |      8 |    2 |    272 |    0.320 |   800.00 |    0.250 |    64.00 |    0.570 |   477.19 |
";

fn compare(base: impl AsRef<[u8]>, new: impl AsRef<[u8]>, flags: &str) -> Ran {
    let folder = scratch();
    std::fs::write(folder.path().join("old.txt"), base).unwrap();
    std::fs::write(folder.path().join("pr.txt"), new).unwrap();
    tool_in(&folder, &format!("compare old.txt pr.txt {flags}"))
}

fn changed() -> String {
    BASE.replace("100.00 ± 2.00", "125.00 ± 2.50").replace("200.00", "160.00").replace("| 99 |", "| 98 |")
}

fn fixture(path: &str) -> String {
    read(repository(&format!("tests/fixtures/{path}")))
}

/// `BASE` with more lines after its first row.
fn interrupted(lines: &str) -> String {
    BASE.replace("± 2.00 |\n", &format!("± 2.00 |\n{lines}\n"))
}

/// A row of llama-bench's jsonl.
fn jsonl(file: &str, bytes: u64, speed: f64) -> String {
    let row = json!({
        "model_filename": file, "model_type": "m", "model_size": bytes, "n_prompt": 512, "n_gen": 0, "avg_ts": speed
    });
    format!("{row}\n")
}

#[track_caller]
fn speedups(base: &str, new: &str) -> Vec<f64> {
    let result = compare(base, new, "--format json").json();
    assert_eq!(result["only_base"], json!([]));
    assert_eq!(result["only_new"], json!([]));
    result["rows"].as_array().unwrap().iter().map(|row| row["speedup"].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_reads_as(text: impl AsRef<[u8]>, clean: &str) {
    let shown = String::from_utf8_lossy(text.as_ref());
    assert_eq!(compare(&text, clean, "--format json").json(), compare(clean, clean, "--format json").json(), "{shown}");
}

#[test]
fn the_table_has_intervals_verdicts_the_mean_the_worst_row_and_rows_of_one_side() {
    // Each side's standard error is 2% / √5, and t for 8 degrees of freedom is 2.31: ±2.9%.
    let lines = [
        "| Model | Microbatch size | Test | t/s old | t/s pr | Speedup | 95% interval | Verdict |",
        "| m Q4_K_M | 16 | pp512 | 100.00 | 125.00 | 1.25 | 1.21 to 1.29 | faster |",
        "| m Q4_K_M | 64 | pp512@d512 | 200.00 | 160.00 | 0.80 | 0.80 to 0.80 | slower |",
        "Geometric mean of 2 rows: 1.00x. Worst row: 0.80x",
        "Only in old:\n\n- m Q4_K_M, 99, tg128",
        "Only in pr:\n\n- m Q4_K_M, 98, tg128",
    ];
    has(&compare(BASE, changed(), "").ok().out, &lines);
    compare(BASE, changed(), "--fail-below 0.98").fails(1, &["0.800x, below 0.98", "| Speedup |"]);
    has(
        &compare(BASE.replace("m Q4", "=1+1 Q4"), changed().replace("m Q4", "=1+1 Q4"), "--format csv").ok().out,
        &["'=1+1 Q4_K_M,16,pp512,100.0000,125.0000,1.2500,", "only-new"],
    );
}

#[test]
fn a_table_reads_the_same_as_it_is_pasted_or_saved() {
    let expected = compare(BASE, changed(), "--format json").json();
    let pasted: String = BASE
        .lines()
        .filter(|line| !line.contains("---"))
        .map(|line| line.trim_matches(['|', ' ']).replace(" | ", "\t") + "\n")
        .collect();
    for text in [
        pasted.replace(' ', "\u{a0}"),
        pasted.replace('\n', "\r"),
        pasted.replace("build:", "Total\t\t\t\t\t350\nbuild:"),
        pasted,
        format!("\u{feff}{}", BASE.replace('\n', "\r\n\r\n")),
        BASE.replace("| model", "| Model").replace("pp512 @", "pp 512 @"),
    ] {
        assert_eq!(compare(&text, changed(), "--format json").json(), expected);
    }
}

#[test]
fn a_csv_reads_the_same_after_a_spreadsheet() {
    let plain = "model_type,n_prompt,n_gen,avg_ts\nm,512,0,100\nm,0,128,10\n";
    let saved = "model_type;n_prompt;n_gen;avg_ts\r\nm;512.0;0.0;100\r\nm;0.0;128.0;10\r\nTOTAL;512;128;110\r\n";
    assert_eq!(compare(plain, saved, "--format json").json(), compare(plain, plain, "--format json").json());
}

#[test]
fn every_format_of_llama_bench_matches_every_other() {
    for format in ["md", "csv", "json", "jsonl", "sql"] {
        let output = format!("load_backend: loaded CPU backend, 1\n{}", fixture(&format!("llama-bench/tiny.{format}")));
        let result = compare(output, fixture("llama-bench/tiny.md"), "--format json").json();
        let keys: Vec<String> = result["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| format!("{}{}", row["key"]["n_ubatch"], row["key"]["test"]).replace('"', ""))
            .collect();
        assert_eq!(
            (keys.join(" "), &result["only_base"]),
            ("16pp32 16tg8 32pp32 32tg8".into(), &json!([])),
            "{format}"
        );
        assert!(result["rows"][0]["ci_low"].is_f64(), "{format}");
    }
}

#[test]
fn test_backend_ops_is_read_from_the_console_and_from_sql() {
    let parameters = "type_a=q4_K,type_b=f32,m=4096,n=512,k=14336,bs=[1,1]";
    let console = format!(
        "Backend 1/2: CUDA0\n  MUL_MAT(type_a=iq1_m,n=1): not supported\n  ADD(type=f32): 9 runs - 1.00 us/run - 48 kB/run - \x1b[1;34m9.00 GB/s\x1b[0m\n  \
         MUL_MAT({parameters}):   100 runs -  75.00 us/run -  60.13 GFLOP/run - \x1b[1;34m800.00 GFLOPS\x1b[0m\n"
    );
    let sql = format!(
        "INSERT INTO test_backend_ops (backend_name, op_name, op_params, time_us, flops) VALUES ('CUDA0', 'MUL_MAT', '{parameters}', '50.0', '1200000000000.0');"
    );
    let result = compare(&console, &sql, "--format json").json();
    let row = &result["rows"][0];
    assert_eq!(
        (&row["base"], &row["new"], &row["verdict"], &result["only_base"]),
        (&json!(0.8), &json!(1.2), &json!("unclear"), &json!([]))
    );
    compare(&console, BASE, "").fails(1, &["mix llama-bench and test-backend-ops"]);
}

#[test]
fn real_test_backend_ops_output_compares_and_its_lines_are_shapes() {
    let [console, sql] = ["txt", "sql"].map(|end| fixture(&format!("test-backend-ops/perf.{end}")));
    let result = compare(&console, &sql, "--format json").json();
    assert_eq!((result["rows"].as_array().unwrap().len(), &result["rows"][1]["base"]), (2, &json!(0.04654)));
    let experts = console
        .lines()
        .filter(|line| line.contains("MUL_MAT"))
        .map(|line| run(command("plan --json --arch sm_90 --shape").arg(line)).json()["points"][0]["experts"].clone());
    assert_eq!(experts.collect::<Vec<_>>(), [0, 32]);
    tool("plan --arch sm_90 --shape m=256,k=256,pad=4").fails(2, &["pad=4 is not supported"]);
}

#[test]
fn what_is_ambiguous_or_empty_is_refused_with_its_cause() {
    for (text, words) in [
        (String::new(), "no timings"),
        (BASE.replace("100.00", "100,00"), "`100,00` is not a number"),
        (BASE.replace("100.00 ± 2.00", "1 100.00 ± 2.00"), "`1 100.00` is not a number"),
        (BASE.replace("100.00 ± 2.00", "1'100.00"), "`1'100.00` is not a number"),
        (BASE.replace("100.00 ± 2.00", "100.00 -> 120.00"), "is not a number"),
        (BASE.replace("100.00 ± 2.00", ""), "in line 4: a number is missing"),
        (BASE.replace("100.00", "0.00"), "the speed is 0"),
        (BASE.replace("backend", "t/s"), "two columns are called `t/s`"),
        (BASE.replace("| 16 |", "| 16 | warning: slow\n"), "line 5 has"),
        (fixture("llama-bench/tiny.csv").replacen("MKL, ", "MKL,\n", 1), "line 3 has"),
        (BASE.replace(" | 50.00 ± 0.10 |", ""), "line 6 has 5 cells"),
        (BASE.replace("m Q4", "n Q4"), "no row in common"),
        (BASE.replace("n_ubatch", "n_batch"), "varies in one file"),
        ("[\n  {\n \"avg_ts\": 1,".into(), "cut short"),
    ] {
        compare(&text, BASE, "").fails(1, &[words]);
    }
}

#[test]
fn models_with_one_label_stay_apart_by_size_or_parameters() {
    let first = "| model | size | params | test | t/s |\n| m | 4.00 GiB | 7.00 B | pp512 | 400.00 |\n";
    for second in ["8.00 GiB | 7.00 B", "4.00 GiB | 9.00 B"] {
        let base = format!("{first}| m | {second} | pp512 | 100.00 |\n");
        let new = base.replace("400.00", "500.00").replace("100.00", "94.00");
        assert_eq!(speedups(&base, &new), [1.25, 0.94]);
        compare(base, new, "--fail-below 0.98").fails(1, &["0.940x"]);
    }
    compare(BASE, BASE.replace("1 GiB", "2 GiB"), "").fails(1, &["no row in common", "1.00 GiB", "2.00 GiB"]);
}

#[test]
fn models_stay_apart_by_file_but_not_by_the_machines_folder() {
    for [first, second] in [["a.gguf", "b.gguf"], ["a/m.gguf", "b/m.gguf"]] {
        let base = jsonl(first, 1, 400.0) + &jsonl(second, 1, 100.0);
        assert_eq!(speedups(&base, &(jsonl(second, 1, 94.0) + &jsonl(first, 1, 500.0))), [1.25, 0.94]);
        // Markdown names no file, so its row could be either.
        compare(base, "| model | test | t/s |\n| m | pp512 | 1.00 |\n", "").fails(1, &["varies in one file"]);
    }
    let here = jsonl("/models/a.gguf", 1, 100.0) + &jsonl("/models/b.gguf", 1, 100.0);
    assert_eq!(speedups(&here, &here.replace("/models/", r"D:\\gguf\\")), [1.0, 1.0]);
}

#[test]
fn a_size_in_bytes_matches_the_size_in_markdown() {
    let base = jsonl("a.gguf", 3 << 29, 100.0) + &jsonl("b.gguf", 5 << 20, 100.0);
    let new = "| model | size | test | t/s |\n| m | 5.00 MiB | pp512 | 50.00 |\n| m | 1.50 GiB | pp512 | 200.00 |\n";
    assert_eq!(speedups(&base, new), [2.0, 0.5]);
}

#[test]
fn a_setting_matches_its_short_name_in_markdown() {
    let base = "model_type,no_kv_offload,n_prompt,avg_ts\nm,0,8,100\nm,1,8,10\n";
    let new = "| model | nkvo | test | t/s |\n| m | 1 | pp8 | 20.00 |\n| m | 0 | pp8 | 100.00 |\n";
    assert_eq!(speedups(base, new), [1.0, 2.0]);
}

#[test]
fn log_lines_and_other_tables_are_not_rows() {
    for lines in [
        "| loaded 12 tensors |  |  |  |  |  |",
        "| build: abc1234 (1) |  |  |  |  |  |\n|---|---|---|---|---|---|",
        "|---|---|---|---|---|---|",
        "| step 1 | 2 | 3 | 4 | 5 | 6 |",
        "loading | 50% | 3 of 6 | 12 MB/s",
        "{\"role\": \"user\", {{ a template }}",
        "| GPU  Name  Persistence-M | Bus-Id | ECC |\n|=====+=====+=====|\n| 0  GPU 1  On | 0F:01 Off | N/A |",
        "| model | pp512 | tg128 | ppl |\n|---|---|---|---|\n| m Q4_K - Medium | 1 | 2 | 6.10 ± 0.02 |",
    ] {
        assert_reads_as(interrupted(lines), BASE);
    }
    let as_wide = "| model | size | backend | n_ubatch | test | ms |\n|-|-|-|-|-|-|\n| n | 1 GiB | CUDA | 16 | pp512 | 7.00 ± 1.00 |\n";
    assert_reads_as(format!("{BASE}{as_wide}"), BASE);
    assert_reads_as(format!("{BASE}| threads | t/s |\n|---|---|\n| 8 | 12.00 |\n"), BASE);
    assert_reads_as(BASE.replace("\n|", "\n2026-01-01T10:00:00Z |"), BASE);
    assert_reads_as(BASE.replace("0.20 |", "0.20 |done").replace("t/s |", "t/s | second try"), BASE);

    let csv = "model_type,n_prompt,n_gen,avg_ts\nm,512,0,100\n";
    assert_reads_as(format!("{csv}Device 0: GPU, \"cc 8.9, VMM: yes\", 24 GB, 1\nname,x,y,z\nother,1,2,3\n"), csv);
}

#[test]
fn a_row_that_is_printed_in_two_formats_counts_once() {
    let row = jsonl("a.gguf", 1, 100.004);
    assert_reads_as(format!("| model | test | t/s |\n| m | pp512 | 100.00 ± 1.00 |\n{row}"), &row);
    let other = "| model | test | t/s |\n| n | pp512 | 7.00 ± 1.00 |\n";
    has(&compare(row + other, other, "").ok().out, &["| 7.00 | 7.00 |", "Only in old:\n\n- m"]);
}

#[test]
fn batched_bench_is_compared_by_pp_tg_and_b_under_its_own_header() {
    let faster = BATCHED.replace("800.00", "1000.00");
    assert_eq!(speedups(BATCHED, &faster), [1.0, 1.0, 1.25, 1.0]);

    let (base, new) = (format!("{BASE}{BATCHED}"), format!("{BASE}{}", BATCHED.replace("64.00", "32.00")));
    let words = [
        "### llama-bench\n\n| Model |",
        "Geometric mean of 3 rows: 1.00x",
        "### llama-batched-bench\n\n| PP | TG | B | Test |",
        "128, 8, 2, generation runs at 0.500x",
    ];
    compare(&base, &new, "--fail-below 0.98").fails(1, &words);
    let lines = [
        "model_type,n_ubatch,test,pp,tg,b,base,new,speedup,ci_low,ci_high,verdict,tool\n",
        "\n,,generation,128,8,2,64.0000,32.0000,0.5000,,,unclear,llama-batched-bench",
    ];
    has(&compare(&base, &new, "--format csv").ok().out, &lines);
    assert_eq!(compare(&base, &new, "--format json").json()["worst"]["tool"], "llama-batched-bench");
    compare(base, BASE, "--fail-below 0.98").fails(1, &["lacks 4 of the base's rows"]);
}

#[test]
fn batched_bench_is_read_from_jsonl_and_without_a_phase_that_did_not_run() {
    let line = r#"{"n_kv_max": 4096, "n_ubatch": 512, "pp": 128, "tg": 8, "pl": 2, "t_pp": 0.16, "speed_pp": 1600.0, "speed_tg": 64.0}"#;
    has(&compare(BATCHED, line, "").ok().out, &["| 128 | 8 | 2 | prompt | 800.00 | 1600.00 | 2.00 |"]);
    let prompts = BATCHED.replace("|      8 |", "| 0 |").replace("|    40.00", "| nan").replace("64.00", "0.00");
    assert_eq!(speedups(&prompts, &prompts), [1.0, 1.0]);
}

#[test]
fn several_tables_of_batched_bench_are_never_averaged() {
    let slower = BATCHED.replace("800.00", "400.00");
    let expected = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 1.0];
    assert_eq!(speedups(&BATCHED.repeat(2), &format!("{BATCHED}{slower}")), expected);
    // A heading or a setting matches the tables even when their order changed.
    let (base, new) = (format!("## a\n{BATCHED}## b\n{BATCHED}"), format!("## b\n{slower}## a\n{BATCHED}"));
    assert_eq!(speedups(&base, &new), expected);
    let base = BATCHED.to_owned() + &BATCHED.replace("= 512", "= 64");
    assert_eq!(speedups(&base, &(slower.replace("= 512", "= 64") + BATCHED)), expected);
}

#[test]
fn the_threshold_fails_when_the_new_run_lost_rows_but_not_when_it_gained_some() {
    let shorter = BASE.replace("| m Q4_K - Medium | 1 GiB | CUDA | 99 | tg128 | 50.00 ± 0.10 |\n", "");
    compare(BASE, &shorter, "--fail-below 0.98").fails(1, &["lacks 1 of the base's rows", "99, tg128"]);
    compare(BASE, &shorter, "").ok();
    compare(&shorter, BASE, "--fail-below 0.98").ok();
}

#[test]
fn the_threshold_is_a_ratio_or_a_percentage() {
    let slower = BASE.replace("100.00", "98.00");
    compare(BASE, &slower, "--fail-below 98%").ok();
    compare(BASE, &slower, "--fail-below '99.9 %'").fails(1, &["0.980x, below 0.999\n"]);
    compare(BASE, &slower, "--fail-below 2%").fails(2, &["write 98%"]);
    for value in ["98", "0,98", "nan", "%"] {
        compare(BASE, &slower, &format!("--fail-below {value}")).fails(2, &["such as 0.98 or 98%"]);
    }
    assert_eq!(tool("compare --help").ok().out.matches("never]").count(), 1);
}

#[test]
fn a_file_that_is_cut_in_a_number_is_refused() {
    let pasted = "model\ttest\tt/s\nm\tpp512\t1250.00 ± 1.00\n".to_owned();
    for (whole, cut_after) in [
        (BASE.to_owned(), "tg128 | 5"),
        (BATCHED.to_owned(), "477.1"),
        (pasted, "\t12"),
        (fixture("llama-bench/tiny.csv"), "\"6111.36"),
        (fixture("llama-bench/tiny.jsonl"), "\"avg_ts\": 228"),
        (fixture("llama-bench/tiny.sql"), "'167"),
        (fixture("test-backend-ops/perf.sql"), "'4567"),
        (fixture("test-backend-ops/perf.txt"), " 46.5"),
    ] {
        let cut = &whole[..whole.find(cut_after).unwrap() + cut_after.len()];
        compare(&whole, cut, "--fail-below 0.01").fails(1, &["pr.txt", "cut short"]);
    }
}

#[test]
fn a_log_line_inside_a_row_of_test_backend_ops_does_not_lose_it() {
    let console = fixture("test-backend-ops/perf.txt");
    for place in ["): ", " runs - ", " us/run - "] {
        let log = "graph_compute: CUDA graphs are not supported (12.00 TFLOPS)\n";
        assert_reads_as(console.replace(place, &format!("{place}{log}")), &console);
    }
    compare(&console, console.replace("57.50", "57.warning\n50"), "").fails(1, &["MUL_MAT in line 8", "log line"]);
}

#[test]
fn assumed_repetitions_and_averaged_rows_are_noted() {
    has(&compare(BASE, BASE, "").ok().err, &["5 repetitions were assumed", "--repetitions"]);
    // With 20 samples t is 2.09, and each side's standard error is 2% / √20: ±1.3%.
    let stated = compare(BASE, BASE, "--repetitions 20").ok();
    has(&stated.out, &["0.99 to 1.01"]);
    assert_eq!(stated.err, "");
    let listed = fixture("llama-bench/tiny.jsonl");
    assert_eq!(compare(&listed, &listed, "").ok().err, "");

    let twice = compare(BASE.to_owned() + &BASE.replace("100.00", "102.00"), BASE, "").ok();
    has(&twice.out, &["| 101.00 | 100.00 |"]);
    has(&twice.err, &["repeats 3 of the rows"]);
    // A copy of a table is no evidence that there is no noise.
    assert_reads_as(BASE.repeat(2), BASE);
}

#[test]
fn utf_16_and_any_mangled_plus_minus_are_read() {
    let units = format!("\u{feff}{BASE}").replace('\n', "\r\n").encode_utf16().collect::<Vec<_>>();
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_reads_as(units.iter().copied().flat_map(to_bytes).collect::<Vec<_>>(), BASE);
    }
    assert_reads_as(BASE.chars().map(|latin_1| latin_1 as u8).collect::<Vec<_>>(), BASE);
    for sign in [" Â± ", " ┬▒ ", " 卤 ", " ?? ", " +/- ", " &#177; ", " &plusmn; ", r" \xc2\xb1 ", "±", "  "] {
        assert_reads_as(BASE.replace(" ± ", sign), BASE);
    }
}

#[test]
fn a_bar_in_an_ot_pattern_stays_in_its_cell() {
    let table =
        "| model | ot | test | t/s |\n| m | ffn_(up|down|gate)=CPU | pp8 | 10.00 |\n| m | none | pp8 | 20.00 |\n";
    let result = compare(table, table, "--format json").json();
    assert_eq!(result["rows"][0]["key"]["ot"], "ffn_(up|down|gate)=CPU");
    assert_reads_as(table.replace("|down|", r"\|down\|"), table);
    has(&compare(table, table, "").ok().out, &[r"(up\|down\|gate)=CPU | pp8 | 10.00 |"]);
}

#[test]
fn a_pipe_is_read_and_an_endless_or_shapeless_input_is_refused() {
    let folder = scratch();
    std::fs::write(folder.path().join("new.md"), BASE).unwrap();
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(BASE.as_bytes()).unwrap();
    drop(writer);
    has(&run(command("compare /dev/stdin new.md").current_dir(&folder).stdin(reader)).ok().out, &["mean of 3 rows"]);
    tool_in(&folder, "compare /dev/zero new.md").fails(1, &["/dev/zero", "larger than 64 MiB"]);

    let own_fields: String = (0..300).map(|n| format!("{{\"n_gen\": 1, \"avg_ts\": 1, \"x{n}\": 1}}\n")).collect();
    compare(own_fields, BASE, "").fails(1, &["more than 256 fields"]);
}

/// The new side's speeds as the library reads them from `text`, or `None` if it is refused or lacks a row of `whole`.
fn speeds_if_accepted(whole: &str, text: &str) -> Option<Vec<f64>> {
    let (base, new) = (parse(whole.into()).unwrap(), parse(text.into()).ok()?);
    let comparison = mmq_tune::compare::compare(&base, &new, 5).ok()?;
    Threshold::from_str("0.000001").unwrap().check(&comparison).ok()?;
    Some(comparison.pairs().map(|pair| pair.new).collect())
}

fn any_output() -> impl Strategy<Value = String> {
    let llama_bench = ["md", "csv", "json", "jsonl", "sql"].map(|end| fixture(&format!("llama-bench/tiny.{end}")));
    let backend_ops = ["txt", "sql"].map(|end| fixture(&format!("test-backend-ops/perf.{end}")));
    prop::sample::select([&llama_bench[..], &backend_ops, &[BATCHED.to_owned()]].concat())
}

proptest! {
    #![proptest_config(crate::parsers::seeded(300))]

    #[test]
    fn a_cut_output_fails_the_threshold_or_has_all_its_speeds(whole in any_output(), lost in 1..150usize) {
        let cut: String = whole.chars().take(whole.chars().count() - lost).collect();
        if let Some(speeds) = speeds_if_accepted(&whole, &cut) {
            prop_assert_eq!(Some(speeds), speeds_if_accepted(&whole, &whole));
        }
    }

    #[test]
    fn a_log_line_between_rows_changes_no_speed(after in 0..6usize, log in "[|]?( [a-z]{1,6}: [0-9.\"{]{0,4} [|,;\t]){0,12}") {
        for whole in [BASE, BATCHED] {
            let mut lines: Vec<&str> = whole.lines().collect();
            lines.insert(after, &log);
            let expected = speeds_if_accepted(whole, whole).unwrap();
            prop_assert_eq!(speeds_if_accepted(whole, &lines.join("\n")), Some(expected));
        }
    }

    #[test]
    fn a_damaged_output_is_refused_or_read_as_positive_speeds(
        whole in any_output(),
        place in any::<prop::sample::Index>(),
        damage in "[-|,.;{}()'\"\\\\\\n\\t0-9a-z±]{0,3}",
    ) {
        let mut characters: Vec<char> = whole.chars().collect();
        let at = place.index(characters.len());
        characters.splice(at..=at, damage.chars());
        let speeds = speeds_if_accepted(&whole, &String::from_iter(characters)).unwrap_or_default();
        prop_assert!(speeds.iter().all(|speed| *speed > 0.0 && speed.is_finite()));
    }
}

/// Runs `compare` on two texts, for the tests whose inputs are no variation of the tables above.
fn compare_texts(base: &str, new: &str, flags: &str) -> Ran {
    let folder = scratch();
    std::fs::write(folder.path().join("base"), base).unwrap();
    std::fs::write(folder.path().join("new"), new).unwrap();
    tool_in(&folder, &format!("compare base new {flags}"))
}

#[test]
fn runs_of_two_builds_in_one_file_are_refused_in_every_format() {
    let formats: [fn(&str, u32) -> String; 3] = [
        |commit, tokens| format!("{{\"build_commit\": \"{commit}\", \"n_prompt\": {tokens}, \"avg_ts\": 100}}\n"),
        |commit, tokens| format!("build_commit,n_prompt,avg_ts\n\"{commit}\",\"{tokens}\",\"100.00\"\n"),
        |commit, tokens| format!("| test | t/s |\n|---|---|\n| pp{tokens} | 100.00 ± 1.00 |\n\nbuild: {commit} (1)\n"),
    ];
    for row in formats {
        let new = row("ccc3333", 32);
        let two_builds = row("aaa1111", 32) + &row("bbb2222", 32);
        compare_texts(&two_builds, &new, "").fails(1, &["build_commit", "aaa1111", "bbb2222"]);
        has(&compare_texts(&(row("aaa1111", 32) + &row("aaa1111ff", 32)), &new, "").ok().err, &["averaged"]);
        compare_texts(&(row("aaa1111", 32) + &row("bbb2222", 64)), &new, "").ok();
    }
}

#[test]
fn llama_sweep_bench_is_compared_by_depth() {
    let table = |first: f64| {
        format!(
            "| PP | TG | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |\n|---|---|---|---|---|---|---|\n\
             | 256 | 64 | 0 | 0.3 | {first:.2} | 1.0 | 64.00 |\n| 256 | 64 | 256 | 0.4 | 640.00 | 1.1 | 58.18 |\n"
        )
    };
    let compared = compare_texts(&table(800.0), &table(1000.0), "--format json").json();
    let speedups: Vec<f64> =
        compared["rows"].as_array().unwrap().iter().map(|row| row["speedup"].as_f64().unwrap()).collect();
    assert_eq!(speedups, [1.25, 1.0, 1.0, 1.0]);
    has(&compare_texts(&table(800.0), &table(1000.0), "").ok().out, &["| 256 | 64 | 256 | generation |"]);
}
