//! Properties of the readers that we wrote.

use std::io::Cursor;

use mmq_tune::domain::{Activations, Candidate, Experts, Op, Point, Routing, Row, Setting, Shape, routing, stats};
use mmq_tune::upstream::edit::Edited;
use mmq_tune::upstream::lint;
use mmq_tune::upstream::table::RowEdit;
use mmq_tune::workload::gguf::Header;
use mmq_tune::workload::shape::NamedShape;
use mmq_tune::workload::{spec, ubatch};
use proptest::prelude::*;

use crate::support::gguf;
use crate::support::model_gpu::{TREE, target};

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Default::default()
    }
}

fn rows() -> impl Strategy<Value = Row> {
    (any::<bool>(), 1..=16u32, 1..=8u32, 1..=8u32, 1..=4u32, any::<bool>()).prop_map(
        |(fallback, j, warps, occupancy, i, stream_k)| Row {
            fallback,
            j: 8 * j,
            setting: Setting { nthreads: 64 * warps, occupancy, i: 32 * i, stream_k: stream_k.into() },
        },
    )
}

fn routings() -> impl Strategy<Value = Routing> {
    prop::sample::select(vec![Routing::Uniform, Routing::Skewed, Routing::Sparse, Routing::Recorded(0xabc)])
}

fn experts() -> impl Strategy<Value = Experts> {
    (1..=64u32, 1..=12u32, prop::sample::select(vec![Activations::Shared, Activations::PerExpert]))
        .prop_map(|(count, used, activations)| Experts { count, used: used.min(count), activations })
}

fn ops() -> impl Strategy<Value = Op> {
    let gated = |experts| Op::MulMatIdGlu(Experts { activations: Activations::Shared, ..experts });
    prop_oneof![Just(Op::MulMat), Just(Op::MulMatGlu), experts().prop_map(Op::MulMatId), experts().prop_map(gated)]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn points_and_candidates_read_back_as_written(m in 1..99999u32, k in 1..99999u32, n in 1..9999u32, op in ops(), routing in routings(), row in rows()) {
        let point = Shape { ty: "iq2_xxs".parse().unwrap(), m, k, op }.at(n).with_routing(routing);
        prop_assert_eq!(point.to_string().parse::<Point>().unwrap(), point);
        for candidate in [Candidate::Row(row), Candidate::fused(row)] {
            prop_assert_eq!(candidate.to_string().parse::<Candidate>().unwrap(), candidate);
        }
        let parameters = point.parameters().split(' ').next().unwrap().replace(',', " , ").to_uppercase();
        let shape: NamedShape = format!("{}( {parameters} ):", op.name()).parse().unwrap();
        prop_assert_eq!((shape.m, shape.k, shape.n, shape.op), (m, k, Some(n), op));
    }

    #[test]
    fn any_text_is_read_or_refused_in_bounded_size(text in "[-+*=,\\[\\]() \"\\n0-9a-z_é]{0,30}", range in "[0-9]{1,6}-[0-9]{1,11}[+*][0-9]{1,6}") {
        for text in [&text, &range] {
            prop_assert!(ubatch::parse(text).unwrap_or_default().iter().all(|n| (1..=16384).contains(n)));
            prop_assert!(text.parse::<NamedShape>().map_or(true, |shape| shape.m > 0 && shape.k > 0));
            prop_assert!(spec::parse(text, &["a"]).unwrap_or_default().iter().all(|flag| flag.starts_with("--a")));
        }
    }

    #[test]
    fn a_cut_gguf_is_refused_and_a_damaged_one_never_panics(cut in 0..150usize, at in 0..150usize, byte: u8) {
        let whole = gguf::header(&[("x.expert_used_count", 4)], &[("blk.0.ffn_up.weight", &[256, 512], gguf::Q4_K)]);
        prop_assert_eq!(&Header::parse(Cursor::new(&whole)).unwrap().tensors[0].dimensions, &[256, 512]);
        prop_assert!(Header::parse(Cursor::new(&whole[..cut])).is_err());
        let mut damaged = whole;
        damaged[at] = byte;
        prop_assert!(Header::parse(Cursor::new(damaged)).map_or(true, |header| header.tensors.len() <= 1));
    }

    #[test]
    fn each_token_gets_distinct_experts(experts in experts(), routing in routings(), n in 1..40u32) {
        let ids = routing::draw(experts, routing, n, 2, None);
        prop_assert_eq!(ids.len() as u32, 2 * n * experts.used);
        for token in ids.chunks(experts.used as usize) {
            prop_assert!(token.iter().enumerate().all(|(slot, id)| (0..experts.count as i32).contains(id) && !token[..slot].contains(id)));
        }
    }

    #[test]
    fn an_interval_moves_and_widens_with_the_samples(gains in prop::collection::vec(-1.0..1.0f64, 4..32), shift in -1.0..1.0f64) {
        let (plain, shifted) = (stats::bootstrap(&gains), stats::bootstrap(&gains.iter().map(|gain| gain + shift).collect::<Vec<_>>()));
        let spread = stats::bootstrap(&gains.iter().map(|gain| 3.0 * gain).collect::<Vec<_>>());
        prop_assert!(plain.high > plain.low && (spread.high - spread.low - 3.0 * (plain.high - plain.low)).abs() < 1e-9);
        prop_assert!((shifted.low - plain.low - shift).abs() < 1e-9 && (shifted.high - plain.high - shift).abs() < 1e-9);
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    /// Blackwell's table falls back to another, so dropping a row there takes an entry of its own.
    #[test]
    fn an_edited_table_reads_back_as_the_edits_say(
        arch in prop::sample::select(vec!["gfx1100", "sm_120"]),
        edits in prop::collection::btree_map((any::<bool>(), 1..=16u32), prop::option::of(rows()), 1..12),
    ) {
        let (stock, ty) = (target(&TREE, arch), "q5_K".parse().unwrap());
        let both = |target: &mmq_tune::upstream::Target, ty| [false, true].map(|fallback| target.stock(ty, fallback).clone());
        let mut expected = both(&stock, ty);
        let edits: Vec<RowEdit> = edits.into_iter().map(|((fallback, j), row)| {
            let (rows, setting) = (&mut expected[usize::from(fallback)], row.map(|row| row.setting));
            _ = match setting { Some(setting) => rows.insert(8 * j, setting), None => rows.remove(&(8 * j)) };
            RowEdit { ty, j: 8 * j, fallback, setting, layout: stock.types[&ty].layout.clone() }
        }).collect();
        let mut source = Edited::new(&TREE);
        source.write(&format!("mmq-config-{}.cuh", stock.tables[0].name), stock.tables[0].render(&edits));
        let edited = target(&source.to_tree().unwrap(), arch);
        prop_assert_eq!(both(&edited, ty), expected);
        prop_assert!(stock.types.keys().all(|other| *other == ty || both(&edited, *other) == both(&stock, *other)));
    }

    #[test]
    fn a_table_with_a_character_changed_is_linted_without_a_panic(at in 0..3000usize, with in "[ -~\\né]{0,2}") {
        let mut text = TREE.cuda_file("mmq-config-rdna4.cuh").unwrap().to_owned();
        text.replace_range(at..=at, &with);
        let mut source = Edited::new(&TREE);
        source.write("mmq-config-rdna4.cuh", text);
        let faults = lint::lint(&source.to_tree().unwrap()).map_or(Vec::new(), |lint| lint.faults);
        prop_assert!(faults.iter().all(|fault| fault.starts_with("ggml/src/ggml-cuda/mmq-config-rdna4.cuh:")), "{faults:?}");
    }
}

#[test]
fn intervals_of_few_samples_cover_the_truth_about_95_times_in_100() {
    use rand::{RngExt, SeedableRng};
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(1);
    let mut normal = || (0..12).map(|_| random.random::<f64>()).sum::<f64>() - 6.0;
    for (interval, samples) in [(stats::bootstrap as fn(&[f64]) -> _, 5), (stats::bootstrap, 8), (stats::student, 4)] {
        let covered = (0..1000)
            .map(|_| interval(&(0..samples).map(|_| normal()).collect::<Vec<_>>()))
            .filter(|estimate| estimate.low <= 0.0 && 0.0 <= estimate.high)
            .count();
        assert!((930..=990).contains(&covered), "{covered} of 1000 with {samples} samples");
    }
}
