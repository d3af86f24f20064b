//! The suite on the backends that live here.

#[expect(
    dead_code,
    reason = "the table is for the tests that give the backend a fault"
)]
#[path = "../faulty/faults.rs"]
mod faults;
#[path = "../faulty/lazy.rs"]
mod lazy;
mod minimal;
#[path = "../faulty/work.rs"]
mod work;

use std::sync::Arc;

use gpu_conformance::Subject;

gpu_conformance::suite!(
    Subject::new("minimal", || Ok(Arc::new(minimal::Minimal))),
    Subject::new("lazy", || lazy::Lazy::open(None))
        .programs(1500)
        .seed(1),
);
