//! Writes out the turns of short loops that store cooperative matrices.
//!
//! The bounds on a store make such a loop too large for NVIDIA's compiler to unroll. The array of
//! sums that it indexes then lives in memory, and the whole kernel is five times slower.

use std::collections::HashMap;

use gpu_wgsl::analysis::{Analysis, Counted, Facts, leading_test};
use gpu_wgsl::walk;
use wgpu::naga::{
    Arena, BinaryOperator, Block, Expression, Function, Handle, Literal, LocalVariable, Module,
    Range, Scalar, Span, Statement, Type, UniqueArena,
};

use super::function::Value;
use super::handles;

/// The most copies of one statement.
const MOST_COPIES: i64 = 64;

/// Leaves the old expressions behind, for `compact` to remove.
pub fn unroll(module: &mut Module, analysis: &Analysis) {
    let callees = module.functions.iter_mut();
    let callees = callees.map(|(handle, function)| (function, Some(handle)));
    let entry = (&mut module.entry_points[0].function, None);
    for (function, callee) in callees.chain([entry]) {
        let mut copier = Copier {
            function,
            types: &module.types,
            facts: analysis.of(callee),
            expressions: function.expressions.clone(),
            copies: HashMap::new(),
            counters: HashMap::new(),
        };
        let body = copier.block(&function.body, 1);
        (function.body, function.expressions) = (body, copier.expressions);
        function.named_expressions.clear();
    }
}

/// Copies a function's body, with new expressions.
struct Copier<'a> {
    function: &'a Function,
    types: &'a UniqueArena<Type>,
    facts: &'a Facts,
    expressions: Arena<Expression>,
    /// The latest copy of each old expression.
    copies: HashMap<Value, Value>,
    /// The value of each counter in the turn that is being written.
    counters: HashMap<Handle<LocalVariable>, Value>,
}

fn stores_matrix(statement: &Statement) -> bool {
    matches!(statement, Statement::CooperativeStore { .. })
        || walk::blocks(statement)
            .into_iter()
            .flatten()
            .any(stores_matrix)
}

/// Whether `statement` may have a `break` or a `continue` of the loop around it.
fn jumps(statement: &Statement) -> bool {
    match statement {
        Statement::Break | Statement::Continue => true,
        Statement::Loop { .. } => false,
        _ => walk::blocks(statement).into_iter().flatten().any(jumps),
    }
}

impl Copier<'_> {
    /// `copies` says how often the enclosing loops write it out.
    fn block(&mut self, old: &[Statement], copies: i64) -> Block {
        let mut new = Block::new();
        for statement in old {
            if self.turns(statement, copies, &mut new).is_some() {
                continue;
            }
            for old in walk::results(statement) {
                let copy = self.expression(old);
                if let Statement::Emit(_) = statement {
                    emit(copy, &mut new);
                }
            }
            if !matches!(statement, Statement::Emit(_)) {
                let blocks = walk::blocks(statement).into_iter();
                let blocks = Vec::from_iter(blocks.map(|block| self.block(block, copies)));
                let mut copy = statement.clone();
                let places = handles::of_statement(&mut copy, &|old| self.latest(old));
                (places.into_iter().flatten().zip(blocks))
                    .for_each(|(place, block)| *place = block);
                new.push(copy, Span::UNDEFINED);
            }
        }
        new
    }

    fn latest(&self, old: Value) -> Value {
        self.copies.get(&old).copied().unwrap_or(old)
    }

    fn add(&mut self, expression: Expression) -> Value {
        self.expressions.append(expression, Span::UNDEFINED)
    }

    fn expression(&mut self, old: Value) -> Value {
        let mut new = self.function.expressions[old].clone();
        handles::of_expression(&mut new, &|old| self.latest(old));
        if let Expression::Load { pointer } = new
            && let Expression::LocalVariable(local) = self.expressions[pointer]
            && let Some(&expr) = self.counters.get(&local)
            && let Expression::Literal(literal) = self.expressions[expr]
        {
            // naga would refuse a bare literal as an index out of range, even in a branch that is never taken.
            let target = literal.scalar();
            new = Expression::As { expr, target };
        }
        let new = self.add(new);
        self.copies.insert(old, new);
        new
    }

    /// If `statement` is such a loop, adds `if i == value { turn }` for each value that `i` may have.
    fn turns(&mut self, statement: &Statement, copies: i64, block: &mut Block) -> Option<()> {
        let Statement::Loop {
            body,
            continuing,
            break_if: None,
        } = statement
        else {
            return None;
        };
        let Counted {
            counter, values, ..
        } = Counted::new(self.function, self.facts, body, continuing)?;
        let (values, (head, _, rest)) = (values?, leading_test(body)?);
        let ty = &self.types[self.function.local_variables[counter].ty].inner;
        let scalar = ty.scalar().filter(|it| it.width == 4)?;
        let copies = copies * (values.end - values.start);
        if !stores_matrix(statement)
            || rest.iter().any(jumps)
            || !(1..=MOST_COPIES).contains(&copies)
        {
            return None;
        }
        for value in values {
            let right = self.add(Expression::Literal(match scalar {
                Scalar::U32 => Literal::U32(value as u32),
                _ => Literal::I32(value as i32),
            }));
            let pointer = self.add(Expression::LocalVariable(counter));
            let (op, left) = (
                BinaryOperator::Equal,
                self.add(Expression::Load { pointer }),
            );
            let condition = self.add(Expression::Binary { op, left, right });
            [left, condition]
                .into_iter()
                .for_each(|value| emit(value, block));
            self.counters.insert(counter, right);
            let mut accept = Block::new();
            for part in [head, rest, continuing] {
                accept.extend_block(self.block(part, copies));
            }
            let reject = Block::new();
            block.push(
                Statement::If {
                    condition,
                    accept,
                    reject,
                },
                Span::UNDEFINED,
            );
        }
        self.counters.remove(&counter);
        Some(())
    }
}

fn emit(value: Value, block: &mut Block) {
    block.push(
        Statement::Emit(Range::new_from_bounds(value, value)),
        Span::UNDEFINED,
    );
}
