//! Random calls, against the sequential model and against each other.

use gpulane::{Collective, ErrorKind, Result, Stream};
use libtest_mimic::Trial;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::harness::{assert_error, tests};
use crate::model::{Case, NUMBERS, OPERATIONS, Operation, REDUCTIONS};
use crate::simulated::{ranks, simulator};

pub fn tests() -> Vec<Trial> {
    tests![
        every_operation_gives_its_sequential_result,
        every_kind_of_mismatch_is_reported_on_all_ranks,
    ]
}

fn case(size: usize) -> impl Strategy<Value = Case> {
    (
        select(&OPERATIONS[..]),
        any::<bool>(),
        select(&NUMBERS[..]),
        select(&REDUCTIONS[..]),
        0..size,
        0..6usize,
    )
        .prop_map(|(operation, in_place, number, reduce, root, count)| Case {
            operation,
            in_place,
            number,
            reduce,
            root,
            count,
        })
}

fn property<S: Strategy>(
    cases: u32,
    strategy: S,
    test: impl Fn(S::Value) -> Result<()>,
) -> Result<()> {
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |value| Ok(test(value)?));
    outcome.map_err(|failure| gpulane::Error::other(failure.to_string()))
}

fn every_operation_gives_its_sequential_result() -> Result<()> {
    let programs = (1..6usize).prop_flat_map(|size| {
        (
            Just(size),
            prop::collection::vec(case(size), 1..8),
            any::<(bool, u64)>(),
        )
    });
    property(600, programs, |(size, cases, (through_host, seed))| {
        let ranks = ranks(&simulator(size, through_host).seed(seed).build(), 600)?;
        // Each rank queues its whole program before the next has made a call.
        let checks = ranks
            .iter()
            .flat_map(|(rank, stream)| cases.iter().map(|case| case.queue(rank, stream)));
        checks
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .try_for_each(|check| check())
    })
}

fn every_kind_of_mismatch_is_reported_on_all_ranks() -> Result<()> {
    let programs = (2..6usize).prop_flat_map(|size| {
        (
            Just(size),
            0..size,
            case(size),
            case(size),
            0..6,
            any::<(bool, u64)>(),
        )
    });
    let programs = programs.prop_filter_map(
        "the ranks must differ",
        |(size, odd, usual, other, field, run)| {
            let (changed, tag) = match field {
                0 => (
                    Case {
                        operation: other.operation,
                        ..usual
                    },
                    false,
                ),
                1 => (
                    Case {
                        count: other.count,
                        ..usual
                    },
                    false,
                ),
                2 => (
                    Case {
                        number: other.number,
                        ..usual
                    },
                    false,
                ),
                3 if usual.reduces() => (
                    Case {
                        reduce: other.reduce,
                        ..usual
                    },
                    false,
                ),
                4 if usual.has_root() => (
                    Case {
                        root: other.root,
                        ..usual
                    },
                    false,
                ),
                _ => (usual, true),
            };
            let both_collective =
                usual.operation != Operation::Ring && changed.operation != Operation::Ring;
            ((changed != usual || tag) && both_collective)
                .then_some((size, odd, usual, changed, tag, run))
        },
    );
    property(
        600,
        programs,
        |(size, odd, usual, changed, tag, (through_host, seed))| {
            let ranks = ranks(&simulator(size, through_host).seed(seed).build(), 600)?;
            let queue = |(rank, stream): &(Collective, Stream)| match (rank.rank() == odd, tag) {
                (true, true) => usual.queue(&rank.tagged("odd"), stream),
                (true, false) => changed.queue(rank, stream),
                (false, _) => usual.queue(rank, stream),
            };
            for queued in ranks.iter().map(queue).collect::<Vec<_>>() {
                assert_error(
                    queued.and_then(|check| check()),
                    ErrorKind::Mismatch,
                    &["call 1", &format!("rank {odd}: ")],
                );
            }
            Ok(())
        },
    )
}
