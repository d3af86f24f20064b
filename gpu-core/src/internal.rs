//! What gpulane's own crates share. It is no part of the API: any release may change it, which is
//! why those crates depend on each other's exact versions.

pub use inventory;

use crate::Device;
pub use crate::backend::range_sinks::Starter;
pub use crate::collective::WeakCollective;
pub use crate::error::panic_text;
pub use crate::sched::UnreportedError;
pub use crate::sync::{Forks, at_exit, lock, run_exit_handlers};

/// The failures of host functions on the backend of `device` that no call has returned, for a
/// simulator to fail a test with.
pub fn unreported_errors(device: &Device) -> Vec<UnreportedError> {
    device.runtime().unreported_errors()
}

/// What `gpu-profile` needs.
pub mod profiler {
    use std::sync::Arc;

    use crate::backend::Scheduler;
    pub use crate::trace::Observation;
    pub use crate::trace::observer::*;
    use crate::{Device, Result};

    /// Gives `observer` the records of all devices, or of those that share a backend with `only`,
    /// until the result is dropped.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if a profile is running already.
    pub fn observe(observer: Arc<dyn Observer>, only: Option<&Device>) -> Result<Observation> {
        crate::trace::observe(observer, only.map(Device::platform))
    }

    /// The clock by which `device` tells time.
    pub fn clock_of(device: &Device) -> Arc<dyn Scheduler> {
        device.platform().scheduler.clone()
    }
}
