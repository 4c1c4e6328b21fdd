//! What each patch asks of a maintainer: lines to read, and kernels to compile.

use crate::domain::{Patch, RowSet};
use crate::emit::Findings;
use crate::emit::markdown::{head, row};
use crate::levers::RowSpace;

/// The rows of `patch` whose J its table lacks in stock. A changed row takes the place of a kernel, and adds none.
fn new_rows(findings: &Findings, patch: Patch) -> usize {
    let mut count = 0;
    for of_type in &findings.types {
        let is_of_patch = |set: &RowSet| set.table.patch() == patch;
        for (set, rows) in of_type.decision.tuning.rows.iter().filter(|(set, _)| is_of_patch(set)) {
            let stock = RowSpace::new(findings.case(of_type).space, of_type.problem.ty, *set).stock();
            count += rows.keys().filter(|j| !stock.contains_key(j)).count();
        }
    }
    count
}

pub fn costs(findings: &Findings) -> String {
    if findings.patches.is_empty() {
        return String::new();
    }
    let line = |(patch, text): (&Patch, &String)| {
        let starting = |start: &str| text.lines().filter(|line| line.starts_with(start)).count();
        let files = starting("diff --git ");
        // Each file's header has one more line that starts with each sign.
        let counts = [files, starting("+") - files, starting("-") - files, new_rows(findings, *patch)];
        row([format!("`{}`", patch.file_name())].into_iter().chain(counts.map(|count| count.to_string())))
    };
    format!(
        "## Size of each patch\n\nThe lines include a table's rows. Each new row is a kernel more to compile for this GPU.\n\n{}{}",
        head(&["Patch", "Files", "Lines added", "Lines removed", "New rows"], 1),
        findings.patches.iter().map(line).collect::<String>()
    )
}
