//! Rewrites a kernel's IR to the [`Interface`] of one variant.

mod atomics;
mod bools;
mod function;
mod handles;
mod loops;
mod pointers;
mod ranges;
pub mod tiles;
pub mod unroll;

use gpu_core::{Error, ErrorKind, Result};
use wgpu::naga::compact::{KeepUnused, compact};
use wgpu::naga::{
    AddressSpace, GlobalVariable, Handle, MemoryDecorations, Module, ResourceBinding, Scalar, Span,
    StorageAccess, StructMember, Type, TypeInner, VectorSize,
};

use super::interface::{GridValue, Interface, Variant};
use super::source::Source;

/// What the functions are rewritten to.
struct Plan<'a> {
    /// The module as it was. Its types and variables keep their handles.
    module: &'a Module,
    interface: &'a Interface,
    variant: Variant,
    /// Whether indices outside storage are ours to keep in range, and not wgpu's.
    clamps: bool,
    subgroups: Option<u32>,
    uniform: Option<Handle<GlobalVariable>>,
    /// The type `vec3<u32>`.
    axes: Handle<Type>,
    /// The type `u32`.
    word: Handle<Type>,
    atomics: Option<atomics::Types>,
    copies: pointers::Copies,
}

/// The members of the uniform.
#[derive(Clone, Copy)]
enum Member {
    Value(usize),
    Grid(GridValue),
    Window(usize),
}

impl Plan<'_> {
    fn index(&self, member: Member) -> u32 {
        let values = self.interface.values.len();
        (match member {
            Member::Value(at) => at,
            Member::Grid(value) => values + value as usize,
            Member::Window(at) if self.variant.split => values + GridValue::ALL.len() + at,
            Member::Window(at) => values + at,
        }) as u32
    }
}

pub fn specialise(
    source: &Source,
    interface: &Interface,
    variant: Variant,
    clamps: bool,
) -> Result<Module> {
    let (original, info, analysis) = (&source.module, &source.info, &source.analysis);
    let mut module = original.clone();
    for (binding, buffer) in (1..).zip(&interface.buffers) {
        let variable = &mut module.global_variables[buffer.variable];
        variable.binding = Some(ResourceBinding { group: 0, binding });
        if variant.aliased {
            let access = StorageAccess::LOAD | StorageAccess::STORE;
            variable.space = AddressSpace::Storage { access };
        }
    }
    bools::widen_variables(&mut module)?;
    let plan = Plan {
        module: original,
        interface,
        variant,
        clamps,
        subgroups: source.subgroups,
        uniform: add_uniform(&mut module, interface, variant),
        axes: vector(&mut module, VectorSize::Tri),
        word: scalar(&mut module, Scalar::U32),
        atomics: atomics::Types::add(&mut module),
        copies: pointers::add_copies(&mut module),
    };
    for (handle, function) in module.functions.iter_mut() {
        function::rewrite(
            &plan,
            function,
            (&info[handle], analysis.of(Some(handle))),
            false,
        )?;
    }
    let entry = &mut module.entry_points[0].function;
    function::rewrite(
        &plan,
        entry,
        (info.get_entry_point(0), analysis.of(None)),
        true,
    )?;
    // This removes the uniforms that the one has replaced.
    compact(&mut module, KeepUnused::No);
    Ok(module)
}

fn add_uniform(
    module: &mut Module,
    interface: &Interface,
    variant: Variant,
) -> Option<Handle<GlobalVariable>> {
    let values = interface.values.iter();
    let mut members: Vec<_> = values
        .map(|value| (value.offset, module.global_variables[value.variable].ty))
        .collect();
    if variant.split {
        let axes = vector(module, VectorSize::Tri);
        members.extend(GridValue::ALL.map(|value| (interface.grid_offset(value), axes)));
    }
    if variant.windowed {
        let window = vector(module, VectorSize::Bi);
        let offsets = (0..interface.buffers.len()).map(|at| interface.window_offset(variant, at));
        members.extend(offsets.map(|offset| (offset, window)));
    }
    if members.is_empty() {
        return None;
    }

    let members = members.into_iter().map(|(offset, ty)| StructMember {
        name: Some(format!("at_{offset}")),
        ty,
        binding: None,
        offset,
    });
    let ty = Type {
        name: Some("LaunchValues".to_owned()),
        inner: TypeInner::Struct {
            members: members.collect(),
            span: interface.uniform_bytes(variant),
        },
    };
    let variable = GlobalVariable {
        name: Some("launch_values".to_owned()),
        space: AddressSpace::Uniform,
        binding: Some(ResourceBinding {
            group: 0,
            binding: 0,
        }),
        ty: module.types.insert(ty, Span::UNDEFINED),
        init: None,
        memory_decorations: MemoryDecorations::empty(),
    };
    Some(module.global_variables.append(variable, Span::UNDEFINED))
}

fn scalar(module: &mut Module, scalar: Scalar) -> Handle<Type> {
    let (name, inner) = (None, TypeInner::Scalar(scalar));
    module.types.insert(Type { name, inner }, Span::UNDEFINED)
}

fn vector(module: &mut Module, size: VectorSize) -> Handle<Type> {
    let scalar = Scalar::U32;
    let ty = Type {
        name: None,
        inner: TypeInner::Vector { size, scalar },
    };
    module.types.insert(ty, Span::UNDEFINED)
}

fn unexpected(what: impl std::fmt::Debug) -> Error {
    let text = format!("the wgpu backend cannot translate {what:?}; please report this kernel");
    Error::new(ErrorKind::Compile, text)
}
