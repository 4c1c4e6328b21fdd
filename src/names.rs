//! Answers to a misspelt name.

use itertools::Itertools;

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

/// The error for a `kind` called `given` that is none of `known`, with the nearest of them.
pub fn unknown<S: AsRef<str>>(kind: &str, given: &str, known: impl IntoIterator<Item = S>) -> Unknown {
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let lower = given.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&lower, &name.to_lowercase());
    let shared_start = |name: &str| lower.chars().zip(name.to_lowercase().chars()).take_while(|(a, b)| a == b).count();
    let nearest = known.iter().min_by_key(|name| (distance(name), std::cmp::Reverse(shared_start(name))));
    let hint = nearest.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
    Unknown(format!("unknown {kind} `{given}`{hint} (known: {})", known.iter().join(", ")))
}
