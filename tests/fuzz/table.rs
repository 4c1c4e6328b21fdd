#![no_main]

use std::sync::LazyLock;

use mmq_tune::upstream::table::Table;
use mmq_tune::upstream::{Program, Tree};

static PROGRAM: LazyLock<Program> = LazyLock::new(|| Tree::open(None).unwrap().program().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(table) = Table::parse("rdna4", text, &PROGRAM) {
        assert_eq!(table.render(&[]), text);
        table.filtered(|entry| entry.fallback).render(&[]);
    }
});
