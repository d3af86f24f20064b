//! From a buffer to a tensor.

use std::ffi::c_void;
use std::sync::Arc;

use super::abi::DataType;
use super::tensor::{check_axes, row_major};
use super::{DeviceId, Tensor};
use crate::backend::{Access, Origin};
use crate::error::error;
use crate::sched::quietly;
use crate::stream::adopt::note_foreign_work;
use crate::{Buffer, Device, Number, Refused, Result, SliceMut, Stream, submit};

impl Stream {
    /// Gives `buffer` to another library, as a row-major tensor of `shape` and with no copy.
    ///
    /// This stream is the consumer's, usually [adopted](Device::adopt_stream) from the handle that
    /// `__dlpack__` was given. It is ordered after the buffer's earlier work like any other use, and
    /// if it is held the call waits until it is not. The memory is reused only after the consumer has
    /// called the deleter, and what it had queued on this stream by then is complete.
    ///
    /// A graph that has captured the buffer still uses it. Nothing orders its replays with the
    /// consumer's work, unless they go on this stream.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if `shape` does not have the buffer's length. `Unsupported` without
    /// [`Capability::Adoption`](crate::Capability::Adoption).
    #[track_caller]
    pub fn export<T: Number>(
        &self,
        buffer: Buffer<T>,
        shape: &[usize],
    ) -> Result<Tensor, Refused<Buffer<T>>> {
        // The tensor gets a handle of its own, and this one goes if that works.
        let handle = Arc::new(Buffer::<T>::owning(buffer.view().allocation.clone()));
        (self.lend(handle, shape, Access::Write)).map_err(|error| Refused::new(error, buffer))
    }

    /// Like [`export`](Self::export), for a tensor that is marked read-only. gpulane's work can go on
    /// reading the buffer.
    #[track_caller]
    pub fn export_read_only<T: Number>(
        &self,
        buffer: Arc<Buffer<T>>,
        shape: &[usize],
    ) -> Result<Tensor> {
        self.lend(buffer, shape, Access::Read)
    }

    #[track_caller]
    fn lend<T: Number>(
        &self,
        buffer: Arc<Buffer<T>>,
        shape: &[usize],
        access: Access,
    ) -> Result<Tensor> {
        let device = self.device().dlpack_device()?;
        check_axes(shape.len())?;
        let strides = row_major(shape)?;
        if shape.iter().product::<usize>() != buffer.len() {
            return Err(error!(
                InvalidArgument,
                "the shape {shape:?} does not fit a buffer of {} elements",
                buffer.len()
            ));
        }
        // SAFETY: the closures queue nothing. A buffer that is lent for writing has no other handle in use.
        let data: *mut c_void = unsafe {
            match access {
                Access::Read => self.external((&*buffer,), |raw| raw.pointer(0)),
                Access::Write => {
                    self.external((SliceMut::<T>::new(buffer.view()),), |raw| raw.pointer(0))
                }
            }
        }?;
        Ok(Tensor {
            data: if buffer.is_empty() {
                std::ptr::null_mut()
            } else {
                data
            },
            // Some consumers take no other offset.
            byte_offset: 0,
            device,
            data_type: DataType::of(T::TYPE),
            shape: shape.to_vec(),
            strides,
            read_only: access == Access::Read,
            _owner: Box::new(Exported {
                stream: self.clone(),
                buffer,
                access,
                origin: Origin::caller(),
            }),
        })
    }
}

/// A buffer while a consumer has it.
struct Exported<T: Number> {
    stream: Stream,
    buffer: Arc<Buffer<T>>,
    access: Access,
    origin: Origin,
}

impl<T: Number> Drop for Exported<T> {
    fn drop(&mut self) {
        // Consumers call the deleter when their last handle goes, with their work still queued.
        let accesses = [self.buffer.view().access(self.access)];
        let submission = self
            .stream
            .submission("a DLPack consumer", &self.origin, &accesses);
        // A call would wait for the thread that is submitting to the stream, which may be this one.
        let is_busy = self.stream.queue().queue.lock().is_busy();
        if is_busy || quietly(|| note_foreign_work(submission)).is_err() {
            submit::note_unordered(&submission);
        }
    }
}

impl Device {
    pub(super) fn dlpack_device(&self) -> Result<DeviceId> {
        self.check_adoption("tensors")?;
        let device = self.info().dlpack_device;
        device.ok_or_else(|| error!(Unsupported, "DLPack has no name for {self}"))
    }
}
