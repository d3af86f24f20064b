//! Collectives, through the safe handles.

pub(super) mod disagreement;
pub(super) mod order;
pub(super) mod results;
