//! Work for the end of the process.

/// Has `handler` run at a normal exit. Handlers run newest first, so before those of every library
/// that is loaded by now.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: this is the C library's signature on every platform, and any function may be passed.
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(handler);
}
