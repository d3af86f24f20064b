//! The contract, under each kind of schedule and with the least that a backend may offer.

use gpu_conformance::Subject;
use gpu_core::Capability;
use gpu_mock::{Builder, Mock, Schedule};

fn subject(name: &str, configure: fn(Builder) -> Builder) -> Subject {
    Subject::new(name, move || Ok(configure(Mock::builder()).backend()))
}

gpu_conformance::suite!(
    subject("latest", |mock| mock.devices(3).schedule(Schedule::Latest)),
    subject("random", |mock| mock.devices(3).seed(1)).seed(1),
    subject("bare", |mock| mock
        .devices(2)
        .schedule(Schedule::Earliest)
        .strictest()
        .without(Capability::NativeKernels)
        .without_collectives())
    .seed(2),
);
