//! Cases on the handles that programs use.

mod arguments;
mod collectives;
mod disagreement;
mod external;
mod failure;
mod futures;
mod host_functions;
mod kernels;
mod lifetime;
mod mirrored;
mod observation;
mod order;
mod pool;
mod ranges;
mod time;
mod transfers;
mod waits;
mod wgsl;

pub(crate) const CASES: &[&[crate::Case]] = &[
    order::CASES,
    observation::CASES,
    waits::CASES,
    host_functions::CASES,
    futures::CASES,
    lifetime::CASES,
    transfers::CASES,
    arguments::CASES,
    pool::CASES,
    kernels::CASES,
    wgsl::CASES,
    failure::CASES,
    time::CASES,
    ranges::CASES,
    mirrored::CASES,
    external::CASES,
    collectives::CASES,
    disagreement::CASES,
];
