//! Upstream's predicates see little of an operation, and serve many kinds of it. So a patch gives a predicate one more
//! parameter, `op`, which only the callers that a sweep measures pass. The others get upstream's answer as before.

use anyhow::Result;

use crate::domain::Family;
use crate::upstream::callers::{Callers, SHOULD_FUSE_MMQ};
use crate::upstream::edit::Edited;
use crate::upstream::trace::Trace;
use crate::upstream::{Anchor, Target};

const BACK_END: &str = "ggml-cuda.cu";
const PARAMETER: &str = "const ggml_tensor * op";

pub struct Predicate {
    pub callers: Callers,
    /// The files that declare and define it.
    pub header: &'static str,
    pub source: &'static str,
    pub measured: &'static [Call],
}

/// A call that a sweep measures.
pub struct Call {
    /// The function of `ggml-cuda.cu` that it stands in.
    pub within: &'static str,
    /// An anchor's pattern, whose subject is the predicate.
    pub pattern: &'static str,
    pub family: Family,
}

impl Call {
    pub const fn new(within: &'static str, family: Family) -> Call {
        Call { within, pattern: "@(…)", family }
    }

    /// Its own name for the operation. Where gate and up have scales, it has none to pass.
    fn operation(&self, target: &Target, checked: &dyn Fn(&str) -> String) -> String {
        match (self.within == SHOULD_FUSE_MMQ, target.dialect.fuses_scales) {
            (true, true) => format!("up_scale ? nullptr : {}", checked("up")),
            (true, false) => checked("up"),
            (false, _) => checked("dst"),
        }
    }
}

impl Predicate {
    fn declaration(&self) -> Anchor<'static> {
        Anchor::in_file(self.header, "@(…);").about(self.callers.function)
    }

    pub fn definition(&self) -> Anchor<'static> {
        Anchor::in_file(self.source, "@(…) {").about(self.callers.function)
    }

    fn calls(&self, target: &Target) -> impl Iterator<Item = (&'static Call, Anchor<'static>)> {
        let in_tree = self.measured.iter().filter(|call| call.within != SHOULD_FUSE_MMQ || target.dialect.has_fusion);
        in_tree
            .map(|call| (call, Anchor::in_function(BACK_END, call.within, call.pattern).about(self.callers.function)))
    }

    pub fn anchors(&self, target: &Target) -> Vec<Anchor<'static>> {
        self.calls(target).map(|(_, anchor)| anchor).chain([self.declaration(), self.definition()]).collect()
    }

    /// Whether `source` has given it the parameter.
    pub fn takes_operation(&self, source: &Edited) -> bool {
        source.quote(self.declaration()).is_ok_and(|declaration| declaration.contains(PARAMETER))
    }

    /// Has the measured calls for `families` pass their operation, as the C++ that `checked` makes of its name.
    pub fn pass_operation(
        &self,
        families: &[Family],
        checked: &dyn Fn(&str) -> String,
        target: &Target,
        source: &mut Edited,
    ) -> Result<()> {
        add_argument(source, self.declaration(), &format!("{PARAMETER} = nullptr"))?;
        add_argument(source, self.definition(), &format!("[[maybe_unused]] {PARAMETER}"))?;
        for (call, anchor) in self.calls(target).filter(|(call, _)| families.contains(&call.family)) {
            add_argument(source, anchor, &call.operation(target, checked))?;
        }
        Ok(())
    }

    /// Undoes [`Predicate::pass_operation`], if `source` has it.
    pub fn take_operation_back(&self, checked: &dyn Fn(&str) -> String, source: &mut Edited) -> Result<()> {
        if !self.takes_operation(source) {
            return Ok(());
        }
        let arguments = [
            (self.header, format!("{PARAMETER} = nullptr")),
            (self.source, format!("[[maybe_unused]] {PARAMETER}")),
            (BACK_END, format!("up_scale ? nullptr : {}", checked("up"))),
            (BACK_END, checked("up")),
            (BACK_END, checked("dst")),
        ];
        let function = self.callers.function;
        arguments.into_iter().try_for_each(|(file, argument)| {
            source.take_out(file, &[Trace::Piece(&format!("{function}(…, {argument})"), &format!("{function}($1)"))])
        })
    }
}

/// Makes `argument` the last in the brackets that `anchor` closes.
fn add_argument(source: &mut Edited, anchor: Anchor, argument: &str) -> Result<()> {
    let mut code = source.quote(anchor)?;
    code.insert_str(code.rfind(')').unwrap_or_default(), &format!(", {argument}"));
    source.replace(anchor, &code)
}
