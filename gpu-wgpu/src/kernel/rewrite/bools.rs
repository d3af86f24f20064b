//! Keeps the bools of workgroup memory as `u32`.
//!
//! naga lays a bool out as one byte, where WGSL gives it four, and with NVIDIA's Vulkan driver an
//! array of them in workgroup memory does not give back what was stored in its elements. So a
//! variable that holds any gets a twin of its type, and values are converted, part by part, as they
//! are loaded and stored. naga lets no pointer to workgroup memory through a call.

use gpu_core::Result;
use wgpu::naga::proc::{Alignment, IndexableLength, Layouter, TypeResolution};
use wgpu::naga::{
    AddressSpace, Arena, Expression, Handle, Module, Scalar, Span, Type, TypeInner, UniqueArena,
};

use super::unexpected;

type Value = Handle<Expression>;
/// An array or struct that holds bools, and the types of its parts.
type Parts = (Handle<Type>, Vec<Handle<Type>>);

fn holds_bools(types: &UniqueArena<Type>, ty: &TypeInner) -> bool {
    let holds = |part: Handle<Type>| holds_bools(types, &types[part].inner);
    match ty {
        TypeInner::Array { base, .. } => holds(*base),
        TypeInner::Struct { members, .. } => members.iter().any(|member| holds(member.ty)),
        other => other.scalar() == Some(Scalar::BOOL),
    }
}

/// Gives each variable in workgroup memory the twin of its type.
pub fn widen_variables(module: &mut Module) -> Result<()> {
    let mut layouts = Layouter::default();
    let variables = module.global_variables.iter();
    let shared: Vec<_> = variables
        .filter(|(_, variable)| variable.space == AddressSpace::WorkGroup)
        .map(|(handle, variable)| (handle, variable.ty))
        .collect();
    for (variable, ty) in shared {
        module.global_variables[variable].ty = twin(module, &mut layouts, ty)?;
    }
    Ok(())
}

/// `ty` with `u32` for `bool`. `layouts` covers the result.
fn twin(module: &mut Module, layouts: &mut Layouter, mut ty: Handle<Type>) -> Result<Handle<Type>> {
    if holds_bools(&module.types, &module.types[ty].inner) {
        let mut new = module.types[ty].clone();
        match &mut new.inner {
            TypeInner::Scalar(scalar) | TypeInner::Vector { scalar, .. } => *scalar = Scalar::U32,
            TypeInner::Array { base, stride, .. } => {
                *base = twin(module, layouts, *base)?;
                *stride = layouts[*base].to_stride();
            }
            TypeInner::Struct { members, span } => {
                let (mut end, mut alignment) = (0, Alignment::ONE);
                for member in members {
                    member.ty = twin(module, layouts, member.ty)?;
                    let layout = layouts[member.ty];
                    member.binding = None;
                    member.offset = layout.alignment.round_up(end);
                    end = member.offset + layout.size;
                    alignment = alignment.max(layout.alignment);
                }
                *span = alignment.round_up(end);
            }
            other => return Err(unexpected(other)),
        }
        new.name = new.name.map(|name| format!("{name}_in_words"));
        ty = module.types.insert(new, Span::UNDEFINED);
    }
    layouts.update(module.to_ctx()).map_err(unexpected)?;
    Ok(ty)
}

/// What `pointer` points to, if that is in workgroup memory and holds bools.
pub fn widened_target(module: &Module, pointer: &TypeResolution) -> Option<TypeResolution> {
    let pointer = pointer.inner_with(&module.types);
    let target = pointer.pointer_base_type()?;
    let is_shared = pointer.pointer_space() == Some(AddressSpace::WorkGroup);
    (is_shared && holds_bools(&module.types, target.inner_with(&module.types))).then_some(target)
}

/// Adds the expressions that convert between a type of the original module and its twin.
pub struct Converter<'a> {
    pub module: &'a Module,
    pub expressions: &'a mut Arena<Expression>,
    pub span: Span,
}

impl Converter<'_> {
    /// Loads a value of type `ty` through a pointer to its twin.
    pub fn load(&mut self, pointer: Value, ty: &TypeResolution) -> Result<Value> {
        let Some((ty, parts)) = self.parts(ty)? else {
            let twin = self.add(Expression::Load { pointer });
            return Ok(self.cast(twin, ty, Scalar::BOOL));
        };
        let mut components = Vec::with_capacity(parts.len());
        for (index, part) in (0..).zip(parts) {
            let pointer = self.add(Expression::AccessIndex {
                base: pointer,
                index,
            });
            components.push(self.load(pointer, &TypeResolution::Handle(part))?);
        }
        Ok(self.add(Expression::Compose { ty, components }))
    }

    /// Lists the pointers and values that store `value`, of type `ty`, through a pointer to its twin.
    pub fn store(
        &mut self,
        (pointer, value): (Value, Value),
        ty: &TypeResolution,
        stores: &mut Vec<(Value, Value)>,
    ) -> Result<()> {
        let Some((_, parts)) = self.parts(ty)? else {
            stores.push((pointer, self.cast(value, ty, Scalar::U32)));
            return Ok(());
        };
        for (index, part) in (0..).zip(parts) {
            let both =
                [pointer, value].map(|base| self.add(Expression::AccessIndex { base, index }));
            self.store(both.into(), &TypeResolution::Handle(part), stores)?;
        }
        Ok(())
    }

    fn add(&mut self, expression: Expression) -> Value {
        self.expressions.append(expression, self.span)
    }

    fn cast(&mut self, expr: Value, ty: &TypeResolution, target: Scalar) -> Value {
        let types = &self.module.types;
        if holds_bools(types, ty.inner_with(types)) {
            self.add(Expression::As { expr, target })
        } else {
            expr
        }
    }

    fn parts(&self, ty: &TypeResolution) -> Result<Option<Parts>> {
        let types = &self.module.types;
        let Some(ty) = ty
            .handle()
            .filter(|&ty| holds_bools(types, &types[ty].inner))
        else {
            return Ok(None);
        };
        let parts = match &types[ty].inner {
            TypeInner::Struct { members, .. } => members.iter().map(|member| member.ty).collect(),
            array @ TypeInner::Array { base, .. } => {
                match array.indexable_length_resolved(self.module) {
                    Ok(IndexableLength::Known(length)) => vec![*base; length as usize],
                    _ => return Err(unexpected(array)),
                }
            }
            _ => return Ok(None),
        };
        Ok(Some((ty, parts)))
    }
}
