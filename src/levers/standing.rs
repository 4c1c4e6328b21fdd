//! What one of our patches has left in a tree, once a maintainer has merged it: its *standing* rules and rows.

use anyhow::{Context, Result};

use super::Knob;
use crate::domain::{QuantType, Row, RowSet, RowTable, Rule, Tuning};
use crate::upstream::anchor::as_regex;
use crate::upstream::cpp::blank_comments;
use crate::upstream::edit::Edited;
use crate::upstream::{Arch, Target};

/// How to tell that a tree has a patch: only that puts any of these words into these files.
#[derive(Clone, Copy)]
pub struct Mark {
    pub files: &'static [&'static str],
    pub words: &'static [&'static str],
}

/// For all generations. Each is named by its first architecture.
#[derive(Default)]
pub struct Standing {
    /// Of those for one knob, the first that holds decides.
    pub rules: Vec<StandingRule>,
    pub rows: Vec<StandingRow>,
    /// An earlier release wrote the code around them, so today's patch does not give the same text.
    pub is_of_earlier_form: bool,
}

pub struct StandingRule {
    pub arch: Arch,
    pub types: Types,
    pub knob: &'static Knob,
    pub rule: Rule,
}

pub enum Types {
    Only(Vec<QuantType>),
    /// Of those that reach the site.
    AllBut(Vec<QuantType>),
}

pub struct StandingRow {
    pub arch: Arch,
    pub ty: QuantType,
    pub table: RowTable,
    pub row: Row,
}

impl Mark {
    /// The first of its files that has one of its words, and that word.
    pub fn find(&self, source: &Edited) -> Option<(&'static str, &'static str)> {
        self.files.iter().find_map(|file| {
            let code = blank_comments(source.text(file).ok()?);
            Some((*file, *self.words.iter().find(|word| as_regex(word).is_match(&code))?))
        })
    }
}

impl Standing {
    pub fn archs(&self) -> impl Iterator<Item = Arch> {
        self.rules.iter().map(|one| one.arch).chain(self.rows.iter().map(|one| one.arch))
    }

    /// Adds what it has for the generation of `target` to `tuning`.
    pub fn add_to(&self, tuning: &mut Tuning, target: &Target) -> Result<()> {
        let is_own = |arch: Arch| arch.generation() == target.arch.generation();
        for StandingRule { types, knob, rule, .. } in self.rules.iter().filter(|one| is_own(one.arch)) {
            let types = match types {
                Types::Only(types) => types.clone(),
                Types::AllBut(others) => {
                    (knob.site.sees)(target).into_iter().filter(|ty| !others.contains(ty)).collect()
                }
            };
            for ty in types {
                tuning.entry(ty).or_default().rules.entry(knob.name).or_default().push(rule.clone());
            }
        }
        for &StandingRow { ty, table, row, .. } in self.rows.iter().filter(|one| is_own(one.arch)) {
            target.types.get(&ty).with_context(|| format!("it has a row for {ty}, which MMQ does not run there"))?;
            let rows = tuning.entry(ty).or_default().rows.entry(RowSet { table, fallback: row.fallback }).or_default();
            rows.insert(row.j, row.setting);
        }
        Ok(())
    }
}
