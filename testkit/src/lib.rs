//! What gpulane's tests and benchmarks share. This crate is not published.

pub mod heap;
mod null;

pub use null::Null;
