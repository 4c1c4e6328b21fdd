//! What the lines above a table of llama-batched-bench say about it. The table itself has no model and no settings.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::compare::field;
use crate::compare::measurement::Record;
use crate::patterns::regex;

// Every row below takes a copy of these, so they are kept short.
const MAX_HEADING_CHARS: usize = 100;
const MAX_SETTINGS: usize = 16;

#[derive(Default)]
pub struct Preamble<'a> {
    heading: &'a str,
    settings: BTreeMap<&'a str, &'a str>,
}

impl<'a> Preamble<'a> {
    /// Keeps a markdown heading, or the settings in a line such as `main: n_kv_max = 4096, n_batch = 2048`.
    pub fn read_line(&mut self, line: &'a str) {
        static SETTING: LazyLock<Regex> = LazyLock::new(|| regex(r"([a-z_]+) = (-?[0-9]{1,10})"));
        if let Some(heading) = line.strip_prefix('#').and_then(|rest| rest.trim_start_matches('#').strip_prefix(' ')) {
            let end = heading.char_indices().nth(MAX_HEADING_CHARS).map_or(heading.len(), |(offset, _)| offset);
            self.heading = heading[..end].trim();
        } else if line.contains("n_kv_max = ") {
            let settings = SETTING.captures_iter(line).take(MAX_SETTINGS).map(|setting| setting.extract());
            self.settings = settings.map(|(_, [name, value])| (name, value)).collect();
        }
    }

    pub fn add_to(&self, record: &mut Record<'a>) {
        record.insert(field::HEADING, self.heading);
        for (name, value) in &self.settings {
            record.entry(name).or_insert(value);
        }
    }
}
