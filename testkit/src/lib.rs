//! What gpulane's tests and benchmarks share. This crate is not published.

pub mod fake_cuda;
#[cfg(feature = "harness")]
pub mod harness;
pub mod heap;
mod null;
pub mod timing;

pub use null::Null;
