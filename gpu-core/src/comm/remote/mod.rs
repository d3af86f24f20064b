//! Ranks in other processes.
//!
//! `gpu-net` connects the processes. Each communicator is a `session` on its mesh, with the ranks
//! arranged in a tree. Only votes and news of failure travel this way (`message`), unless the backend
//! has no collectives.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod join;
mod message;
mod session;
mod watchdog;

pub(crate) use message::Message;
pub(crate) use session::{Recipient, Session};
pub(crate) use watchdog::Remote;
