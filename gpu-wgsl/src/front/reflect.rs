//! The signature of an entry point, in this crate's own types.

use std::collections::HashMap;

use naga::proc::Layouter;
use naga::valid::FunctionInfo;
use naga::{AddressSpace, ArraySize, Handle, Module, StorageAccess, Type, TypeInner, VectorSize};

use crate::{Binding, BindingKind, Error, ErrorKind, Layout, Scalar, limits};

pub(super) fn bindings(
    source: &str,
    module: &Module,
    entry: &FunctionInfo,
    bf16: bool,
) -> Result<Vec<Binding>, Error> {
    let layouts = layouts(source, module, bf16)?;
    let mut bindings = Vec::new();
    for (handle, variable) in module.global_variables.iter() {
        let Some(slot) = &variable.binding else {
            continue;
        };
        let kind = match variable.space {
            AddressSpace::Uniform => BindingKind::Uniform,
            AddressSpace::Storage { access } if access.contains(StorageAccess::STORE) => {
                BindingKind::ReadWrite
            }
            AddressSpace::Storage { .. } => BindingKind::Read,
            _ => continue,
        };
        // What is skipped here is refused later, if the entry point uses it.
        if let (0, Some(layout)) = (slot.group, layouts.get(&variable.ty)) {
            bindings.push(Binding {
                name: variable.name.clone().unwrap_or_default(),
                number: slot.binding,
                kind,
                layout: layout.clone(),
                used: !entry[handle].is_empty(),
            });
        }
    }
    bindings.sort_by_key(|binding| binding.number);
    // A source that numbers two variables alike has no one list for all its entry points.
    if bindings
        .windows(2)
        .any(|two| two[0].number == two[1].number)
    {
        bindings.retain(|binding| binding.used);
    }
    Ok(bindings)
}

/// The layout of every type that a binding could have. A type's parts precede it in the arena.
fn layouts(
    source: &str,
    module: &Module,
    bf16: bool,
) -> Result<HashMap<Handle<Type>, Layout>, Error> {
    let mut layouter = Layouter::default();
    layouter
        .update(module.to_ctx())
        .map_err(|cause| Error::new(ErrorKind::Invalid, cause.to_string()))?;
    let mut layouts = HashMap::new();
    let mut depths: Vec<usize> = Vec::new();
    for (handle, ty) in module.types.iter() {
        let depth = match &ty.inner {
            TypeInner::Array { base, .. } => depths[base.index()] + 1,
            TypeInner::Struct { members, .. } => members
                .iter()
                .map(|member| depths[member.ty.index()] + 1)
                .max()
                .unwrap_or(1),
            _ => 0,
        };
        if depth > limits::TYPE_DEPTH {
            let message = format!(
                "types are nested too deeply; the limit is {}",
                limits::TYPE_DEPTH
            );
            return Err(
                Error::new(ErrorKind::Limit, message).at(source, module.types.get_span(handle))
            );
        }
        depths.push(depth);
        if let Some(layout) = layout(ty, layouter[handle].alignment.round_up(1), &layouts, bf16) {
            layouts.insert(handle, layout);
        }
    }
    Ok(layouts)
}

fn layout(
    ty: &Type,
    alignment: u32,
    known: &HashMap<Handle<Type>, Layout>,
    bf16: bool,
) -> Option<Layout> {
    let number = |scalar| match scalar {
        naga::Scalar::U16 if bf16 => Some(Scalar::Bf16),
        _ => Scalar::from_naga(scalar),
    };
    let vector = |size: VectorSize, scalar: Scalar| {
        let (count, width) = (size as u32, scalar.size());
        let element = Layout::scalar(scalar.to_string(), scalar);
        Layout::repeat(
            format!("vec{count}<{scalar}>"),
            element,
            Some(count),
            width,
            count.next_power_of_two() * width,
        )
    };
    Some(match ty.inner {
        TypeInner::Scalar(scalar) => {
            let scalar = number(scalar)?;
            Layout::scalar(scalar.to_string(), scalar)
        }
        TypeInner::Atomic(scalar) => {
            let scalar = number(scalar)?;
            Layout::scalar(format!("atomic<{scalar}>"), scalar)
        }
        TypeInner::Vector { size, scalar } => vector(size, number(scalar)?),
        TypeInner::Matrix {
            columns,
            rows,
            scalar,
        } => {
            let scalar = number(scalar)?;
            let name = format!("mat{}x{}<{scalar}>", columns as u32, rows as u32);
            Layout::repeat(
                name,
                vector(rows, scalar),
                Some(columns as u32),
                alignment,
                alignment,
            )
        }
        TypeInner::Array { base, size, stride } => {
            let element = known.get(&base)?.clone();
            let (name, count) = match size {
                ArraySize::Constant(count) => {
                    (format!("array<{element}, {count}>"), Some(count.get()))
                }
                ArraySize::Dynamic => (format!("array<{element}>"), None),
                ArraySize::Pending(_) => return None,
            };
            Layout::repeat(name, element, count, stride, alignment)
        }
        TypeInner::Struct { ref members, span } => {
            let members = members
                .iter()
                .map(|member| Some((member.offset, known.get(&member.ty)?.clone())));
            Layout::structure(
                ty.name.clone()?,
                members.collect::<Option<_>>()?,
                span,
                alignment,
            )
        }
        _ => return None,
    })
}
