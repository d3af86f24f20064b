//! Ranks in other processes.
//!
//! Processes find each other once (`rendezvous`) and can then send messages (`message`) to any other
//! over TCP (`mesh`). Each communicator is a `session` on that mesh, with its ranks arranged in a
//! tree. Only agreement and news of failure travel this way, unless the backend has no collectives.

pub(crate) mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod join;
pub(crate) mod listener;
pub(crate) mod mesh;
pub(crate) mod message;
mod session;
mod watchdog;

pub(crate) use message::Message;
pub(crate) use session::{Recipient, Session};
pub(crate) use watchdog::Remote;
