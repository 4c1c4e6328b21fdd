//! Reads the cases that a [`Site`] has written. It guesses a rule from the numbers in the code, and takes the guess
//! that the site would write as that code.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use strum::VariantArray;

use super::Site;
use crate::domain::{Comparison, Condition, QuantType, Quantity, Rule, Value};
use crate::levers::Knob;
use crate::levers::standing::{Standing, StandingRule, Types};
use crate::patterns::regex;
use crate::upstream::cpp::{blank_comments, closing_bracket, definition, is_same_code};
use crate::upstream::edit::Edited;
use crate::upstream::{Arch, Tree};

/// `if (tests) { block }`
struct Case<'a> {
    tests: Vec<&'a str>,
    block: &'a str,
    length: usize,
}

/// Takes the cases of `knobs` out of `source`, and adds their rules to `standing`. Other cases stay, such as upstream's.
/// Each knob comes with its site, which an earlier release may have written in another way.
pub fn take_rules(knobs: &[(&'static Knob, Site)], source: &mut Edited, standing: &mut Standing) -> Result<()> {
    for ((file, function), knobs) in knobs.iter().into_group_map_by(|(_, site)| (site.file, site.function)) {
        let code = blank_comments(source.text(file).unwrap_or_default());
        let Some((_, body)) = definition(&code, function) else { continue };
        let mut taken: Vec<Range<usize>> = Vec::new();
        for start in regex(r"\bif\s*\(").find_iter(&code[body.clone()]).map(|found| body.start + found.start()) {
            let Some(case) = Case::at_start_of(&code[start..]) else { continue };
            if let Some(rules) = knobs.iter().find_map(|(knob, site)| site.read(knob, &case, source.tree)) {
                standing.rules.extend(rules);
                taken.push(start..start + case.length);
            }
        }
        taken.into_iter().rev().try_for_each(|range| source.remove_lines(file, range))?;
    }
    Ok(())
}

/// The same for sites in a function of ours, which is about to be removed. So no case may stay.
pub fn take_all_rules(knobs: &[(&'static Knob, Site)], source: &mut Edited, standing: &mut Standing) -> Result<()> {
    take_rules(knobs, source, standing)?;
    for (_, Site { file, function, .. }) in knobs {
        let code = blank_comments(source.text(file)?);
        let has_case = definition(&code, function).is_some_and(|(_, body)| regex(r"\bif\s*\(").is_match(&code[body]));
        ensure!(!has_case, "`{function}` in {file} has a case that mmq-tune does not write");
    }
    Ok(())
}

impl<'a> Case<'a> {
    fn at_start_of(code: &'a str) -> Option<Case<'a>> {
        let (tests, rest) = in_brackets(code.strip_prefix("if")?, '(')?;
        let (block, rest) = in_brackets(rest, '{')?;
        Some(Case { tests: joined_by_and(tests), block: block.trim(), length: code.len() - rest.len() })
    }

    /// Each statement in it, with all the tests that lead there.
    fn branches(&self) -> Option<Vec<(Vec<&'a str>, &'a str)>> {
        let (mut branches, mut rest) = (Vec::new(), self.block);
        while !rest.is_empty() {
            let inner = Case::at_start_of(rest).or_else(|| Case::without_tests(rest))?;
            rest = rest[inner.length..].trim_start();
            branches.push(([self.tests.clone(), inner.tests].concat(), inner.block));
        }
        Some(branches).filter(|branches| !branches.is_empty())
    }

    /// The statement that `code` starts with.
    fn without_tests(code: &'a str) -> Option<Case<'a>> {
        let length = code.find(';')? + 1;
        Some(Case { tests: Vec::new(), block: &code[..length], length })
    }
}

/// What is within the brackets that `code` starts with, and what follows them.
fn in_brackets(code: &str, opening: char) -> Option<(&str, &str)> {
    let code = Some(code.trim_start()).filter(|code| code.starts_with(opening))?;
    let end = closing_bracket(code)?;
    Some((&code[1..end], &code[end + 1..]))
}

fn joined_by_and(condition: &str) -> Vec<&str> {
    let is_outside_brackets =
        |at: &usize| condition[..*at].matches('(').count() == condition[..*at].matches(')').count();
    let (mut tests, mut start) = (Vec::new(), 0);
    for end in condition.match_indices("&&").map(|(at, _)| at).filter(is_outside_brackets).chain([condition.len()]) {
        tests.push(condition[start..end].trim());
        start = end + "&&".len();
    }
    tests
}

fn numbers_in(code: &str) -> Vec<u32> {
    regex(r"\b[0-9]+\b").find_iter(code).filter_map(|digits| digits.as_str().parse().ok()).collect()
}

impl Knob {
    /// With the site that today's patches write.
    pub(in crate::levers) fn at_own_site(&'static self) -> (&'static Knob, Site) {
        (self, self.site)
    }
}

impl Site {
    /// `None` unless all of `case` is this site's.
    fn read(&self, knob: &'static Knob, case: &Case, tree: &Tree) -> Option<Vec<StandingRule>> {
        let names_generation =
            |test: &&str| Arch::of_generation_test(&test.replace("ggml_cuda_highest_compiled_arch(cc)", "cc"));
        let (arch, mut rules) = (case.tests.iter().take(2).find_map(names_generation)?, Vec::new());
        for (tests, statement) in case.branches()? {
            let (types, rule) = self.read_branch(&knob.gpu_test(arch), &tests, statement, tree)?;
            rules.push(StandingRule { arch, types, knob, rule });
        }
        if self.lets_the_last_decide() {
            rules.reverse();
        }
        Some(rules)
    }

    fn read_branch(&self, gpu_test: &str, tests: &[&str], statement: &str, tree: &Tree) -> Option<(Types, Rule)> {
        let is_among = |test: &str, others: &[&str]| others.iter().any(|other| is_same_code(test, other));
        let numbers = numbers_in(statement);
        let number = |index: usize| numbers.get(index).copied().unwrap_or(0);
        let mut guesses = [Value::YES, Value(number(0), number(1))].into_iter();
        let mut rule = Rule::always(guesses.find(|value| is_same_code(&(self.statement)(*value), statement))?);

        let is_implied = |test: &&str| is_among(test, self.kind) || is_among(test, &joined_by_and(gpu_test));
        let own_tests = tests.iter().copied().filter(|test| !is_implied(test));
        let (of_types, others): (Vec<&str>, Vec<&str>) = own_tests.partition(|test| test.contains("GGML_TYPE_"));
        for test in others {
            let Condition { quantity, comparison, bound } = self.condition_in(test)?;
            rule = rule.with_bound(quantity, comparison, Some(bound));
        }
        let types = types_in(&of_types, self.names.ty, tree)?;
        self.kind.iter().all(|test| is_among(test, tests)).then_some((types, rule))
    }

    fn condition_in(&self, test: &str) -> Option<Condition> {
        // A condition without a number has the bound 0.
        let bounds = [vec![0], numbers_in(test)].concat();
        let guesses = iproduct!(Quantity::VARIANTS, [Comparison::AtMost, Comparison::AtLeast], bounds);
        let mut guesses = guesses.map(|(&quantity, comparison, bound)| Condition { quantity, comparison, bound });
        guesses.find(|condition| is_same_code(&self.names.test(*condition), test))
    }
}

/// Reads what [`Site::type_tests`] writes, where the type is called `name`.
pub fn types_in(tests: &[&str], name: &str, tree: &Tree) -> Option<Types> {
    let compared = |test: &str, operator: &str| -> Option<QuantType> {
        let (left, enumerator) = test.split_once(operator)?;
        tree.type_named(enumerator.trim()).filter(|_| left.trim() == name)
    };
    match tests {
        [list] if list.contains("==") => list
            .trim_matches(['(', ')'])
            .split("||")
            .map(|one| compared(one, "=="))
            .collect::<Option<_>>()
            .map(Types::Only),
        _ => tests.iter().map(|one| compared(one, "!=")).collect::<Option<_>>().map(Types::AllBut),
    }
}
