//! Rules as C++, in the form of the cases that upstream writes by hand. A site writes them, and reads them back.

mod read;

use itertools::Itertools;

use super::cpp::Names;
use super::knob::TypesOf;
use super::{Knob, Patcher};
use crate::domain::{Condition, Patch, QuantType, SharedRule, Value};
use crate::upstream::edit::indented;
use crate::upstream::{Arch, Target};

pub use read::{take_all_rules, take_rules, types_in};

/// Upstream's lines are seldom longer than this, less their indent.
const LINE_LENGTH: usize = 140;

/// A longer list of types is no rule that a maintainer can read.
pub const MOST_NAMED_TYPES: usize = 4;

/// The place in upstream's code where the rules of a knob are written.
#[derive(Clone, Copy)]
pub struct Site {
    pub file: &'static str,
    pub function: &'static str,
    /// The types that can come here. A rule that most of them have names the others.
    pub sees: TypesOf,
    /// The tests for the kind of operation, which follow that of the GPU.
    pub kind: &'static [&'static str],
    pub names: Names,
    /// What runs where a rule holds.
    pub statement: fn(Value) -> String,
}

impl Knob {
    /// As the patch names them.
    pub fn describe_types(&self, target: &Target, types: &[QuantType]) -> String {
        match self.site.exceptions(target, types).as_deref() {
            None => types.iter().join(", "),
            Some([]) => format!("all {}", types.len()),
            Some(others) => format!("all but {}", others.iter().join(", ")),
        }
    }

    /// The rules of `table.patch` go with its rows, which a later GPU takes too when it runs this one's code.
    fn gpu_test(&self, arch: Arch) -> String {
        if self.name.patch() == Patch::Table { arch.compiled_test() } else { arch.host_test() }
    }

    /// The cases of all `generations`, with no newline at the end. `None` if none of them has a rule here.
    pub(super) fn cases_of_all(&self, generations: &[Patcher]) -> Option<String> {
        let cases = generations.iter().filter_map(|patcher| self.cases(patcher)).join("\n");
        (!cases.is_empty()).then_some(cases)
    }

    /// The rules of one generation as `if` statements.
    pub(super) fn cases(&self, patcher: &Patcher) -> Option<String> {
        let (site, target, mut rules) = (&self.site, patcher.target, patcher.rules(self));
        if site.lets_the_last_decide() {
            rules.reverse();
        }
        let is_common = |condition: &&Condition| rules.iter().all(|shared| shared.rule.when.contains(condition));
        let mut guard = vec![[&*self.gpu_test(target.arch)].iter().chain(site.kind).join(" && ")];
        guard.extend(rules.first()?.rule.when.iter().filter(is_common).map(|common| site.names.test(*common)));
        if rules.iter().map(|shared| &shared.types).all_equal() && rules.len() > 1 {
            guard.extend(site.type_tests(target, &rules[0].types));
        }
        let own_tests = |shared: &SharedRule| {
            let conditions = shared.rule.when.iter().filter(|own| !is_common(own)).map(|own| site.names.test(*own));
            let of_types = site.type_tests(target, &shared.types).into_iter().filter(|test| !guard.contains(test));
            conditions.chain(of_types).collect_vec()
        };
        let statement = |shared: &SharedRule| (site.statement)(shared.rule.value);
        Some(match &rules[..] {
            [only] => case(&[guard.clone(), own_tests(only)].concat(), &statement(only)),
            several => case(&guard, &several.iter().map(|one| case(&own_tests(one), &statement(one))).join("\n")),
        })
    }
}

impl Site {
    /// A statement that does not return is overruled by the next, so the rules are written last first.
    fn lets_the_last_decide(&self) -> bool {
        !(self.statement)(Value::YES).starts_with("return")
    }

    /// The types that a rule for `types` leaves out, if it is shorter to name those.
    fn exceptions(&self, target: &Target, types: &[QuantType]) -> Option<Vec<QuantType>> {
        let others = (self.sees)(target).into_iter().filter(|ty| !types.contains(ty)).sorted().collect_vec();
        (types.len() > MOST_NAMED_TYPES.max(others.len())).then_some(others)
    }

    /// All must hold.
    pub(super) fn type_tests(&self, target: &Target, types: &[QuantType]) -> Vec<String> {
        let test = |operator: &str, ty: &QuantType| format!("{} {operator} {}", self.names.ty, ty.enumerator());
        if let Some(others) = self.exceptions(target, types) {
            return others.iter().map(|ty| test("!=", ty)).collect();
        }
        vec![types.iter().map(|ty| test("==", ty)).join(" || ")]
    }
}

/// `body` under all of `tests`.
fn case(tests: &[String], body: &str) -> String {
    let mut pieces = Vec::new();
    for test in tests {
        let is_list = test.contains(" || ") && !test.contains(" && ");
        let text = if is_list && tests.len() > 1 { format!("({test}) &&") } else { format!("{test} &&") };
        // A long list of types may break after any of them.
        pieces.extend(text.split_inclusive("|| ").map(|piece| piece.trim_end().to_owned()));
    }
    if tests.is_empty() {
        body.to_owned()
    } else {
        format!("if ({}) {{\n{}}}", wrapped(&pieces), indented(body, "    "))
    }
}

/// The pieces joined by spaces, on as few lines as they fit, and without the last one's operator.
fn wrapped(pieces: &[String]) -> String {
    let mut lines: Vec<String> = Vec::new();
    for piece in pieces {
        match lines.last_mut() {
            Some(line) if line.len() + piece.len() < LINE_LENGTH => *line += &format!(" {piece}"),
            _ => lines.push(piece.clone()),
        }
    }
    lines.join("\n        ").trim_end_matches(['&', '|', ' ']).to_owned()
}
