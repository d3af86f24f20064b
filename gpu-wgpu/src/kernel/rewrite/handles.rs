//! Renumbers the expressions that a piece of IR refers to.
//!
//! [`of_expression`] and [`of_statement`] give `None` for what `gpu-wgsl` lets into no kernel, such as textures.

use wgpu::naga::{AtomicFunction, Block, Expression, GatherMode, Handle, Statement};

type Renumber<'a> = &'a dyn Fn(Handle<Expression>) -> Handle<Expression>;

pub fn of_expression(expression: &mut Expression, renumber: Renumber<'_>) -> Option<()> {
    let set = |handle: &mut Handle<Expression>| *handle = renumber(*handle);
    match expression {
        Expression::Literal(_)
        | Expression::Constant(_)
        | Expression::ZeroValue(_)
        | Expression::FunctionArgument(_)
        | Expression::GlobalVariable(_)
        | Expression::LocalVariable(_)
        | Expression::CallResult(_)
        | Expression::AtomicResult { .. }
        | Expression::WorkGroupUniformLoadResult { .. }
        | Expression::SubgroupBallotResult
        | Expression::SubgroupOperationResult { .. } => {}
        Expression::AccessIndex { base: only, .. }
        | Expression::Splat { value: only, .. }
        | Expression::Swizzle { vector: only, .. }
        | Expression::Load { pointer: only }
        | Expression::Unary { expr: only, .. }
        | Expression::Relational { argument: only, .. }
        | Expression::As { expr: only, .. }
        | Expression::Bitcast { expr: only, .. }
        | Expression::ArrayLength(only) => set(only),
        Expression::Access { base, index } => [base, index].into_iter().for_each(set),
        Expression::Binary { left, right, .. } => [left, right].into_iter().for_each(set),
        Expression::Compose { components, .. } => components.iter_mut().for_each(set),
        Expression::CooperativeLoad { data, .. } => {
            [&mut data.pointer, &mut data.stride]
                .into_iter()
                .for_each(set);
        }
        Expression::CooperativeMultiplyAdd { a, b, c } => [a, b, c].into_iter().for_each(set),
        Expression::Select {
            condition,
            accept,
            reject,
        } => [condition, accept, reject].into_iter().for_each(set),
        Expression::Math {
            arg,
            arg1,
            arg2,
            arg3,
            ..
        } => {
            set(arg);
            [arg1, arg2, arg3].into_iter().flatten().for_each(set);
        }
        _ => return None,
    }
    Some(())
}

/// Leaves the statement's blocks as they are, and returns them. An `Emit` is not for this.
pub fn of_statement<'a>(
    statement: &'a mut Statement,
    renumber: Renumber<'_>,
) -> Option<Vec<&'a mut Block>> {
    let set = |handle: &mut Handle<Expression>| *handle = renumber(*handle);
    match statement {
        Statement::Block(block) => return Some(vec![block]),
        Statement::If {
            condition,
            accept,
            reject,
        } => {
            set(condition);
            return Some(vec![accept, reject]);
        }
        Statement::Switch { selector, cases } => {
            set(selector);
            return Some(cases.iter_mut().map(|case| &mut case.body).collect());
        }
        Statement::Loop {
            body,
            continuing,
            break_if,
        } => {
            break_if.iter_mut().for_each(set);
            return Some(vec![body, continuing]);
        }
        Statement::Break
        | Statement::Continue
        | Statement::ControlBarrier(_)
        | Statement::MemoryBarrier(_) => {}
        Statement::Return { value } => value.iter_mut().for_each(set),
        Statement::Store { pointer, value } => [pointer, value].into_iter().for_each(set),
        Statement::Atomic {
            pointer,
            fun,
            value,
            result,
        } => {
            [pointer, value].into_iter().chain(result).for_each(set);
            if let AtomicFunction::Exchange { compare } = fun {
                compare.iter_mut().for_each(set);
            }
        }
        Statement::CooperativeStore { target, data } => {
            [target, &mut data.pointer, &mut data.stride]
                .into_iter()
                .for_each(set);
        }
        Statement::WorkGroupUniformLoad { pointer, result } => {
            [pointer, result].into_iter().for_each(set);
        }
        Statement::Call {
            arguments, result, ..
        } => arguments.iter_mut().chain(result).for_each(set),
        Statement::SubgroupBallot { result, predicate } => {
            predicate.iter_mut().chain([result]).for_each(set);
        }
        Statement::SubgroupGather {
            mode,
            argument,
            result,
        } => {
            [argument, result].into_iter().for_each(set);
            match mode {
                GatherMode::BroadcastFirst | GatherMode::QuadSwap(_) => {}
                GatherMode::Broadcast(lane)
                | GatherMode::Shuffle(lane)
                | GatherMode::ShuffleDown(lane)
                | GatherMode::ShuffleUp(lane)
                | GatherMode::ShuffleXor(lane)
                | GatherMode::QuadBroadcast(lane) => set(lane),
            }
        }
        Statement::SubgroupCollectiveOperation {
            argument, result, ..
        }
        | Statement::SubgroupBallotFindBit {
            argument, result, ..
        } => [argument, result].into_iter().for_each(set),
        _ => return None,
    }
    Some(Vec::new())
}
