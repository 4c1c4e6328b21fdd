//! What each patch asks of a maintainer: lines to read, and kernels to compile.

use itertools::Itertools;

use crate::domain::{Patch, RowSet};
use crate::emit::costs::{COLUMNS, cells};
use crate::emit::{Findings, PatchSet};
use crate::journal::cost::PatchCost;
use crate::levers::RowSpace;
use crate::markdown::{escape, head, row};

/// The rows of `patch` that its table lacks in stock. A changed row takes the place of a kernel, and adds none.
pub fn new_rows(findings: &Findings, patch: Patch) -> usize {
    let mut count = 0;
    for of_type in &findings.types {
        let is_of_patch = |set: &RowSet| set.table.patch() == patch;
        for (set, rows) in of_type.new.rows.iter().filter(|(set, _)| is_of_patch(set)) {
            let stock = RowSpace::new(findings.case(of_type).space, of_type.problem.ty, *set).stock();
            let stock = findings.case(of_type).standing().rows.get(set).unwrap_or(&stock);
            count += rows.keys().filter(|j| !stock.contains_key(j)).count();
        }
        let blocks = of_type.new.only(&[Patch::Mmvq]).rules.into_values().flatten();
        count += if patch == Patch::Mmvq { blocks.count() } else { 0 };
    }
    count
}

/// What `cost` measured last of each patch, if it has measured them all.
fn measured<'a>(findings: &Findings<'a>) -> Option<Vec<&'a PatchCost>> {
    let costs = findings.patch_set().costs();
    (costs.len() == findings.patches.len()).then_some(costs)
}

/// Of a patch's text.
pub struct Size {
    pub files: usize,
    pub added: usize,
    pub removed: usize,
}

impl Size {
    pub fn of(text: &str) -> Size {
        let starting = |start: &str| text.lines().filter(|line| line.starts_with(start)).count();
        let files = starting("diff --git ");
        // Each file's header has one more line that starts with each sign.
        Size { files, added: starting("+") - files, removed: starting("-") - files }
    }
}

fn size_cells(patch: Patch, text: &str) -> Vec<String> {
    let Size { files, added, removed } = Size::of(text);
    [format!("`{}`", patch.file_name())]
        .into_iter()
        .chain([files, added, removed].map(|count| count.to_string()))
        .collect()
}

const SIZE_TITLES: [&str; 4] = ["Patch", "Files", "Lines added", "Lines removed"];

/// For the patches of several generations together.
pub fn sizes(set: PatchSet) -> String {
    head(&SIZE_TITLES, 1) + &set.patches.iter().map(|(patch, text)| row(size_cells(*patch, text))).collect::<String>()
}

pub fn costs(findings: &Findings) -> String {
    if findings.patches.is_empty() {
        return String::new();
    }
    let mut titles = [&SIZE_TITLES[..], &["New rows"]].concat();
    let line = |(patch, text): (&Patch, &String)| {
        [size_cells(*patch, text), vec![new_rows(findings, *patch).to_string()]].concat()
    };
    let mut lines = findings.patches.iter().map(line).collect_vec();
    let method = match measured(findings) {
        Some(costs) => {
            titles.extend(COLUMNS);
            lines.iter_mut().zip(&costs).for_each(|(line, cost)| line.extend(cells(cost)));
            let compilers = escape(&costs.iter().map(|cost| &cost.compiler).unique().join(" and "));
            format!(
                "The last three columns are what the patch alone adds to a build for {} by {compilers}; the time is that of one core.",
                findings.target.arch
            )
        }
        None => "`mmq-tune cost` adds the kernels, the compile time and the library size.".to_owned(),
    };
    let table = head(&titles, 1) + &lines.into_iter().map(row).collect::<String>();
    format!("## Size of each patch\n\nThe lines include a table's rows. {method}\n\n{table}")
}
