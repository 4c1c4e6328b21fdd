//! `mmq_config.rs`: the decisions as `const` tables with no dependencies.

mod launch;
mod rules;

use itertools::Itertools;

use crate::domain::{Narrowing, QuantType, Row, RowSet, RowTable, Setting};
use crate::journal::Header;
use crate::levers::{FUSION_PERCENT, Patcher, fill};
use crate::upstream::Target;

/// One table for each generation, with the header of its first card.
pub fn render(generations: &[(Patcher, &Header)]) -> String {
    let launch =
        launch::render(generations[0].0.tree, &generations.iter().map(|(patcher, _)| patcher.target).collect_vec());
    let for_one_card = match generations {
        [(patcher, header)] => for_one_card(patcher.target, header, launch.is_ok()),
        _ => String::new(),
    };
    // A tree whose launch code we cannot follow costs this part alone.
    let launch = launch.unwrap_or_else(|fault| format!("// This tree has no `launch`: {:?}\n", format!("{fault:#}")));
    let text = fill(
        include_str!("mmq_config.rs.in"),
        &[
            ("ARCHS", &generations.iter().map(|(patcher, _)| patcher.target.arch).join(", ")),
            ("FUSION_PERCENT", &FUSION_PERCENT.to_string()),
            ("LEAST_COLUMNS", &Narrowing::LEAST_COLUMNS.to_string()),
            ("TABLES", &generations.iter().map(|(patcher, _)| table(patcher)).collect::<String>()),
            ("FINGERPRINT", &format!("{:?}", generations[0].1.sources.fingerprint)),
        ],
    );
    [text, launch, for_one_card].join("\n").trim_end().to_owned() + "\n"
}

fn table(patcher @ Patcher { target, .. }: &Patcher) -> String {
    fill(
        include_str!("table.rs.in"),
        &[
            ("ARCHS", &target.arch.siblings().map(|arch| format!("\"{arch}\"")).join(", ")),
            ("SHARED", &target.limits.shared_per_block.to_string()),
            ("STOCK_WIDTH", &target.moe_width.percent().to_string()),
            ("STREAM_K", &target.fills_stream_k.to_string()),
            ("FUSED_TYPES", &quoted(&target.fused)),
            ("RULES", &rules::lines(patcher)),
            ("ROWS", &lines(target, shared_rows(patcher))),
            ("MOE_ROWS", &lines(target, patcher.rows(RowTable::Moe))),
            ("FUSED_ROWS", &lines(target, patcher.rows(RowTable::Fused))),
        ],
    )
}

/// The constants and functions that need no `Gpu`.
fn for_one_card(target: &Target, header: &Header, has_launch: bool) -> String {
    let launch = if has_launch { include_str!("one_card_launch.rs.in") } else { "" };
    // The user's text goes in last, so that nothing in it is taken for a field.
    let fields = [
        ("ARCH", &*target.arch.to_string()),
        ("SMS", &target.limits.sms.to_string()),
        ("CARD", &format!("{:?}", header.card.name)),
    ];
    fill(include_str!("one_card.rs.in"), &fields) + launch
}

fn quoted<'a>(types: impl IntoIterator<Item = &'a QuantType>) -> String {
    types.into_iter().map(|ty| format!("\"{ty}\"")).join(", ")
}

/// Those of every type, tuned or not.
fn shared_rows(Patcher { target, tuning, .. }: &Patcher) -> Vec<(QuantType, Row)> {
    let mut all = Vec::new();
    for (&ty, set @ RowSet { fallback, .. }) in target.types.keys().cartesian_product(RowTable::Shared.sets()) {
        let rows = tuning.get(&ty).and_then(|tuned| tuned.rows.get(&set)).unwrap_or(target.stock(ty, fallback));
        all.extend(rows.iter().map(|(&j, &setting)| (ty, Row { fallback, j, setting })));
    }
    all
}

fn lines(target: &Target, rows: Vec<(QuantType, Row)>) -> String {
    let lines = rows.into_iter().map(|(ty, Row { fallback, j, setting })| {
        let (Setting { nthreads, occupancy, i, .. }, shared_bytes) = (setting, target.shared_bytes(ty, j, setting));
        format!(
            "            row(\"{ty}\", {nthreads}, {occupancy}, {i}, {j}, {}, {fallback}, {shared_bytes}),\n",
            setting.splits_k()
        )
    });
    lines.collect()
}
