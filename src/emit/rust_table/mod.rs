//! `mmq_config.rs`: the decisions as `const` tables with no dependencies.

mod launch;
mod rules;

use itertools::Itertools;

use crate::domain::{Narrowing, QuantType, Row, RowSet, RowTable, Setting, StreamK};
use crate::journal::Header;
use crate::levers::{FUSION_PERCENT, Patcher, fill};
use crate::upstream::Target;

pub fn render(patcher: &Patcher, header: &Header) -> String {
    let target = patcher.target;
    let fills_occupancy = patcher.rows(RowTable::Shared).iter().any(|(_, row)| row.setting.stream_k == StreamK::Filled);
    let rules = rules::all(patcher);
    fill(
        include_str!("mmq_config.rs.in"),
        &[
            ("ARCH", &target.arch.to_string()),
            ("FINGERPRINT", &format!("{:?}", header.sources.fingerprint)),
            ("SMS", &target.limits.sms.to_string()),
            ("SHARED", &target.limits.shared_per_block.to_string()),
            ("STOCK_WIDTH", &rules::percent(target.moe_width).to_string()),
            ("FUSION_PERCENT", &FUSION_PERCENT.to_string()),
            ("LEAST_COLUMNS", &Narrowing::LEAST_COLUMNS.to_string()),
            ("STREAM_K", &fills_occupancy.to_string()),
            ("FUSED_TYPES", &quoted(&target.fused)),
            ("CACHE_TYPES", &quoted(&QuantType::of_cache())),
            ("RULES", &rules.iter().map(rules::Ranged::line).collect::<String>()),
            ("MOE_RULES", &rules.iter().flat_map(|rule| rule.moe_rules(patcher.tuning)).collect::<String>()),
            ("DISPATCH_RULES", &rules.iter().flat_map(rules::Ranged::dispatch_rules).collect::<String>()),
            ("ROWS", &lines(target, shared_rows(patcher))),
            ("MOE_ROWS", &lines(target, patcher.rows(RowTable::Moe))),
            ("FUSED_ROWS", &lines(target, patcher.rows(RowTable::Fused))),
            ("LAUNCH", &launch::render(patcher.tree, target)),
            // The user's text goes in last, so that nothing in it is taken for a field.
            ("CARD", &format!("{:?}", header.card.name)),
        ],
    )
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
            "    row(\"{ty}\", {nthreads}, {occupancy}, {i}, {j}, {}, {fallback}, {shared_bytes}),\n",
            setting.splits_k()
        )
    });
    lines.collect()
}
