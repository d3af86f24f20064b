//! Simulated GPUs that find concurrency bugs in `cargo test`, the same way every time.
//!
//! A [`Mock`] has any number of devices with real data. Its work truly runs later, in an order that
//! a [`Schedule`] picks, on a virtual clock. [`Builder::check`] runs a closure under many schedules,
//! and a failure prints the line that replays it.
//!
//! ```
//! use gpu_mock::Mock;
//!
//! Mock::builder().devices(2).check(|mock| {
//!     let (first, second) = (mock.device(0)?.stream("a")?, mock.device(1)?.stream("b")?);
//!     let x = first.upload(&[1, 2, 3])?;
//!     let mut y = second.empty::<i32>(3)?;
//!     second.copy(&x, &mut y)?;
//!     assert_eq!(second.download(&y)?.wait()?, [1, 2, 3]);
//!     Ok(())
//! });
//! ```
//!
//! # What it finds
//!
//! - Reads of memory that was never written, by the host or by a kernel.
//! - Deadlocks among the threads that it started, with each thread's chain of waits.
//! - Buffers that are still alive at the end of a `check`.
//! - In a WGSL kernel: races between invocations, indices out of range, endless loops and the
//!   other [`Hazard`]s.
//! - A native kernel's closure that asks for what the kernel did not declare.
//! - Error paths that panic, leak or hang: see [`Fault`] and [`Builder::fail_each_step`].
//! - Bugs in gpulane itself. The simulator checks the order of what reaches it with code of its own.
//!
//! # What it cannot see
//!
//! - Native code. It runs the kernel's closure or its WGSL twin, and trusts them to be the same.
//! - Races between host threads that are not gpulane calls: it switches threads only at those calls,
//!   and at the lock, barrier and channel of [`sync`].
//! - Threads that it did not start. They work, but no seed replays them, and while one that has used
//!   the simulator lives, no deadlock can be proved.
//! - Every schedule. It samples them.
//! - Real speed. The clock adds up the costs that you set.

/// `Error::new` with a kind's bare name and a format string.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        gpu_core::Error::new(gpu_core::ErrorKind::$kind, format_args!($($text)+))
    };
}

mod backend;
mod builder;
mod check;
mod clock;
mod cost;
mod fault;
mod machine;
mod mock;
mod reentry;
mod report;
mod schedule;
mod spans;
pub mod sync;
mod threads;
mod topology;
mod trace;

pub use builder::Builder;
pub use check::{FailedStep, Failure};
pub use cost::Link;
pub use fault::Fault;
pub use gpu_wgsl::interpreter::Hazard;
pub use mock::Mock;
pub use schedule::Schedule;
pub use threads::{JoinHandle, Scope};
pub use trace::{InferredWait, Operation, OperationKind, Trace};
