//! Reads the cases that a [`Site`] has written. It guesses a rule from the numbers in the code, and takes the guess
//! that the site would write as that code.

use std::ops::Range;

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};
use strum::VariantArray;

use super::{Answer, Site};
use crate::domain::{Comparison, Condition, Narrowing, QuantType, Quantity, Rule, Value, Width};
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

/// Takes the cases of `sites` out of `source`, and adds their rules to `standing`. Other cases stay, such as upstream's.
pub fn take_rules(sites: &[Site], source: &mut Edited, standing: &mut Standing) -> Result<()> {
    for ((file, function), sites) in sites.iter().into_group_map_by(|site| (site.file, site.function)) {
        let code = blank_comments(source.text(file).unwrap_or_default());
        let Some((_, body)) = definition(&code, function) else { continue };
        let mut taken: Vec<Range<usize>> = Vec::new();
        for start in regex(r"\bif\s*\(").find_iter(&code[body.clone()]).map(|found| body.start + found.start()) {
            let Some(case) = Case::at_start_of(&code[start..]) else { continue };
            if let Some(rules) = sites.iter().find_map(|site| site.read(&case, source.tree)) {
                standing.rules.extend(rules);
                taken.push(start..start + case.length);
            }
        }
        taken.into_iter().rev().try_for_each(|range| source.remove_lines(file, range))?;
    }
    Ok(())
}

/// The same for sites in a function of ours, which is about to be removed. So no case may stay.
pub fn take_all_rules(sites: &[Site], source: &mut Edited, standing: &mut Standing) -> Result<()> {
    take_rules(sites, source, standing)?;
    for Site { file, function, .. } in sites {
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
        if !self.block.starts_with("if") {
            return Some(vec![(self.tests.clone(), self.block)]);
        }
        let (mut branches, mut rest) = (Vec::new(), self.block);
        while !rest.is_empty() {
            let inner = Case::at_start_of(rest)?;
            rest = rest[inner.length..].trim_start();
            branches.push(([self.tests.clone(), inner.tests].concat(), inner.block));
        }
        Some(branches)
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

impl Site {
    /// `None` unless all of `case` is this site's.
    fn read(&self, case: &Case, tree: &Tree) -> Option<Vec<StandingRule>> {
        let arch = Arch::of_generation_test(case.tests[0])?;
        case.branches()?.into_iter().map(|(tests, statement)| self.read_branch(arch, &tests, statement, tree)).collect()
    }

    fn read_branch(&self, arch: Arch, tests: &[&str], statement: &str, tree: &Tree) -> Option<StandingRule> {
        let is_among = |test: &str, others: &[&str]| others.iter().any(|other| is_same_code(test, other));
        let mut rule =
            self.guesses(statement).into_iter().find(|rule| is_same_code(&self.statement(rule), statement))?;
        let (host_test, mut named, mut excepted) = (arch.host_test(), Vec::new(), Vec::new());
        for test in
            tests.iter().filter(|test| !is_among(test, self.kind) && !is_among(test, &joined_by_and(&host_test)))
        {
            if let Some(types) = self.types_in(test, "==", tree).filter(|_| named.is_empty()) {
                named = types;
            } else if let Some(types) = self.types_in(test, "!=", tree).filter(|types| types.len() == 1) {
                excepted.extend(types);
            } else {
                let Condition { quantity, comparison, bound } = self.condition_in(test)?;
                rule = rule.with_bound(quantity, comparison, Some(bound));
            }
        }
        let types = match (named.is_empty(), excepted.is_empty()) {
            (false, true) => Types::Only(named),
            (true, _) if self.sees_only_mmq_types() => Types::AllOfMmqBut(excepted),
            _ => return None,
        };
        self.kind.iter().all(|test| is_among(test, tests)).then_some(StandingRule {
            arch,
            types,
            choice: self.choice,
            rule,
        })
    }

    fn guesses(&self, statement: &str) -> Vec<Rule> {
        let values = match (self.answer, &numbers_in(statement)[..]) {
            (Answer::Fixed(_), _) => vec![Value::Yes],
            (Answer::LargestN, &[largest]) => {
                return vec![Rule::always(Value::Yes).with_bound(
                    Quantity::N,
                    Comparison::AtLeast,
                    largest.checked_add(1),
                )];
            }
            (Answer::LeastN, &[n]) => vec![Value::FromTokens(n)],
            (Answer::Value, []) => vec![Value::Width(Width::Tokens)],
            (Answer::Value, &[number]) => vec![Value::Width(Width::Mean { percent: number }), Value::Blocks(number)],
            (Answer::Value, &[first, second]) => vec![
                Value::CappedWidth(Width::Mean { percent: first }, second),
                Value::Narrow(Narrowing { work_per_sm: first, most_splits: second }),
            ],
            _ => Vec::new(),
        };
        values.into_iter().map(Rule::always).collect()
    }

    fn condition_in(&self, test: &str) -> Option<Condition> {
        // A condition without a number has the bound 0.
        let bounds = [vec![0], numbers_in(test)].concat();
        let guesses = iproduct!(Quantity::VARIANTS, [Comparison::AtMost, Comparison::AtLeast], bounds);
        let mut guesses = guesses.map(|(&quantity, comparison, bound)| Condition { quantity, comparison, bound });
        guesses.find(|condition| self.names.sees_operation() && is_same_code(&self.names.test(*condition), test))
    }

    /// The types in `type == A || type == B`, where `operator` is `==`.
    fn types_in(&self, test: &str, operator: &str, tree: &Tree) -> Option<Vec<QuantType>> {
        let type_in = |alternative: &str| {
            let (name, enumerator) = alternative.split_once(operator)?;
            tree.type_named(enumerator.trim()).filter(|_| name.trim() == self.names.ty)
        };
        test.trim_matches(['(', ')']).split("||").map(type_in).collect()
    }
}
