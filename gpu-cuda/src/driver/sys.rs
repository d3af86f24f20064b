//! The types and numbers of `cuda.h` that are used. Tests compare them with cudarc's bindings.
//!
//! cudarc is no dependency, since its build stops if the `nvcc` on the path is newer than it is.

#![allow(non_camel_case_types, non_snake_case, clippy::enum_variant_names)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUhostFn = Option<unsafe extern "C" fn(*mut c_void)>;

macro_rules! handles {
    ($($handle:ident: $target:ident),*) => {$(
        #[repr(C)]
        pub struct $target([u8; 0]);
        pub type $handle = *mut $target;
    )*};
}

handles! {
    CUcontext: CUctx_st, CUstream: CUstream_st, CUevent: CUevent_st, CUmodule: CUmod_st, CUfunction: CUfunc_st,
    CUgraph: CUgraph_st, CUgraphNode: CUgraphNode_st, CUgraphExec: CUgraphExec_st
}

macro_rules! flags {
    ($($flag:ident = $value:literal),*) => {$(
        pub const $flag: c_uint = $value;
        #[cfg(test)]
        const _: () = assert!($flag == cudarc::driver::sys::$flag);
    )*};
}

flags! {
    CU_MEMHOSTALLOC_PORTABLE = 1, CU_MEMHOSTALLOC_DEVICEMAP = 2,
    CU_MEMHOSTREGISTER_PORTABLE = 1, CU_MEMHOSTREGISTER_DEVICEMAP = 2, CU_MEMHOSTREGISTER_READ_ONLY = 8
}

/// The driver is only ever given these, so each may lack values.
macro_rules! enums {
    ($($name:ident { $($variant:ident = $value:literal),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u32)]
        pub enum $name { $($variant = $value),* }
        #[cfg(test)]
        const _: () = { $(assert!(cudarc::driver::sys::$name::$variant as u32 == $value);)* };
    )*};
}

enums! {
    CUdevice_P2PAttribute { CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3 }
    CUdevice_attribute {
        CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 1,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X = 2,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y = 3,
        CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z = 4,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X = 5,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y = 6,
        CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z = 7,
        CU_DEVICE_ATTRIBUTE_WARP_SIZE = 10,
        CU_DEVICE_ATTRIBUTE_CLOCK_RATE = 13,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
        CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY = 19,
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
        CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34,
        CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36,
        CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37,
        CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41,
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
        CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS = 88,
        CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91,
        CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH = 95,
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
        CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED = 99,
        CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED = 102,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
    }
    CUevent_flags { CU_EVENT_DEFAULT = 0, CU_EVENT_DISABLE_TIMING = 2 }
    CUjit_option { CU_JIT_ERROR_LOG_BUFFER = 5, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6 }
    CUlimit { CU_LIMIT_STACK_SIZE = 0 }
    CUmemorytype { CU_MEMORYTYPE_HOST = 1, CU_MEMORYTYPE_DEVICE = 2 }
    CUpointer_attribute { CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9 }
    CUstreamCaptureMode { CU_STREAM_CAPTURE_MODE_RELAXED = 2 }
    CUstream_flags { CU_STREAM_NON_BLOCKING = 1 }
}

macro_rules! structs {
    ($($name:ident { $($($field:ident),*: $ty:ty;)* })*) => {$(
        #[repr(C)]
        pub struct $name { $($(pub $field: $ty,)*)* }
        #[cfg(test)]
        const _: () = {
            use std::mem::offset_of;
            type Theirs = cudarc::driver::sys::$name;
            assert!(size_of::<$name>() == size_of::<Theirs>());
            $($(assert!(offset_of!($name, $field) == offset_of!(Theirs, $field));)*)*
        };
    )*};
}

structs! {
    CUuuid { bytes: [c_char; 16]; }
    CUDA_MEMCPY2D {
        srcXInBytes, srcY: usize; srcMemoryType: CUmemorytype; srcHost: *const c_void;
        srcDevice: CUdeviceptr; srcArray: *mut c_void; srcPitch: usize;
        dstXInBytes, dstY: usize; dstMemoryType: CUmemorytype; dstHost: *mut c_void;
        dstDevice: CUdeviceptr; dstArray: *mut c_void; dstPitch: usize;
        WidthInBytes, Height: usize;
    }
    CUDA_MEMCPY3D_PEER {
        srcXInBytes, srcY, srcZ, srcLOD: usize; srcMemoryType: CUmemorytype; srcHost: *const c_void;
        srcDevice: CUdeviceptr; srcArray: *mut c_void; srcContext: CUcontext; srcPitch, srcHeight: usize;
        dstXInBytes, dstY, dstZ, dstLOD: usize; dstMemoryType: CUmemorytype; dstHost: *mut c_void;
        dstDevice: CUdeviceptr; dstArray: *mut c_void; dstContext: CUcontext; dstPitch, dstHeight: usize;
        WidthInBytes, Height, Depth: usize;
    }
}
