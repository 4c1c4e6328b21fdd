//! Tokens to statements and expressions.

use anyhow::{Context, Result, ensure};

use super::MAX_DEPTH;

pub enum Expression {
    Number(i64),
    Name(String),
    Not(Box<Expression>),
    Binary(String, Box<Expression>, Box<Expression>),
    Choice(Box<[Expression; 3]>),
    Call(String, Vec<Expression>),
    /// `type{a, b, c}`
    List(Vec<Expression>),
}

pub enum Statement {
    Block(Vec<Statement>),
    If(Expression, Box<Statement>, Option<Box<Statement>>),
    Switch(Expression, Vec<Statement>),
    /// `case value:`, or `default:`
    Label(Option<Expression>),
    Break,
    Return(Expression),
    Assign(String, Expression),
}

/// Binary operators, loosest first.
const PRECEDENCE: &[&[&str]] =
    &[&["||"], &["&&"], &["==", "!="], &["<", "<=", ">", ">="], &["<<", ">>"], &["+", "-"], &["*", "/", "%"]];

/// Each operator can add a level to an expression, and freeing one takes stack for every level.
const MAX_OPERATORS: usize = 2000;

pub struct Parser {
    /// In reverse, so that the next token is the last.
    tokens: Vec<String>,
    depth: usize,
    operators: usize,
}

impl Parser {
    pub fn new(mut tokens: Vec<String>) -> Parser {
        tokens.reverse();
        Parser { tokens, depth: 0, operators: 0 }
    }

    pub fn statements(mut self) -> Result<Statement> {
        self.tokens.insert(0, "}".into());
        Ok(Statement::Block(self.block()?))
    }

    fn next(&mut self) -> Result<String> {
        self.tokens.pop().context("the code ends early")
    }

    fn take(&mut self, token: &str) -> bool {
        self.tokens.pop_if(|next| next == token).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        let found = self.next()?;
        ensure!(found == token, "expected `{token}`, found `{found}`");
        Ok(())
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Parser) -> Result<T>) -> Result<T> {
        self.depth += 1;
        ensure!(self.depth < MAX_DEPTH, "the code nests too deeply");
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        let mut statements = Vec::new();
        while !self.take("}") {
            statements.push(self.nested(Parser::statement)?);
        }
        Ok(statements)
    }

    fn statement(&mut self) -> Result<Statement> {
        let mut word = self.next()?;
        Ok(match word.as_str() {
            "{" => Statement::Block(self.block()?),
            "if" => {
                let test = self.primary()?;
                let then = Box::new(self.nested(Parser::statement)?);
                let otherwise = if self.take("else") { Some(Box::new(self.nested(Parser::statement)?)) } else { None };
                Statement::If(test, then, otherwise)
            }
            "switch" => {
                let value = self.primary()?;
                self.expect("{")?;
                Statement::Switch(value, self.block()?)
            }
            "case" => Statement::Label(Some(self.until(":")?)),
            "default" => self.expect(":").map(|()| Statement::Label(None))?,
            "break" => self.expect(";").map(|()| Statement::Break)?,
            "return" => Statement::Return(self.until(";")?),
            _ => {
                // A declaration's type is the words before its name.
                while !self.take("=") {
                    let next = self.next()?;
                    ensure!(is_name(&word) && is_name(&next), "unsupported statement at `{word} {next}`");
                    word = next;
                }
                Statement::Assign(word, self.until(";")?)
            }
        })
    }

    fn until(&mut self, end: &str) -> Result<Expression> {
        let expression = self.expression()?;
        self.expect(end)?;
        Ok(expression)
    }

    fn expression(&mut self) -> Result<Expression> {
        self.nested(|parser| {
            let test = parser.binary(0)?;
            if !parser.take("?") {
                return Ok(test);
            }
            Ok(Expression::Choice(Box::new([test, parser.until(":")?, parser.expression()?])))
        })
    }

    fn binary(&mut self, level: usize) -> Result<Expression> {
        let Some(operators) = PRECEDENCE.get(level) else { return self.primary() };
        let mut left = self.binary(level + 1)?;
        while let Some(operator) = self.tokens.pop_if(|next| operators.contains(&next.as_str())) {
            self.operators += 1;
            ensure!(self.operators <= MAX_OPERATORS, "the code is past the limit of {MAX_OPERATORS} operators");
            left = Expression::Binary(operator, Box::new(left), Box::new(self.binary(level + 1)?));
        }
        Ok(left)
    }

    fn list(&mut self, end: &str) -> Result<Vec<Expression>> {
        let mut items = Vec::new();
        while !self.take(end) {
            items.push(self.expression()?);
            self.take(",");
        }
        Ok(items)
    }

    fn primary(&mut self) -> Result<Expression> {
        let token = self.next()?;
        Ok(match token.as_str() {
            "(" => self.until(")")?,
            "!" => Expression::Not(Box::new(self.nested(Parser::primary)?)),
            "-" => Expression::Binary(token, Box::new(Expression::Number(0)), Box::new(self.nested(Parser::primary)?)),
            "+" => self.nested(Parser::primary)?,
            "true" => Expression::Number(1),
            "false" => Expression::Number(0),
            name if is_name(name) && self.take("(") => Expression::Call(token, self.list(")")?),
            name if is_name(name) && self.take("{") => Expression::List(self.list("}")?),
            name if is_name(name) => Expression::Name(token),
            number => {
                Expression::Number(integer(number).with_context(|| format!("unsupported expression at `{number}`"))?)
            }
        })
    }
}

/// A literal in any of C++'s spellings: `256`, `256u`, `0x100`, `0400`, `0b1'0000'0000`.
pub fn integer(token: &str) -> Option<i64> {
    let token = token.to_ascii_lowercase().replace('\'', "");
    let digits = token.trim_end_matches(['u', 'l']);
    let prefixed = [("0x", 16), ("0b", 2), ("0", 8)].into_iter().find_map(|(prefix, radix)| {
        digits.strip_prefix(prefix).filter(|rest| !rest.is_empty()).map(|rest| (rest, radix))
    });
    let (digits, radix) = prefixed.unwrap_or((digits, 10));
    i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']))
}

pub fn is_name(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
}
