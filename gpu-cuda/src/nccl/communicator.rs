//! The life of one NCCL communicator. NCCL's teardown can hang, so it runs on a thread of its own.

use std::fmt;
use std::sync::{Arc, Condvar, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use super::api::{Comm, IN_PROGRESS, Nccl};
use crate::context::{Context, Handle};

/// How long a rank that leaves keeps sending what the others still need from it.
const FLUSH: Duration = Duration::from_secs(1);

/// How long anyone waits for a teardown.
const TEARDOWN: Duration = Duration::from_secs(3);

pub(super) struct Communicator {
    pub nccl: &'static Nccl,
    pub context: &'static Context,
    pub rank: usize,
    pub size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `None` once a teardown has taken it.
    raw: Option<Handle<Comm>>,
    /// Whether a thread's open group refers to it.
    in_group: bool,
    torn_down: bool,
}

fn aborted() -> Error {
    Error::other("the NCCL communicator was aborted")
}

impl Communicator {
    pub fn new(
        nccl: &'static Nccl,
        context: &'static Context,
        raw: Comm,
        rank: usize,
        size: usize,
    ) -> Self {
        let state = State {
            raw: Some(Handle(raw)),
            in_group: false,
            torn_down: false,
        };
        Self {
            nccl,
            context,
            rank,
            size,
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    /// The communicator, which stays alive until [`leave_group`](Self::leave_group).
    pub fn enter_group(&self) -> Result<Comm> {
        let mut state = lock(&self.state);
        let raw = state.raw.ok_or_else(aborted)?;
        state.in_group = true;
        Ok(raw.0)
    }

    pub fn leave_group(&self) {
        let mut state = lock(&self.state);
        state.in_group = false;
        if state.raw.is_none() {
            self.changed.notify_all();
        }
    }

    /// Whether NCCL has finished the host's part of the last call.
    pub fn is_settled(&self) -> Result<bool> {
        let state = lock(&self.state);
        let raw = state.raw.ok_or_else(aborted)?;
        // Asking also reaps NCCL's thread for the last launch, so it must not overlap the next one.
        if state.in_group {
            return Ok(false);
        }
        // SAFETY: a teardown takes the communicator under this lock, so it is alive.
        unsafe { is_settled(self.nccl, raw.0) }
    }

    /// Waits until the last call is on its stream. If an abort ends the wait, NCCL has stopped before
    /// this returns, since it might otherwise still put the call there.
    ///
    /// It never aborts by itself. Earlier calls would end over garbage before the core had failed them.
    pub fn settle(&self, deadline: Option<Instant>) -> Result<()> {
        poll(deadline, || self.is_settled()).inspect_err(|_| {
            let aborted = lock(&self.state).raw.is_none();
            if aborted {
                self.wait_for_teardown();
            }
        })
    }

    pub fn abort(self: &Arc<Self>) {
        self.tear_down(false);
    }

    /// Sends what is still on its way to other ranks, and frees the communicator.
    pub fn close(self: &Arc<Self>) {
        if crate::driver::check_not_forked().is_ok() {
            self.tear_down(true);
            self.wait_for_teardown();
        }
    }

    fn tear_down(self: &Arc<Self>, flush: bool) {
        let Some(raw) = lock(&self.state).raw.take() else {
            return;
        };
        let this = self.clone();
        // With no thread to be had, the communicator leaks.
        let _ = std::thread::Builder::new()
            .name("gpulane-nccl".into())
            .spawn(move || {
                let (raw, api) = (raw, &this.nccl.api);
                drop(
                    this.changed
                        .wait_while(lock(&this.state), |state| state.in_group),
                );
                if let Ok(_entered) = this.context.enter() {
                    // SAFETY: this thread alone has the communicator, no group refers to it, and it is
                    // freed once.
                    unsafe {
                        let flushed = flush
                            && this
                                .nccl
                                .check((api.ncclCommFinalize)(raw.0), "ncclCommFinalize")
                                .is_ok()
                            && poll(Some(Instant::now() + FLUSH), || {
                                is_settled(this.nccl, raw.0)
                            })
                            .is_ok();
                        if flushed {
                            (api.ncclCommDestroy)(raw.0)
                        } else {
                            (api.ncclCommAbort)(raw.0)
                        };
                    }
                }
                lock(&this.state).torn_down = true;
                this.changed.notify_all();
            });
    }

    fn wait_for_teardown(&self) {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), TEARDOWN, |state| !state.torn_down);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }
}

/// # Safety
///
/// `raw` is alive.
unsafe fn is_settled(nccl: &Nccl, raw: Comm) -> Result<bool> {
    let mut status = 0;
    // SAFETY: the caller vouches for `raw`, and `status` outlives the call.
    let asked = unsafe { (nccl.api.ncclCommGetAsyncError)(raw, &mut status) };
    nccl.check(asked, "ncclCommGetAsyncError")?;
    nccl.check(status, "NCCL").map(|()| status != IN_PROGRESS)
}

/// Spins for as long as a launch takes, and then sleeps between tries.
fn poll(deadline: Option<Instant>, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    // On a single core, as MPI may bind a rank to, spinning would keep NCCL's thread from running.
    static SPIN: LazyLock<Duration> =
        LazyLock::new(|| match std::thread::available_parallelism() {
            Ok(cores) if cores.get() > 1 => Duration::from_micros(300),
            _ => Duration::ZERO,
        });
    let mut start = None;
    while !done()? {
        let now = Instant::now();
        let start = *start.get_or_insert(now);
        if deadline.is_some_and(|deadline| now > deadline) {
            let message = format!(
                "NCCL has not connected the ranks after {:.0?}; NCCL_DEBUG=INFO shows how far it got",
                now - start
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        if now - start < *SPIN {
            std::hint::spin_loop();
        } else if now - start < Duration::from_millis(2) {
            std::thread::yield_now();
        } else {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    Ok(())
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size)
    }
}
