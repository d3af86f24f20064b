//! Events, and values that are on their way.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::backend::Origin;
use crate::error::error;
use crate::sched::{Completion, Fence, SyncPoint, Until};
use crate::{Device, Result};

/// A moment in a stream's work. It covers all that was queued there before it, and all that this
/// had waited for.
///
/// An event exists only by being recorded, and never changes. It can be `.await`ed.
///
/// ```
/// # use gpu_core::{ErrorKind, Waits};
/// # let device = gpu_mock::Mock::builder().build().device(0)?;
/// let device = device.with_waits(Waits::Explicit);
/// let (first, second) = (device.stream("first")?, device.stream("second")?);
/// let x = first.upload(&[7u8])?;
/// assert_eq!(second.download(&x).unwrap_err().kind(), ErrorKind::Race);
///
/// second.wait(&first.record()?)?;
/// assert_eq!(second.download(&x)?.wait()?, [7]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Event {
    pub(crate) sync: SyncPoint,
    pub(crate) timestamp: Option<Arc<Fence>>,
    pub(crate) device: Device,
}

impl Event {
    /// The device of the stream that recorded it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Blocks until the work is complete.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.device
            .runtime()
            .wait_and_observe(&self.sync, Origin::caller())
    }

    /// Whether the work is complete. Never blocks.
    pub fn is_done(&self) -> Result<bool> {
        let runtime = self.device.runtime();
        let done = runtime.is_done(self.sync.point, Until::Succeeded)?;
        if done {
            runtime.observe(&self.sync);
        }
        Ok(done)
    }

    /// The device time from `start` to this event, after waiting for both. It is zero if `start`
    /// turns out to be the later one.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless both come from [`Stream::timestamp`](crate::Stream::timestamp), and
    /// `WrongDevice` unless they are of one device.
    #[track_caller]
    pub fn since(&self, start: &Event) -> Result<Duration> {
        if self.device != start.device {
            let (first, second) = (&start.device, &self.device);
            return Err(error!(
                WrongDevice,
                "{first} and {second} share no clock; take both timestamps on one device"
            ));
        }
        let (Some(from), Some(to)) = (&start.timestamp, &self.timestamp) else {
            return Err(error!(
                InvalidArgument,
                "an event from `record` has no time; make both with `timestamp`"
            ));
        };
        start.wait()?;
        self.wait()?;
        let (from, to) = from
            .event()
            .zip(to.event())
            .ok_or_else(|| error!(Other, "the stream has failed"))?;
        self.device.reporting(to.since(from))
    }

    fn completion(&self) -> Completion {
        Completion::new(self.device.runtime(), self.sync.clone(), Until::Succeeded)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Event({}, timed: {})",
            self.device,
            self.timestamp.is_some()
        )
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Pending<()> {
        Pending::new(self.clone(), || Ok(()))
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    fn into_future(self) -> Pending<()> {
        Pending::new(self, || Ok(()))
    }
}

/// A value that queued work will produce. Get it with [`wait`](Self::wait) or `.await`, under any
/// executor. Dropping it is safe, and cancels nothing.
#[must_use = "the value is lost unless you call `wait` or `.await` it"]
pub struct Pending<T> {
    event: Event,
    completion: Completion,
    finish: Option<Box<dyn FnOnce() -> Result<T> + Send + Sync>>,
}

impl<T> Pending<T> {
    /// `finish` runs only after `event` has completed without failure.
    pub(crate) fn new(
        event: Event,
        finish: impl FnOnce() -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        Self {
            completion: event.completion(),
            event,
            finish: Some(Box::new(finish)),
        }
    }

    /// Blocks until the value is there.
    #[track_caller]
    pub fn wait(mut self) -> Result<T> {
        self.event.wait()?;
        self.take()
    }

    /// Whether [`wait`](Self::wait) would find the value there. Never blocks.
    pub fn is_done(&self) -> Result<bool> {
        self.event.is_done()
    }

    /// The event after which the value is there.
    pub fn event(&self) -> &Event {
        &self.event
    }

    fn take(&mut self) -> Result<T> {
        self.finish.take().ok_or_else(|| {
            error!(
                InvalidArgument,
                "this `Pending` has already given its value"
            )
        })?()
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        ready!(Pin::new(&mut self.completion).poll(context))?;
        Poll::Ready(self.take())
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.event).finish()
    }
}
