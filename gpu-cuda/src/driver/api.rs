//! Every function of the [driver API](https://docs.nvidia.com/cuda/cuda-driver-api/) that is used.
//!
//! The types are cudarc's. The functions are looked up here, because cudarc's own lookup panics on a
//! missing one, cannot be given a path, and reads a newer driver's unknown status into an enum.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUfunction_attribute, CUjit_option, CUmodule, CUpointer_attribute, CUstream, CUuuid,
};

use super::Status;
use crate::libraries::functions;

/// Declares the table, and has the compiler compare each signature with cudarc's binding.
macro_rules! checked_functions {
    ($(fn $name:ident($($arg:ty),* $(,)?);)*) => {
        functions!(Api -> Status { $(fn $name($($arg),*);)* });
        $(const _: unsafe fn($($arg),*) -> sys::CUresult = sys::$name;)*
    };
}

// All of these are in every driver since CUDA 11.
checked_functions! {
    fn cuInit(c_uint);
    fn cuDriverGetVersion(*mut c_int);
    fn cuGetErrorName(sys::CUresult, *mut *const c_char);
    fn cuGetErrorString(sys::CUresult, *mut *const c_char);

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

    fn cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    fn cuStreamDestroy_v2(CUstream);
    fn cuStreamGetCtx(CUstream, *mut CUcontext);
    fn cuStreamWaitEvent(CUstream, CUevent, c_uint);

    fn cuEventCreate(*mut CUevent, c_uint);
    fn cuEventDestroy_v2(CUevent);
    fn cuEventRecord(CUevent, CUstream);
    fn cuEventQuery(CUevent);
    fn cuEventSynchronize(CUevent);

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
    fn cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, usize, CUstream);
    fn cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    fn cuMemsetD16Async(CUdeviceptr, u16, usize, CUstream);
    fn cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);

    fn cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void);
    fn cuModuleUnload(CUmodule);
    fn cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    fn cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    fn cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    fn cuLaunchKernel(CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void);
}

/// `CUlaunchConfig`, which the bindings have only for some versions.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *mut c_void,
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
    /// Since CUDA 12.4.
    pub cuFuncGetParamInfo:
        Option<unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> Status>,
}

pub(super) fn load(library: &crate::libraries::Library) -> gpu_core::Result<(Api, Optional)> {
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
            cuFuncGetParamInfo: library.optional("cuFuncGetParamInfo"),
        }
    };
    Ok((Api::load(library)?, optional))
}
