//! Upper bounds on `u32` values, to leave out checks on fixed-size arrays that cannot fail.
//!
//! NVRTC finds most of these itself, but not those that follow from a branch, as in the step of
//! every tree reduction: `if me < half { sums[me] += sums[me + half]; }`.
//!
//! Memory safety rests on this file. `u32::MAX` is true of any value, and is the answer whenever
//! an operation could wrap or is not understood.

use naga::valid::FunctionInfo;
use naga::{
    BinaryOperator, BuiltIn, Expression, Function, Handle, Literal, MathFunction, Scalar,
    Statement, TypeInner,
};

use super::counted::{self, Counted};
use crate::front::Checked;
use crate::walk;

type Value = Handle<Expression>;

const UNKNOWN: u32 = u32::MAX;

/// Expressions share operands, so an unlimited search could take exponential time.
const DEPTH: u32 = 9;

pub(super) struct Bounds<'a> {
    program: &'a Checked,
    function: &'a Function,
    info: &'a FunctionInfo,
    /// A bound on all that each local variable ever holds.
    locals: Vec<u32>,
    /// What the enclosing `if`s and loops have established, innermost last.
    facts: Vec<Vec<(Value, u32)>>,
}

impl<'a> Bounds<'a> {
    pub fn new(program: &'a Checked, function: &'a Function, info: &'a FunctionInfo) -> Self {
        // What each variable is given; `None` once a callee could give it something.
        let mut stores: Vec<_> = function
            .local_variables
            .iter()
            .map(|(_, local)| Some(Vec::from_iter(local.init)))
            .collect();
        walk::each(&function.body, &mut |statement| {
            for operand in walk::statement_operands(statement) {
                let Expression::LocalVariable(local) = function.expressions[operand] else {
                    continue;
                };
                match (statement, &mut stores[local.index()]) {
                    (Statement::Store { value, .. }, Some(values)) => values.push(*value),
                    (_, values) => *values = None,
                }
            }
        });
        let mut bounds = Self {
            program,
            function,
            info,
            locals: vec![UNKNOWN; stores.len()],
            facts: Vec::new(),
        };
        for (local, values) in stores.iter().enumerate() {
            let Some(values) = values else { continue };
            // Guess the largest first value, and keep it if no store can then exceed it.
            let mut assuming = |bound| {
                bounds.locals[local] = bound;
                values
                    .iter()
                    .map(|&value| bounds.of(value))
                    .max()
                    .unwrap_or(0)
            };
            let guess = assuming(0);
            if assuming(guess) > guess {
                bounds.locals[local] = UNKNOWN;
            }
        }
        bounds
    }

    /// Until [`leave`](Self::leave), takes `condition` to hold.
    pub fn enter(&mut self, condition: Value) {
        let fact = match self.function.expressions[condition] {
            Expression::Binary {
                op: BinaryOperator::Less,
                left,
                right,
            } => Some((left, self.of(right).saturating_sub(1))),
            Expression::Binary {
                op: BinaryOperator::LessEqual,
                left,
                right,
            } => Some((left, self.of(right))),
            _ => None,
        };
        self.facts.push(Vec::from_iter(fact));
    }

    /// Until [`leave`](Self::leave), takes a loop's counter to be below its limit.
    pub fn enter_loop(&mut self, counted: Option<&Counted>) {
        let facts = counted.map(|counted| {
            let bound = self.of(counted.limit).saturating_sub(1);
            Vec::from_iter(counted.loads.iter().map(|&load| (load, bound)))
        });
        self.facts.push(facts.unwrap_or_default());
    }

    pub fn leave(&mut self) {
        self.facts.pop();
    }

    pub fn of(&self, value: Value) -> u32 {
        self.search(value, DEPTH)
    }

    fn search(&self, value: Value, depth: u32) -> u32 {
        let is_u32 = *self.info[value].ty.inner_with(&self.program.module.types)
            == TypeInner::Scalar(Scalar::U32);
        let Some(depth) = depth.checked_sub(1).filter(|_| is_u32) else {
            return UNKNOWN;
        };
        let facts = self
            .facts
            .iter()
            .flatten()
            .filter(|(known, _)| self.same(*known, value));
        facts
            .map(|&(_, bound)| bound)
            .fold(self.by_form(value, depth), u32::min)
    }

    /// Two loads may differ; two mentions of `id.x` cannot.
    fn same(&self, left: Value, right: Value) -> bool {
        let expressions = &self.function.expressions;
        left == right
            || matches!(expressions[left], Expression::AccessIndex { .. })
                && expressions[left] == expressions[right]
    }

    fn by_form(&self, value: Value, depth: u32) -> u32 {
        let expressions = &self.function.expressions;
        let bound = |operand| self.search(operand, depth);
        let size = self.program.entry().workgroup_size;
        match expressions[value] {
            Expression::FunctionArgument(_)
                if self.built_in(value) == Some(BuiltIn::LocalInvocationIndex) =>
            {
                size.iter().product::<u32>() - 1
            }
            Expression::AccessIndex { base, index }
                if self.built_in(base) == Some(BuiltIn::LocalInvocationId) =>
            {
                size[index as usize] - 1
            }
            Expression::Load { pointer } => match expressions[pointer] {
                Expression::LocalVariable(local) => self.locals[local.index()],
                _ => UNKNOWN,
            },
            Expression::Math {
                fun: MathFunction::Min,
                arg,
                arg1: Some(other),
                ..
            } => bound(arg).min(bound(other)),
            Expression::Binary { op, left, right } => match op {
                BinaryOperator::Add => bound(left).saturating_add(bound(right)),
                BinaryOperator::Multiply => bound(left).saturating_mul(bound(right)),
                // Division by zero gives the dividend, and the remainder is then zero.
                BinaryOperator::Divide => bound(left) / self.constant(right).unwrap_or(1).max(1),
                BinaryOperator::Modulo => bound(left).min(bound(right).saturating_sub(1)),
                BinaryOperator::ShiftRight => {
                    bound(left).wrapping_shr(self.constant(right).unwrap_or(0))
                }
                BinaryOperator::And => bound(left).min(bound(right)),
                _ => UNKNOWN,
            },
            _ => self.constant(value).unwrap_or(UNKNOWN),
        }
    }

    fn constant(&self, value: Value) -> Option<u32> {
        let expression = counted::constant(&self.program.module, self.function, value);
        if let Expression::Literal(Literal::U32(constant)) = *expression {
            Some(constant)
        } else {
            None
        }
    }

    fn built_in(&self, value: Value) -> Option<BuiltIn> {
        let Expression::FunctionArgument(index) = self.function.expressions[value] else {
            return None;
        };

        self.function.arguments[index as usize]
            .binding
            .as_ref()?
            .to_built_in()
    }
}
