//! The engine behind the safe handles: it decides what runs after what, and hands work to the backend.
//!
//! Each stream is a [`Lane`] that numbers its commands, so any moment of a program is a [`Point`].
//! Each allocation has a [`History`] of the points that last touched its bytes, and a [`Streak`]
//! that spares the commonest calls a look at it. A call looks up its
//! conflicts there (`tracker`), and its commands reach the backend at once or stay on the held lane
//! until they are free to run (`issue`, `gate`). Backend events are recorded only where someone
//! needs one, as [`Mark`]s, through which the host learns of progress (`progress`, `completion`).
//! The calls of a lane that is capturing go into a graph instead (`capture`, `recording`, `loan`).
//!
//! One lock guards the bookkeeping of all the devices of a backend. It is never held across a call
//! of the backend, the scheduler or the user's code.

mod capture;
mod clock;
mod completion;
mod failure;
mod gate;
mod history;
mod issue;
mod lane;
mod loan;
mod progress;
mod race;
mod recording;
mod state;
mod streak;
mod tracker;
mod turn;
mod unheld;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

pub(crate) use capture::CaptureId;
pub(crate) use clock::{Clock, LaneId, Point};
pub(crate) use completion::Completion;
pub(crate) use failure::quietly;
pub use failure::{Unheard, unheard};
pub(crate) use gate::{Gate, Passage};
pub(crate) use history::History;
pub(crate) use lane::Mark;
pub(crate) use loan::{Kept, Loan};
pub(crate) use state::{Locked, State};
pub(crate) use streak::Streak;
pub use tracker::Waits;
pub(crate) use tracker::{Request, Seen, Use};

use crate::Result;
use crate::backend::{self, Backend, DeviceInfo, Scheduler};
use crate::collective::LocalCommunicators;
use crate::table::Ticket;

/// All that the core knows of one backend.
pub(crate) struct Engine {
    // First, so that streams and memory go before the devices that they came from.
    state: Mutex<State>,
    /// How many captures `state` has open, for a look without the lock.
    open_captures: AtomicUsize,
    pub communicators: LocalCommunicators,
    pub devices: Box<[OpenDevice]>,
    pub scheduler: Arc<dyn Scheduler>,
    pub backend: Arc<dyn Backend>,
}

pub(crate) struct OpenDevice {
    pub raw: Arc<dyn backend::Device>,
    pub info: DeviceInfo,
    /// The device's place in the tables of kernels and mirrored products.
    pub ticket: Arc<Ticket>,
}

impl Engine {
    pub fn new(backend: Arc<dyn Backend>) -> Result<Arc<Self>> {
        let open = |raw: Arc<dyn backend::Device>| OpenDevice {
            info: raw.info(),
            raw,
            ticket: Arc::new(Ticket::new()),
        };
        let devices: Box<[_]> = backend.devices()?.into_iter().map(open).collect();
        Ok(Arc::new(Self {
            state: Mutex::new(State::new(devices.len())),
            open_captures: AtomicUsize::new(0),
            communicators: LocalCommunicators::default(),
            devices,
            scheduler: backend.scheduler(),
            backend,
        }))
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked::new(&self.state)
    }
}
