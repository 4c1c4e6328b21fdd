//! The numbers that knobs give a kernel at run time. The harness takes and reports them as they are here.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Error, Result, ensure};
use itertools::Itertools;
use regex::Regex;
use serde_with::{DeserializeFromStr, SerializeDisplay};

/// No kernel reads more. `kernels/abi.h` has the same limit.
const MOST_NUMBERS: usize = 3;

/// The name of a number in the harness and in a journal: one or two letters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Tag([u8; 2]);

impl Tag {
    /// BLAS computes in a brain float of so many bits.
    pub const BRAIN_FLOAT: Tag = Tag(*b"bf");
    /// Of MMVQ's block.
    pub const WARPS: Tag = Tag::letter('w');
    pub const ROWS: Tag = Tag::letter('r');
    /// Stream-k's blocks per SM.
    pub const STREAM_K_BLOCKS: Tag = Tag::letter('s');

    const NONE: Tag = Tag([0; 2]);

    pub const fn letter(letter: char) -> Tag {
        Tag([letter as u8, 0])
    }

    fn is_one_letter(self) -> bool {
        self.0[1] == 0
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
struct Number {
    tag: Tag,
    value: u16,
}

/// A map from tags to values. Where a tag has none, upstream's own code decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, SerializeDisplay, DeserializeFromStr)]
#[repr(C)]
pub struct Numbers([Number; MOST_NUMBERS]);

impl Numbers {
    pub const NONE: Numbers = Numbers([Number { tag: Tag::NONE, value: 0 }; MOST_NUMBERS]);

    pub fn bf16() -> Numbers {
        Numbers::NONE.with(Tag::BRAIN_FLOAT, 16)
    }

    pub fn iter(self) -> impl Iterator<Item = (Tag, u32)> {
        self.0.into_iter().filter(|number| number.tag != Tag::NONE).map(|number| (number.tag, number.value.into()))
    }

    pub fn get(self, wanted: Tag) -> Option<u32> {
        self.iter().find(|(tag, _)| *tag == wanted).map(|(_, value)| value)
    }

    pub fn with(mut self, tag: Tag, value: u32) -> Numbers {
        let place = self.0.iter_mut().find(|number| [tag, Tag::NONE].contains(&number.tag));
        *place.expect("no kernel reads more numbers") = Number { tag, value: value as u16 };
        // One order, so that equal maps compare equal. It is that of their text.
        self.0.sort_by_key(|number| (number.tag.is_one_letter(), std::cmp::Reverse(number.tag)));
        self
    }

    /// With all of `others` too.
    pub fn and(self, others: Numbers) -> Numbers {
        others.iter().fold(self, |numbers, (tag, value)| numbers.with(tag, value))
    }

    pub fn is_bf16(self) -> bool {
        self.get(Tag::BRAIN_FLOAT).is_some()
    }
}

impl Default for Numbers {
    fn default() -> Numbers {
        Numbers::NONE
    }
}

/// `bf16-x16`, `w4r2`
impl fmt::Display for Numbers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |(tag, value): (Tag, u32)| format!("{tag}{value}{}", if tag.is_one_letter() { "" } else { "-" });
        f.write_str(self.iter().map(word).join("").trim_end_matches('-'))
    }
}

impl FromStr for Numbers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Numbers> {
        static NUMBER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("([a-z]{1,2})([1-9][0-9]{0,3})").expect("the pattern is valid"));
        let mut numbers = Numbers::NONE;
        for found in NUMBER.captures_iter(text).take(MOST_NUMBERS) {
            let (_, [letters, digits]) = found.extract();
            let tag = Tag(std::array::from_fn(|index| letters.as_bytes().get(index).copied().unwrap_or(0)));
            numbers = numbers.with(tag, digits.parse()?);
        }
        ensure!(numbers.to_string() == text, "`{text}` is no list of a kernel's numbers");
        Ok(numbers)
    }
}
