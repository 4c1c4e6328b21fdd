//! One `mmq-config-*.cuh` file: its rows, and editing them with the rest left byte for byte.

mod read;

use std::ops::Range;

use super::cpp::TABLE_FUNCTION;
use super::edit::in_line_endings_of;
use crate::domain::{QuantType, Row, Setting};

pub(super) use read::{defined_functions, mentioned_functions};

/// What a row takes from its type: the text of `sram_layout` and `K_vram`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub sram: String,
    pub k_vram: String,
}

/// A `CASE` line, or a line that hides a row of the table behind this one.
#[derive(Clone, Debug)]
pub struct Entry {
    /// `GGML_TYPE_Q4_K`
    pub enumerator: String,
    pub j: u32,
    pub fallback: bool,
    /// `None` hides the row.
    pub case: Option<(Setting, Layout)>,
    pub line: usize,
    span: Range<usize>,
}

#[derive(Clone, Debug)]
pub struct Table {
    /// `rdna3-5`
    pub name: String,
    /// `ggml_cuda_mmq_get_config_rdna3_5`
    pub function: String,
    /// The function that answers for keys with no entry here.
    pub falls_back_to: Option<String>,
    pub entries: Vec<Entry>,
    text: String,
    /// Where the closing `return` starts.
    end: usize,
}

/// A row to write, or with no `setting`, to remove.
#[derive(Clone, Debug)]
pub struct RowEdit {
    pub ty: QuantType,
    pub j: u32,
    pub fallback: bool,
    pub setting: Option<Setting>,
    pub layout: Layout,
}

impl RowEdit {
    pub fn set(ty: QuantType, row: Row, layout: &Layout) -> RowEdit {
        RowEdit { ty, j: row.j, fallback: row.fallback, setting: Some(row.setting), layout: layout.clone() }
    }
}

pub fn file_name(name: &str) -> String {
    format!("mmq-config-{name}.cuh")
}

fn function_name(name: &str) -> String {
    format!("{TABLE_FUNCTION}{}", name.replace('-', "_"))
}

impl Table {
    /// A table with no rows that ends in `return {closing};`, where `closing` may call the table `behind`.
    pub fn empty(name: &str, closing: &str, behind: Option<&str>) -> Table {
        let function = function_name(name);
        let head = format!(
            "static constexpr __host__ __device__ ggml_cuda_mmq_config {function}(ggml_type type, int J, bool fallback) {{\n    "
        );
        Table {
            name: name.to_owned(),
            function,
            falls_back_to: behind.map(str::to_owned),
            entries: Vec::new(),
            end: head.len(),
            text: format!("{head}return {closing};\n}}\n"),
        }
    }

    /// The first entry for a key, which is the one that counts.
    pub fn entry(&self, enumerator: &str, j: u32, fallback: bool) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.j == j && entry.fallback == fallback && entry.enumerator == enumerator)
    }

    /// The table without the entries that `keep` rejects.
    pub fn filtered(&self, keep: impl Fn(&Entry) -> bool) -> Table {
        let mut text = self.text.clone();
        for entry in self.entries.iter().filter(|entry| !keep(entry)) {
            text.replace_range(entry.span.clone(), &" ".repeat(entry.span.len()));
        }
        Table { text, entries: self.entries.iter().filter(|entry| keep(entry)).cloned().collect(), ..self.clone() }
    }

    /// The file's text after `edits`. New rows go where upstream's order puts them.
    pub fn render(&self, edits: &[RowEdit]) -> String {
        let mut edits: Vec<&RowEdit> = edits.iter().collect();
        edits.sort_by_key(|edit| (edit.ty, !edit.fallback, edit.j));
        let mut splices: Vec<(Range<usize>, String)> = Vec::new();
        for (index, edit) in edits.iter().enumerate() {
            let enumerator = edit.ty.enumerator();
            let of_type = || self.entries.iter().filter(|entry| entry.enumerator == enumerator);
            let statement = self.statement(edit);
            let mut same_key =
                of_type().filter(|entry| (entry.j, entry.fallback) == (edit.j, edit.fallback)).peekable();
            if same_key.peek().is_some() {
                splices.extend(same_key.map(|entry| match &statement {
                    Some(statement) => (entry.span.clone(), statement.clone()),
                    None => (self.whole_line(&entry.span), String::new()),
                }));
            } else if let Some(statement) = statement {
                let later = of_type().find(|entry| (!entry.fallback, entry.j) > (!edit.fallback, edit.j));
                // A table that starts empty has too few rows of each type to set them apart.
                let ends_group = !self.entries.is_empty() && edits.get(index + 1).is_none_or(|next| next.ty != edit.ty);
                let (at, gap) = match (later, of_type().next_back()) {
                    (Some(entry), _) => (self.whole_line(&entry.span).start, ""),
                    (None, Some(last)) => (self.whole_line(&last.span).end, ""),
                    (None, None) => (self.indent_start(self.end), if ends_group { "\n" } else { "" }),
                };
                splices.push((at..at, in_line_endings_of(&self.text, &format!("    {statement}\n{gap}"))));
            }
        }
        splices.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut text, mut at) = (String::new(), 0);
        for (range, replacement) in splices {
            text.extend([&self.text[at..range.start.max(at)], &replacement]);
            at = range.end.max(at);
        }
        text + &self.text[at..]
    }

    fn statement(&self, edit: &RowEdit) -> Option<String> {
        let RowEdit { j, fallback, layout: Layout { sram, k_vram }, .. } = edit;
        let ty = edit.ty.enumerator();
        match (edit.setting, &self.falls_back_to) {
            (Some(setting @ Setting { nthreads, occupancy, i, .. }), _) => Some(format!(
                "CASE({ty}, {nthreads:3}, {occupancy}, {i:3}, {j:3}, {sram}, {k_vram}, {}, {fallback});",
                setting.splits_k()
            )),
            // Leaving the row out would bring back the row of the table behind.
            (None, Some(behind)) => {
                let not = if *fallback { "" } else { "!" };
                Some(format!(
                    "if (type == {ty} && J == {j:3} && {not}fallback) {{ return {behind}(GGML_TYPE_COUNT, J, fallback); }}"
                ))
            }
            (None, None) => None,
        }
    }

    fn indent_start(&self, at: usize) -> usize {
        self.text[..at].trim_end_matches([' ', '\t']).len()
    }

    /// `span` with its indent and, if only a `//` comment follows it, the rest of its line.
    fn whole_line(&self, span: &Range<usize>) -> Range<usize> {
        let rest = self.text[span.end..].split_inclusive('\n').next().unwrap_or_default();
        let alone = rest.trim().is_empty() || rest.trim().starts_with("//");
        self.indent_start(span.start)..span.end + if alone { rest.len() } else { 0 }
    }
}
