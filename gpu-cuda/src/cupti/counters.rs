//! Hardware counters for one kernel at a time, from CUPTI's range profiler.
//!
//! The chip cannot count everything at once, so CUPTI saves the kernel's memory and runs it several
//! times. The time comes from a run in which the code is not instrumented.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;
use std::time::Duration;

use gpu_core::Result;
use gpu_core::backend::{Counters, Scheduler, SystemScheduler, Witness};

use super::api::{Cupti, cupti_call, text};
use super::layout::*;
use super::metrics::{self, Figure};
use super::{Card, Tracing};
use crate::context::Handle;
use crate::driver::Status;
use crate::loader::functions;

// All of these are in CUPTI since CUDA 12.6.
functions!(Api -> c_int {
    fn cuptiProfilerInitialize(*mut Initialize);
    fn cuptiDeviceGetChipName(*mut ChipName);
    fn cuptiProfilerGetCounterAvailability(*mut Availability);
    fn cuptiProfilerHostInitialize(*mut HostInitialize);
    fn cuptiProfilerHostDeinitialize(*mut HostDeinitialize);
    fn cuptiProfilerHostGetBaseMetrics(*mut BaseMetrics);
    fn cuptiProfilerHostConfigAddMetrics(*mut AddMetrics);
    fn cuptiProfilerHostGetConfigImageSize(*mut ConfigSize);
    fn cuptiProfilerHostGetConfigImage(*mut Config);
    fn cuptiProfilerHostEvaluateToGpuValues(*mut Evaluate);
    fn cuptiRangeProfilerEnable(*mut Enable);
    fn cuptiRangeProfilerDisable(*mut Disable);
    fn cuptiRangeProfilerGetCounterDataSize(*mut DataSize);
    fn cuptiRangeProfilerCounterDataImageInitialize(*mut DataInitialize);
    fn cuptiRangeProfilerSetConfig(*mut SetConfig);
    fn cuptiRangeProfilerStart(*mut Start);
    fn cuptiRangeProfilerStop(*mut Stop);
    fn cuptiRangeProfilerDecodeData(*mut Decode);
    fn cuptiRangeProfilerGetCounterDataInfo(*mut DataInfo);
});

/// Calls a function with these of its parameters set, and gives them as the call left them.
macro_rules! ask {
    ($this:expr, $function:ident($type:ident { $($field:ident: $value:expr),* $(,)? })) => {{
        let mut parameters = $type { $($field: $value,)* ..$type::default() };
        cupti_call!($this.cupti, $this.api, $function(&mut parameters)).map(|()| parameters)
    }};
}

/// The counters of one device.
#[derive(Default)]
pub(super) enum State {
    #[default]
    Unused,
    Ready(Box<Profiler>),
    Failed,
}

impl State {
    /// Waits for the device, whose context is current, and starts to count its next kernel. Gives
    /// the time at which the device was idle, and whether it counts.
    pub fn start(
        &mut self,
        tracing: &Tracing,
        card: &Card,
        index: usize,
    ) -> Option<(Duration, bool)> {
        if matches!(self, Self::Failed) {
            return None;
        }
        // The time of earlier work is the program's, and its records must be whole before a flush.
        let library = &card.context.driver.library;
        // SAFETY: this is the function's type in `cuda.h`, and it takes no argument.
        let idle =
            unsafe { library.optional::<unsafe extern "C" fn() -> Status>("cuCtxSynchronize")?() };
        let began = (idle == Status::SUCCESS).then(|| SystemScheduler.now())?;
        let profiler = match std::mem::replace(self, Self::Failed) {
            Self::Ready(profiler) => Ok(profiler),
            _ => Profiler::new(tracing.cupti, card, index).map(Box::new),
        };
        match profiler.and_then(|mut profiler| profiler.start().map(|()| profiler)) {
            Ok(profiler) => *self = Self::Ready(profiler),
            Err(cause) => {
                (tracing.witness).note(&format!("cuda:{index} gives no counters: {cause}"))
            }
        }
        Some((began, matches!(self, Self::Ready(_))))
    }

    /// The counters of the kernel that was launched since `start`, if one was.
    pub fn stop(&mut self, witness: &Witness) -> Option<Counters> {
        let Self::Ready(profiler) = self else {
            return None;
        };
        profiler.stop().unwrap_or_else(|cause| {
            witness.note(&format!("the counters stopped early: {cause}"));
            *self = Self::Failed;
            None
        })
    }
}

pub(super) struct Profiler {
    cupti: &'static Cupti,
    api: Api,
    /// Knows the chip's metrics. Either is null until it has been made.
    host: Handle<Object>,
    /// Drives the chip.
    target: Handle<Object>,
    metrics: Vec<(CString, Figure)>,
    available: Vec<u8>,
    config: Vec<u8>,
    data: Vec<u8>,
}

impl Profiler {
    fn new(cupti: &'static Cupti, card: &Card, index: usize) -> Result<Self> {
        // CUPTI opens these by name, which fails if its folder is off the loader's path.
        for name in ["nvperf_host", "nvperf_target"].map(libloading::library_filename) {
            let _ = crate::loader::open(&cupti.found.path.with_file_name(name));
        }
        let mut this = Self {
            cupti,
            api: Api::load(&cupti.library)?,
            host: Handle(null_mut()),
            target: Handle(null_mut()),
            metrics: Vec::new(),
            available: Vec::new(),
            config: Vec::new(),
            data: Vec::new(),
        };
        let context = card.context.raw()?;
        // SAFETY: the context is retained for good, and the image has the size that CUPTI asked for.
        unsafe {
            ask!(this, cuptiProfilerInitialize(Initialize {}))?;
            let chip = ask!(
                this,
                cuptiDeviceGetChipName(ChipName { deviceIndex: index })
            )?;
            let sized = ask!(
                this,
                cuptiProfilerGetCounterAvailability(Availability { ctx: context })
            )?;
            this.available = vec![0; sized.counterAvailabilityImageSize];
            ask!(
                this,
                cuptiProfilerGetCounterAvailability(Availability {
                    ctx: context,
                    counterAvailabilityImageSize: this.available.len(),
                    pCounterAvailabilityImage: this.available.as_mut_ptr(),
                })
            )?;
            let host = ask!(
                this,
                cuptiProfilerHostInitialize(HostInitialize {
                    pChipName: chip.pChipName,
                    pCounterAvailabilityImage: this.available.as_ptr(),
                })
            )?;
            this.host = Handle(host.pHostObject);
        }
        this.choose_metrics()?;
        let names = this.names();
        // SAFETY: the context is retained, the object is the one just made, and the names outlive
        // the call.
        unsafe {
            let target = ask!(this, cuptiRangeProfilerEnable(Enable { ctx: context }))?;
            this.target = Handle(target.pRangeProfilerObject);
            let sized = ask!(
                this,
                cuptiRangeProfilerGetCounterDataSize(DataSize {
                    pRangeProfilerObject: this.target.0,
                    pMetricNames: names.as_ptr(),
                    numMetrics: names.len(),
                    maxNumOfRanges: 1,
                    maxNumRangeTreeNodes: 1,
                })
            )?;
            this.data = vec![0; sized.counterDataSize];
        }
        Ok(this)
    }

    fn choose_metrics(&mut self) -> Result<()> {
        let host = self.host.0;
        // SAFETY: the host object is alive, and owns the list of names that it gives. The chosen
        // names outlive their call, and the image has the size that CUPTI asked for.
        unsafe {
            let all = ask!(
                self,
                cuptiProfilerHostGetBaseMetrics(BaseMetrics { pHostObject: host })
            )?;
            for at in 0..all.numMetrics {
                let name = text(*all.ppMetricNames.add(at)).to_string_lossy();
                if let Some(figure) = metrics::figure(&name)
                    && let Ok(name) = CString::new(format!("{name}.sum"))
                {
                    self.metrics.push((name, figure));
                }
            }
            // In one call: instruction counts that are added one by one take a run each, and come
            // out as each other's values.
            let names = self.names();
            ask!(
                self,
                cuptiProfilerHostConfigAddMetrics(AddMetrics {
                    pHostObject: host,
                    ppMetricNames: names.as_ptr(),
                    numMetrics: names.len(),
                })
            )?;
            let sized = ask!(
                self,
                cuptiProfilerHostGetConfigImageSize(ConfigSize { pHostObject: host })
            )?;
            self.config = vec![0; sized.configImageSize];
            ask!(
                self,
                cuptiProfilerHostGetConfigImage(Config {
                    pHostObject: host,
                    configImageSize: self.config.len(),
                    pConfigImage: self.config.as_mut_ptr(),
                })
            )
            .map(drop)
        }
    }

    fn names(&self) -> Vec<*const c_char> {
        self.metrics.iter().map(|(name, _)| name.as_ptr()).collect()
    }

    fn start(&mut self) -> Result<()> {
        let (target, data) = (self.target.0, self.data.as_mut_ptr());
        // SAFETY: the object is alive, and both images outlive it with the sizes given.
        unsafe {
            ask!(
                self,
                cuptiRangeProfilerCounterDataImageInitialize(DataInitialize {
                    pRangeProfilerObject: target,
                    counterDataSize: self.data.len(),
                    pCounterData: data,
                })
            )?;
            ask!(
                self,
                cuptiRangeProfilerSetConfig(SetConfig {
                    pRangeProfilerObject: target,
                    configSize: self.config.len(),
                    pConfig: self.config.as_ptr(),
                    counterDataImageSize: self.data.len(),
                    pCounterDataImage: data,
                    range: AUTO_RANGE,
                    replayMode: KERNEL_REPLAY,
                    maxRangesPerPass: 1,
                    numNestingLevels: 1,
                    minNestingLevel: 1,
                    targetNestingLevel: 1,
                })
            )?;
            ask!(
                self,
                cuptiRangeProfilerStart(Start {
                    pRangeProfilerObject: target
                })
            )
            .map(drop)
        }
    }

    fn stop(&mut self) -> Result<Option<Counters>> {
        let (target, names) = (self.target.0, self.names());
        let mut values = vec![0.0; names.len()];
        // SAFETY: both objects are alive, the image has the size given, and there is a value for
        // each name.
        unsafe {
            ask!(
                self,
                cuptiRangeProfilerStop(Stop {
                    pRangeProfilerObject: target
                })
            )?;
            ask!(
                self,
                cuptiRangeProfilerDecodeData(Decode {
                    pRangeProfilerObject: target
                })
            )?;
            let found = ask!(
                self,
                cuptiRangeProfilerGetCounterDataInfo(DataInfo {
                    pCounterDataImage: self.data.as_ptr(),
                    counterDataImageSize: self.data.len(),
                })
            )?;
            if found.numTotalRanges == 0 {
                return Ok(None);
            }
            ask!(
                self,
                cuptiProfilerHostEvaluateToGpuValues(Evaluate {
                    pHostObject: self.host.0,
                    pCounterDataImage: self.data.as_ptr(),
                    counterDataImageSize: self.data.len(),
                    ppMetricNames: names.as_ptr(),
                    numMetrics: names.len(),
                    pMetricValues: values.as_mut_ptr(),
                })
            )?;
        }
        let figures = self.metrics.iter().map(|(_, figure)| *figure);
        Ok(Some(metrics::sum(figures.zip(values))))
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        let (target, host) = (self.target.0, self.host.0);
        // SAFETY: each object was made by CUPTI, and is given up once.
        unsafe {
            if !target.is_null() {
                let _ = ask!(
                    self,
                    cuptiRangeProfilerDisable(Disable {
                        pRangeProfilerObject: target
                    })
                );
            }
            if !host.is_null() {
                let _ = ask!(
                    self,
                    cuptiProfilerHostDeinitialize(HostDeinitialize { pHostObject: host })
                );
            }
        }
    }
}
