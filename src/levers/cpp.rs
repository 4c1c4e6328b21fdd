//! Pieces of the C++ that the patches share.

use crate::domain::{Comparison, Condition, Quantity, Tag};
use crate::upstream::edit::indented;
use crate::upstream::{Arch, Vendor};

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

    pub fn test(&self, Condition { quantity, comparison, bound }: Condition) -> String {
        let Names { m, k, n, experts, used, sms, precision, .. } = *self;
        let sign = if comparison == Comparison::AtLeast { ">=" } else { "<=" };
        match quantity {
            Quantity::N => format!("{n} {sign} {bound}"),
            Quantity::M => format!("{m} {sign} {bound}"),
            Quantity::K => format!("{k} {sign} {bound}"),
            Quantity::MebiWeights => format!("{m}*{k}/(1024*1024) {sign} {bound}"),
            Quantity::KibiActivations => format!("{n}*{k}/1024 {sign} {bound}"),
            Quantity::RowsPerSm => format!("{m}/{sms} {sign} {bound}"),
            Quantity::WorkPerSm => format!("{m}*{k}/(128*256*{sms}) {sign} {bound}"),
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

/// Holds where `src0` and `src1` are those of a dense matmul as a sweep measures it. Attention's are batched views,
/// and so is a single expert.
pub const ONE_WHOLE_MATRIX: [&str; 2] = ["ggml_is_matrix(src1)", "!src0->view_src"];

/// The same in a function that serves MUL_MAT_ID too.
pub const WITHOUT_IDS: [&str; 3] = ["!ids", ONE_WHOLE_MATRIX[0], ONE_WHOLE_MATRIX[1]];

/// `lines`, for the builds whose host code knows what the device runs. Without nvcc's list of architectures it takes
/// the device's own for granted, and would launch other rows than were compiled.
pub fn where_compiled_code_is_known(arch: Arch, lines: &str) -> String {
    match arch.vendor() {
        Vendor::Nvidia => in_builds_of_vendor(arch, lines),
        Vendor::Amd => lines.to_owned(),
    }
}

pub fn in_builds_of_vendor(arch: Arch, lines: &str) -> String {
    format!("#ifdef {0}\n{lines}\n#endif // {0}", arch.build_macro())
}

/// Declares `mt_note` and `mt_number`.
pub const INCLUDE_HARNESS: &str = "#include \"mmq-tune/module.h\"";

/// The statement that tells the harness one number of a launch.
pub fn note(tag: Tag, value: impl std::fmt::Display) -> String {
    format!("mt_note(\"{tag}\", {value});")
}

/// The candidate's number, or 0.
pub fn number(tag: Tag) -> String {
    format!("mt_number(\"{tag}\")")
}

/// One of our templates, with each `@NAME@` filled in.
pub fn fill(template: &str, fields: &[(&str, &str)]) -> String {
    fields.iter().fold(template.to_owned(), |text, (name, value)| text.replace(&format!("@{name}@"), value))
}

/// A template of a function whose `@CASES@` stand in its body.
pub fn function(template: &str, cases: &str) -> String {
    fill(template.trim_end(), &[("CASES", indented(cases, "    ").trim_end())])
}
