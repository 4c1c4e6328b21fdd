//! Rules as C++, in the form of the cases that upstream writes by hand. A site writes them, and reads them back.

mod read;

use itertools::Itertools;

use super::Patcher;
use super::cpp::Names;
use super::patcher::Pooled;
use crate::domain::{Choice, Comparison, Condition, Narrowing, Quantity, Rule, Value, Width};
use crate::upstream::edit::indented;

pub use read::{take_all_rules, take_rules};

/// Upstream's lines are seldom longer than this, less their indent.
const LINE_LENGTH: usize = 140;

/// One place in upstream's code where the rules of a choice are written.
#[derive(Clone, Copy)]
pub struct Site {
    pub choice: Choice,
    pub file: &'static str,
    pub function: &'static str,
    /// The tests for the kind of operation, which follow that of the GPU.
    pub kind: &'static [&'static str],
    pub names: Names,
    pub answer: Answer,
}

/// The statement that a rule runs.
#[derive(Clone, Copy)]
pub enum Answer {
    /// The same for every rule.
    Fixed(&'static str),
    /// It calls the function's lambda `of_mean`, `narrowed` or `if_dividing`, or returns n.
    Value,
    /// Sets where `mmq-few` starts.
    LeastN,
    /// Returns MMVQ's largest n for experts. Its kernel is compiled for upstream's, which so is the limit.
    LargestN,
}

impl Site {
    /// The cases of all `generations`, with no newline at the end. `None` if none of them has a rule here.
    pub fn cases_of_all(&self, generations: &[Patcher]) -> Option<String> {
        let cases = generations.iter().filter_map(|patcher| self.cases(patcher)).join("\n");
        (!cases.is_empty()).then_some(cases)
    }

    /// The rules of one generation as `if` statements.
    pub fn cases(&self, patcher: &Patcher) -> Option<String> {
        let guard_and = |conditions: &[Condition]| {
            let guard = [&*patcher.target.arch.host_test()].iter().chain(self.kind).join(" && ");
            [vec![guard], self.tests(conditions.iter().copied())].concat()
        };
        match &patcher.rules(self.choice)[..] {
            [] => None,
            [only] => Some(self.case(patcher, only, guard_and(&only.rule.when))),
            several => {
                let is_common =
                    |condition: &Condition| several.iter().all(|pooled| pooled.rule.when.contains(condition));
                let own_tests = |rule: &Rule| self.tests(rule.when.iter().copied().filter(|one| !is_common(one)));
                let cases = several.iter().map(|pooled| self.case(patcher, pooled, own_tests(pooled.rule))).join("\n");
                let common = several[0].rule.when.iter().copied().filter(is_common).collect_vec();
                let guard = guard_and(&common).iter().map(|test| format!("{test} &&")).collect_vec();
                Some(format!("if ({}) {{\n{}}}", wrapped(&guard), indented(&cases, "    ")))
            }
        }
    }

    fn tests(&self, conditions: impl Iterator<Item = Condition>) -> Vec<String> {
        conditions.filter(|_| self.names.sees_operation()).map(|condition| self.names.test(condition)).collect()
    }

    /// If so, a rule that most of MMQ's types have lists the others. MMVQ and BLAS also run types that MMQ does not.
    fn sees_only_mmq_types(&self) -> bool {
        use Choice::{BlasToMmq, DenseWidth, MmqToBlas, MoeBlasToMmq, MoeWidth};
        matches!(self.choice, MoeWidth | DenseWidth | MmqToBlas | BlasToMmq | MoeBlasToMmq)
    }

    /// `tests` go before those of the type.
    fn case(&self, patcher: &Patcher, Pooled { rule, types }: &Pooled, mut tests: Vec<String>) -> String {
        let mut alternatives = types.iter().map(|ty| format!("{} == {}", self.names.ty, ty.enumerator())).collect_vec();
        let others = patcher.target.types.keys().filter(|ty| !types.contains(ty)).collect_vec();
        if self.sees_only_mmq_types() && 2 * others.len() < types.len() {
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
        format!("if ({}) {{\n    {}\n}}", wrapped(&pieces), self.statement(rule))
    }

    fn statement(&self, rule: &Rule) -> String {
        match (self.answer, rule.value) {
            (Answer::Fixed(statement), _) => statement.into(),
            (Answer::LargestN, _) => {
                let largest = rule.bound(Quantity::N, Comparison::AtLeast).unwrap_or(2) - 1;
                format!("return std::min({largest}, get_mmvq_mmid_max_batch(type, cc));")
            }
            (Answer::LeastN, Value::FromTokens(n)) => format!("min_ncols = {n};"),
            (_, Value::Width(Width::Mean { percent })) => format!("return of_mean({percent});"),
            (_, Value::CappedWidth(Width::Mean { percent }, most)) => {
                format!("return std::min<int64_t>(of_mean({percent}), {most});")
            }
            (_, Value::Narrow(Narrowing { work_per_sm, most_splits })) => {
                format!("return narrowed({work_per_sm}, {most_splits});")
            }
            (_, Value::Blocks(blocks)) => format!("return if_dividing({blocks});"),
            _ => format!("return {};", self.names.n),
        }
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
