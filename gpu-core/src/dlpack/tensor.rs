//! The ownership of one tensor, and the checks on its description.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use super::DeviceId;
use super::abi::{self, DataType, Description, Legacy, Versioned};
use crate::error::error;
use crate::{NumberType, Refused, Result};

/// As many as NumPy and PyTorch take.
pub(super) const MOST_AXES: usize = 64;

/// One DLPack tensor. Dropping it calls its deleter.
pub struct Tensor {
    pub(super) data: *mut c_void,
    pub(super) byte_offset: u64,
    pub(super) device: DeviceId,
    pub(super) data_type: DataType,
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<i64>,
    pub(super) read_only: bool,
    /// Keeps the memory.
    pub(super) _owner: Box<dyn Any + Send>,
}

// SAFETY: `data` is only an address, and the owner is `Send`.
unsafe impl Send for Tensor {}
// SAFETY: a shared reference does not reach the owner.
unsafe impl Sync for Tensor {}

/// A producer's structure, and the function that ends it.
struct Managed<M>(NonNull<M>, Option<unsafe extern "C" fn(*mut M)>);

// SAFETY: whoever made the `Tensor` vouched that any thread may call the deleter.
unsafe impl<M> Send for Managed<M> {}

impl<M> Drop for Managed<M> {
    fn drop(&mut self) {
        if let Some(deleter) = self.1 {
            // SAFETY: this owns the structure, and is dropped once.
            unsafe { deleter(self.0.as_ptr()) };
        }
    }
}

impl Tensor {
    /// Takes over a `DLManagedTensorVersioned`, as found in a capsule named `dltensor_versioned`.
    ///
    /// # Errors
    ///
    /// `Unsupported` for another major version or more than 64 axes, and `InvalidArgument` for a shape
    /// that makes no sense. The deleter has then been called.
    ///
    /// # Safety
    ///
    /// - `managed` points to such a structure, and its shape and strides can be read.
    /// - Nothing else calls its deleter, which any thread may call.
    pub unsafe fn from_raw(managed: NonNull<c_void>) -> Result<Self> {
        let managed = managed.cast::<Versioned>();
        let raw = managed.as_ptr();
        // SAFETY: these two fields are in the same place in every version.
        let ([major, minor], owner) = unsafe { ((*raw).version, Managed(managed, (*raw).deleter)) };
        if major != abi::VERSION[0] {
            return Err(error!(
                Unsupported,
                "the tensor is of DLPack {major}.{minor}; ask its producer for version 1, with `max_version=(1, 0)`"
            ));
        }
        // SAFETY: it has this version's layout, and the caller vouches for the rest.
        unsafe {
            let read_only = (*raw).flags & abi::READ_ONLY != 0;
            Self::described((*raw).description, read_only, Box::new(owner))
        }
    }

    /// Like [`from_raw`](Self::from_raw), for the `DLManagedTensor` in a capsule named `dltensor`.
    ///
    /// # Safety
    ///
    /// As for `from_raw`.
    pub unsafe fn from_raw_legacy(managed: NonNull<c_void>) -> Result<Self> {
        let managed = managed.cast::<Legacy>();
        // SAFETY: this is what the caller promises.
        unsafe {
            let Legacy {
                description,
                deleter,
                ..
            } = managed.read();
            Self::described(description, false, Box::new(Managed(managed, deleter)))
        }
    }

    /// # Safety
    ///
    /// The shape and the strides are null, or have an entry for each axis.
    unsafe fn described(
        description: Description,
        read_only: bool,
        owner: Box<dyn Any + Send>,
    ) -> Result<Self> {
        let axes = usize::try_from(description.axes).map_err(|_| {
            error!(
                InvalidArgument,
                "a tensor cannot have {} axes", description.axes
            )
        })?;
        check_axes(axes)?;
        if axes > 0 && description.shape.is_null() {
            return Err(error!(
                InvalidArgument,
                "the tensor has {axes} axes, but no shape"
            ));
        }
        let list = |start: *mut i64| -> Vec<i64> {
            // SAFETY: this is what the caller promises.
            (0..axes)
                .map(|at| unsafe { start.add(at).read_unaligned() })
                .collect()
        };
        let lengths = list(description.shape);
        let shape: Vec<_> = lengths
            .iter()
            .map_while(|&len| len.try_into().ok())
            .collect();
        if shape.len() < axes {
            return Err(error!(
                InvalidArgument,
                "a tensor cannot have the shape {lengths:?}"
            ));
        }
        let mut strides = row_major(&shape)?;
        if !description.strides.is_null() {
            strides = list(description.strides);
        }
        Ok(Self {
            data: description.data,
            byte_offset: description.byte_offset,
            device: description.device,
            data_type: description.data_type,
            shape,
            strides,
            read_only,
            _owner: owner,
        })
    }

    /// Hands the tensor on as a `DLManagedTensorVersioned`. Its receiver calls the deleter, once.
    #[must_use = "the tensor is leaked unless its deleter is called"]
    pub fn into_raw(self) -> NonNull<c_void> {
        let flags = if self.read_only { abi::READ_ONLY } else { 0 };
        self.hand_on(|description| Versioned {
            version: abi::VERSION,
            context: std::ptr::null_mut(),
            deleter: Some(delete),
            flags,
            description,
        })
    }

    /// Like [`into_raw`](Self::into_raw), as a `DLManagedTensor` for a consumer older than DLPack 1.0.
    ///
    /// # Errors
    ///
    /// `Unsupported` if the tensor is read-only, which that form cannot say.
    pub fn into_raw_legacy(self) -> Result<NonNull<c_void>, Refused<Self>> {
        if self.read_only {
            let error = error!(
                Unsupported,
                "DLPack's legacy form cannot mark a tensor as read-only; use the versioned form, or export a copy"
            );
            return Err(Refused::new(error, self));
        }
        Ok(self.hand_on(|description| Legacy {
            description,
            context: std::ptr::null_mut(),
            deleter: Some(delete),
        }))
    }

    fn hand_on<M>(mut self, manage: impl FnOnce(Description) -> M) -> NonNull<c_void> {
        // `row_major` has seen that each length fits.
        let mut shape: Vec<_> = self.shape.iter().map(|&len| len as i64).collect();
        let managed = manage(Description {
            data: self.data,
            device: self.device,
            axes: shape.len() as i32,
            data_type: self.data_type,
            shape: shape.as_mut_ptr(),
            strides: self.strides.as_mut_ptr(),
            byte_offset: self.byte_offset,
        });
        NonNull::from(Box::leak(Box::new(HandedOn {
            managed,
            shape,
            tensor: self,
        })))
        .cast()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements, if it is one of gpulane's numbers.
    pub fn number_type(&self) -> Option<NumberType> {
        let mut all = NumberType::ALL.iter().copied();
        all.find(|&number| DataType::of(number) == self.data_type)
    }

    /// Where its elements are, to compare with
    /// [`DeviceInfo::dlpack_device`](crate::DeviceInfo::dlpack_device).
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// Whether its consumer may only read it.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }
}

/// What a consumer's pointer leads to.
#[repr(C)]
struct HandedOn<M> {
    managed: M,
    shape: Vec<i64>,
    tensor: Tensor,
}

/// # Safety
///
/// `managed` is null, or came from `hand_on` and has not been deleted.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    if !managed.is_null() {
        // SAFETY: the structure is the first field of a leaked box.
        let handed_on = unsafe { Box::from_raw(managed.cast::<HandedOn<M>>()) };
        // A panic must not reach C.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(handed_on)));
    }
}

pub(super) fn check_axes(axes: usize) -> Result<()> {
    if axes <= MOST_AXES {
        return Ok(());
    }
    Err(error!(
        Unsupported,
        "a tensor of {axes} axes is past the limit of {MOST_AXES}"
    ))
}

/// The strides of `shape` with no gaps. If it has them, the product of its lengths does not overflow.
pub(super) fn row_major(shape: &[usize]) -> Result<Vec<i64>> {
    let (mut strides, mut step) = (vec![0; shape.len()], 1isize);
    for (stride, &len) in strides.iter_mut().zip(shape).rev() {
        *stride = step as i64;
        step = isize::try_from(len.max(1))
            .ok()
            .and_then(|len| step.checked_mul(len))
            .ok_or_else(|| error!(InvalidArgument, "the size of the shape {shape:?} overflows"))?;
    }
    Ok(strides)
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("shape", &self.shape)
            .field("number_type", &self.number_type())
            .field("device", &self.device())
            .field("read_only", &self.read_only)
            .finish_non_exhaustive()
    }
}
