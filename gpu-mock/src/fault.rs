//! Failures on demand.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Time, nanoseconds};
use crate::report::{Line, Source};

/// Something that goes wrong on purpose. Give it to [`Builder::fault`](crate::Builder::fault) or to
/// [`Mock::inject`](crate::Mock::inject); counts start there, and 1 is the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// One allocation gives `OutOfMemory`, even if the pool has a block for it.
    OutOfMemory {
        /// Which one, on any device. Pinned memory counts, also that which stages a download.
        allocation: u64,
    },
    /// One kernel gives `KernelFault` when it runs, which loses its device.
    Kernel {
        /// Which launch, on any device.
        launch: u64,
    },
    /// A device is lost, with all the work that it has not run.
    DeviceLost {
        /// The device's index.
        device: usize,
        /// How many more copies, fills and launches it runs first. With 0 it is lost at once.
        after: u64,
    },
    /// A rank comes late to each collective, on the virtual clock.
    SlowRank {
        /// The rank, in any communicator.
        rank: usize,
        /// How late.
        delay: Duration,
    },
    /// A rank's device dies in a collective. The other ranks get `PeerLost`.
    DeadRank {
        /// The rank, in any communicator.
        rank: usize,
        /// Which of its calls.
        call: u64,
    },
}

/// Something that the simulator is asked to do, and could fail to.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Stream {
        device: usize,
        name: Arc<str>,
    },
    Load {
        kernel: Arc<str>,
    },
    Allocation {
        source: Source,
    },
    Transfer {
        device: usize,
        source: Source,
    },
    Launch {
        device: usize,
        kernel: Arc<str>,
        source: Source,
    },
    Collective {
        rank: usize,
        source: Source,
    },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stream { device, name } => {
                write!(f, "no room for stream {name:?} on device {device}")
            }
            Self::Load { kernel } => write!(f, "kernel `{kernel}` does not load"),
            Self::Allocation { source } => {
                write!(f, "no room for the allocation at {}", Line(source))
            }
            Self::Transfer { device, source } => {
                write!(
                    f,
                    "device {device} is lost in the transfer at {}",
                    Line(source)
                )
            }
            Self::Launch { kernel, source, .. } => {
                write!(
                    f,
                    "kernel `{kernel}` faults in the launch at {}",
                    Line(source)
                )
            }
            Self::Collective { rank, source } => {
                write!(f, "rank {rank} dies in the collective at {}", Line(source))
            }
        }
    }
}

/// The faults that are still to come.
#[derive(Default)]
pub(crate) struct Plan {
    pending: Vec<Fault>,
    /// How many steps there have been.
    pub steps: u64,
    /// The number of a step that fails, whatever it is.
    pub failing_step: Option<u64>,
    /// That step, once it has come.
    pub failed: Option<Step>,
}

/// How a step ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Succeeds,
    Fails,
    /// It succeeds, and is the last thing that its device does.
    IsLast,
}

impl Plan {
    pub fn add(&mut self, fault: Fault) {
        self.pending.push(fault);
    }

    pub fn fate(&mut self, step: &Step) -> Fate {
        self.steps += 1;
        let (mut fails, mut last) = (self.failing_step == Some(self.steps), false);
        if fails {
            self.failed = Some(step.clone());
        }
        self.pending.retain_mut(|fault| {
            let (left, strikes) = match (fault, step) {
                (Fault::OutOfMemory { allocation }, Step::Allocation { .. }) => {
                    (allocation, &mut fails)
                }
                (Fault::Kernel { launch }, Step::Launch { .. }) => (launch, &mut fails),
                (
                    Fault::DeviceLost { device, after },
                    Step::Transfer { device: on, .. } | Step::Launch { device: on, .. },
                ) if device == on => (after, &mut last),
                (Fault::DeadRank { rank, call }, Step::Collective { rank: of, .. })
                    if rank == of =>
                {
                    (call, &mut fails)
                }
                _ => return true,
            };
            *left = left.saturating_sub(1);
            *strikes |= *left == 0;
            *left > 0
        });
        match (fails, last) {
            (true, _) => Fate::Fails,
            (_, true) => Fate::IsLast,
            _ => Fate::Succeeds,
        }
    }

    pub fn delay_of(&self, slow: usize) -> Time {
        let delays = self.pending.iter().map(|fault| match *fault {
            Fault::SlowRank { rank, delay } if rank == slow => nanoseconds(delay),
            _ => 0,
        });
        delays.fold(0, Time::saturating_add)
    }
}

impl Fault {
    /// Why this fault could never strike on a simulator of `devices` devices, if so.
    pub(crate) fn objection(&self, devices: usize) -> Option<gpu_core::Error> {
        match *self {
            Self::OutOfMemory { allocation: 0 }
            | Self::Kernel { launch: 0 }
            | Self::DeadRank { call: 0, .. } => Some(error!(
                InvalidArgument,
                "{self:?} would never strike; the next one is number 1"
            )),
            Self::DeviceLost { device: index, .. }
            | Self::SlowRank { rank: index, .. }
            | Self::DeadRank { rank: index, .. }
                if index >= devices =>
            {
                Some(error!(
                    InvalidArgument,
                    "{self:?} would never strike; the simulator has {devices} devices"
                ))
            }
            _ => None,
        }
    }
}
