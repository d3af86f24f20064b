//! What gpulane's tests and benchmarks share. This crate is not published.

mod null;

pub use null::Null;
