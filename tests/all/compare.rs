//! `compare`, on real output of llama-bench and on invented tables.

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

fn compare(base: &str, new: &str, flags: &str) -> Ran {
    let folder = scratch();
    std::fs::write(folder.path().join("old.txt"), base).unwrap();
    std::fs::write(folder.path().join("pr.txt"), new).unwrap();
    tool_in(&folder, &format!("compare old.txt pr.txt {flags}"))
}

fn changed() -> String {
    BASE.replace("100.00 ± 2.00", "125.00 ± 2.50").replace("200.00", "160.00").replace("| 99 |", "| 98 |")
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
    has(&compare(BASE, &changed(), "--fail-below 0.79").ok().out, &lines);
    compare(BASE, &changed(), "--fail-below 0.98").fails(1, &["0.800x, below 0.98", "| Speedup |"]);
    has(
        &compare(&BASE.replace("m Q4", "=1+1 Q4"), &changed().replace("m Q4", "=1+1 Q4"), "--format csv").ok().out,
        &["'=1+1 Q4_K_M,16,pp512,100.0000,125.0000,1.2500,", "only-new"],
    );
}

#[test]
fn a_table_reads_the_same_as_it_is_pasted_or_saved() {
    let expected = compare(BASE, &changed(), "--format json").json();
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
        assert_eq!(compare(&text, &changed(), "--format json").json(), expected);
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
    let output = |format: &str| {
        format!(
            "load_backend: loaded CPU backend, 1\n{}",
            read(repository(&format!("tests/fixtures/llama-bench/tiny.{format}")))
        )
    };
    for format in ["md", "csv", "json", "jsonl", "sql"] {
        let result = compare(&output(format), &output("md"), "--format json").json();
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
    let [console, sql] =
        ["txt", "sql"].map(|end| read(repository(&format!("tests/fixtures/test-backend-ops/perf.{end}"))));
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
        (BASE.replace(" | 50.00 ± 0.10 |", ""), "line 6 has 5 cells"),
        (BASE.replace("m Q4", "n Q4"), "no row in common"),
        (BASE.replace("n_ubatch", "n_batch"), "varies in one file"),
        ("[\n  {\n \"avg_ts\": 1,".into(), "cut short"),
    ] {
        compare(&text, BASE, "").fails(1, &[words]);
    }
}

proptest! {
    #![proptest_config(crate::parsers::seeded(300))]

    #[test]
    fn a_damaged_output_is_refused_or_read_as_positive_speeds(at in 0..250usize, with in "[-|,.;{\"\\n\\t0-9a-z±]{0,3}") {
        let text: String = BASE.chars().enumerate().map(|(index, c)| if index == at { with.clone() } else { c.to_string() }).collect();
        let rows = mmq_tune::compare::parse(&text, 5).unwrap_or_default();
        prop_assert!(rows.len() <= 4 && rows.iter().all(|row| row.speed.mean > 0.0 && row.speed.mean.is_finite()));
    }
}
