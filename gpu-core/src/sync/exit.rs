//! Work for the end of the process.

use std::process;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::lock;

/// Those that have not run, oldest first.
static HANDLERS: Mutex<Vec<extern "C" fn()>> = Mutex::new(Vec::new());

/// The process that they belong to.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Has `handler` run at a normal exit of this process. Handlers run newest first, so before those of
/// every library that is loaded by now.
///
/// A forked child does not run it. That has none of the threads, and maybe a lock that one of them held.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: this is the C library's signature on every platform, and any function may be passed.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn run_one() {
        take_newest().inspect(|handler| handler());
    }
    let mut handlers = lock(&HANDLERS);
    if OWNER.swap(process::id(), Relaxed) != process::id() {
        handlers.clear();
    }
    handlers.push(handler);
    atexit(run_one);
}

/// Runs them all now, ahead of every other library's. The process must be exiting.
pub fn run_exit_handlers() {
    std::iter::from_fn(take_newest).for_each(|handler| handler());
}

fn take_newest() -> Option<extern "C" fn()> {
    (OWNER.load(Relaxed) == process::id()).then(|| lock(&HANDLERS).pop())?
}
