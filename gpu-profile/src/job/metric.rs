//! The figures that can be merged and compared.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use gpu_core::{Error, ErrorKind, Result};

use crate::report::figure::Unit;
use crate::{Costs, Source};

/// One figure of a range, with the ranges inside it. It parses from, and prints as, a name such as
/// `device-time` or `measured-flops`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Metric {
    /// [`Costs::device_time`].
    DeviceTime,
    /// [`RangeSummary::host_time`](crate::RangeSummary::host_time).
    HostTime,
    /// [`Costs::blocked_time`].
    BlockedTime,
    /// [`Costs::launches`].
    Launches,
    /// [`Costs::inferred_waits`].
    InferredWaits,
    /// [`Costs::uploaded_bytes`].
    UploadedBytes,
    /// [`Costs::downloaded_bytes`].
    DownloadedBytes,
    /// [`Costs::copied_bytes`].
    CopiedBytes,
    /// [`Costs::collective_bytes`].
    CollectiveBytes,
    /// [`Costs::peak_memory_bytes`].
    PeakMemory,
    /// [`Work::flops`](crate::Work::flops), from one source.
    Flops(Source),
    /// [`Work::bytes`](crate::Work::bytes), from one source.
    Bytes(Source),
}

impl Metric {
    pub(crate) const TIMES: &[Self] = Self::ALL.split_at(3).0;
    pub(crate) const ALL: &[Self] = &[
        Self::DeviceTime,
        Self::HostTime,
        Self::BlockedTime,
        Self::Launches,
        Self::InferredWaits,
        Self::UploadedBytes,
        Self::DownloadedBytes,
        Self::CopiedBytes,
        Self::CollectiveBytes,
        Self::PeakMemory,
        Self::Flops(Source::Measured),
        Self::Bytes(Source::Measured),
        Self::Flops(Source::Simulated),
        Self::Bytes(Source::Simulated),
        Self::Flops(Source::Declared),
        Self::Bytes(Source::Declared),
    ];

    pub(super) fn of(self, host_time: Duration, total: &Costs) -> f64 {
        match self {
            Self::DeviceTime => total.device_time.as_secs_f64(),
            Self::HostTime => host_time.as_secs_f64(),
            Self::BlockedTime => total.blocked_time.as_secs_f64(),
            Self::Launches => total.launches as f64,
            Self::InferredWaits => total.inferred_waits as f64,
            Self::UploadedBytes => total.uploaded_bytes as f64,
            Self::DownloadedBytes => total.downloaded_bytes as f64,
            Self::CopiedBytes => total.copied_bytes as f64,
            Self::CollectiveBytes => total.collective_bytes as f64,
            Self::PeakMemory => total.peak_memory_bytes as f64,
            Self::Flops(source) => total.work(source).map_or(0.0, |work| work.flops as f64),
            Self::Bytes(source) => total.work(source).map_or(0.0, |work| work.bytes as f64),
        }
    }

    pub(super) fn unit(self) -> Unit {
        match self {
            Self::DeviceTime | Self::HostTime | Self::BlockedTime => Unit::Seconds,
            Self::Launches | Self::InferredWaits => Unit::Count,
            Self::Flops(_) => Unit::Flops,
            _ => Unit::Bytes,
        }
    }

    /// Such as `Device time`.
    pub(super) fn title(self) -> String {
        let name = self.to_string().replace('-', " ").replace("flops", "FLOPs");
        name[..1].to_uppercase() + &name[1..]
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeviceTime => "device-time",
            Self::HostTime => "host-time",
            Self::BlockedTime => "blocked-time",
            Self::Launches => "launches",
            Self::InferredWaits => "inferred-waits",
            Self::UploadedBytes => "uploaded-bytes",
            Self::DownloadedBytes => "downloaded-bytes",
            Self::CopiedBytes => "copied-bytes",
            Self::CollectiveBytes => "collective-bytes",
            Self::PeakMemory => "peak-memory",
            Self::Flops(source) => return write!(f, "{source}-flops"),
            Self::Bytes(source) => return write!(f, "{source}-bytes"),
        })
    }
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let found = names.iter().position(|known| *known == name);
        found.map(|at| Self::ALL[at]).ok_or_else(|| {
            let message = format!("the metrics are {}", names.join(", "));
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }
}
