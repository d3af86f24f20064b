//! Passes a pointer to a part of a variable as one to a copy, since naga's SPIR-V has only whole ones.
//!
//! WGSL lets the callee reach that variable in no other way, unless it only reads it.

use std::collections::HashMap;

use wgpu::naga::{
    AddressSpace, Block, Expression, Function, GlobalVariable, Handle, LocalVariable,
    MemoryDecorations, Module, Span, Statement, TypeInner,
};

use super::function::{Rewriter, Value};

/// A variable for each parameter that points to private memory.
pub type Copies = HashMap<(Handle<Function>, usize), Handle<GlobalVariable>>;

pub fn add_copies(module: &mut Module) -> Copies {
    let mut copies = Copies::new();
    for (callee, function) in module.functions.iter() {
        for (at, parameter) in function.arguments.iter().enumerate() {
            if let TypeInner::Pointer {
                base: ty,
                space: space @ AddressSpace::Private,
            } = module.types[parameter.ty].inner
            {
                let (name, binding, init, memory_decorations) =
                    (None, None, None, MemoryDecorations::empty());
                let copy = GlobalVariable {
                    name,
                    space,
                    binding,
                    ty,
                    init,
                    memory_decorations,
                };
                copies.insert(
                    (callee, at),
                    module.global_variables.append(copy, Span::UNDEFINED),
                );
            }
        }
    }
    copies
}

impl Rewriter<'_> {
    /// Adds the new `call`, with the copying in and out that it needs.
    pub(super) fn call(&mut self, mut call: Statement, block: &mut Block) {
        let (module, mut copied) = (self.plan.module, Vec::new());
        if let Statement::Call {
            function,
            arguments,
            ..
        } = &mut call
        {
            let parameters = module.functions[*function].arguments.iter();
            for (at, (argument, parameter)) in arguments.iter_mut().zip(parameters).enumerate() {
                let (
                    &TypeInner::Pointer { base: ty, .. },
                    Expression::Access { .. } | Expression::AccessIndex { .. },
                ) = (
                    &module.types[parameter.ty].inner,
                    &self.expressions[*argument],
                )
                else {
                    continue;
                };
                let copy = match self.plan.copies.get(&(*function, at)) {
                    Some(&private) => Expression::GlobalVariable(private),
                    None => {
                        let (name, init) = (None, None);
                        Expression::LocalVariable(
                            self.locals
                                .append(LocalVariable { name, ty, init }, self.span),
                        )
                    }
                };
                let copy = self.add(copy);
                copied.push([std::mem::replace(argument, copy), copy]);
            }
        }
        copied
            .iter()
            .for_each(|&[part, copy]| self.copy(part, copy, block));
        block.push(call, self.span);
        copied
            .iter()
            .for_each(|&[part, copy]| self.copy(copy, part, block));
    }

    fn copy(&mut self, from: Value, pointer: Value, block: &mut Block) {
        let value = self.add(Expression::Load { pointer: from });
        self.emit(value.index() as u32..self.expressions.len() as u32, block);
        block.push(Statement::Store { pointer, value }, self.span);
    }
}
