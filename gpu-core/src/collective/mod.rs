//! Operations that several ranks do together.

mod reduce;

pub use reduce::Reduce;
