//! One WGSL kernel source for every gpulane backend.
//!
//! A [`Program`] is one compute entry point, parsed and validated by naga, with its `override`
//! constants fixed. It tells what a launch must supply ([`Binding`], [`Layout`]) and what a device
//! must offer ([`WgslFeature`]). Whatever one backend could not run faithfully is refused here, so
//! that all backends accept the same language.
//!
//! Only [`Program`], [`Binding`], [`BindingKind`], [`WgslFeature`] and the interpreter's `Hazard` are
//! part of gpulane's API, and none of their methods names another item here. The rest serves gpulane's own crates, and any
//! release may change it.
//!
//! ```
//! use gpu_wgsl::{BindingKind, Layout, Scalar};
//!
//! let program = gpu_wgsl::compile(
//!     "@group(0) @binding(0) var<storage, read_write> x: array<vec4<f32>>;
//!      @compute @workgroup_size(64)
//!      fn double(@builtin(global_invocation_id) id: vec3<u32>) {
//!          if id.x < arrayLength(&x) { x[id.x] *= 2.0; }
//!      }",
//!     "double",
//!     &[],
//! )?;
//! let x = &program.bindings()[0];
//! assert_eq!(x.kind(), BindingKind::ReadWrite);
//! assert_eq!(Layout::of(x).only_scalar(), Some(Scalar::F32));
//! assert_eq!(Layout::of(x).array_length(64), Some(4));
//! # Ok::<(), gpu_wgsl::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod analysis;
mod binding;
#[cfg(feature = "cuda")]
pub mod cuda;
mod error;
mod feature;
mod files;
mod front;
#[cfg(feature = "interpreter")]
pub mod interpreter;
mod layout;
pub mod limits;
mod program;
pub mod walk;

pub use binding::{Binding, BindingKind};
pub use error::{Error, ErrorKind, Location};
pub use feature::WgslFeature;
pub use files::{File, is_identifier};
pub use front::library::{ATOMIC_F64, Log, Report};
pub use front::stack::{Compiling, on_compiler_stack};
pub use layout::{Layout, Member, RuntimeArray, Scalar, Shape};
pub use program::{Program, compile, compile_files};
