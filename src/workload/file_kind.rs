//! Tells a language model from the other GGUF files that come with one, by the header.

use super::gguf::Header;

/// The architectures that read another model's hidden states.
const DRAFT_ARCHITECTURES: [&str; 3] = ["eagle3", "dflash", "dspark"];
/// Gemma 4's draft is `gemma4-assistant`.
const DRAFT_ENDINGS: [&str; 3] = ["assistant", "mtp", "draft"];
/// The keys by which a draft names the parts of the model that it serves.
const DRAFT_KEYS: [&str; 2] = ["target_layers", "target_hidden_size"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Model,
    /// It guesses another model's next tokens, for speculative decoding.
    Draft,
    Adapter,
    Imatrix,
    Projector,
    NoMatrices,
}

impl FileKind {
    /// `header` has all the parts of a split file.
    pub fn of(header: &Header) -> FileKind {
        let says = |words: &[&str]| header.texts.values().any(|text| words.contains(&text.as_str()));
        let has_tensor = |end: &str| header.tensors.iter().any(|tensor| tensor.name.ends_with(end));
        if says(&["adapter"]) || has_tensor(".lora_a") {
            FileKind::Adapter
        } else if says(&["imatrix"]) || has_tensor(".in_sum2") {
            FileKind::Imatrix
        } else if says(&["mmproj", "clip"]) {
            FileKind::Projector
        } else if !header.tensors.iter().any(|tensor| tensor.has_several_rows()) {
            FileKind::NoMatrices
        } else if is_draft(header) {
            FileKind::Draft
        } else {
            FileKind::Model
        }
    }

    /// What the file is, and what to do, if llama.cpp runs no prompt through it.
    pub fn refusal(self) -> Option<&'static str> {
        match self {
            FileKind::Model | FileKind::Draft => None,
            FileKind::Adapter => Some("a LoRA adapter, not a model; pass the model that it adapts"),
            FileKind::Imatrix => Some("an imatrix, not a model; pass it with --imatrix, and its model with --model"),
            FileKind::Projector => Some("a multimodal projector (mmproj); pass the language model that it belongs to"),
            FileKind::NoMatrices => {
                Some("a GGUF with no matrices, such as a vocabulary or a control vector; pass a model")
            }
        }
    }
}

fn is_draft(header: &Header) -> bool {
    let architecture = header.architecture().unwrap_or_default();
    let last_word = architecture.rsplit(['-', '_']).next().unwrap_or_default();
    DRAFT_ARCHITECTURES.contains(&architecture)
        || DRAFT_ENDINGS.contains(&last_word)
        || DRAFT_KEYS.iter().any(|key| header.model_number(key).is_some())
        || has_only_mtp_layers(header)
}

/// A model's multi-token prediction (MTP) layers may come in a file of their own, under the model's architecture.
fn has_only_mtp_layers(header: &Header) -> bool {
    let Some(first) = header.first_of_last_layers(super::gguf::PREDICTING_LAYERS) else { return false };
    header.tensors.iter().filter_map(|tensor| tensor.layer()).all(|layer| layer >= first)
}
