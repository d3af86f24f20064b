//! Operations that several ranks do together.
//!
//! A call, or a group of calls, is a *round*. It stops its stream at a gate while the ranks compare
//! what they have called (`agreement`). An agreed round goes to the backend (`native`), or through
//! the host if the backend has no collectives (`staged`). A round that cannot end well fails the
//! communicator (`failure`). Ranks in other processes are reached through `remote`.

mod agreement;
mod arithmetic;
mod call;
mod communicator;
mod failure;
mod group;
mod local;
mod native;
mod operations;
mod reduce;
mod remote;
mod report;
mod split;
mod staged;

use std::fmt;
use std::sync::{Arc, Weak};

use communicator::Seat;
pub use group::Group;
pub(crate) use local::LocalCommunicators;
pub use reduce::Reduce;
#[cfg(fuzzing)]
pub use remote::fuzzing;
pub use remote::{Invitation, Meeting};

use crate::{CommunicatorOptions, Device, Result};

/// One rank of a communicator. Clones are the same rank, which leaves when the last is dropped.
///
/// Every rank makes the same calls in the same order. A call is queued on a stream like any other
/// work, and never waits for the other ranks, so one thread can drive several. It runs only when all
/// ranks agree on it; if they do not, or one dies or never comes, the communicator fails with an
/// error that names the rank. That error comes from the call or from any wait that covers it.
///
/// Counts are in elements. A *share* is one rank's part of a buffer that has one for each rank, in
/// order of rank.
///
/// ```
/// # use gpu_core::{Buffer, Collective, Reduce, Result, Stream};
/// fn average(world: &Collective, stream: &Stream, buckets: &mut [Buffer<f32>]) -> Result<()> {
///     world.tagged("gradients").group(stream, |group| {
///         buckets.iter_mut().try_for_each(|bucket| group.all_reduce(bucket, Reduce::Average))
///     })
/// }
/// ```
#[derive(Clone)]
pub struct Collective {
    device: Device,
    seat: Arc<Seat>,
    tag: Option<Arc<str>>,
    checked: bool,
}

impl Collective {
    fn new(device: Device, seat: Seat) -> Self {
        Self {
            device,
            seat: Arc::new(seat),
            tag: None,
            checked: true,
        }
    }

    /// This rank's number, from zero.
    pub fn rank(&self) -> usize {
        self.seat.communicator.first_rank + self.seat.member
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.seat.communicator.size
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The options that the communicator was made with.
    pub fn options(&self) -> &CommunicatorOptions {
        &self.seat.communicator.options
    }

    /// The same rank, whose calls match only those with the same tag. This catches two calls of the
    /// same shape that ranks make in different orders. A tag has at most 256 bytes.
    #[must_use]
    pub fn tagged(&self, tag: &str) -> Self {
        Self {
            tag: Some(tag.into()),
            ..self.clone()
        }
    }

    /// The same rank, whose calls go to the backend with no agreement between processes, for the
    /// lowest latency. Deadlines still hold. The first such call may block while the ranks connect.
    ///
    /// # Safety
    ///
    /// Every rank makes each call through such a handle, with arguments that match. Otherwise the
    /// backend may read and write past the ends of buffers.
    #[must_use]
    pub unsafe fn unchecked(&self) -> Self {
        Self {
            checked: false,
            ..self.clone()
        }
    }

    /// A handle for a cache, which does not keep the rank from leaving.
    pub fn downgrade(&self) -> WeakCollective {
        WeakCollective {
            device: self.device.clone(),
            seat: Arc::downgrade(&self.seat),
        }
    }

    /// The error that the communicator has failed with, if it has.
    pub fn check(&self) -> Result<()> {
        self.seat.communicator.check()
    }

    /// The ranks that are known to have died or left, or that were missing at a deadline.
    pub fn lost_ranks(&self) -> Vec<usize> {
        self.seat.communicator.lost_ranks()
    }
}

/// A handle to a rank that does not keep it in its communicator. See [`Collective::downgrade`].
#[derive(Clone, Debug)]
pub struct WeakCollective {
    device: Device,
    seat: Weak<Seat>,
}

impl WeakCollective {
    /// The rank, with no tag, if another handle to it is still alive.
    pub fn upgrade(&self) -> Option<Collective> {
        Some(Collective {
            device: self.device.clone(),
            seat: self.seat.upgrade()?,
            tag: None,
            checked: true,
        })
    }
}

impl fmt::Debug for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Collective(rank {} of {}, on {})",
            self.rank(),
            self.size(),
            self.device
        )
    }
}
