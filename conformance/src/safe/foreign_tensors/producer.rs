//! Another library's tensors, with a statement of DLPack's C structures that is not the core's.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use gpu_core::dlpack::Tensor;
use gpu_core::{Capability, Result};

use crate::check::Check;
use crate::host::Signal;
use crate::lab::Lab;
use crate::safe::foreign::{Theirs, Watched};

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct DlTensor {
    pub data: *mut c_void,
    pub device: [i32; 2],
    pub ndim: i32,
    pub code_and_bits: [u8; 2],
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub(super) struct Legacy {
    pub tensor: DlTensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
pub(super) struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: DlTensor,
}

type Context = Watched<Option<Theirs>>;

unsafe extern "C" fn delete(managed: *mut Versioned) {
    // SAFETY: `Producer::versioned` boxed both, and this is called once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
}

unsafe extern "C" fn delete_legacy(managed: *mut Legacy) {
    // SAFETY: `Producer::legacy` boxed both, and this is called once.
    drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
}

/// Offers the `u32`s 0 to 7, as a 2 × 3 tensor from element 1 on.
pub(super) struct Producer {
    pub tensor: DlTensor,
    memory: Option<Theirs>,
    pub deleted: Signal,
}

impl Producer {
    pub fn new(lab: &Lab) -> Check<Self> {
        let adopts = lab.device().supports(Capability::Adoption);
        let memory = adopts.then(|| Theirs::holding(lab.device(), &[0u32, 1, 2, 3, 4, 5, 6, 7]));
        let memory = memory.transpose()?;
        let tensor = DlTensor {
            data: memory
                .as_ref()
                .map_or(Ok(null_mut()), |memory| memory.at(0))?,
            device: device_of(lab),
            ndim: 2,
            code_and_bits: [1, 32],
            lanes: 1,
            shape: const { &[2, 3] }.as_ptr(),
            strides: std::ptr::null(),
            byte_offset: 4,
        };
        let deleted = Signal::default();
        Ok(Self {
            tensor,
            memory,
            deleted,
        })
    }

    fn context(&self) -> *mut c_void {
        let context: Context = Watched(self.memory.clone(), self.deleted.clone());
        Box::into_raw(Box::new(context)).cast()
    }

    pub fn versioned(&self, edit: impl FnOnce(&mut Versioned)) -> Result<Tensor> {
        let managed = Box::leak(Box::new(Versioned {
            version: [1, 99],
            context: self.context(),
            deleter: Some(delete),
            flags: 0,
            tensor: self.tensor,
        }));
        edit(managed);
        // SAFETY: this is such a structure, whose lists are static.
        unsafe { Tensor::from_raw(NonNull::from(managed).cast()) }
    }

    pub fn legacy(&self) -> Result<Tensor> {
        let managed = Box::leak(Box::new(Legacy {
            tensor: self.tensor,
            context: self.context(),
            deleter: Some(delete_legacy),
        }));
        // SAFETY: as in `versioned`.
        unsafe { Tensor::from_raw_legacy(NonNull::from(managed).cast()) }
    }
}

impl DlTensor {
    pub fn reshape(&mut self, shape: &'static [i64], strides: &'static [i64]) {
        (self.ndim, self.shape, self.strides) =
            (shape.len() as i32, shape.as_ptr(), strides.as_ptr());
    }
}

pub(super) fn device_of(lab: &Lab) -> [i32; 2] {
    let device = lab.device().info().dlpack_device;
    device.map_or((0, 0), Into::into).into()
}
