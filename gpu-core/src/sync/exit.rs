//! Work for the end of the process.

use std::sync::Mutex;

use super::lock;

/// Those that have not run, oldest first.
static HANDLERS: Mutex<Vec<extern "C" fn()>> = Mutex::new(Vec::new());

/// Has `handler` run at a normal exit. Handlers run newest first, so before those of every library
/// that is loaded by now.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: this is the C library's signature on every platform, and any function may be passed.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn run_one() {
        take_newest().inspect(|handler| handler());
    }
    let mut handlers = lock(&HANDLERS);
    handlers.push(handler);
    atexit(run_one);
}

/// Runs them all now, ahead of every other library's. The process must be exiting.
pub fn run_exit_handlers() {
    std::iter::from_fn(take_newest).for_each(|handler| handler());
}

fn take_newest() -> Option<extern "C" fn()> {
    lock(&HANDLERS).pop()
}
