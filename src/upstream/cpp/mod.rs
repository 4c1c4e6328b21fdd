//! Evaluates the small, pure host functions by which a tree picks a table and sizes a tile.
//!
//! Running the tree's own logic keeps us right on trees of any age, with no compiler. The subset
//! is integer expressions, macros, `if`, `switch` and `return`; anything else is an error.

mod conditions;
mod eval;
mod parse;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use eval::Effort;
use parse::{Parser, Statement};

use crate::patterns::regex;

pub use conditions::Preprocessed;
pub use eval::Value;

/// The prefix of the functions that hold a table; calling one gives its name.
pub const TABLE_FUNCTION: &str = "ggml_cuda_mmq_get_config_";

/// Deeper nesting than upstream's code has by far; it stops a macro or function that calls itself.
const MAX_DEPTH: usize = 64;
/// The tokens of one function or expression, with all that its macros stand for.
const MAX_TOKENS: usize = 20_000;

/// `text` with comments and a byte order mark turned to spaces, so that offsets and lines stay.
pub fn blank_comments(text: &str) -> String {
    static COMMENT: LazyLock<Regex> =
        LazyLock::new(|| regex(r#""(?:[^"\\\n]|\\.)*"|//[^\n]*|(?s:/\*.*?\*/)|\x{feff}"#));
    let blank = |found: &regex::Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        comment => spaces(comment),
    };
    COMMENT.replace_all(text, blank).into_owned()
}

/// As many bytes and lines as `text`.
fn spaces(text: &str) -> String {
    text.bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }).collect()
}

#[derive(Clone)]
struct Macro {
    parameters: Option<Vec<String>>,
    body: String,
}

struct Function {
    parameters: Vec<Parameter>,
    body: Statement,
}

struct Parameter {
    name: String,
    default: Option<Value>,
}

/// The macros and functions of some source files.
#[derive(Clone)]
pub struct Program {
    text: Rc<str>,
    macros: HashMap<String, Macro>,
    functions: RefCell<HashMap<String, Rc<Function>>>,
}

impl Program {
    pub fn new(sources: &[&str]) -> Program {
        static DEFINE: LazyLock<Regex> =
            LazyLock::new(|| regex(r"(?m)^[ \t]*#[ \t]*define[ \t]+([A-Za-z0-9_]+)(?:\(([^)]*)\))?(.*)$"));
        static CONSTANT: LazyLock<Regex> =
            LazyLock::new(|| regex(r"(?m)^static constexpr int +([A-Z0-9_]+) *=([^;\n]*);"));
        let text = blank_comments(&sources.join("\n").replace('\r', "")).replace("\\\n", " ");
        let text = CONSTANT.replace_all(&text, "#define $1 ($2)");
        let mut macros = HashMap::new();
        for found in DEFINE.captures_iter(&text) {
            let parameters = found.get(2).map(|list| list.as_str().split(',').map(|p| p.trim().to_owned()).collect());
            macros.entry(found[1].to_owned()).or_insert(Macro { parameters, body: found[3].to_owned() });
        }
        Program { text: text.into(), macros, functions: RefCell::default() }
    }

    /// Calls the first function named `name`. Arguments past its parameters are dropped.
    pub fn call(&self, name: &str, arguments: &[Value]) -> Result<Value> {
        eval::call(self, name, arguments, &Effort::default())
    }

    /// The same with arguments by name, for a function whose parameters differ between trees. Others are dropped.
    pub fn call_by_names(&self, name: &str, arguments: &[(&str, Value)]) -> Result<Value> {
        let argument = |parameter: &Parameter| {
            let given = arguments.iter().find(|(name, _)| *name == parameter.name).map(|(_, value)| value.clone());
            given.or(parameter.default.clone()).with_context(|| format!("`{name}` now takes `{}`", parameter.name))
        };
        self.call(name, &self.function(name)?.parameters.iter().map(argument).collect::<Result<Vec<Value>>>()?)
    }

    /// The value of a constant expression.
    pub fn number(&self, expression: &str) -> Result<u32> {
        let value = match parse::integer(expression) {
            Some(literal) => literal,
            None => self.run(&format!("return {expression};"), &[])?.int()?,
        };
        u32::try_from(value).with_context(|| format!("{value} is out of range"))
    }

    fn mentions(&self, name: &str) -> bool {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        self.text
            .match_indices(name)
            .any(|(at, _)| !self.text[..at].ends_with(is_word) && !self.text[at + name.len()..].starts_with(is_word))
    }

    /// Runs statements that end in a `return`.
    pub fn run(&self, statements: &str, variables: &[(&str, i64)]) -> Result<Value> {
        let variables = variables.iter().map(|(name, value)| ((*name).to_owned(), Value::Int(*value))).collect();
        eval::run(self, &self.parse(statements)?, variables, &Effort::default())
    }

    fn function(&self, name: &str) -> Result<Rc<Function>> {
        if let Some(function) = self.functions.borrow().get(name) {
            return Ok(function.clone());
        }
        let (parameters, body) = definition(&self.text, name).with_context(|| format!("cannot find `{name}`"))?;
        let function = Rc::new(Function {
            parameters: parameters.split(',').filter_map(Program::parameter).collect(),
            body: self.parse(&self.text[body]).with_context(|| format!("cannot understand `{name}`"))?,
        });
        self.functions.borrow_mut().insert(name.to_owned(), function.clone());
        Ok(function)
    }

    fn parameter(declared: &str) -> Option<Parameter> {
        let (declaration, default) = declared.split_once('=').unwrap_or((declared, ""));
        let default = match default.trim() {
            "false" => Some(0),
            "true" => Some(1),
            literal => parse::integer(literal),
        };
        Some(Parameter { name: tokens(declaration).pop()?, default: default.map(Value::Int) })
    }

    fn parse(&self, statements: &str) -> Result<Statement> {
        let mut tokens_left = MAX_TOKENS;
        Parser::new(self.expand(&tokens(&default_build(statements)?), 0, &mut tokens_left)?).statements()
    }

    fn expand(&self, input: &[String], depth: usize, tokens_left: &mut usize) -> Result<Vec<String>> {
        ensure!(depth < MAX_DEPTH, "macros nest too deeply");
        let too_long = || format!("the code is past the limit of {MAX_TOKENS} tokens");
        *tokens_left = tokens_left.checked_sub(input.len()).with_context(too_long)?;
        let mut output = Vec::new();
        let mut rest = input.iter();
        while let Some(token) = rest.next() {
            let Some(found) = self.macros.get(token) else {
                output.push(token.clone());
                continue;
            };
            let parameters = found.parameters.as_deref().unwrap_or_default();
            let arguments = if found.parameters.is_some() { macro_arguments(&mut rest)? } else { Vec::new() };
            let substitute = |word: String| match parameters.iter().zip(&arguments).find(|(name, _)| **name == word) {
                Some((_, argument)) => argument.clone(),
                None => vec![word],
            };
            let body: Vec<String> = tokens(&found.body).into_iter().flat_map(substitute).take(MAX_TOKENS + 1).collect();
            output.extend(self.expand(&body, depth + 1, tokens_left)?);
        }
        Ok(output)
    }
}

/// The parameter list, and the range of the body inside its braces, of the first function `name` in `text`.
pub fn definition<'a>(text: &'a str, name: &str) -> Option<(&'a str, std::ops::Range<usize>)> {
    text.match_indices(&format!(" {name}(")).find_map(|(at, head)| {
        let (parameters, after) = text[at + head.len()..].split_once(')')?;
        let braces =
            Some(after.trim_start().trim_start_matches("const").trim_start()).filter(|rest| rest.starts_with('{'))?;
        let start = text.len() - braces.len();
        Some((parameters, start + 1..start + closing_bracket(braces)?))
    })
}

/// Whether two pieces of code differ in their spacing and comments at most.
pub fn is_same_code(one: &str, other: &str) -> bool {
    let without_spacing = |text: &str| blank_comments(text).split_whitespace().collect::<String>();
    one == other || without_spacing(one) == without_spacing(other)
}

/// The same, where one may also have its parts in another order.
pub fn has_same_tokens(one: &str, other: &str) -> bool {
    let sorted_tokens = |text: &str| itertools::sorted(tokens(&blank_comments(text)));
    sorted_tokens(one).eq(sorted_tokens(other))
}

/// The offset of the bracket that closes the one with which `code` starts.
pub fn closing_bracket(code: &str) -> Option<usize> {
    let mut depth = 0;
    code.find(|c| {
        depth += i32::from(matches!(c, '(' | '{')) - i32::from(matches!(c, ')' | '}'));
        depth == 0
    })
}

fn tokens(text: &str) -> Vec<String> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"[0-9][A-Za-z0-9_']*|[A-Za-z0-9_]+(?:::[A-Za-z0-9_]+|->\w+(?:\[\d\])?)*|&&|\|\||<<|>>|[=!<>]=|\S")
    });
    TOKEN.find_iter(text).map(|token| token.as_str().to_owned()).collect()
}

fn macro_arguments<'a>(rest: &mut impl Iterator<Item = &'a String>) -> Result<Vec<Vec<String>>> {
    ensure!(rest.next().is_some_and(|token| token == "("), "a macro lacks its arguments");
    let (mut arguments, mut current, mut depth) = (Vec::new(), Vec::new(), 0);
    for token in rest {
        if depth == 0 && (token == "," || token == ")") {
            arguments.push(std::mem::take(&mut current));
            if token == ")" {
                return Ok(arguments);
            }
        } else {
            depth += i32::from(token == "(") - i32::from(token == ")");
            current.push(token.clone());
        }
    }
    bail!("a macro's arguments do not end")
}

/// The lines of `text` that a build with no options set keeps.
fn default_build(text: &str) -> Result<String> {
    let (mut kept, mut branches) = (String::new(), Vec::new());
    for line in text.lines() {
        let words = tokens(line);
        match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            // nvcc defines it.
            ["#", "ifdef", "__CUDA_ARCH_LIST__"] => branches.push(true),
            ["#", "if", "0"] | ["#", "ifdef", _] | ["#", "if", "defined", "(", _, ")"] => branches.push(false),
            ["#", "if", "1"] | ["#", "ifndef", _] | ["#", "if", "!", "defined", "(", _, ")"] => branches.push(true),
            ["#", "else"] => {
                let taken = branches.pop().context("a stray #else")?;
                branches.push(!taken);
            }
            ["#", "endif"] => drop(branches.pop()),
            ["#", ..] => bail!("unsupported directive `{}`", line.trim()),
            _ if branches.iter().all(|taken| *taken) => kept.extend([line, "\n"]),
            _ => {}
        }
    }
    Ok(kept)
}
