#![no_main]

use mmq_tune::upstream::table::Table;
use mmq_tune::upstream::{Program, Tree};

thread_local! {
    static PROGRAM: Program = Tree::open(None).unwrap().program().unwrap();
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(table) = PROGRAM.with(|program| Table::parse("rdna4", text, program)) {
        table.filtered(|entry| entry.fallback).render(&[]);
    }
});
