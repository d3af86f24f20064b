//! What the statements and expressions of the supported language refer to.

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{AtomicFunction, Block, Expression, Function, GatherMode, Handle, Module, Statement};

type Value = Handle<Expression>;

/// Every function of a module that has one entry point, with that one last.
pub(crate) fn functions<'a>(
    module: &'a Module,
    info: &'a ModuleInfo,
) -> impl Iterator<Item = (&'a Function, &'a FunctionInfo)> {
    let callees = module.functions.iter();
    let callees = callees.map(|(handle, function)| (function, &info[handle]));
    callees.chain([(&module.entry_points[0].function, info.get_entry_point(0))])
}

/// A function, or with `None` the entry point.
pub(crate) fn function<'a>(
    module: &'a Module,
    info: &'a ModuleInfo,
    callee: Option<Handle<Function>>,
) -> (&'a Function, &'a FunctionInfo) {
    match callee {
        Some(callee) => (&module.functions[callee], &info[callee]),
        None => (&module.entry_points[0].function, info.get_entry_point(0)),
    }
}

/// The blocks directly inside a statement.
pub fn blocks(statement: &Statement) -> Vec<&Block> {
    match statement {
        Statement::Block(block) => vec![block],
        Statement::If { accept, reject, .. } => vec![accept, reject],
        Statement::Loop {
            body, continuing, ..
        } => vec![body, continuing],
        Statement::Switch { cases, .. } => cases.iter().map(|case| &case.body).collect(),
        _ => Vec::new(),
    }
}

/// Visits every statement of a block, at any depth, in source order.
pub fn each<'a>(block: &'a Block, visit: &mut impl FnMut(&'a Statement)) {
    for statement in block {
        visit(statement);
        blocks(statement)
            .into_iter()
            .for_each(|inner| each(inner, visit));
    }
}

/// Whether a statement holds a `continue` of the loop around it.
pub(crate) fn continues(statement: &Statement) -> bool {
    match statement {
        Statement::Continue => true,
        Statement::Loop { .. } => false,
        _ => blocks(statement).into_iter().flatten().any(continues),
    }
}

/// The values that a statement brings into scope.
pub fn results(statement: &Statement) -> impl Iterator<Item = Value> + use<> {
    let (range, result) = match *statement {
        Statement::Emit(ref range) => (Some(range.clone()), None),
        Statement::Call { result, .. } | Statement::Atomic { result, .. } => (None, result),
        Statement::WorkGroupUniformLoad { result, .. }
        | Statement::SubgroupBallot { result, .. }
        | Statement::SubgroupGather { result, .. }
        | Statement::SubgroupCollectiveOperation { result, .. } => (None, Some(result)),
        _ => (None, None),
    };
    range.into_iter().flatten().chain(result)
}

/// The values that a statement itself takes.
pub(crate) fn statement_operands(statement: &Statement) -> Vec<Value> {
    match *statement {
        Statement::If {
            condition: value, ..
        }
        | Statement::Switch {
            selector: value, ..
        }
        | Statement::WorkGroupUniformLoad { pointer: value, .. }
        | Statement::SubgroupCollectiveOperation {
            argument: value, ..
        } => vec![value],
        Statement::Loop {
            break_if: value, ..
        }
        | Statement::Return { value }
        | Statement::SubgroupBallot {
            predicate: value, ..
        } => Vec::from_iter(value),
        Statement::Atomic {
            pointer,
            value,
            fun: AtomicFunction::Exchange {
                compare: Some(compare),
            },
            ..
        } => vec![pointer, value, compare],
        Statement::Store { pointer, value } | Statement::Atomic { pointer, value, .. } => {
            vec![pointer, value]
        }
        Statement::CooperativeStore { target, data } => vec![target, data.pointer, data.stride],
        Statement::Call { ref arguments, .. } => arguments.clone(),
        Statement::SubgroupGather { argument, mode, .. } => match mode {
            GatherMode::BroadcastFirst | GatherMode::QuadSwap(_) => vec![argument],
            GatherMode::Broadcast(index)
            | GatherMode::Shuffle(index)
            | GatherMode::ShuffleDown(index)
            | GatherMode::ShuffleUp(index)
            | GatherMode::ShuffleXor(index)
            | GatherMode::QuadBroadcast(index) => vec![argument, index],
        },
        _ => Vec::new(),
    }
}

/// The values that an expression takes.
pub(crate) fn operands(expression: &Expression) -> Vec<Value> {
    match *expression {
        Expression::AccessIndex { base: value, .. }
        | Expression::Splat { value, .. }
        | Expression::Swizzle { vector: value, .. }
        | Expression::Load { pointer: value }
        | Expression::Unary { expr: value, .. }
        | Expression::Relational {
            argument: value, ..
        }
        | Expression::As { expr: value, .. }
        | Expression::Bitcast { expr: value, .. }
        | Expression::ArrayLength(value) => vec![value],
        Expression::Access {
            base: left,
            index: right,
        }
        | Expression::Binary { left, right, .. } => vec![left, right],
        Expression::Select {
            condition,
            accept,
            reject,
        } => vec![condition, accept, reject],
        Expression::Math {
            arg,
            arg1,
            arg2,
            arg3,
            ..
        } => [Some(arg), arg1, arg2, arg3]
            .into_iter()
            .flatten()
            .collect(),
        Expression::CooperativeLoad { data, .. } => vec![data.pointer, data.stride],
        Expression::CooperativeMultiplyAdd { a, b, c } => vec![a, b, c],
        Expression::Compose { ref components, .. } => components.clone(),
        _ => Vec::new(),
    }
}

#[cfg(feature = "cuda")]
impl crate::front::Checked {
    pub(crate) fn function(&self, callee: Option<Handle<Function>>) -> (&Function, &FunctionInfo) {
        function(&self.module, &self.info, callee)
    }
}
