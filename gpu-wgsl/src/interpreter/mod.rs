//! Runs a [`Program`] on the host, and reports what a GPU would let pass in silence.
//!
//! The kernel is inlined and split into scalars once. Each instruction then runs for all the
//! invocations of a workgroup together, under a mask, so the cost of decoding it is shared and
//! its inner loop vectorises. Workgroups run one after another, x fastest. Results depend on
//! nothing but the arguments.
//!
//! ```
//! use gpu_wgsl::interpreter::{self, Argument, FaultKind, Options};
//!
//! let program = gpu_wgsl::compile(
//!     "@group(0) @binding(0) var<storage, read_write> count: u32;
//!      @compute @workgroup_size(64) fn main() { count += 1u; }",
//!     "main",
//!     &[],
//! )?;
//! let mut count = [0; 4];
//! let arguments = &mut [Argument::read_write(&mut count, None)];
//! let fault = interpreter::run(&program, [1, 1, 1], arguments, &Options::default()).unwrap_err();
//! assert_eq!(fault.kind(), FaultKind::Race);
//! assert_eq!(fault.location().map(|at| at.line()), Some(2));
//! # Ok::<(), gpu_wgsl::Error>(())
//! ```

mod alu;
mod argument;
mod code;
mod fault;
mod lower;
mod machine;
mod mask;
mod memory;
mod race;
mod registers;
mod subgroup;

pub use argument::Argument;
pub(crate) use code::Code;
pub use fault::{Fault, FaultKind};

use crate::{Program, on_compiler_stack};

/// How to run a kernel. Start from [`Options::default`] and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Whether to look for data races between invocations. On by default. It takes six bytes of
    /// memory for each byte that the kernel touches in a writable binding.
    pub check_races: bool,
    /// The steps that one workgroup may take. A step is one scalar instruction of one invocation;
    /// an instruction counts for at least 32. The default, 2³⁰, is about a second if optimised.
    pub step_budget: u64,
    /// Invocations in a subgroup: a power of two from 4 to 128. The default is 32.
    pub subgroup_size: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            check_races: true,
            step_budget: 1 << 30,
            subgroup_size: 32,
        }
    }
}

/// The work that a run did, summed over its invocations.
///
/// An arithmetic operator or an elementary function on one scalar is one operation, and `fma` is
/// two. Other built-ins count as their definitions do. Comparisons, conversions, `min`, `max`,
/// rounding and signs are free. No optimiser has run, so a device may do less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Operations on `f16`.
    pub f16_operations: u64,
    /// Operations on `f32`.
    pub f32_operations: u64,
    /// Operations on `f64`.
    pub f64_operations: u64,
    /// Arithmetic and bit operations on integers.
    pub integer_operations: u64,
    /// Bytes loaded from storage bindings. An atomic update both reads and writes.
    pub bytes_read: u64,
    /// Bytes stored to storage bindings.
    pub bytes_written: u64,
}

/// Runs `groups` workgroups of `program`, with one argument for each of [`Program::bindings`].
///
/// It stops at the first fault; what was written until then stays written. The first run of a
/// program translates it, and its clones share the translation.
pub fn run(
    program: &Program,
    groups: [u32; 3],
    arguments: &mut [Argument<'_>],
    options: &Options,
) -> Result<Counts, Fault> {
    let checked = &*program.0;
    let code = match checked.code.get() {
        Some(code) => code,
        None => {
            let code = on_compiler_stack(|| lower::lower(checked)).and_then(|lowered| lowered);
            let code =
                code.map_err(|error| Fault::new(FaultKind::Unsupported, error.to_string()))?;
            checked.code.get_or_init(|| code)
        }
    };
    machine::Machine::new(checked, code, groups, arguments, options)?.run()
}
