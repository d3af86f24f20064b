//! A stack deep enough for any source within the limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::{Error, ErrorKind};

/// Only address space: pages are touched as deep as the source goes. An unoptimised naga takes
/// tens of kilobytes for each level of syntax.
const STACK_BYTES: usize = 128 << 20;

/// Tells other threads whether one thread is in [`on_compiler_stack`], where it only seems blocked.
#[derive(Clone, Debug, Default)]
pub struct Compiling(Arc<AtomicBool>);

impl Compiling {
    /// The flag of the calling thread.
    pub fn of_this_thread() -> Self {
        thread_local! {
            static FLAG: Compiling = Compiling::default();
        }
        FLAG.try_with(Self::clone).unwrap_or_default()
    }

    /// Whether its thread is compiling now.
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Runs `work` on a thread whose stack is deep enough to compile any accepted source.
///
/// Compilers recurse over the syntax tree, and the caller's stack may be small. A backend that
/// hands [`Program::source`](crate::Program::source) to another compiler should do so in here.
/// A panic in `work` comes back as an error.
pub fn on_compiler_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, Error> {
    let Compiling(flag) = Compiling::of_this_thread();
    flag.store(true, Ordering::Relaxed);
    let outcome = thread::scope(|scope| {
        let builder = thread::Builder::new()
            .name("wgsl compiler".into())
            .stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, work).map_err(|cause| {
            Error::new(
                ErrorKind::Limit,
                format!("cannot start the WGSL compiler's thread: {cause}"),
            )
        })?;
        thread.join().map_err(|payload| {
            let cause = payload.downcast_ref::<String>().map(String::as_str);
            let cause = cause
                .or(payload.downcast_ref::<&str>().copied())
                .unwrap_or("no message");
            Error::new(
                ErrorKind::Unsupported,
                format!("the WGSL compiler failed on this source: {cause}"),
            )
            .help("this is a bug in the compiler; please report it with the source")
        })
    });
    flag.store(false, Ordering::Relaxed);
    outcome
}
