//! Loops that count up to a limit, and so must end.

use std::ops::Range;

use naga::{BinaryOperator, Block, Expression, Function, Handle, LocalVariable, Statement};

use super::{Facts, Interval, Value};
use crate::walk;

/// Splits a body that starts as naga writes `for` and `while`: the test's values, the test, the rest.
pub fn leading_test(body: &[Statement]) -> Option<(&[Statement], Value, &[Statement])> {
    let at = body
        .iter()
        .position(|statement| !matches!(statement, Statement::Emit(_)))?;
    match &body[at] {
        Statement::If {
            condition,
            accept,
            reject,
        } if accept.is_empty() && matches!(reject[..], [Statement::Break]) => {
            Some((&body[..at], *condition, &body[at + 1..]))
        }
        _ => None,
    }
}

/// A loop that must end: it is `i < limit` with `i += step`, nothing else can change `i`, and `i`
/// cannot wrap.
#[derive(Debug)]
pub struct Counted {
    /// The most turns, if the limit and the step are constants.
    pub turns: Option<u32>,
    /// The variable `i`.
    pub counter: Handle<LocalVariable>,
    /// All the values that it may have in a turn, if there are constant `turns` with a step of 1.
    pub values: Option<Range<i64>>,
}

impl Counted {
    /// `None` if the loop with these two blocks may not be one.
    pub fn new(
        function: &Function,
        facts: &Facts,
        body: &Block,
        continuing: &Block,
    ) -> Option<Self> {
        let expressions = &function.expressions;
        let local = |pointer| match expressions[pointer] {
            Expression::LocalVariable(local) => Some(local),
            _ => None,
        };
        let loaded = |value| match expressions[value] {
            Expression::Load { pointer } => local(pointer),
            _ => None,
        };
        let operands = |value, operator| match expressions[value] {
            Expression::Binary { op, left, right } if op == operator => Some((left, right)),
            _ => None,
        };
        // A load from before the loop would keep its value for ever.
        let is_among = |value, statements: &[Statement]| {
            statements
                .iter()
                .flat_map(walk::results)
                .any(|made| made == value)
        };

        let (head, test, rest) = leading_test(body)?;
        let (current, limit) = operands(test, BinaryOperator::Less)?;
        let counter = loaded(current).filter(|_| is_among(current, head))?;
        let (&Statement::Store { pointer, value }, before) = continuing.split_last()? else {
            return None;
        };
        let (old, step) = operands(value, BinaryOperator::Add)?;
        if local(pointer) != Some(counter) || loaded(old) != Some(counter) || !is_among(old, before)
        {
            return None;
        }

        let mut untouched = true;
        let mut visit = |statement: &Statement| {
            let operands = walk::statement_operands(statement);
            untouched &= operands
                .into_iter()
                .all(|operand| local(operand) != Some(counter));
        };
        for statement in rest.iter().chain(before) {
            visit(statement);
            for block in walk::blocks(statement) {
                walk::each(block, &mut visit);
            }
        }

        let [start, limit, step] = [current, limit, step].map(|value| facts.range(value));
        // 64-bit counters have no intervals. The sum's is that of its whole type if it can wrap.
        let is_followed = ![start, limit, step].contains(&Interval::ANY);
        let rises = is_followed && step.low > 0 && facts.range(value).low > start.low;
        let turns = limit.constant().zip(step.constant()).filter(|_| rises);
        let turns = turns.map(|(limit, step)| ((limit - start.low).max(0) + step - 1) / step);
        let turns = turns.and_then(|turns| turns.try_into().ok());
        let values = (turns.is_some() && step.low == 1).then_some(start.low..limit.low);
        (untouched && rises).then_some(Self {
            turns,
            counter,
            values,
        })
    }
}
