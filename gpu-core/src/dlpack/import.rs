//! From a tensor to a buffer.

use std::ops::Deref;

use bytemuck::Pod;

use super::Tensor;
use super::abi::DataType;
use super::tensor::row_major;
use crate::error::error;
use crate::{AsSlice, Buffer, DeviceMemory, Number, Refused, Result, Slice, Stream};

impl Stream {
    /// The elements of `tensor` as a buffer, in row-major order and with no copy.
    ///
    /// They count as written at this point of the stream. The tensor's deleter is called when the
    /// buffer and the work that uses it are gone, possibly on a thread of the library.
    ///
    /// # Errors
    ///
    /// `WrongDevice` if the tensor is not on this stream's device. `InvalidArgument` if its elements
    /// are not `T`, if they are not contiguous, or if it is read-only. `Unsupported` without
    /// [`Capability::Adoption`](crate::Capability::Adoption).
    ///
    /// # Safety
    ///
    /// - The tensor describes memory that stays allocated until its deleter is called.
    /// - The producer's work on it is complete, or is ordered before this point of the stream, as it
    ///   is after `__dlpack__` was given this stream's handle.
    /// - Whatever else touches it is ordered with the buffer's conflicting work, as by
    ///   [`external`](Self::external).
    #[track_caller]
    pub unsafe fn import<T: Number>(&self, tensor: Tensor) -> Result<Buffer<T>, Refused<Tensor>> {
        if tensor.read_only {
            let error = error!(
                InvalidArgument,
                "the tensor is read-only; take it with `import_read_only`"
            );
            return Err(Refused::new(error, tensor));
        }
        // SAFETY: this is what the caller promises.
        unsafe { self.adopt_tensor(tensor) }
    }

    /// Like [`import`](Self::import), for any tensor that work will only read.
    ///
    /// # Safety
    ///
    /// As for `import`. Reads by others do not conflict.
    #[track_caller]
    pub unsafe fn import_read_only<T: Number>(
        &self,
        tensor: Tensor,
    ) -> Result<ReadOnly<T>, Refused<Tensor>> {
        // SAFETY: this is what the caller promises, and reads do not conflict.
        unsafe { self.adopt_tensor(tensor) }.map(ReadOnly)
    }

    /// # Safety
    ///
    /// As for `import`.
    #[track_caller]
    unsafe fn adopt_tensor<T: Number>(&self, tensor: Tensor) -> Result<Buffer<T>, Refused<Tensor>> {
        let (tensor, (start, len)) = Refused::unless(tensor, |tensor| self.locate::<T>(tensor))?;
        // SAFETY: the tensor is the memory's owner, and the caller promises the rest.
        unsafe { self.adopt(std::ptr::without_provenance_mut(start), len, tensor) }
    }

    /// The address and the length of the tensor's elements, if they can be a buffer of this stream.
    fn locate<T: Number>(&self, tensor: &Tensor) -> Result<(usize, usize)> {
        let (device, ours) = (self.device(), self.device().dlpack_device()?);
        if tensor.device() != ours {
            return Err(error!(
                WrongDevice,
                "the tensor is on {}, but {device} is {ours}\n\
                 help: move it there first, or use a stream of its own device",
                tensor.device()
            ));
        }
        if tensor.number_type() != Some(T::TYPE) {
            let DataType { code, bits, lanes } = tensor.data_type;
            let found = tensor.number_type().map_or_else(
                || format!("DLPack's type {code} with {bits} bits and {lanes} lanes"),
                |number| format!("`{number}`"),
            );
            return Err(error!(
                InvalidArgument,
                "the tensor holds {found}, not `{}`",
                T::TYPE
            ));
        }
        let (shape, strides) = (&tensor.shape, &tensor.strides);
        let len: usize = shape.iter().product();
        // No step is ever taken along an axis of one element, so producers give it any stride.
        let dense = row_major(shape)?;
        if len > 0 && (0..shape.len()).any(|at| shape[at] > 1 && strides[at] != dense[at]) {
            return Err(error!(
                InvalidArgument,
                "a tensor of shape {shape:?} with strides {strides:?} is not contiguous\n\
                 help: make it so first, as with PyTorch's `contiguous()`"
            ));
        }
        let start = usize::try_from(tensor.byte_offset).ok();
        let start = start.and_then(|offset| tensor.data.addr().checked_add(offset));
        let Some(start) = start else {
            return Err(error!(
                InvalidArgument,
                "the tensor's offset of {} bytes overflows", tensor.byte_offset
            ));
        };
        Ok((start, len))
    }
}

/// A [`Buffer`] that can only be read. `&*buffer` is an argument for a launch.
pub struct ReadOnly<T>(Buffer<T>);

impl<T> Deref for ReadOnly<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.0
    }
}

impl<T: Pod> AsSlice for ReadOnly<T> {
    type Element = T;
    type Memory = DeviceMemory;

    fn as_slice(&self) -> Slice<'_, T> {
        self.0.as_slice()
    }
}

impl<T: Pod> std::fmt::Debug for ReadOnly<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ReadOnly").field(&self.0).finish()
    }
}
