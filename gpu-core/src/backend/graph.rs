use std::any::Any;
use std::fmt::Debug;

use super::OwnedOp;

/// Operations that a device has prepared to run as one, through [`Op::Graph`](super::Op::Graph).
///
/// It may be submitted to any streams of its device, from several threads at once, and may be
/// dropped while it still runs.
pub trait Graph: Any + Debug + Send + Sync {}

/// What a new [`Graph`] should do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GraphDescriptor<'a> {
    /// The operations, in order. None is a write of host bytes, a graph, or a copy between devices.
    pub ops: &'a [OwnedOp],
}

impl<'a> GraphDescriptor<'a> {
    /// A graph that does `ops` in order.
    pub fn new(ops: &'a [OwnedOp]) -> Self {
        Self { ops }
    }
}
