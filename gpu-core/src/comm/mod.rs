//! Communicators: how a rank's collective calls are agreed, launched, watched and failed.
//!
//! A call, or a group of calls, is a *round*. It stops its stream at a gate while the ranks vote
//! (`start`). An agreed round goes to the backend (`native`), or through the host if the backend has
//! no collectives (`staged`). A round that needs no vote skips the gate if its stream is not held.
//!
//! A round that passes its `deadline`, or needs a rank that is gone (`departure`), fails the
//! communicator (`failure`). Ranks in other processes are reached through `remote`.

mod arithmetic;
pub(crate) mod call;
mod communicator;
mod deadline;
mod departure;
mod failure;
mod native;
mod options;
pub(crate) mod remote;
mod round;
mod staged;
mod start;

pub(crate) use communicator::{Communicator, RankHandle};
