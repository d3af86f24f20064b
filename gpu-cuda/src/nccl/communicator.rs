//! The life of one NCCL communicator. NCCL's teardown can hang, so it runs on a thread of its own.
//!
//! `ncclCommAbort` stops a communicator's kernels and waits, but also frees it, so it must not be
//! called while a thread is inside NCCL. Each communicator therefore has a *brake*: a communicator of
//! just this rank, split from it with shared resources, that is never used. NCCL gives the two one abort
//! flag. Aborting the brake thus stops both, and frees only what no thread is in.

use std::fmt;
use std::sync::{Arc, Condvar, Mutex, Once, PoisonError};
use std::time::Duration;

use gpu_core::internal::{at_exit, lock};
use gpu_core::{Error, Result};

use super::api::{Comm, Nccl};
use crate::context::{Context, Handle};

/// How long a drop waits for a teardown.
const TEARDOWN: Duration = Duration::from_secs(3);

/// How long the exit of the process waits for those that are left.
const LAST_TEARDOWNS: Duration = Duration::from_secs(10);

static UNDER_WAY: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

/// Holds up the exit while it lives. NCCL and the driver shut down there, under any thread inside them.
struct Teardown;

impl Teardown {
    fn begin() -> Self {
        extern "C" fn wait() {
            let (count, ended) = &UNDER_WAY;
            drop(ended.wait_timeout_while(lock(count), LAST_TEARDOWNS, |left| *left > 0));
        }
        static WAITING: Once = Once::new();
        WAITING.call_once(|| at_exit(wait));
        *lock(&UNDER_WAY.0) += 1;
        Self
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        *lock(&UNDER_WAY.0) -= 1;
        UNDER_WAY.1.notify_all();
    }
}

pub(super) struct Communicator {
    pub nccl: &'static Nccl,
    pub context: &'static Context,
    pub rank: usize,
    pub size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy)]
pub(super) struct Handles {
    pub raw: Handle<Comm>,
    /// Null if the communicator has failed before it got one.
    pub brake: Handle<Comm>,
}

struct State {
    /// `None` once a teardown has taken them.
    handles: Option<Handles>,
    /// Whether a thread's open group refers to it.
    in_group: bool,
    torn_down: bool,
}

impl State {
    fn raw(&self) -> Result<Comm> {
        let raw = self.handles.map(|handles| handles.raw.0);
        raw.ok_or_else(|| Error::other("the NCCL communicator was aborted"))
    }
}

impl Communicator {
    pub fn new(
        nccl: &'static Nccl,
        context: &'static Context,
        handles: Handles,
        rank: usize,
        size: usize,
    ) -> Self {
        let state = State {
            handles: Some(handles),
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
        state.raw().inspect(|_| state.in_group = true)
    }

    pub fn leave_group(&self) {
        let mut state = lock(&self.state);
        state.in_group = false;
        if state.handles.is_none() {
            self.changed.notify_all();
        }
    }

    /// The error that NCCL's own threads have met, if any.
    pub fn health(&self) -> Result<()> {
        let (state, mut status) = (lock(&self.state), 0);
        // SAFETY: a teardown takes the communicator under this lock, so it is alive. NCCL lets any
        // thread ask, and `status` outlives the call.
        let asked = unsafe { (self.nccl.api.ncclCommGetAsyncError)(state.raw()?, &mut status) };
        self.nccl.check(asked, "ncclCommGetAsyncError")?;
        self.nccl.check(status, "NCCL")
    }

    pub fn abort(self: &Arc<Self>) {
        self.tear_down(self.nccl.api.ncclCommAbort);
    }

    /// Sends what is still on its way to other ranks, and frees the communicator.
    pub fn close(self: &Arc<Self>) {
        if crate::driver::check_not_forked().is_ok() {
            self.tear_down(self.nccl.api.ncclCommDestroy);
            let state = lock(&self.state);
            let waited = (self.changed).wait_timeout_while(state, TEARDOWN, |it| !it.torn_down);
            drop(waited.unwrap_or_else(PoisonError::into_inner));
        }
    }

    fn tear_down(self: &Arc<Self>, free: unsafe extern "C" fn(Comm) -> std::ffi::c_int) {
        let Some(Handles { raw, brake }) = lock(&self.state).handles.take() else {
            return;
        };
        let (this, teardown) = (self.clone(), Teardown::begin());
        let free = move |handle: Handle<Comm>, context: &Context| {
            if let Ok(_entered) = context.enter_anew() {
                // SAFETY: each handle is freed once, when no thread is in it. NCCL ignores a null one.
                unsafe { free(handle.0) };
            }
        };
        let thread = std::thread::Builder::new().name("gpulane-nccl".into());
        // With no thread to be had, the communicator leaks.
        let _ = thread.spawn(move || {
            free(brake, this.context);
            drop((this.changed).wait_while(lock(&this.state), |state| state.in_group));
            free(raw, this.context);
            lock(&this.state).torn_down = true;
            this.changed.notify_all();
            drop((this, teardown));
        });
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank, self.size)
    }
}
