//! The devices of a profile.

use serde::{Deserialize, Serialize};

/// A device that a profile saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// How `GPULANE_DEVICE` names it, such as `cuda:0`.
    pub id: String,
    /// The product's name.
    pub name: String,
    /// The best that it can do.
    pub peaks: Peaks,
    pub(crate) timing: Timing,
}

/// A device's theoretical peak rates, where they are known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Peaks {
    /// Of 16-bit arithmetic outside tensor cores.
    pub f16_flops_per_second: Option<f64>,
    /// Of 32-bit arithmetic outside tensor cores.
    pub f32_flops_per_second: Option<f64>,
    /// Of 64-bit arithmetic outside tensor cores.
    pub f64_flops_per_second: Option<f64>,
    /// Of tensor cores, on dense 16-bit matrices.
    pub tensor_flops_per_second: Option<f64>,
    /// Of its memory.
    pub bytes_per_second: Option<f64>,
}

/// Where a device's times come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
    #[serde(other)]
    Unknown,
}
