//! Writes a [`Program`] as CUDA C++ that keeps WGSL's guarantees and that NVRTC compiles alone.
//!
//! The source needs C++17, which is NVRTC's default, and compute capability 7.0.
//!
//! # Launching
//!
//! A block has [`Source::threads`] threads along x, whatever the workgroup's shape, and
//! [`Source::dynamic_shared_bytes`] of dynamic shared memory. Launch once for each of the
//! [`parts`] of the grid. The kernel's parameters are, for each binding that
//! [is used](crate::Binding::is_used), in order:
//!
//! | Binding | Parameters |
//! |---|---|
//! | storage | the device address, a `u64`; then [`Layout::array_length`], a `u32` |
//! | uniform | the value: [`Layout::size`] bytes |
//!
//! and last the [`Part`], by value. An [indirect](Source::indirect) source is launched once, with at
//! most as many blocks as the device holds, and in place of the `Part` it takes the address of the
//! counts, their number as a `u32`, the core's `GridBound` by value, and the address of a `u64` for
//! its [`Turns`].
//!
//! Whatever the data, the kernel then touches nothing outside its bindings, provided that
//!
//! - each storage binding holds the fixed part of its type and that many elements;
//! - each suits the source's [`Variant`];
//! - no writable binding overlaps another binding;
//! - nothing else writes to a binding meanwhile, unless the [`Mode`] is concurrent.

mod expression;
mod function;
mod indirect;
mod kernel;
mod matrix;
mod names;
mod place;
mod prelude;
mod reports;
mod size;
mod statement;
mod subgroup;
mod text;
mod types;
mod unroll;
mod uses;

use std::fmt;

pub use indirect::Turns;

use crate::{Error, Layout, Program, on_compiler_stack};

/// What a source assumes about its storage bindings. Nearly every launch can use the fast one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Variant {
    /// Each is aligned to its widest scalar, as a slice that starts at any element is.
    General,
    /// Each is aligned as WGSL aligns its type, up to 16 bytes, and no runtime-sized array is
    /// empty. A vector then moves in one instruction, and a bounds check on a load has no branch.
    Fast,
}

impl Variant {
    /// The best variant for a binding at `address` whose [`Layout::array_length`] is `length`;
    /// `None` if no variant can take it. A launch uses the least of its bindings'.
    #[inline]
    pub fn of(layout: &Layout, address: u64, length: u32) -> Option<Self> {
        let is_multiple = |alignment: u32| address & u64::from(alignment - 1) == 0;
        if is_multiple(layout.alignment().min(16))
            && (length > 0 || layout.runtime_array().is_none())
        {
            Some(Self::Fast)
        } else {
            is_multiple(layout.scalar_alignment()).then_some(Self::General)
        }
    }
}

/// The launches that a source is written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Mode {
    /// What their storage bindings are like.
    pub variant: Variant,
    /// Whether other work may write to those while the kernel runs. The compiler may then not repeat
    /// a load, since an index could change between its check and its use.
    pub concurrent: bool,
    /// Whether a runtime-sized array may be empty even in the fast variant.
    pub may_be_empty: bool,
}

impl From<Variant> for Mode {
    fn from(variant: Variant) -> Self {
        let concurrent = false;
        Self {
            variant,
            concurrent,
            may_be_empty: variant != Variant::Fast,
        }
    }
}

/// A kernel in CUDA C++. It displays as its text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    text: String,
    symbol: String,
    threads: u32,
    dynamic_shared_bytes: u32,
    turns: Option<Turns>,
}

impl Source {
    /// Writes `program`. The text depends on nothing else, so it can key a cache.
    ///
    /// It fails if the uniforms do not fit in a CUDA kernel's parameters.
    pub fn new(program: &Program, mode: impl Into<Mode>) -> Result<Self, Error> {
        let mode = mode.into();
        on_compiler_stack(|| kernel::write(&program.0, mode, None))?
    }

    /// Like [`new`](Self::new), for a kernel that reads its grid from device memory.
    pub fn indirect(program: &Program, mode: impl Into<Mode>) -> Result<Self, Error> {
        let mode = mode.into();
        on_compiler_stack(|| kernel::write(&program.0, mode, Some(Turns::of(&program.0))))?
    }

    /// How its blocks take their workgroups, if it is [indirect](Self::indirect).
    pub fn turns(&self) -> Option<Turns> {
        self.turns
    }

    /// The translation unit, in ASCII.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The name of the `extern "C"` kernel.
    pub fn symbol(&self) -> &str {
        &self.symbol
    }

    /// Threads in a block, all along x.
    pub fn threads(&self) -> u32 {
        self.threads
    }

    /// Dynamic shared memory for a launch: zero, unless the workgroup's is past CUDA's static
    /// 48 KiB. Then the function's `MAX_DYNAMIC_SHARED_SIZE_BYTES` must be raised to it.
    pub fn dynamic_shared_bytes(&self) -> u32 {
        self.dynamic_shared_bytes
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// A box of workgroups that one CUDA launch can cover. It is the kernel's last parameter, from
/// which `workgroup_id`, `global_invocation_id` and `num_workgroups` keep their meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Part {
    first: [u32; 3],
    groups: [u32; 3],
}

/// CUDA's largest grid, on every device.
const MOST_BLOCKS: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];

impl Part {
    /// The launch's grid dimensions.
    #[inline]
    pub fn blocks(&self) -> [u32; 3] {
        std::array::from_fn(|axis| (self.groups[axis] - self.first[axis]).min(MOST_BLOCKS[axis]))
    }
}

/// Cuts a grid of workgroups into launches: none if it is empty, and nearly always one.
#[inline(always)]
pub fn parts(groups: [u32; 3]) -> impl Iterator<Item = Part> {
    let first = (!groups.contains(&0)).then_some(Part {
        first: [0; 3],
        groups,
    });
    std::iter::successors(first, move |part| {
        let axis = (0..3).find(|&axis| groups[axis] - part.first[axis] > MOST_BLOCKS[axis])?;
        let mut first = part.first;
        first[..axis].fill(0);
        first[axis] += MOST_BLOCKS[axis];
        Some(Part { first, groups })
    })
}
