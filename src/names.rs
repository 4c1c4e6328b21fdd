//! Answers to a misspelt name.

use itertools::Itertools;

/// The message for a `kind` called `given` that is none of `known`, with the nearest of them.
pub fn unknown<S: AsRef<str>>(kind: &str, given: &str, known: impl IntoIterator<Item = S>) -> String {
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let lower = given.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&lower, &name.to_lowercase());
    let shared_start = |name: &str| lower.chars().zip(name.to_lowercase().chars()).take_while(|(a, b)| a == b).count();
    let nearest = known.iter().min_by_key(|name| (distance(name), std::cmp::Reverse(shared_start(name))));
    let hint = nearest.map(|name| format!("; did you mean `{name}`?")).unwrap_or_default();
    format!("unknown {kind} `{given}`{hint} (known: {})", known.iter().join(", "))
}
