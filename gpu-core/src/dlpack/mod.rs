//! Tensors that pass to and from PyTorch, JAX, CuPy and others with no copy, through
//! [DLPack](https://dmlc.github.io/dlpack/latest/).
//!
//! A [`Tensor`] owns one DLPack tensor, in the versioned or the legacy form.
//! [`Stream::import`](crate::Stream::import) turns one into a buffer, and
//! [`Stream::export`](crate::Stream::export) a buffer into one. As in DLPack's own rules, the stream
//! of either call is the consumer's.
//!
//! ```
//! use gpu_core::dlpack::Tensor;
//! use gpu_core::{Result, Stream};
//! use std::{ffi::c_void, ptr::NonNull};
//!
//! /// # Safety
//! /// `capsule` is the pointer in a `dltensor_versioned` capsule that was made for `stream`.
//! unsafe fn clear(stream: &Stream, capsule: NonNull<c_void>) -> Result<NonNull<c_void>> {
//!     let tensor = unsafe { Tensor::from_raw(capsule) }?;
//!     let shape = tensor.shape().to_vec();
//!     let mut x = unsafe { stream.import::<f32>(tensor) }?;
//!     stream.fill(&mut x, 0.0)?;
//!     Ok(stream.export(x, &shape)?.into_raw())
//! }
//! ```

mod abi;
mod export;
mod import;
mod tensor;

pub use crate::backend::dlpack::{DeviceId, DeviceType};
pub use import::ReadOnly;
pub use tensor::Tensor;
