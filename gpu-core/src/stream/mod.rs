//! Streams: their identity and their events. The other files add one kind of work each.

mod adopt;
mod copy;
mod external;
mod fill;
mod host;
mod launch;
mod mapped;
mod staging;
mod strided;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use copy::SideStream;
pub use external::External;
pub use host::Hold;
pub use strided::Strided;

use crate::backend::{self, Capability, Op, Origin, Priority, StreamDescriptor};
use crate::error::error;
use crate::memory::lease::Lease;
use crate::memory::slice::View;
use crate::order::{LaneId, Point, Request, Seen, Use};
use crate::{Device, Error, ErrorKind, Event, Result, Waits};

/// A queue of work on one device. Work takes effect in the order queued, and calls return before it
/// has run.
///
/// Clones are the same stream. Dropping the last one cancels nothing.
///
/// ```
/// # let device = gpu_mock::Mock::builder().build().device(0)?;
/// let (copies, compute) = (device.stream("copies")?, device.stream("compute")?);
/// let mut x = copies.upload(&[1, 2, 3])?;
/// // This conflicts with the upload, so it waits for it.
/// compute.fill(x.slice_mut(1..)?, 0)?;
/// assert_eq!(compute.download(&x)?.wait()?, [1, 0, 0]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub device: Device,
    pub lane: LaneId,
    /// Never zero and never reused, unlike the lane.
    pub id: u64,
    pub raw: Arc<dyn backend::Stream>,
    name: Arc<str>,
    priority: Priority,
    page: Mutex<Option<staging::Page>>,
    /// The owner of an adopted stream.
    lease: OnceLock<Mutex<Lease>>,
}

impl Stream {
    pub(crate) fn new(device: &Device, name: &str, priority: Priority) -> Result<Self> {
        device.engine.lock().check_device(device.index)?;
        let raw: Arc<dyn backend::Stream> = device
            .reporting(device.raw().stream(&StreamDescriptor { name, priority }))?
            .into();
        Self::on(device, raw, name.into(), priority)
    }

    /// A stream like this one, for a capture. It gives the backend's stream no work.
    pub(crate) fn stand_in(&self) -> Result<Self> {
        let (raw, name) = (self.0.raw.clone(), self.0.name.clone());
        Self::on(self.device(), raw, name, self.priority())
    }

    fn on(
        device: &Device,
        raw: Arc<dyn backend::Stream>,
        name: Arc<str>,
        priority: Priority,
    ) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let lane = device
            .engine
            .open_lane(device.index, name.clone(), raw.clone())?;
        let id = MADE.fetch_add(1, Ordering::Relaxed) + 1;
        Ok(Self(Arc::new(Inner {
            device: device.clone(),
            lane,
            id,
            raw,
            name,
            priority,
            page: Mutex::new(None),
            lease: OnceLock::new(),
        })))
    }

    /// The stream's device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The priority that it was given.
    pub fn priority(&self) -> Priority {
        self.0.priority
    }

    /// What it does about a conflict that nothing orders.
    #[inline]
    pub fn waits(&self) -> Waits {
        self.device().waits()
    }

    /// An event that covers all that is queued so far.
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        self.event(false, Origin::caller())
    }

    /// Like [`record`](Self::record), for an event that [`Event::since`] can measure.
    #[track_caller]
    pub fn timestamp(&self) -> Result<Event> {
        if !self.device().supports(Capability::Timestamps) {
            return Err(error!(
                Unsupported,
                "{} has no timestamps; time the host around `sync` instead",
                self.device()
            ));
        }
        self.event(true, Origin::caller())
    }

    /// Makes this stream's later work wait for `event`, which may be of another device of the same
    /// backend. The host does not wait.
    #[track_caller]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.device().check_family(event.device(), "the event")?;
        self.follow(&event.seen, Origin::caller())
    }

    pub(crate) fn follow(&self, event: &Seen, origin: Origin) -> Result<()> {
        self.device().engine.wait_on_lane(self, event, origin)
    }

    /// Blocks until all that is queued so far is complete.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.record()?.wait()
    }

    pub(crate) fn event(&self, timed: bool, origin: Origin) -> Result<Event> {
        let (engine, lane) = (&self.device().engine, self.0.lane);
        if self.0.lease.get().is_some() && !self.is_capturing() {
            self.note_foreign_work("foreign code", origin, &[])?;
        }
        let mut state = engine.take_turn(lane, origin)?;
        state.check_lane(lane)?;
        let (seen, timestamp) = match state.capture_event(lane, timed, origin)? {
            Some(captured) => (captured, None),
            None => {
                let timestamp = timed.then(|| state.add_timestamp(lane));
                let seen = state.seen_at_end(lane);
                state.mark_for(seen.point);
                (seen, timestamp)
            }
        };
        engine.pump(state);
        Ok(Event {
            device: self.device().clone(),
            seen,
            timestamp,
        })
    }

    #[inline]
    pub(crate) fn request<'a>(
        &self,
        what: &'static str,
        origin: Origin,
        uses: &'a [Use],
    ) -> Request<'a> {
        Request {
            lane: self.0.lane,
            stream: self.0.id,
            waits: self.waits(),
            what,
            origin,
            uses,
            long: false,
            capturable: true,
        }
    }

    /// # Safety
    ///
    /// As for [`Engine::submit`](crate::order::Engine::submit).
    #[inline(always)]
    pub(crate) unsafe fn submit(&self, request: &Request<'_>, ops: &[Op<'_>]) -> Result<Point> {
        let prepare = || {
            // SAFETY: the caller vouches for the operations.
            (ops.iter()).try_for_each(|op| unsafe { self.0.raw.prepare(op) })
        };
        prepare().or_else(|error| self.prepare_again(error, request, &prepare))?;
        // SAFETY: the caller's promise is the same, and `raw` is the stream of the request's lane.
        unsafe { self.device().engine.submit(&*self.0.raw, request, ops) }
    }

    /// Gives the backend the pool's cache if it lacked memory, and else refuses the call.
    #[cold]
    fn prepare_again(
        &self,
        error: Error,
        request: &Request<'_>,
        prepare: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let device = self.device();
        if error.kind() != ErrorKind::OutOfMemory {
            return device.reporting(Err(error));
        }
        device.pool().make_room(request.origin);
        device.reporting(prepare())
    }

    /// The outcome of a call that has nothing to do.
    fn skip(&self) -> Result<()> {
        self.device().engine.lock().check_lane(self.0.lane)
    }

    /// Checks that `view`, which is device memory, is on this stream's device.
    #[inline]
    pub(crate) fn check_local(&self, view: &View<'_>, what: &str) -> Result<()> {
        let (owner, device) = (&view.allocation.device, self.device());
        if owner == device {
            return Ok(());
        }
        device.check_family(owner, "a buffer")?;
        Err(error!(
            WrongDevice,
            "{what} on stream {:?} of {device} cannot use {}, which is on {owner}\n\
             help: use a stream of {owner}, or `copy` the buffer over first",
            self.name(),
            view.allocation,
        ))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        match self.lease.take() {
            Some(lease) => self.close_adopted(lease),
            None => self.device.engine.close_lane(self.lane),
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:?} on {})", self.name(), self.device())
    }
}
