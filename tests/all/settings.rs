//! The user's settings of llama.cpp, and the ubatch that is recommended.

use mmq_tune::journal::verification::{PromptSpeed, best_ubatch};
use mmq_tune::verify::Settings;
use proptest::prelude::*;

use crate::parsers::seeded;

fn parse(line: &str) -> anyhow::Result<Settings> {
    Settings::parse(&shlex::split(line).unwrap())
}

#[test]
fn each_program_gets_the_settings_in_its_own_spelling() {
    let of_server = "--gpu-layers=20 -cmoe -ot a=cpu,b=CUDA0 --flash_attn off --cache-type-v Q8_0 -nkvo -c 8192 -t -1";
    let of_bench = "-ngl 20 -ncmoe 999 -ot 'a=CPU;b=CUDA0' -fa 0 -ctv q8_0 -nkvo 1 --ctx-size 8192";
    for settings in [of_server, of_bench].map(|line| parse(line).unwrap()) {
        let server = "-ngl 20 -ctv q8_0 -ot a=CPU,b=CUDA0 --n-cpu-moe 999 -fa off -nkvo";
        assert_eq!(settings.without_context().join(" "), server);
        let bench =
            r"-ngl 20 -ctv q8_0 -ot a=CPU;b=CUDA0;blk\.(\d+)\.ffn_(up|down|gate|gate_up)_(ch|)exps=CPU -fa 0 -nkvo 1";
        assert_eq!(settings.for_llama_bench().join(" "), bench);
    }
}

#[test]
fn a_wrong_setting_is_named_with_its_remedy() {
    let cases = [
        ("-ngl 10,20", "one number"),
        ("-fa maybe", "on, off or auto"),
        ("-ctk q4_K", "one of f32"),
        ("-ot exps", "PATTERN=BUFFER"),
        ("-ot '(=CPU'", "no regular expression"),
        ("--n-cpu-mo 3", "did you mean `--n-cpu-moe`"),
    ];
    for (line, remedy) in cases {
        let error = format!("{:#}", parse(line).unwrap_err());
        assert!(error.contains(remedy), "{error}");
    }
}

fn words() -> impl Strategy<Value = String> {
    let known =
        ["-ngl", "-ncmoe", "-cmoe", "-ot", "-fa", "-ctk", "-nkvo", "-c", "-t", "0", "7", "-1", "on", "f16", "a=CPU"];
    prop_oneof![9 => prop::sample::select(known.to_vec()).prop_map(String::from), 1 => ".{0,6}"]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn perplexity_gets_the_settings_that_were_timed(words in prop::collection::vec(words(), 0..5)) {
        if let Ok(settings) = Settings::parse(&words) {
            let again = Settings::parse(&settings.without_context()).unwrap();
            prop_assert_eq!(again.for_llama_bench(), settings.for_llama_bench());
        }
    }

    #[test]
    fn the_best_ubatch_is_nearly_the_fastest_and_no_smaller_one_is(rates in prop::collection::vec(900.0..1000.0, 1..8)) {
        let prompts = (1..).zip(&rates).map(|(ubatch, rate)| PromptSpeed { ubatch, tokens_per_second: *rate });
        let best = best_ubatch(&prompts.collect::<Vec<_>>()).unwrap() as usize - 1;
        let nearly = 0.97 * rates.iter().copied().fold(0.0, f64::max);
        prop_assert!(rates[best] >= nearly && rates[..best].iter().all(|rate| *rate < nearly));
    }
}
