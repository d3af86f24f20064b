//! The C structures of `dlpack.h`.

use std::ffi::c_void;

use super::DeviceId;
use crate::NumberType;

/// The 8-bit floats date from 1.1, and all else from 1.0. Minor versions only add to the enumerations.
pub const VERSION: [u32; 2] = [1, 1];

pub const READ_ONLY: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

impl DataType {
    pub fn of(number: NumberType) -> Self {
        use NumberType::*;
        let code = match number {
            I8 | I16 | I32 | I64 => 0,
            U8 | U16 | U32 | U64 => 1,
            F16 | F32 | F64 => 2,
            Bf16 => 4,
            F8E4M3 => 10,
            F8E5M2 => 12,
        };
        Self {
            code,
            bits: 8 * number.size() as u8,
            lanes: 1,
        }
    }
}

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Description {
    pub data: *mut c_void,
    pub device: DeviceId,
    pub axes: i32,
    pub data_type: DataType,
    pub shape: *mut i64,
    /// In elements. Null means row-major with no gaps.
    pub strides: *mut i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
pub struct Legacy {
    pub description: Description,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`. In another major version, all after `deleter` may differ.
#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub description: Description,
}
