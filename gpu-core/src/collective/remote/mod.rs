//! Ranks in other processes.
//!
//! Processes find each other once (`rendezvous`) and can then send messages (`message`) to any other
//! over TCP (`mesh`). Each communicator is a `session` on that mesh, with its ranks arranged in a
//! tree. Only agreement and news of failure travel this way, unless the backend has no collectives.

mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod join;
mod listener;
mod mesh;
mod message;
mod rendezvous;
mod session;
mod watchdog;

pub(super) use message::Message;
pub use rendezvous::{Invitation, Meeting};
pub(super) use session::Session;
pub(super) use watchdog::Remote;
