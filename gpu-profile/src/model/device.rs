//! The devices of a profile.

use gpu_core::backend::PeakRates;

/// A device that a profile saw.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// How `GPULANE_DEVICE` names it, such as `cuda:0`.
    pub id: String,
    /// The product's name.
    pub name: String,
    /// The best that it can do.
    pub peaks: PeakRates,
    pub(crate) timing: Timing,
}

/// Where a device's times come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Timing {
    /// The driver's own records of each operation, such as CUPTI's.
    Activity,
    /// Timed events around operations.
    Events,
    /// Timestamp queries.
    Timestamps,
    /// The simulator's virtual clock.
    Simulated,
    /// The device cannot tell time.
    None,
    /// A way that a later release added.
    #[default]
    Unknown,
}
