//! CUPTI's structs, with the header's names.
//!
//! Each release has new versions of its records, but adds fields only at their ends. So the start
//! of each, which is all that is declared here, is the same in CUDA 12 and 13.

#![allow(non_snake_case, dead_code)]

use std::ffi::{c_char, c_void};

use crate::driver::sys::CUcontext;

pub(super) type Object = *mut c_void;
pub(super) type Names = *const *const c_char;

/// Declares structs, and lists their fields for the test that compares them with the headers.
macro_rules! structs {
    ($list:ident: $($name:ident = $c:literal { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[repr(C)] #[derive(Clone, Copy)] pub(crate) struct $name { $(pub $field: $type,)* })*

        #[cfg(test)]
        const $list: &[(&str, &str, usize, usize)] = &[$($(
            ($c, stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
        )*)*];
    };
}

/// Declares the parameters of the profiling API, which start with their own size.
macro_rules! parameters {
    ($($name:ident = $c:literal { $($field:ident: $type:ty),* $(,)? })*) => {
        structs!(PARAMETERS: $($name = $c { structSize: usize, pPriv: Object, $($field: $type,)* })*);

        $(impl Default for $name {
            fn default() -> Self {
                // The size ends with the last field, before any padding.
                let ends = [
                    std::mem::offset_of!(Self, pPriv) + size_of::<Object>(),
                    $(std::mem::offset_of!(Self, $field) + size_of::<$type>(),)*
                ];
                // SAFETY: every field is an integer or a raw pointer.
                let mut zeroed: Self = unsafe { std::mem::zeroed() };
                zeroed.structSize = ends[ends.len() - 1];
                zeroed
            }
        })*

        #[cfg(test)]
        fn sizes() -> Vec<(&'static str, usize)> {
            vec![$(($c, $name::default().structSize)),*]
        }
    };
}

pub(super) const DRIVER_API: u32 = 1;
pub(super) const ENTER: u32 = 0;
pub(super) const FORCED: u32 = 1;

pub(super) const MEMCPY: u32 = 1;
pub(super) const MEMSET: u32 = 2;
pub(super) const CONCURRENT_KERNEL: u32 = 10;
pub(super) const PEER_MEMCPY: u32 = 22;

/// Kinds of copies from the host, and to it: to or from plain memory, and an array.
pub(super) const UPLOADS: [u8; 2] = [1, 3];
pub(super) const DOWNLOADS: [u8; 2] = [2, 4];

pub(super) const AUTO_RANGE: u32 = 1;
pub(super) const KERNEL_REPLAY: u32 = 2;

structs! {
    RECORDS:
    CallbackData = "CUpti_CallbackData" {
        callbackSite: u32, functionName: *const c_char, functionParams: *const c_void,
        functionReturnValue: *const u32, symbolName: *const c_char, context: CUcontext,
        contextUid: u32, correlationData: *mut u64, correlationId: u32,
    }
    Kernel = "KERNEL" {
        kind: u32, cacheConfig: u8, sharedMemoryConfig: u8, registersPerThread: u16,
        partitionedGlobalCacheRequested: u32, partitionedGlobalCacheExecuted: u32,
        start: u64, end: u64, completed: u64, deviceId: u32, contextId: u32, streamId: u32,
        gridX: i32, gridY: i32, gridZ: i32, blockX: i32, blockY: i32, blockZ: i32,
        staticSharedMemory: i32, dynamicSharedMemory: i32, localMemoryPerThread: u32,
        localMemoryTotal: u32, correlationId: u32, gridId: i64, name: *const c_char,
        reserved0: Object, queued: u64, submitted: u64, launchType: u8, sharedMemoryExecuted: u32,
        graphNodeId: u64,
    }
    Memcpy = "MEMCPY" {
        kind: u32, copyKind: u8, srcKind: u8, dstKind: u8, flags: u8, bytes: u64, start: u64,
        end: u64, deviceId: u32, contextId: u32, streamId: u32, correlationId: u32,
        runtimeCorrelationId: u32, reserved0: Object, graphNodeId: u64,
    }
    PeerMemcpy = "CUpti_ActivityMemcpyPtoP4" {
        kind: u32, copyKind: u8, srcKind: u8, dstKind: u8, flags: u8, bytes: u64, start: u64,
        end: u64, deviceId: u32, contextId: u32, streamId: u32, srcDeviceId: u32,
        srcContextId: u32, dstDeviceId: u32, dstContextId: u32, correlationId: u32,
        reserved0: Object, graphNodeId: u64,
    }
    Memset = "CUpti_ActivityMemset4" {
        kind: u32, value: u32, bytes: u64, start: u64, end: u64, deviceId: u32, contextId: u32,
        streamId: u32, correlationId: u32, flags: u16, reserved0: Object, graphNodeId: u64,
    }
}

parameters! {
    Initialize = "CUpti_Profiler_Initialize_Params" {}
    ChipName = "CUpti_Device_GetChipName_Params" { deviceIndex: usize, pChipName: *const c_char }
    Availability = "CUpti_Profiler_GetCounterAvailability_Params" {
        ctx: CUcontext, counterAvailabilityImageSize: usize, pCounterAvailabilityImage: *mut u8,
    }
    HostInitialize = "CUpti_Profiler_Host_Initialize_Params" {
        profilerType: u32, pChipName: *const c_char, pCounterAvailabilityImage: *const u8,
        pHostObject: Object,
    }
    HostDeinitialize = "CUpti_Profiler_Host_Deinitialize_Params" { pHostObject: Object }
    BaseMetrics = "CUpti_Profiler_Host_GetBaseMetrics_Params" {
        pHostObject: Object, metricType: u32, ppMetricNames: Names, numMetrics: usize,
    }
    AddMetrics = "CUpti_Profiler_Host_ConfigAddMetrics_Params" {
        pHostObject: Object, ppMetricNames: Names, numMetrics: usize,
    }
    ConfigSize = "CUpti_Profiler_Host_GetConfigImageSize_Params" {
        pHostObject: Object, configImageSize: usize,
    }
    Config = "CUpti_Profiler_Host_GetConfigImage_Params" {
        pHostObject: Object, configImageSize: usize, pConfigImage: *mut u8,
    }
    Evaluate = "CUpti_Profiler_Host_EvaluateToGpuValues_Params" {
        pHostObject: Object, pCounterDataImage: *const u8, counterDataImageSize: usize,
        rangeIndex: usize, ppMetricNames: Names, numMetrics: usize, pMetricValues: *mut f64,
    }
    Enable = "CUpti_RangeProfiler_Enable_Params" { ctx: CUcontext, pRangeProfilerObject: Object }
    Disable = "CUpti_RangeProfiler_Disable_Params" { pRangeProfilerObject: Object }
    DataSize = "CUpti_RangeProfiler_GetCounterDataSize_Params" {
        pRangeProfilerObject: Object, pMetricNames: Names, numMetrics: usize,
        maxNumOfRanges: usize, maxNumRangeTreeNodes: u32, counterDataSize: usize,
    }
    DataInitialize = "CUpti_RangeProfiler_CounterDataImage_Initialize_Params" {
        pRangeProfilerObject: Object, counterDataSize: usize, pCounterData: *mut u8,
    }
    SetConfig = "CUpti_RangeProfiler_SetConfig_Params" {
        pRangeProfilerObject: Object, configSize: usize, pConfig: *const u8,
        counterDataImageSize: usize, pCounterDataImage: *mut u8, range: u32, replayMode: u32,
        maxRangesPerPass: usize, numNestingLevels: u16, minNestingLevel: u16, passIndex: usize,
        targetNestingLevel: u16,
    }
    Start = "CUpti_RangeProfiler_Start_Params" { pRangeProfilerObject: Object }
    Stop = "CUpti_RangeProfiler_Stop_Params" {
        pRangeProfilerObject: Object, passIndex: usize, targetNestingLevel: usize,
        isAllPassSubmitted: u8,
    }
    Decode = "CUpti_RangeProfiler_DecodeData_Params" {
        pRangeProfilerObject: Object, numOfRangeDropped: usize,
    }
    DataInfo = "CUpti_RangeProfiler_GetCounterDataInfo_Params" {
        pCounterDataImage: *const u8, counterDataImageSize: usize, numTotalRanges: usize,
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::process::Command;

    use super::*;

    const PRELUDE: &str = "
        #include <cupti_activity.h>
        #include <cupti_callbacks.h>
        #include <cupti_profiler_host.h>
        #include <cupti_range_profiler.h>
        #include <cupti_target.h>
        #if CUPTI_API_VERSION >= 130000
        #define KERNEL CUpti_ActivityKernel10
        #else
        #define KERNEL CUpti_ActivityKernel9
        #endif
        #define MEMCPY CUpti_ActivityMemcpy6
    ";

    #[test]
    #[ignore = "needs `cc`, and the headers of CUDA and of CUPTI 12.8 or 13.0 in CPATH"]
    fn the_layouts_and_constants_are_those_of_the_headers() {
        let mut source = format!("#include <cupti_version.h>{PRELUDE}");
        let mut expect = |what: String, value: usize| {
            writeln!(source, "_Static_assert({what} == {value}, \"{what}\");").unwrap();
        };
        for &(name, field, offset, size) in RECORDS.iter().chain(PARAMETERS) {
            expect(format!("offsetof({name}, {field})"), offset);
            expect(format!("sizeof((({name} *)0)->{field})"), size);
        }
        for (name, size) in sizes() {
            expect(format!("{name}_STRUCT_SIZE"), size);
        }
        for (name, value) in [
            ("CB_DOMAIN_DRIVER_API", DRIVER_API),
            ("API_ENTER", ENTER),
            ("ACTIVITY_FLAG_FLUSH_FORCED", FORCED),
            ("ACTIVITY_KIND_MEMCPY", MEMCPY),
            ("ACTIVITY_KIND_MEMSET", MEMSET),
            ("ACTIVITY_KIND_CONCURRENT_KERNEL", CONCURRENT_KERNEL),
            ("ACTIVITY_KIND_MEMCPY2", PEER_MEMCPY),
            ("ACTIVITY_MEMCPY_KIND_HTOD", UPLOADS[0].into()),
            ("ACTIVITY_MEMCPY_KIND_HTOA", UPLOADS[1].into()),
            ("ACTIVITY_MEMCPY_KIND_DTOH", DOWNLOADS[0].into()),
            ("ACTIVITY_MEMCPY_KIND_ATOH", DOWNLOADS[1].into()),
            ("AutoRange", AUTO_RANGE),
            ("KernelReplay", KERNEL_REPLAY),
        ] {
            expect(format!("CUPTI_{name}"), value as usize);
        }
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("check.c"), source).unwrap();
        // One header includes this from C++, and uses nothing of it.
        std::fs::write(folder.path().join("string"), "").unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-I.", "check.c"]);
        let output = compiler.current_dir(&folder).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{errors}");
    }
}
