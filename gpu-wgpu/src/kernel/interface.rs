//! What a compiled kernel takes, which both its rewriting and its launches follow.
//!
//! Binding 0 is one uniform with all the values of a launch, so that a kernel may have any number of
//! them and still needs one dynamic offset. It holds, in this order:
//!
//! - the kernel's own values;
//! - if the variant is `split`, a `vec3<u32>` for each [`GridValue`];
//! - if it is `windowed`, a `vec2<u32>` for each buffer: where the slice's array starts in the
//!   binding's, and its length.
//!
//! The buffers follow from binding 1 on, and last an indirect kernel's grid.
//! What the entry point does not use is left out.

use gpu_wgsl::{BindingKind, Layout, Program};
use wgpu::naga;

use super::indirect;
use super::rewrite::tiles;
use crate::queue::INLINE_BYTES;

/// The most buffers of one kernel, which bounds [`RESERVED_VALUE_BYTES`].
pub const MOST_BUFFERS: u32 = 120;

/// The most that a variant adds to a kernel's own values.
pub const RESERVED_VALUE_BYTES: u32 = 1024;

/// The largest alignment of any value, that of `vec4<f64>`.
const ALIGNMENT: u32 = 32;
const GRID_BYTES: u32 = 16 * GridValue::ALL.len() as u32;
const WINDOW_BYTES: u32 = 8;

const _: () = assert!(GRID_BYTES + MOST_BUFFERS * WINDOW_BYTES <= RESERVED_VALUE_BYTES);

/// The most bytes that the uniform can have.
pub fn value_limit(limits: &wgpu::Limits) -> u32 {
    let limit = limits.max_uniform_buffer_binding_size;
    limit.min(INLINE_BYTES as u64) as u32
}

/// What a launch needs beyond the kernel as it is written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Variant {
    /// The grid is past the cap, so it is folded or takes several dispatches.
    pub split: bool,
    /// Some binding is wider than its slice.
    pub windowed: bool,
    /// One buffer is both read and written, so all bindings are declared writable.
    pub aliased: bool,
}

impl Variant {
    pub const COUNT: usize = 8;

    pub fn index(self) -> usize {
        usize::from(self.split) | usize::from(self.windowed) << 1 | usize::from(self.aliased) << 2
    }
}

/// What places a dispatch in its grid: the whole grid, and the fields of a [`Tile`](super::grid::Tile).
#[derive(Clone, Copy)]
pub enum GridValue {
    Whole,
    First,
    PerY,
    PerZ,
}

impl GridValue {
    pub const ALL: [Self; 4] = [Self::Whole, Self::First, Self::PerY, Self::PerZ];
}

#[derive(Debug, Default)]
pub struct Interface {
    pub values: Vec<Value>,
    pub buffers: Vec<Buffer>,
    /// Where the kernel's own values end.
    pub value_bytes: u32,
}

#[derive(Debug)]
pub struct Value {
    pub variable: naga::Handle<naga::GlobalVariable>,
    /// Its place among the launch's arguments.
    pub argument: usize,
    pub offset: u32,
}

#[derive(Debug)]
pub struct Buffer {
    pub variable: naga::Handle<naga::GlobalVariable>,
    /// Its place among the launch's arguments.
    pub argument: usize,
    /// Whether it is bound as writable, which an atomic is even if it is only loaded.
    pub writable: bool,
    pub written: bool,
    /// The least that wgpu binds to its type, which includes one element of a runtime-sized array,
    /// or a cooperative matrix.
    pub least_bytes: u64,
    /// A slice must start at a multiple of this many bytes to be bound where it is.
    pub alignment: u64,
    /// The offset and the stride of that array.
    pub array: Option<(u64, u64)>,
}

impl Interface {
    pub fn of(program: &Program, module: &naga::Module) -> Self {
        let (mut interface, with_tiles) = (Self::default(), tiles::variables(module));
        for (argument, binding) in program.bindings().iter().enumerate() {
            let declares =
                |global: &naga::GlobalVariable| global.name.as_deref() == Some(binding.name());
            let Some(variable) = module.global_variables.fetch_if(declares) else {
                continue;
            };
            let layout = Layout::of(binding);
            if binding.kind() == BindingKind::Uniform {
                let offset = interface.value_bytes.next_multiple_of(layout.alignment());
                interface.values.push(Value {
                    variable,
                    argument,
                    offset,
                });
                // Saturating leaves a sum past every limit, which `Kernel::new` refuses.
                let end = offset.saturating_add(layout.size()).min(u32::MAX / 2);
                interface.value_bytes = end.next_multiple_of(16);
            } else {
                let ty = &module.types[module.global_variables[variable].ty];
                let (array, written) = (
                    layout.runtime_array(),
                    binding.kind() == BindingKind::ReadWrite,
                );
                let has_tiles = with_tiles.contains(&variable);
                let row = array.filter(|_| has_tiles);
                let row = row.map_or(0, |array| u64::from(array.offset()) + tiles::LEAST_BYTES);
                interface.buffers.push(Buffer {
                    variable,
                    argument,
                    writable: written || layout.has_atomics(),
                    written,
                    least_bytes: row.max(ty.inner.size(module.to_ctx()).into()),
                    alignment: if has_tiles { tiles::ROW_ALIGNMENT } else { 1 },
                    array: array.map(|array| (array.offset().into(), array.stride().into())),
                });
            }
        }
        let is_grid =
            |global: &naga::GlobalVariable| global.name.as_deref() == Some(indirect::GRID);
        interface
            .buffers
            .extend(
                module
                    .global_variables
                    .fetch_if(is_grid)
                    .map(|variable| Buffer {
                        alignment: 1,
                        variable,
                        argument: program.bindings().len(),
                        writable: false,
                        written: false,
                        least_bytes: indirect::GRID_BYTES,
                        array: None,
                    }),
            );
        interface
    }

    pub fn grid_offset(&self, value: GridValue) -> u32 {
        self.value_bytes + 16 * value as u32
    }

    pub fn window_offset(&self, variant: Variant, buffer: usize) -> u32 {
        self.value_bytes + u32::from(variant.split) * GRID_BYTES + buffer as u32 * WINDOW_BYTES
    }

    /// The size of the uniform. Zero if there is none.
    pub fn uniform_bytes(&self, variant: Variant) -> u32 {
        let windows = usize::from(variant.windowed) * self.buffers.len();
        self.window_offset(variant, windows)
            .next_multiple_of(ALIGNMENT)
    }
}
