//! The programs whose output can be compared.

use super::field;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Tool {
    #[strum(serialize = "llama-bench")]
    LlamaBench,
    #[strum(serialize = "llama-batched-bench")]
    BatchedBench,
    #[strum(serialize = "llama-sweep-bench")]
    SweepBench,
    #[strum(serialize = "test-backend-ops")]
    BackendOps,
}

impl Tool {
    /// The tool that prints a record or a table's header, given a way to ask which fields it has.
    pub fn that_prints(has: impl Fn(&str) -> bool) -> Option<Tool> {
        if has(field::OPERATION) && has("flops") {
            Some(Tool::BackendOps)
        } else if ["pp", "tg", "b", "speed_pp", "speed_tg"].into_iter().all(&has) {
            Some(Tool::BatchedBench)
        } else if ["pp", "tg", field::DEPTH, "speed_pp", "speed_tg"].into_iter().all(&has) {
            Some(Tool::SweepBench)
        } else if (has("t/s") || has("avg_ts")) && (has(field::TEST) || has("n_prompt") || has("n_gen")) {
            Some(Tool::LlamaBench)
        } else {
            None
        }
    }

    /// Its table has no column for the model or the settings.
    pub fn names_no_model(self) -> bool {
        matches!(self, Tool::BatchedBench | Tool::SweepBench)
    }

    pub fn unit(self) -> &'static str {
        match self {
            Tool::LlamaBench | Tool::BatchedBench | Tool::SweepBench => "t/s",
            Tool::BackendOps => "TFLOPS",
        }
    }

    /// The fields that say what was run. They must match, even where each file has only one value.
    pub fn naming_fields(self) -> &'static [&'static str] {
        match self {
            Tool::LlamaBench => &[field::MODEL, field::TEST],
            Tool::BatchedBench => &["pp", "tg", "b", field::TEST],
            Tool::SweepBench => &["pp", "tg", field::DEPTH, field::TEST],
            Tool::BackendOps => &[field::BACKEND, field::OPERATION, field::OPERATION_PARAMETERS],
        }
    }
}
