//! The figures that add up the tree.

use std::fmt;
use std::time::Duration;

use gpu_core::backend::PeakRates;

/// What some queued work cost. It is credited to the range that queued it, not to one that waited.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Costs {
    /// The time that devices spent on kernels, copies, fills and collectives. Work that overlaps
    /// on several streams counts once for each.
    pub device_time: Duration,
    /// The time that the host spent waiting for devices.
    pub blocked_time: Duration,
    /// Launches of kernels.
    pub launches: u64,
    /// Waits that gpulane added between streams.
    pub inferred_waits: u64,
    /// Bytes copied from the host to a device.
    pub uploaded_bytes: u64,
    /// Bytes copied from a device to the host.
    pub downloaded_bytes: u64,
    /// Bytes copied within a device, or between two.
    pub copied_bytes: u64,
    /// Bytes that this rank passed to collectives.
    pub collective_bytes: u64,
    /// The most memory that was in use on one device. A total holds the largest, not the sum.
    pub peak_memory_bytes: u64,
    /// What the program said that its launches do.
    pub declared: Option<Work>,
    /// What the hardware's counters saw.
    pub measured: Option<Work>,
    /// What the simulator's interpreter counted.
    pub simulated: Option<Work>,
}

impl Costs {
    /// The FLOPs and bytes from one source, if it covers any launch.
    pub fn work(&self, source: Source) -> Option<&Work> {
        match source {
            Source::Declared => self.declared.as_ref(),
            Source::Measured => self.measured.as_ref(),
            Source::Simulated => self.simulated.as_ref(),
        }
    }

    pub(crate) fn work_mut(&mut self, source: Source) -> &mut Work {
        match source {
            Source::Declared => &mut self.declared,
            Source::Measured => &mut self.measured,
            Source::Simulated => &mut self.simulated,
        }
        .get_or_insert_default()
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.device_time = self.device_time.saturating_add(other.device_time);
        self.blocked_time = self.blocked_time.saturating_add(other.blocked_time);
        for (sum, part) in [
            (&mut self.launches, other.launches),
            (&mut self.inferred_waits, other.inferred_waits),
            (&mut self.uploaded_bytes, other.uploaded_bytes),
            (&mut self.downloaded_bytes, other.downloaded_bytes),
            (&mut self.copied_bytes, other.copied_bytes),
            (&mut self.collective_bytes, other.collective_bytes),
        ] {
            *sum = sum.saturating_add(part);
        }
        self.peak_memory_bytes = self.peak_memory_bytes.max(other.peak_memory_bytes);
        for source in Source::ALL {
            if let Some(work) = other.work(source) {
                self.work_mut(source).add(work);
            }
        }
    }
}

/// Where FLOPs and bytes come from. Figures of different sources are never added together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Source {
    /// The hardware's counters.
    Measured,
    /// The simulator's interpreter.
    Simulated,
    /// The program's own word.
    Declared,
}

impl Source {
    pub(crate) const ALL: [Self; 3] = [Self::Measured, Self::Simulated, Self::Declared];
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Measured => "measured",
            Self::Simulated => "simulated",
            Self::Declared => "declared",
        })
    }
}

/// The FLOPs and memory traffic of some launches, from one [`Source`].
///
/// A source may cover only some of a range's launches, so rates are taken over the time of those.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// The launches that these figures cover.
    pub launches: u64,
    /// The device time of those launches.
    pub device_time: Duration,
    /// All floating-point operations. A fused multiply-add is two.
    pub flops: u128,
    /// The part of [`flops`](Self::flops) known to be of 16 bits, outside tensor cores.
    pub f16_flops: u128,
    /// The part known to be of 32 bits, outside tensor cores.
    pub f32_flops: u128,
    /// The part known to be of 64 bits, outside tensor cores.
    pub f64_flops: u128,
    /// The part known to be done by tensor cores.
    pub tensor_flops: u128,
    /// All bytes moved to and from the device's memory.
    pub bytes: u128,
    /// The part of [`bytes`](Self::bytes) known to be read.
    pub read_bytes: u128,
    /// The part known to be written.
    pub written_bytes: u128,
}

impl Work {
    /// FLOPs for each second of device time, if there was any.
    pub fn flops_per_second(&self) -> Option<f64> {
        self.per_second(self.flops as f64)
    }

    /// Bytes for each second of device time, if there was any.
    pub fn bytes_per_second(&self) -> Option<f64> {
        self.per_second(self.bytes as f64)
    }

    /// Arithmetic intensity: FLOPs for each byte, if any were moved.
    pub fn intensity(&self) -> Option<f64> {
        (self.bytes > 0).then(|| self.flops as f64 / self.bytes as f64)
    }

    /// The share of the device's arithmetic peak, where 1 is all of it. Each precision is held
    /// against its own peak, and FLOPs of no known precision against that of `f32`.
    pub fn compute_share(&self, peaks: &PeakRates) -> Option<f64> {
        let plain = [self.f16_flops, self.f64_flops, self.tensor_flops]
            .into_iter()
            .fold(self.flops, u128::saturating_sub);
        let seconds_at_peak = [
            (self.f16_flops, peaks.f16_flops_per_second),
            (plain, peaks.f32_flops_per_second),
            (self.f64_flops, peaks.f64_flops_per_second),
            (self.tensor_flops, peaks.tensor_flops_per_second),
        ]
        .into_iter()
        .filter(|&(flops, _)| flops > 0)
        .map(|(flops, peak)| at_peak(flops, peak))
        .try_fold(0.0, |sum, seconds| Some(sum + seconds?))?;
        self.per_second(seconds_at_peak)
    }

    /// The share of the device's memory bandwidth, where 1 is all of it.
    pub fn bandwidth_share(&self, peaks: &PeakRates) -> Option<f64> {
        self.per_second(at_peak(self.bytes, peaks.bytes_per_second)?)
    }

    fn per_second(&self, amount: f64) -> Option<f64> {
        (!self.device_time.is_zero()).then(|| amount / self.device_time.as_secs_f64())
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.launches = self.launches.saturating_add(other.launches);
        self.device_time = self.device_time.saturating_add(other.device_time);
        for (sum, part) in [
            (&mut self.flops, other.flops),
            (&mut self.f16_flops, other.f16_flops),
            (&mut self.f32_flops, other.f32_flops),
            (&mut self.f64_flops, other.f64_flops),
            (&mut self.tensor_flops, other.tensor_flops),
            (&mut self.bytes, other.bytes),
            (&mut self.read_bytes, other.read_bytes),
            (&mut self.written_bytes, other.written_bytes),
        ] {
            *sum = sum.saturating_add(part);
        }
    }
}

/// The seconds that `amount` takes at a peak rate.
fn at_peak(amount: u128, peak: Option<f64>) -> Option<f64> {
    Some(amount as f64 / peak.filter(|&peak| peak > 0.0)?)
}
