//! The contract of gpulane as tests that any backend can run.
//!
//! Give a test target `harness = false`, and make this its whole source:
//!
//! ```no_run
//! # use std::sync::Arc;
//! # fn open() -> gpu_core::Result<Arc<dyn gpu_core::backend::Backend>> { unimplemented!() }
//! gpu_conformance::suite!(gpu_conformance::Subject::new("mine", open));
//! ```
//!
//! There are three tiers. `raw` cases call the backend's traits directly, since the core would mask
//! some faults. `safe` cases use the handles that programs use, and so do the random `programs`,
//! whose every value and every `Race` a sequential model predicts.

#[macro_use]
mod check;
#[macro_use]
mod case;

mod catalog;
mod harness;
mod host;
mod kernels;
mod lab;
mod probe;
mod programs;
mod raw;
mod rule;
mod safe;
mod subject;
mod worker;
mod world;

pub use case::{Case, Outcome};
pub use catalog::cases;
pub use harness::run_as_tests;
pub use rule::Rule;
pub use subject::Subject;
pub use worker::{Workers, serve_if_worker};

/// Defines a `main` that runs the suite on each [`Subject`], as one named test for each case.
#[macro_export]
macro_rules! suite {
    ($($subject:expr),+ $(,)?) => {
        fn main() -> ::std::process::ExitCode {
            $crate::run_as_tests(::std::vec![$($subject),+])
        }
    };
}
