//! Answers to a misspelt name.

use itertools::Itertools;

/// With more letters wrong than this, a name is another word and not a typo.
const MAX_TYPOS: usize = 2;
const LETTERS_PER_TYPO: usize = 3;

/// A name that means nothing to us: a mistake in usage, not a failure.
#[derive(Debug)]
pub struct Unknown(String);

impl std::fmt::Display for Unknown {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl Unknown {
    /// Adds another way out.
    pub fn or(self, remedy: &str) -> Unknown {
        Unknown(format!("{self}; or {remedy}"))
    }
}

/// The error for a `kind` called `given` that is none of `known`. It suggests one of them if that is a typo away.
pub fn unknown<S: AsRef<str>>(kind: &str, given: &str, known: impl IntoIterator<Item = S>) -> Unknown {
    unknown_suggesting(kind, given, known, |_| true)
}

/// As [`unknown`], but only a name that `may_be_meant` accepts is suggested.
pub fn unknown_suggesting<S: AsRef<str>>(
    kind: &str,
    given: &str,
    known: impl IntoIterator<Item = S>,
    may_be_meant: impl Fn(&str) -> bool,
) -> Unknown {
    let given = shorten(given);
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let lower = given.to_lowercase();
    let typos = |name: &str| strsim::damerau_levenshtein(&lower, &name.to_lowercase());
    let shared_start = |name: &str| lower.chars().zip(name.to_lowercase().chars()).take_while(|(a, b)| a == b).count();
    let most_typos = (lower.chars().count() / LETTERS_PER_TYPO).min(MAX_TYPOS);
    let near = known.iter().filter(|name| typos(name) <= most_typos && may_be_meant(name));
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let has_other_letters = |name: &str| letters(name) != letters(&given);
    let nearest = near.min_by_key(|name| (has_other_letters(name), typos(name), std::cmp::Reverse(shared_start(name))));
    let hint = nearest.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
    Unknown(format!("unknown {kind} `{given}`{hint} (known: {})", known.iter().join(", ")))
}

/// The user's `text` for a message: whole, or its two ends if it is very long.
pub fn shorten(text: &str) -> String {
    const END: usize = 250;
    let length = text.chars().count();
    if length <= 2 * END {
        return text.to_owned();
    }
    text.chars().take(END).chain(['…']).chain(text.chars().skip(length - END)).collect()
}
