//! Cases on the backend's own traits, with no core in between to mask a fault.

mod collectives;
mod events;
mod failure;
mod kernels;
mod memory;
mod rig;

pub(crate) const CASES: &[&[crate::Case]] = &[
    events::CASES,
    memory::CASES,
    kernels::CASES,
    failure::CASES,
    collectives::CASES,
];
