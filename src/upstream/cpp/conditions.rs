//! Which lines of a table's file the preprocessor keeps.

use std::sync::LazyLock;

use regex::Regex;

use super::{Program, blank_comments, spaces, tokens};
use crate::patterns::regex;

/// Macros that the compiler or the build may define, differently for each GPU.
const SET_BY_BUILD: [&str; 3] = ["__", "GGML_", "NDEBUG"];

/// A file as the compiler sees it. Offsets and lines are those of its text.
pub struct Preprocessed {
    /// Comments, pragmas and the lines that a condition leaves out are spaces. A condition that depends on the build
    /// stays, with all of its branches, and so do other directives.
    pub code: String,
    /// The tree's macros and the file's own.
    pub program: Program,
}

/// The state of an `#if` whose `#endif` is still to come.
#[derive(Clone, Copy, PartialEq)]
enum Branch {
    Taken,
    /// No branch has been taken yet.
    Waiting,
    /// An earlier branch was taken, or the whole `#if` is left out.
    Over,
    DependsOnBuild,
}

struct Preprocessor<'a> {
    tree: &'a Program,
    /// The macros that the file has defined so far.
    own: Program,
    /// Those that it defines in some builds only, or undefines.
    unsure: Vec<String>,
    branches: Vec<Branch>,
}

impl Preprocessed {
    pub fn new(text: &str, tree: &Program) -> Preprocessed {
        static LINE: LazyLock<Regex> = LazyLock::new(|| regex(r"(?:\\\r?\n|[^\n])*\n?"));
        let mut preprocessor = Preprocessor { tree, own: Program::new(&[]), unsure: Vec::new(), branches: Vec::new() };
        let mut code = String::new();
        for line in LINE.find_iter(&blank_comments(text)).map(|line| line.as_str()) {
            code += &if preprocessor.keeps(line) { line.to_owned() } else { spaces(line) };
        }
        let mut program = tree.clone();
        program.macros.extend(preprocessor.own.macros);
        program.macros.retain(|name, _| !preprocessor.unsure.contains(name));
        Preprocessed { code, program }
    }
}

impl Preprocessor<'_> {
    fn is_active(&self) -> bool {
        self.branches.last().is_none_or(|branch| matches!(branch, Branch::Taken | Branch::DependsOnBuild))
    }

    /// Takes in the next line, and says if it stays.
    fn keeps(&mut self, line: &str) -> bool {
        let Some(directive) = line.trim_start().strip_prefix('#') else { return self.is_active() };
        let words = tokens(&directive.replace('\\', " "));
        let Some((word, rest)) = words.split_first() else { return false };
        let next = match (word.as_str(), self.branches.last().copied()) {
            ("if" | "ifdef" | "ifndef", _) if !self.is_active() => Branch::Over,
            ("if" | "ifdef" | "ifndef", _) => self.branch(word, rest),
            ("elif" | "else", Some(current)) => {
                self.branches.pop();
                match current {
                    Branch::Waiting => self.branch(word, rest),
                    Branch::Taken | Branch::Over => Branch::Over,
                    Branch::DependsOnBuild => Branch::DependsOnBuild,
                }
            }
            ("endif", Some(_)) => return self.branches.pop() == Some(Branch::DependsOnBuild),
            ("pragma" | "warning", _) => return false,
            ("define" | "undef", _) if self.is_active() => {
                self.define(line, rest.first());
                return true;
            }
            _ => return self.is_active(),
        };
        self.branches.push(next);
        next == Branch::DependsOnBuild
    }

    fn define(&mut self, line: &str, name: Option<&String>) {
        let defined = Program::new(&[line]).macros;
        if defined.is_empty() || self.branches.contains(&Branch::DependsOnBuild) {
            self.unsure.extend(name.cloned());
        }
        self.own.macros.extend(defined);
    }

    fn branch(&self, directive: &str, condition: &[String]) -> Branch {
        let holds = match (directive, condition) {
            ("else", _) => Some(true),
            ("ifdef", [name]) => self.is_defined(name),
            ("ifndef", [name]) => self.is_defined(name).map(|defined| !defined),
            _ => self.holds(condition),
        };
        holds.map_or(Branch::DependsOnBuild, |holds| if holds { Branch::Taken } else { Branch::Waiting })
    }

    /// `None` for a name that the tree's headers know, since they define theirs under conditions of their own.
    fn is_defined(&self, name: &str) -> Option<bool> {
        if self.unsure.iter().any(|unsure| unsure == name) {
            None
        } else if self.own.macros.contains_key(name) {
            Some(true)
        } else {
            let is_guard = name.ends_with("_CUH") || name.ends_with("_H");
            let build_may_set = !is_guard && SET_BY_BUILD.iter().any(|start| name.starts_with(start));
            (!build_may_set && !self.tree.mentions(name)).then_some(false)
        }
    }

    fn holds(&self, condition: &[String]) -> Option<bool> {
        let number = |defined: bool| if defined { "1" } else { "0" };
        let words: Vec<&str> = condition.iter().map(String::as_str).collect();
        let (mut expression, mut rest) = (Vec::new(), words.as_slice());
        while !rest.is_empty() {
            let (word, taken) = match *rest {
                ["defined", "(", name, ")", ..] => (number(self.is_defined(name)?), 4),
                ["defined", name, ..] => (number(self.is_defined(name)?), 2),
                [name, ..] if is_macro_name(name) && !self.is_defined(name)? => ("0", 1),
                _ => (rest[0], 1),
            };
            expression.push(word);
            rest = &rest[taken..];
        }
        let value = self.own.run(&format!("return {};", expression.join(" ")), &[]);
        value.and_then(|value| value.int()).ok().map(|value| value != 0)
    }
}

fn is_macro_name(word: &str) -> bool {
    super::parse::is_name(word) && !["true", "false"].contains(&word)
}
