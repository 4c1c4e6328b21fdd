//! Merging the sweeps of two cards of the test runtime.

use super::amd::sweep;
use super::support::*;

#[test]
fn two_cards_of_a_family_keep_what_both_have_confirmed() {
    let (first, second) = (scratch(), scratch());
    let merge = |out: &str| tool_in(&second, &format!("merge {}/out out --out {out}", first.path().display()));
    sweep(&first, "", &[]).ok();
    let rows = "--setting nthreads=256,I=128";
    let card = ("TEST_HIP_NAME", "Smaller card");
    sweep(&second, rows, &[card]).ok();
    has(&merge("unproven").ok().out, &["Nothing changes", "--confirm"]);

    let confirm = format!("{rows} --confirm {}/out", first.path().display());
    sweep(&second, &confirm, &[card]).ok();
    merge("proven").ok();
    assert_eq!(read(second.path().join("proven/table.patch")), read(first.path().join("out/table.patch")));
    has(&read(second.path().join("proven/report.md")), &["| Test runtime gfx1100", "| Smaller card gfx1100"]);

    sweep(&second, &format!("{confirm} --fresh"), &[card, ("TEST_HIP_SLOW", "64")]).ok();
    merge("proven").fails(1, &["proven holds samples that these runs lack"]);
    has(&merge("harmed").ok().out, &["Nothing changes"]);

    edit(second.path().join("out/run.jsonl"), "\"arch\":\"gfx1100\"", "\"arch\":\"gfx1101\"");
    has(&merge("siblings").ok().out, &["Nothing changes"]);
    edit(second.path().join("out/run.jsonl"), "\"arch\":\"gfx1101\"", "\"arch\":\"gfx1201\"");
    has(&merge("foreign").ok().out, &["(gfx1100)", "(gfx1201)\nNothing changes", "table.patch"]);
}
