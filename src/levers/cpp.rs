//! Rules as C++, in the form of the cases that upstream writes by hand.

use itertools::Itertools;

use super::Patcher;
use super::patcher::Pooled;
use crate::domain::{Choice, Comparison, Condition, Quantity, Rule, Value, Width};
use crate::upstream::edit::indented;
use crate::upstream::{Arch, Vendor};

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
            Quantity::MebiProductsPerExpert => format!("{m}*{k}*({n}*{used}/{experts})/(1024*1024) {sign} {bound}"),
            Quantity::BlasMebibytes => format!("{k}*(2*{m} + {n}) {sign} {bound}*1024*1024"),
            Quantity::BlasMebibytesWithOutput => format!("{k}*(2*{m} + {n}) + 2*{m}*{n} {sign} {bound}*1024*1024"),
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
            [only] => self.case(patcher, only, self.guard_and(&only.rule.when)),
            several => {
                let is_common =
                    |condition: &Condition| several.iter().all(|pooled| pooled.rule.when.contains(condition));
                let own_tests = |rule: &Rule| self.tests(rule.when.iter().copied().filter(|one| !is_common(one)));
                let cases = several.iter().map(|pooled| self.case(patcher, pooled, own_tests(pooled.rule))).join("\n");
                let common = several[0].rule.when.iter().copied().filter(is_common).collect_vec();
                let guard = self.guard_and(&common).iter().map(|test| format!("{test} &&")).collect_vec();
                format!("if ({}) {{\n{}}}", wrapped(&guard), indented(&cases, "    "))
            }
        }
    }

    fn tests(&self, conditions: impl Iterator<Item = Condition>) -> Vec<String> {
        conditions.filter(|_| self.names.sees_operation()).map(|condition| self.names.test(condition)).collect()
    }

    fn guard_and(&self, conditions: &[Condition]) -> Vec<String> {
        [vec![self.guard.clone()], self.tests(conditions.iter().copied())].concat()
    }

    /// `tests` go before those of the type.
    fn case(&self, patcher: &Patcher, Pooled { rule, types }: &Pooled, mut tests: Vec<String>) -> String {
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
        format!("if ({}) {{\n    {}\n}}", wrapped(&pieces), (self.statement)(rule))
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

/// Holds where `src0` and `src1` are those of a dense matmul as a sweep measures it. Attention's are batched views,
/// and so is a single expert.
pub const ONE_WHOLE_MATRIX: &str = "ggml_is_matrix(src1) && !src0->view_src";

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

/// `lines`, for the builds whose host code knows what the device runs. Without nvcc's list of architectures it takes
/// the device's own for granted, and would launch other rows than were compiled.
pub fn where_compiled_code_is_known(arch: Arch, lines: &str) -> String {
    match arch.vendor() {
        Vendor::Nvidia => format!("#ifdef __CUDA_ARCH_LIST__\n{lines}\n#endif // __CUDA_ARCH_LIST__"),
        Vendor::Amd => lines.to_owned(),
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
