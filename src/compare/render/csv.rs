//! One CSV table for all tools. A row leaves the columns of the other tools empty.

use anyhow::Result;
use itertools::Itertools;

use crate::compare::comparison::{Comparison, Key, Section};

const FIGURES: [&str; 5] = ["base", "new", "speedup", "ci_low", "ci_high"];

/// A row found on one side only has no figures, and says so in its verdict.
struct Row<'a> {
    key: &'a Key<'a>,
    figures: [Option<f64>; FIGURES.len()],
    verdict: String,
}

pub fn csv(comparison: &Comparison) -> Result<String> {
    let columns = comparison.sections.iter().flat_map(|section| &section.columns).copied().unique().collect_vec();
    let has_several_tools = comparison.sections.len() > 1;
    let mut titles = columns.iter().map(|name| as_text(name)).collect_vec();
    titles.extend(FIGURES.into_iter().chain(["verdict"]).chain(has_several_tools.then_some("tool")).map(String::from));

    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(titles)?;
    for section in &comparison.sections {
        let places = columns.iter().map(|name| section.columns.iter().position(|own| own == name)).collect_vec();
        for row in rows(section) {
            let key = places.iter().map(|place| place.map_or(String::new(), |place| as_text(row.key[place])));
            let figures = row.figures.map(|figure| figure.map_or(String::new(), |figure| format!("{figure:.4}")));
            let tool = has_several_tools.then(|| section.tool.to_string());
            writer.write_record(key.chain(figures).chain([row.verdict]).chain(tool))?;
        }
    }
    let mut text = String::from_utf8(writer.into_inner()?)?;
    text.truncate(text.trim_end().len());
    Ok(text)
}

fn rows<'a>(section: &'a Section) -> impl Iterator<Item = Row<'a>> {
    let paired = section.pairs.iter().map(|pair| Row {
        key: &pair.key,
        figures: [Some(pair.base), Some(pair.new), Some(pair.speedup()), pair.low(), pair.high()],
        verdict: pair.verdict().to_string(),
    });
    paired.chain(unpaired(&section.only_base, "only-base")).chain(unpaired(&section.only_new, "only-new"))
}

fn unpaired<'a>(keys: &'a [Key], verdict: &'static str) -> impl Iterator<Item = Row<'a>> {
    keys.iter().map(move |key| Row { key, figures: Default::default(), verdict: verdict.to_owned() })
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(cell: &str) -> String {
    let is_formula = cell.starts_with(['=', '+', '-', '@']) && !cell.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{cell}") } else { cell.to_owned() }
}
