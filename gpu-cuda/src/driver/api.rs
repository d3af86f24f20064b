//! Every function of the [driver API](https://docs.nvidia.com/cuda/cuda-driver-api/) that is used.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::Status;
use crate::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUjit_option,
    CUmodule, CUpointer_attribute, CUstream, CUuuid,
};
use crate::loader::functions;

/// Declares the table, and in tests has the compiler compare the number and the sizes of each function's
/// arguments with cudarc's binding.
macro_rules! checked_functions {
    ($(fn $name:ident($($arg:ty),* $(,)?);)*) => {
        functions!(Api -> Status { $(fn $name($($arg),*);)* });
        #[cfg(test)]
        #[allow(clippy::all, clippy::undocumented_unsafe_blocks, reason = "nothing calls it")]
        const _: fn() = || unsafe {
            $(let _ = cudarc::driver::sys::$name($(std::mem::transmute::<$arg, _>(None.unwrap())),*);)*
        };
    };
}

// All of these are in every driver since CUDA 11.
checked_functions! {
    fn cuInit(c_uint);
    fn cuDriverGetVersion(*mut c_int);
    fn cuGetErrorName(Status, *mut *const c_char);
    fn cuGetErrorString(Status, *mut *const c_char);

    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGet(*mut CUdevice, c_int);
    fn cuDeviceGetName(*mut c_char, c_int, CUdevice);
    fn cuDeviceTotalMem_v2(*mut usize, CUdevice);
    fn cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    fn cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    fn cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);

    fn cuCtxGetCurrent(*mut CUcontext);
    fn cuCtxPushCurrent_v2(CUcontext);
    fn cuCtxPopCurrent_v2(*mut CUcontext);
    fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    fn cuCtxEnablePeerAccess(CUcontext, c_uint);
    fn cuCtxGetLimit(*mut usize, sys::CUlimit);
    fn cuCtxSetLimit(sys::CUlimit, usize);

    fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    fn cuStreamDestroy_v2(CUstream);
    fn cuStreamGetCtx(CUstream, *mut CUcontext);
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint);
    fn cuLaunchHostFunc(CUstream, sys::CUhostFn, *mut c_void);

    fn cuEventCreate(*mut CUevent, c_uint);
    fn cuEventDestroy_v2(CUevent);
    fn cuEventRecord(CUevent, CUstream);
    fn cuEventQuery(CUevent);
    fn cuEventSynchronize(CUevent);

    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemAlloc_v2(*mut CUdeviceptr, usize);
    fn cuMemFree_v2(CUdeviceptr);
    fn cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    fn cuMemFreeHost(*mut c_void);
    fn cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    fn cuMemHostUnregister(*mut c_void);
    fn cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    fn cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    fn cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    fn cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    fn cuMemcpy2DAsync_v2(*const sys::CUDA_MEMCPY2D, CUstream);
    fn cuMemcpy3DPeerAsync(*const sys::CUDA_MEMCPY3D_PEER, CUstream);
    fn cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    fn cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    fn cuMemsetD16Async(CUdeviceptr, u16, usize, CUstream);
    fn cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);

    fn cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void);
    fn cuModuleUnload(CUmodule);
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, CUfunction, c_int, usize);
    fn cuLaunchKernel(CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void);
    fn cuFuncGetAttribute(*mut c_int, FunctionAttribute, CUfunction);
    fn cuFuncSetAttribute(CUfunction, FunctionAttribute, c_int);
}

/// `CUfunction_attribute`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum FunctionAttribute {
    MaxThreads = 0,
    LocalBytes = 3,
    MaxDynamicSharedBytes = 8,
    NeedsClusterSize = 10,
    ClusterWidth = 11,
    ClusterHeight = 12,
    ClusterDepth = 13,
    AllowsLargeClusters = 14,
}

/// `CUlaunchAttribute`: an id, and a union of 64 bytes at byte 8.
#[derive(Debug)]
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute([c_uint; 18]);

impl LaunchAttribute {
    pub const COOPERATIVE: Self = Self::new(2, [1, 0, 0]);
    /// `CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION`.
    pub const DEPENDENT: Self = Self::new(6, [1, 0, 0]);

    pub const fn cluster(size: [u32; 3]) -> Self {
        Self::new(4, size)
    }

    const fn new(id: c_uint, [x, y, z]: [c_uint; 3]) -> Self {
        let mut words = [0; 18];
        (words[0], words[2], words[3], words[4]) = (id, x, y, z);
        Self(words)
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

type Parameters = *mut *mut c_void;

/// Functions that a driver may lack, or that have several names.
#[allow(non_snake_case)]
pub(crate) struct Optional {
    pub cuDeviceGetUuid: Option<unsafe extern "C" fn(*mut CUuuid, CUdevice) -> Status>,
    pub cuEventElapsedTime: Option<unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> Status>,
    /// Since CUDA 11.8. It is a little quicker than `cuLaunchKernel`.
    pub cuLaunchKernelEx: Option<
        unsafe extern "C" fn(*const LaunchConfig, CUfunction, Parameters, Parameters) -> Status,
    >,
    /// Since CUDA 11.8.
    pub cuOccupancyMaxActiveClusters:
        Option<unsafe extern "C" fn(*mut c_int, CUfunction, *const LaunchConfig) -> Status>,
    /// Since CUDA 12.4.
    pub cuFuncGetParamInfo:
        Option<unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> Status>,
}

pub(super) fn load(library: &crate::loader::Library) -> gpu_core::Result<(Api, Optional)> {
    // SAFETY: each type is that of the function in `cuda.h`, under all the names tried for it.
    let optional = unsafe {
        Optional {
            cuDeviceGetUuid: library
                .optional("cuDeviceGetUuid_v2")
                .or_else(|| library.optional("cuDeviceGetUuid")),
            cuEventElapsedTime: library
                .optional("cuEventElapsedTime_v2")
                .or_else(|| library.optional("cuEventElapsedTime")),
            cuLaunchKernelEx: library.optional("cuLaunchKernelEx"),
            cuOccupancyMaxActiveClusters: library.optional("cuOccupancyMaxActiveClusters"),
            cuFuncGetParamInfo: library.optional("cuFuncGetParamInfo"),
        }
    };
    Ok((Api::load(library)?, optional))
}
