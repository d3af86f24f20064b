//! Work of the host that takes its turn in a stream.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use crate::backend::{Access, Origin};
use crate::error::{error, panic_text};
use crate::graph::script::{Repeatable, Work};
use crate::lock::lock;
use crate::order::{Gate, Passage, Point, Request, Use};
use crate::{AsSliceMut, PinnedMemory, Result, Stream};

impl Stream {
    /// Runs `function` on a thread of the library when the stream's earlier work is complete. Later
    /// work waits for it, and other streams go on.
    ///
    /// Unlike a CUDA host function, it may block and may use gpulane. If it fails or panics, that
    /// fails the stream and all that is ordered after it. If earlier work fails, it is dropped unrun.
    #[track_caller]
    pub fn host_fn(&self, function: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.on_host("host function", Origin::caller(), &[], |_| function())
    }

    /// Like [`host_fn`](Self::host_fn), for a function that reads and writes pinned memory. That
    /// access is ordered and checked like a copy's.
    #[track_caller]
    pub fn host_fn_with<T: Pod>(
        &self,
        mut pinned: impl AsSliceMut<Element = T, Memory = PinnedMemory>,
        function: impl FnOnce(&mut [T]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let view = pinned.as_slice_mut().view;
        self.device()
            .check_family(&view.allocation.device, "the pinned memory")?;
        let shared = view.share();
        self.on_host(
            "host function",
            Origin::caller(),
            &[view.using(Access::Write)],
            move |_| {
                // SAFETY: the gate's use keeps all other work and guards off these bytes until it ends.
                function(unsafe { shared.view().host_mut() }?)
            },
        )
    }

    /// Keeps the work that is queued from now on, and all that is ordered after it, from starting
    /// until the guard is dropped. Tests use it to see work that is not done yet, with no sleep.
    #[track_caller]
    pub fn hold(&self) -> Result<Hold> {
        let origin = Origin::caller();
        let latch = Arc::new(Latch {
            origin,
            state: Mutex::new(LatchState::Ahead),
        });
        self.device()
            .engine
            .submit_gate(&self.request("hold", origin, &[]), false, |_| latch.clone())?;
        Ok(Hold(latch))
    }

    /// Queues `job` to run on the host with the stream standing still, its earlier work complete.
    pub(crate) fn on_host(
        &self,
        what: &'static str,
        origin: Origin,
        uses: &[Use],
        job: impl FnOnce(&Passage) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.queue_host_job(&self.request(what, origin, uses), Box::new(job))
    }

    /// Like [`on_host`](Self::on_host), for a job that a graph can repeat.
    pub(crate) fn on_host_repeatably(
        &self,
        what: &'static str,
        origin: Origin,
        uses: &[Use],
        job: impl Fn(&Passage) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        let request = self.request(what, origin, uses);
        if self.is_capturing() {
            return self.capture_call(&request, &Work::Gated(Arc::new(RepeatedJob(job))));
        }
        self.queue_host_job(&request, Box::new(job))
    }

    fn queue_host_job(&self, request: &Request<'_>, job: HostJob) -> Result<()> {
        let (what, origin, job) = (request.what, request.origin, Mutex::new(Some(job)));
        let gate = |before| {
            Arc::new(OnHost {
                what,
                origin,
                before,
                job,
            }) as _
        };
        self.device()
            .engine
            .submit_gate(request, true, gate)
            .map(drop)
    }
}

type HostJob = Box<dyn FnOnce(&Passage) -> Result<()> + Send>;

struct RepeatedJob<F>(F);

impl<F: Fn(&Passage) -> Result<()> + Send + Sync + 'static> Repeatable for RepeatedJob<F> {
    fn queue(self: Arc<Self>, stream: &Stream, request: &Request<'_>) -> Result<()> {
        stream.queue_host_job(request, Box::new(move |passage| self.0(passage)))
    }
}

struct OnHost {
    what: &'static str,
    origin: Origin,
    before: Point,
    job: Mutex<Option<HostJob>>,
}

impl Gate for OnHost {
    fn reached(self: Arc<Self>, passage: Passage) {
        // Even a job that will not run goes to the thread: dropping it runs the user's code.
        passage.finish_on_thread(self.what, move |passage| {
            let Some(job) = lock(&self.job).take() else {
                return Ok(());
            };
            let (engine, point) = (&passage.engine, passage.point);
            let note =
                |error: &_, panicked| engine.lock().host_function_failed(point, error, panicked);
            let run = AssertUnwindSafe(|| {
                engine.wait_for(self.before, self.origin)?;
                let run = || job(passage).inspect_err(|error| note(error, false));
                passage.failure.clone().map_or_else(run, Err)
            });
            let outcome = engine.holding(point, || catch_unwind(run));
            outcome.unwrap_or_else(|panic| {
                let (what, at, text) = (self.what, self.origin.location, panic_text(&*panic));
                Err(error!(Other, "the {what} at {at} panicked: {text}"))
                    .inspect_err(|error| note(error, true))
            })
        });
    }

    fn explain(&self) -> (String, Option<Point>) {
        (
            format!("the {} at {}", self.what, self.origin.location),
            None,
        )
    }
}

/// Keeps a stream's later work from starting, until it is dropped. See [`Stream::hold`].
#[must_use = "the stream goes on as soon as this is dropped"]
pub struct Hold(Arc<Latch>);

struct Latch {
    origin: Origin,
    state: Mutex<LatchState>,
}

enum LatchState {
    Ahead,
    Reached(#[expect(dead_code, reason = "held only to be dropped")] Passage),
    Released,
}

impl Gate for Latch {
    fn reached(self: Arc<Self>, passage: Passage) {
        let mut state = lock(&self.state);
        if matches!(*state, LatchState::Ahead) {
            *state = LatchState::Reached(passage);
        }
    }

    fn explain(&self) -> (String, Option<Point>) {
        (
            format!(
                "the `hold` at {}, whose guard is still alive",
                self.origin.location
            ),
            None,
        )
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let reached = std::mem::replace(&mut *lock(&self.0.state), LatchState::Released);
        drop(reached);
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hold({})", self.0.origin.location)
    }
}
