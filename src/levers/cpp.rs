//! Rules as C++, in the form of the cases that upstream writes by hand.

use itertools::Itertools;

use super::Patcher;
use super::patcher::Pooled;
use crate::domain::{Choice, Comparison, Condition, Quantity, Rule, Value, Width};
use crate::upstream::edit::indented;

/// Upstream's lines are seldom longer than this, less their indent.
const LINE_LENGTH: usize = 140;

/// What the function that a rule goes into calls the facts of an operation. Those that it cannot see are empty, and
/// no form of its rules has a bound on them.
#[derive(Clone, Copy)]
pub struct Names {
    pub ty: &'static str,
    pub m: &'static str,
    pub k: &'static str,
    pub n: &'static str,
    pub experts: &'static str,
    pub used: &'static str,
    pub sms: &'static str,
    pub precision: &'static str,
}

impl Names {
    pub const TYPE_ALONE: Names =
        Names { ty: "type", m: "", k: "", n: "", experts: "", used: "", sms: "", precision: "" };

    /// A function that is not even told n answers with a bound, and so has no tests but that of the type.
    fn sees_operation(&self) -> bool {
        !self.n.is_empty()
    }

    fn test(&self, Condition { quantity, comparison, bound }: Condition) -> String {
        let Names { m, k, n, experts, used, sms, precision, .. } = *self;
        let sign = if comparison == Comparison::AtLeast { ">=" } else { "<=" };
        match quantity {
            Quantity::N => format!("{n} {sign} {bound}"),
            Quantity::M => format!("{m} {sign} {bound}"),
            Quantity::K => format!("{k} {sign} {bound}"),
            Quantity::MebiWeights => format!("{m}*{k}/(1024*1024) {sign} {bound}"),
            Quantity::KibiActivations => format!("{n}*{k}/1024 {sign} {bound}"),
            Quantity::RowsPerSm => format!("{m}/{sms} {sign} {bound}"),
            Quantity::Rows => format!("{m}*{used} {sign} {bound}"),
            Quantity::Experts => format!("{experts} {sign} {bound}"),
            Quantity::TokensPerExpert => format!("{n}*{used}/{experts} {sign} {bound}"),
            Quantity::Fallback => format!("{m} % 128 == 0"),
            Quantity::F32Precision => format!("{precision} != GGML_PREC_F32"),
        }
    }
}

/// One place in upstream's code where the rules of a choice are written.
pub struct Site<'a> {
    /// What must hold before any rule is looked at: the GPU, and perhaps the kind of operation.
    pub guard: String,
    pub names: Names,
    /// Only MMQ's types come here, so a rule that most of them have lists the others.
    pub only_mmq_types: bool,
    /// The statement that a rule runs.
    pub statement: &'a dyn Fn(&Rule) -> String,
}

impl Site<'_> {
    /// The rules for `choice` as `if` statements, with no newline at the end.
    pub fn cases(&self, patcher: &Patcher, choice: Choice) -> String {
        match &patcher.rules(choice)[..] {
            [] => String::new(),
            [only] => self.case(patcher, only, Some(&self.guard)),
            several => {
                let cases = several.iter().map(|pooled| self.case(patcher, pooled, None)).join("\n");
                format!("if ({}) {{\n{}}}", self.guard, indented(&cases, "    "))
            }
        }
    }

    fn case(&self, patcher: &Patcher, Pooled { rule, types }: &Pooled, guard: Option<&str>) -> String {
        let mut tests: Vec<String> = guard.into_iter().map(str::to_owned).collect();
        tests.extend(
            rule.when.iter().filter(|_| self.names.sees_operation()).map(|condition| self.names.test(*condition)),
        );
        let mut alternatives = types.iter().map(|ty| format!("{} == {}", self.names.ty, ty.enumerator())).collect_vec();
        let others = patcher.target.types.keys().filter(|ty| !types.contains(ty)).collect_vec();
        if self.only_mmq_types && 2 * others.len() < types.len() {
            alternatives.clear();
            tests.extend(others.iter().map(|ty| format!("{} != {}", self.names.ty, ty.enumerator())));
        }

        // Each piece ends in the operator that joins it to the next.
        let mut pieces = tests.iter().map(|test| format!("{test} &&")).collect_vec();
        let needs_brackets = !tests.is_empty() && alternatives.len() > 1;
        for (index, alternative) in alternatives.iter().enumerate() {
            let open = if needs_brackets && index == 0 { "(" } else { "" };
            let close = if needs_brackets && index + 1 == alternatives.len() { ")" } else { "" };
            pieces.push(format!("{open}{alternative}{close} ||"));
        }
        let test = wrapped(&pieces);
        format!("if ({}) {{\n    {}\n}}", test.trim_end_matches(['&', '|', ' ']), (self.statement)(rule))
    }
}

/// The pieces joined by spaces, on as few lines as they fit.
fn wrapped(pieces: &[String]) -> String {
    let mut lines: Vec<String> = Vec::new();
    for piece in pieces {
        match lines.last_mut() {
            Some(line) if line.len() + piece.len() < LINE_LENGTH => *line += &format!(" {piece}"),
            _ => lines.push(piece.clone()),
        }
    }
    lines.join("\n        ")
}

/// The statement of a rule for a width, in a function that has `n` and the lambda `of_mean`.
pub fn return_width(rule: &Rule, n: &str) -> String {
    match rule.value {
        Value::Width(Width::Mean { percent }) => format!("return of_mean({percent});"),
        Value::CappedWidth(Width::Mean { percent }, most) => {
            format!("return std::min<int64_t>(of_mean({percent}), {most});")
        }
        _ => format!("return {n};"),
    }
}

/// One of our templates, with each `@NAME@` filled in.
pub fn fill(template: &str, fields: &[(&str, &str)]) -> String {
    fields.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("@{name}@"), value))
}

/// A template of a function whose `@CASES@` stand in its body.
pub fn function(template: &str, cases: &str) -> String {
    fill(template.trim_end(), &[("CASES", indented(cases, "    ").trim_end())])
}
