//! `mmq_config.rs`: the decisions as `const` tables with no dependencies.

mod rules;

use itertools::Itertools;

use super::Findings;
use crate::domain::{Narrowing, QuantType, Row, RowSet, RowTable, Setting, StreamK};
use crate::levers::{FUSION_PERCENT, fill};
use crate::upstream::Target;

pub fn render(findings: &Findings) -> String {
    let (Findings { run, target, .. }, patcher) = (findings, findings.patcher());
    let fills_occupancy = patcher.rows(RowTable::Shared).iter().any(|(_, row)| row.setting.stream_k == StreamK::Filled);
    let rules = rules::all(&patcher);
    fill(
        include_str!("mmq_config.rs.in"),
        &[
            ("ARCH", &target.arch.to_string()),
            ("FINGERPRINT", &format!("{:?}", run.header.sources.fingerprint)),
            ("SMS", &target.limits.sms.to_string()),
            ("SHARED", &target.limits.shared_per_block.to_string()),
            ("STOCK_WIDTH", &rules::percent(target.moe_width).to_string()),
            ("FUSION_PERCENT", &FUSION_PERCENT.to_string()),
            ("LEAST_COLUMNS", &Narrowing::LEAST_COLUMNS.to_string()),
            ("STREAM_K", &fills_occupancy.to_string()),
            ("FUSED_TYPES", &quoted(&target.fused)),
            ("RULES", &rules.iter().map(rules::Ranged::line).collect::<String>()),
            ("MOE_RULES", &rules.iter().flat_map(|rule| rule.moe_rules(patcher.tuning)).collect::<String>()),
            ("DISPATCH_RULES", &rules.iter().flat_map(rules::Ranged::dispatch_rules).collect::<String>()),
            ("ROWS", &lines(target, shared_rows(findings))),
            ("MOE_ROWS", &lines(target, patcher.rows(RowTable::Moe))),
            ("FUSED_ROWS", &lines(target, patcher.rows(RowTable::Fused))),
            // The user's text goes in last, so that nothing in it is taken for a field.
            ("CARD", &format!("{:?}", run.header.card.name)),
        ],
    )
}

fn quoted<'a>(types: impl IntoIterator<Item = &'a QuantType>) -> String {
    types.into_iter().map(|ty| format!("\"{ty}\"")).join(", ")
}

/// Those of every type, tuned or not.
fn shared_rows(Findings { target, tuning, .. }: &Findings) -> Vec<(QuantType, Row)> {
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
