//! Lets queued host functions run before the process exits, and tells of what would be lost unseen.

use std::collections::BTreeMap;
use std::io::Write;
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use super::Runtime;
use crate::error::{Error, Result, error};
use crate::settings::setting;
use crate::sync::{at_exit, lock};

const SETTING: &str = "GPULANE_EXIT_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// How many unfinished host functions are named.
const LISTED: usize = 8;

struct State {
    /// The line of each host function that has not ended, and its thread once it runs.
    queued: BTreeMap<u64, (&'static Location<'static>, Option<usize>)>,
    added: u64,
    /// The runtimes in which a host function has failed.
    failed: Vec<Weak<Runtime>>,
    is_exiting: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    queued: BTreeMap::new(),
    added: 0,
    failed: Vec::new(),
    is_exiting: false,
});
static ENDED: Condvar = Condvar::new();

/// How long the exit waits. It is set once the handler is installed.
static TIMEOUT: OnceLock<Result<Duration>> = OnceLock::new();

/// A host function that the exit of the process waits for, until this is dropped.
pub(crate) struct Unfinished(u64);

impl Unfinished {
    /// # Errors
    ///
    /// `InvalidArgument` if the setting for the timeout is mistyped.
    pub fn new(location: &'static Location<'static>) -> Result<Self> {
        TIMEOUT.get_or_init(install).clone()?;
        let state = &mut *lock(&STATE);
        state.added += 1;
        state.queued.insert(state.added, (location, None));
        Ok(Self(state.added))
    }

    /// It begins on this thread, which must not wait for itself if it exits.
    pub fn begin(&self) {
        lock(&STATE)
            .queued
            .entry(self.0)
            .and_modify(|it| it.1 = Some(this_thread()));
    }

    /// It has failed, and `runtime` knows.
    pub fn failed(&self, runtime: &Arc<Runtime>) {
        let (failed, runtime) = (&mut lock(&STATE).failed, Arc::downgrade(runtime));
        failed.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&runtime));
        failed.push(runtime);
    }

    /// It will not run, because of the failure of earlier work.
    pub fn skipped(&self, cause: &Error) {
        let state = lock(&STATE);
        let line = state
            .queued
            .get(&self.0)
            .filter(|_| state.is_exiting)
            .map(|it| it.0);
        drop(state);
        if let Some(line) = line {
            print(format_args!(
                "the host function at {line} did not run: {cause}"
            ));
        }
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let mut state = lock(&STATE);
        state.queued.remove(&self.0);
        if state.is_exiting {
            ENDED.notify_all();
        }
    }
}

/// It has no destructor, so it works while the thread exits.
fn this_thread() -> usize {
    thread_local!(static MARKER: u8 = const { 0 });
    MARKER.with(|marker| std::ptr::from_ref(marker).addr())
}

fn print(text: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "gpulane: {text}");
}

/// The handler runs before those of the drivers, which are loaded by now.
fn install() -> Result<Duration> {
    let timeout = setting(SETTING).map_or(Ok(DEFAULT_TIMEOUT), |text| {
        let seconds = text.parse().ok();
        seconds
            .and_then(|it| Duration::try_from_secs_f64(it).ok())
            .ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "{SETTING} is {text:?}; set it to a number of seconds, such as 60"
                )
            })
    })?;
    at_exit(on_exit);
    Ok(timeout)
}

extern "C" fn on_exit() {
    if let Some(&Ok(timeout)) = TIMEOUT.get() {
        let _ = std::panic::catch_unwind(|| finish(timeout));
    }
}

fn finish(timeout: Duration) {
    let mut state = lock(&STATE);
    state.is_exiting = true;
    // What is queued behind a host function that exits can never run.
    let is_inside = state.queued.values().any(|it| it.1 == Some(this_thread()));
    state.queued.retain(|_, it| it.1 != Some(this_thread()));
    let is_awaited = |it: &(_, Option<usize>)| !is_inside || it.1.is_some();
    (state, _) = ENDED
        .wait_timeout_while(state, timeout, |state| {
            state.queued.values().any(is_awaited)
        })
        .unwrap_or_else(PoisonError::into_inner);
    let left = Vec::from_iter(state.queued.values().copied());
    let failed = std::mem::take(&mut state.failed);
    drop(state);

    for (line, thread) in left.iter().take(LISTED) {
        let stage = if thread.is_some() { "ended" } else { "begun" };
        print(format_args!(
            "at exit, the host function at {line} had not {stage}"
        ));
    }
    if !left.is_empty() {
        print(format_args!(
            "host functions left undone: {}; `sync` their streams first, or set {SETTING} to wait \
             longer than {timeout:?}",
            left.len()
        ));
    }
    failed
        .iter()
        .filter_map(Weak::upgrade)
        .for_each(|runtime| runtime.print_unreported());
}

impl Runtime {
    fn print_unreported(&self) {
        for failure in self.unreported_errors() {
            print(format_args!(
                "work on the host failed, and nothing waited for it: {}",
                failure.error
            ));
        }
    }
}

/// No call can return these errors any more.
impl Drop for Runtime {
    fn drop(&mut self) {
        // The unit tests' locks do not work while their scheduler unwinds.
        if !cfg!(test) {
            self.print_unreported();
        }
    }
}
