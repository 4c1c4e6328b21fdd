//! The changes that were considered and not made, with the reason for each.

use itertools::Itertools;

use crate::emit::Findings;
use crate::markdown::{details, escape, head, row, within};

pub fn refused(findings: &Findings) -> String {
    // Each type's first refusals come before any type's later ones, so that none is crowded out.
    let ranked = findings.types.iter().flat_map(|of_type| {
        of_type.decision.refusals.iter().enumerate().map(|(rank, refusal)| (rank, of_type.problem.ty, refusal))
    });
    let lines = ranked.sorted_by_key(|(rank, ..)| *rank / 8).map(|(_, ty, refusal)| {
        let point = refusal.point.map_or(String::new(), |point| format!("`{}`", point.describe()));
        row([
            ty.to_string(),
            escape(&refusal.change),
            escape(&refusal.reason.chars().take(200).collect::<String>()),
            point,
        ])
    });
    match lines.len() {
        0 => String::new(),
        count => {
            let table = within(9000, head(&["Type", "Change", "Why", "Refused by"], 4), lines, "are not shown");
            "## Refused\n\n".to_owned()
                + &details(
                    &format!("{count} changes that were wrong, unproven, or gained only at another point's cost"),
                    &table,
                )
        }
    }
}
