//! The core's part in a profile: it credits work to the range that queued it, and finds out when
//! that work ran.
//!
//! Each call's [`Origin`](crate::backend::Origin) carries a [`Credit`], so held work keeps its range
//! whichever thread issues it (`credit`). Work that goes to the backend (`hooks`) gets a [`Ticket`],
//! on which the backend's tracer, or else a pair of timestamps (`stopwatch`), reports. The records go
//! to an [`Observer`](observer::Observer), which `gpu-profile` supplies.

mod credit;
mod hooks;
mod modules;
pub mod observer;
mod session;
mod stopwatch;
mod ticket;

pub(crate) use credit::Credit;
pub use credit::{Workload, WorkloadGuard};
pub(crate) use hooks::{
    allocated, blocked, collective, external, staged_collective, submit, submit_aside, waited,
};
pub(crate) use modules::loaded;
pub(crate) use session::opened;
pub use ticket::{Ticket, Witness};
