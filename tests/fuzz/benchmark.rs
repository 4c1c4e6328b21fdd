#![no_main]

use mmq_tune::compare::{compare, parse, render};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(comparison) = parse(text, 5).and_then(|rows| compare(&rows, &rows[rows.len() / 2..])) {
        render::markdown(&comparison, ["base", "new"]);
        render::csv(&comparison).unwrap();
        render::json(&comparison);
    }
});
