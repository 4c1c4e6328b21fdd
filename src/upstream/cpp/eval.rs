//! Runs parsed statements.

use std::cell::Cell;
use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::parse::{Expression, Statement};
use super::{Program, TABLE_FUNCTION};

const ENUMERATOR_PREFIXES: [&str; 2] = ["GGML_", "MMVQ_PARAMETERS_"];

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Int(i64),
    /// An enumerator, or the function of a table.
    Name(String),
    List(Vec<i64>),
}

impl Value {
    pub fn int(&self) -> Result<i64> {
        match self {
            Value::Int(value) => Ok(*value),
            Value::Name(name) => bail!("cannot find the value of `{name}`"),
            Value::List(_) => bail!("expected a number, found a list"),
        }
    }
}

enum Flow {
    Next,
    Break,
    Return(Value),
}

struct Frame<'a> {
    program: &'a Program,
    variables: HashMap<String, Value>,
    effort: &'a Effort,
}

/// What one evaluation has taken so far. It stops code that would overflow the stack or never end.
#[derive(Default)]
pub(super) struct Effort {
    steps: Cell<usize>,
    depth: Cell<usize>,
}

impl Effort {
    const MAX_STEPS: usize = 100_000;
    const MAX_DEPTH: usize = 400;

    fn step<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.steps.update(|steps| steps + 1);
        ensure!(self.steps.get() <= Effort::MAX_STEPS, "the code is past the limit of {} steps", Effort::MAX_STEPS);
        ensure!(self.depth.get() < Effort::MAX_DEPTH, "the code is past the limit of {} levels", Effort::MAX_DEPTH);
        self.depth.update(|depth| depth + 1);
        let result = work();
        self.depth.update(|depth| depth - 1);
        result
    }
}

pub(super) fn call(program: &Program, name: &str, arguments: &[Value], effort: &Effort) -> Result<Value> {
    match (name, arguments) {
        _ if name.starts_with(TABLE_FUNCTION) => Ok(Value::Name(name.to_owned())),
        // We always compile for the device's own architecture.
        ("ggml_cuda_highest_compiled_arch" | "int" | "int64_t", [value]) => Ok(value.clone()),
        ("std::min", [a, b]) => Ok(Value::Int(a.int()?.min(b.int()?))),
        ("std::max", [a, b]) => Ok(Value::Int(a.int()?.max(b.int()?))),
        _ => {
            let function = program.function(name)?;
            let bound = function.parameters.iter().enumerate().filter_map(|(index, parameter)| {
                Some((parameter.name.clone(), arguments.get(index).or(parameter.default.as_ref())?.clone()))
            });
            let variables = bound.collect();
            run(program, &function.body, variables, effort).with_context(|| format!("in `{name}`"))
        }
    }
}

pub(super) fn run(
    program: &Program,
    body: &Statement,
    variables: HashMap<String, Value>,
    effort: &Effort,
) -> Result<Value> {
    match (Frame { program, variables, effort }).statement(body)? {
        Flow::Return(value) => Ok(value),
        _ => bail!("no value is returned"),
    }
}

impl Frame<'_> {
    fn block(&mut self, statements: &[Statement]) -> Result<Flow> {
        for statement in statements {
            match self.statement(statement)? {
                Flow::Next => {}
                flow => return Ok(flow),
            }
        }
        Ok(Flow::Next)
    }

    fn statement(&mut self, statement: &Statement) -> Result<Flow> {
        self.effort.step(|| self.execute(statement))
    }

    fn execute(&mut self, statement: &Statement) -> Result<Flow> {
        Ok(match statement {
            Statement::Block(statements) => self.block(statements)?,
            Statement::If(test, then, _) if self.holds(test)? => self.statement(then)?,
            Statement::If(_, _, Some(otherwise)) => self.statement(otherwise)?,
            Statement::If(..) | Statement::Label(_) => Flow::Next,
            Statement::Switch(value, body) => self.switch(value, body)?,
            Statement::Break => Flow::Break,
            Statement::Return(value) => Flow::Return(self.value(value)?),
            Statement::Assign(name, value) => {
                let value = self.value(value)?;
                self.variables.insert(name.clone(), value);
                Flow::Next
            }
        })
    }

    fn switch(&mut self, value: &Expression, body: &[Statement]) -> Result<Flow> {
        let value = self.value(value)?;
        let mut start = body.len();
        for (index, statement) in body.iter().enumerate() {
            match statement {
                Statement::Label(None) => start = index,
                Statement::Label(Some(case)) if self.value(case)? == value => {
                    start = index;
                    break;
                }
                _ => {}
            }
        }
        Ok(match self.block(&body[start..])? {
            Flow::Break => Flow::Next,
            flow => flow,
        })
    }

    fn holds(&self, test: &Expression) -> Result<bool> {
        Ok(self.value(test)?.int()? != 0)
    }

    fn value(&self, expression: &Expression) -> Result<Value> {
        self.effort.step(|| self.evaluate(expression))
    }

    fn evaluate(&self, expression: &Expression) -> Result<Value> {
        Ok(match expression {
            Expression::Number(value) => Value::Int(*value),
            Expression::Name(name) => match self.variables.get(name) {
                Some(value) => value.clone(),
                None if ENUMERATOR_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) => Value::Name(name.clone()),
                None => bail!("cannot find the value of `{name}`"),
            },
            Expression::Not(inner) => Value::Int(i64::from(!self.holds(inner)?)),
            Expression::Binary(operator, left, right) => Value::Int(self.binary(operator, left, right)?),
            Expression::Choice(parts) => self.value(&parts[if self.holds(&parts[0])? { 1 } else { 2 }])?,
            Expression::Call(name, arguments) => {
                let arguments: Vec<Value> = arguments.iter().map(|item| self.value(item)).collect::<Result<_>>()?;
                call(self.program, name, &arguments, self.effort)?
            }
            Expression::List(items) => {
                Value::List(items.iter().map(|item| self.value(item)?.int()).collect::<Result<_>>()?)
            }
        })
    }

    fn binary(&self, operator: &str, left: &Expression, right: &Expression) -> Result<i64> {
        match operator {
            "||" => return Ok(i64::from(self.holds(left)? || self.holds(right)?)),
            "&&" => return Ok(i64::from(self.holds(left)? && self.holds(right)?)),
            _ => {}
        }
        let (left, right) = (self.value(left)?, self.value(right)?);
        if let (Value::Name(a), Value::Name(b), "==" | "!=") = (&left, &right, operator) {
            return Ok(i64::from((a == b) == (operator == "==")));
        }
        let (a, b) = (left.int()?, right.int()?);
        let result = match operator {
            "+" => a.checked_add(b),
            "-" => a.checked_sub(b),
            "*" => a.checked_mul(b),
            "/" => a.checked_div(b),
            "%" => a.checked_rem(b),
            "<<" => u32::try_from(b).ok().and_then(|bits| a.checked_shl(bits)),
            ">>" => u32::try_from(b).ok().and_then(|bits| a.checked_shr(bits)),
            "==" => Some(i64::from(a == b)),
            "!=" => Some(i64::from(a != b)),
            "<" => Some(i64::from(a < b)),
            "<=" => Some(i64::from(a <= b)),
            ">" => Some(i64::from(a > b)),
            _ => Some(i64::from(a >= b)),
        };
        result.with_context(|| format!("{a} {operator} {b} has no value"))
    }
}
