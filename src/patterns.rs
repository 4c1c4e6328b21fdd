//! Regular expressions that are written in our source.

use regex::Regex;

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("our patterns are valid")
}
