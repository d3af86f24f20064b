//! Finds the copies between registers that need not be made. In a kernel's inner loop they would
//! outnumber the arithmetic.

use naga::{Expression, Function, Handle, Statement};

use crate::walk;

/// For each expression, whether only operators use it, and before any other statement runs.
///
/// An operator gives fresh registers, so such a load can lend out its variable's own.
pub(super) fn used_at_once(function: &Function) -> Vec<bool> {
    let count = function.expressions.len();
    let (mut at_once, mut emitted, mut run) = (vec![true; count], vec![0; count], 0);
    walk::each(&function.body, &mut |statement| {
        let Statement::Emit(range) = statement else {
            run += 1;
            for operand in walk::statement_operands(statement) {
                at_once[operand.index()] = false;
            }
            return;
        };
        for value in range.clone() {
            let expression = &function.expressions[value];
            emitted[value.index()] = run;
            for operand in walk::operands(expression) {
                at_once[operand.index()] &= matches!(expression, Expression::Binary { .. })
                    && emitted[operand.index()] == run;
            }
        }
    });
    at_once
}

/// What `function` returns, if it does nothing but evaluate that. It then needs no result variable.
pub(super) fn sole_expression(function: &Function) -> Option<Handle<Expression>> {
    let (Statement::Return { value }, before) = function.body.split_last()? else {
        return None;
    };
    let only_evaluates = before.iter().all(|it| matches!(it, Statement::Emit(_)));
    value.filter(|_| only_evaluates && function.local_variables.is_empty())
}
