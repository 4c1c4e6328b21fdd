//! The names that `--arch` takes.

use crate::support::*;

fn plan(arch: &str) -> Ran {
    tool(&format!("plan --json --arch '{arch}' --levers table --no-grid --shape type_a=q4_K,m=256,n=32,k=512"))
}

#[test]
fn an_arch_may_be_spelt_as_any_tool_spells_it_and_need_not_be_on_our_list() {
    for (given, meant) in [
        ("8.6", "sm_86"),
        ("89-real", "sm_89"),
        ("120a-real", "sm_120"),
        ("12.0+PTX", "sm_120"),
        ("compute_90a", "sm_90"),
        ("sm_130", "sm_130"),
        ("gfx90a:sramecc+:xnack-", "gfx90a"),
        ("gfx1013", "gfx1013"),
        ("gfx1037", "gfx1037"),
        ("gfx1170", "gfx1170"),
        ("gfx1202", "gfx1202"),
    ] {
        assert_eq!(plan(given).json()["arch"], meant);
    }
}

#[test]
fn the_patches_for_an_unlisted_arch_reach_its_series_or_else_it_alone() {
    let tests = |name: &str| name.parse().map(|arch: mmq_tune::upstream::Arch| [arch.host_test(), arch.device_test()]);
    assert_eq!(tests("gfx1154").unwrap(), tests("gfx1151").unwrap());
    assert_eq!(tests("gfx1250").unwrap(), ["cc == GGML_CUDA_CC_OFFSET_AMD + 0x1250", "defined(__gfx1250__)"]);
    has(&tests("gfx1172").unwrap()[1], &["__gfx1170__", "__gfx1172__"]);
    assert_eq!(tests("sm_91").unwrap()[0], "cc == 910 && ggml_cuda_highest_compiled_arch(cc) == cc");
}

#[test]
fn a_generic_target_or_a_cards_name_gets_no_wrong_suggestion() {
    plan("gfx11-generic").fails(2, &["picks its tables by the real one", "name the real target (gfx1100, "]);
    plan("gfx10-3-generic").fails(2, &["(gfx1030, "]);
    for card in ["RTX 4090", "H100", "4090", "RX 7900 XTX", "MI300X", "11.0.0"] {
        assert!(!plan(card).fails(2, &["not a card", "mmq-tune doctor"]).err.contains("did you mean"));
    }
}
