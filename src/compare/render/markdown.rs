//! The table that llama.cpp's reviewers expect, one for each tool.

use itertools::Itertools;

use crate::compare::comparison::{Comparison, Key, Pair, Section, describe, geometric_mean, worst};
use crate::compare::field;
use crate::markdown::{escape, head, row};

/// What the two files are called in the output.
pub struct SideNames {
    pub base: String,
    pub new: String,
}

pub fn markdown(comparison: &Comparison, names: &SideNames) -> String {
    let mut paragraphs = Vec::new();
    for section in &comparison.sections {
        if comparison.sections.len() > 1 {
            paragraphs.push(format!("### {}", section.tool));
        }
        if !section.pairs.is_empty() {
            paragraphs.push(table(section, names) + "\n" + &summary(&section.pairs));
        }
        paragraphs.extend(unpaired(&names.base, &section.only_base));
        paragraphs.extend(unpaired(&names.new, &section.only_new));
    }
    paragraphs.join("\n\n")
}

fn title(name: &str) -> &str {
    match name {
        "gpu_info" => "GPU",
        field::MODEL => "Model",
        field::MODEL_SIZE => "Size",
        field::MODEL_PARAMETERS => "Parameters",
        field::MODEL_FOLDER => "Folder",
        field::MODEL_FILE => "File",
        "n_ubatch" => "Microbatch size",
        field::HEADING => "Heading",
        field::RUN => "Run",
        "pp" => "PP",
        "tg" => "TG",
        "b" => "B",
        field::DEPTH => "N_KV",
        field::TEST => "Test",
        field::BACKEND => "Backend",
        field::OPERATION => "GGML op",
        field::OPERATION_PARAMETERS => "Op parameters",
        other => other,
    }
}

fn table(section: &Section, names: &SideNames) -> String {
    let mut titles = section.columns.iter().map(|name| escape(title(name))).collect_vec();
    titles.extend([&names.base, &names.new].map(|name| format!("{} {}", section.tool.unit(), escape(name))));
    titles.extend(["Speedup", "95% interval", "Verdict"].map(String::from));
    let mut text = head(&titles, section.columns.len());
    text.extend(section.pairs.iter().map(table_row));
    text
}

fn table_row(pair: &Pair) -> String {
    let figures = [pair.base, pair.new, pair.speedup()].map(|figure| format!("{figure:.2}"));
    let interval = pair.low().zip(pair.high()).map_or("–".into(), |(low, high)| format!("{low:.2} to {high:.2}"));
    row(pair.key.iter().map(|value| escape(value)).chain(figures).chain([interval, pair.verdict().to_string()]))
}

fn summary(pairs: &[Pair]) -> String {
    let mut text = format!("Geometric mean of {} rows: {:.2}x.", pairs.len(), geometric_mean(pairs));
    if let Some(pair) = worst(pairs) {
        text += &format!(" Worst row: {:.2}x ({}).", pair.speedup(), escape(&describe(&pair.key)));
    }
    text
}

fn unpaired(side: &str, keys: &[Key]) -> Option<String> {
    let items = keys.iter().map(|key| format!("- {}", escape(&describe(key)))).join("\n");
    (!keys.is_empty()).then(|| format!("Only in {}:\n\n{items}", escape(side)))
}
