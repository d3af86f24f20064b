//! Ranks in one process, on the simulator's own collectives and through the host.

use std::time::Duration;

use gpulane::mock::{Builder, Mock};
use gpulane::{Collective, CommunicatorOptions, ErrorKind, Reduce, Result, Stream};
use libtest_mimic::Trial;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::harness::{assert_error, tests};
use crate::model::{Case, NUMBERS, OPERATIONS, Operation, REDUCTIONS};

pub fn tests() -> Vec<Trial> {
    tests![
        every_operation_gives_its_sequential_result,
        every_kind_of_mismatch_is_reported_on_all_ranks,
        a_mismatch_names_the_call_the_odd_rank_and_both_source_lines,
        a_mismatch_leaves_the_results_of_earlier_calls_good,
        a_mismatch_in_a_group_names_the_call_within_it,
        a_send_must_match_its_receive,
        a_bad_call_is_refused_and_takes_no_number,
        one_ranks_calls_run_in_order_across_streams,
        a_barrier_holds_every_stream_until_the_last_arrives,
        a_timeout_says_who_is_behind_and_where,
        a_timeout_names_a_rank_whose_stream_is_held,
        survivors_regroup_and_carry_on,
        a_split_orders_each_colour_by_key,
        asking_again_gives_the_same_communicator_until_it_fails,
        queued_calls_finish_after_all_handles_are_dropped,
        a_thousand_and_twenty_four_ranks_agree_and_reduce,
    ]
}

fn simulator(size: usize, through_host: bool) -> Builder {
    let builder = Mock::builder().devices(size).schedules(8);
    if through_host {
        builder.without_collectives()
    } else {
        builder
    }
}

/// Runs `test` under several schedules, on both paths for the data.
fn on_both_paths(
    size: usize,
    test: impl Fn(&[(Collective, Stream)]) -> Result<()> + Sync,
) -> Result<()> {
    for through_host in [false, true] {
        simulator(size, through_host).check(|mock| test(&ranks(mock, 600)?));
    }
    Ok(())
}

fn ranks(mock: &Mock, timeout_seconds: u64) -> Result<Vec<(Collective, Stream)>> {
    let options = CommunicatorOptions::default().with_timeout(Duration::from_secs(timeout_seconds));
    Collective::connect(&mock.devices()?, &options)?
        .into_iter()
        .map(|rank| Ok((rank.clone(), rank.device().stream("main")?)))
        .collect()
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

fn sum(rank: &Collective, stream: &Stream, values: &[i32]) -> Result<gpulane::Pending<Vec<i32>>> {
    let mut buffer = stream.upload(values)?;
    rank.all_reduce(stream, &mut buffer, Reduce::Sum)?;
    stream.download(&buffer)
}

fn a_mismatch_names_the_call_the_odd_rank_and_both_source_lines() -> Result<()> {
    on_both_paths(3, |ranks| {
        ranks
            .iter()
            .try_for_each(|(rank, stream)| rank.barrier(stream))?;
        let ((rank, stream), six) = (&ranks[1], ranks[1].1.zeros::<f32>(6)?);
        let (odd, line) = (rank.all_reduce(stream, six, Reduce::Sum), line!());
        let others = [0, 2].map(|at| {
            ranks[at]
                .0
                .all_reduce(&ranks[at].1, ranks[at].1.zeros::<f32>(4)?, Reduce::Sum)
        });
        let odd_line = format!(
            "\n  rank 1: all_reduce (sum) of 6 f32 at {}:{line}\n",
            file!()
        );
        assert!(odd.is_ok() && others[0].is_ok() && others[1].is_err());
        for (_, stream) in ranks {
            assert_error(
                stream.sync(),
                ErrorKind::Mismatch,
                &[
                    "collective call 2",
                    &odd_line,
                    "\n  ranks 0, 2: all_reduce (sum) of 4 f32 at tests/",
                ],
            );
        }
        Ok(())
    })
}

fn a_mismatch_leaves_the_results_of_earlier_calls_good() -> Result<()> {
    simulator(2, false).check(|mock| {
        let ranks = ranks(mock, 600)?;
        let earlier = ranks
            .iter()
            .map(|(rank, stream)| sum(rank, stream, &[3]))
            .collect::<Result<Vec<_>>>()?;
        let first = sum(&ranks[0].0, &ranks[0].1, &[1])?;
        assert_error(
            sum(&ranks[1].0, &ranks[1].1, &[1, 2]),
            ErrorKind::Mismatch,
            &[],
        );
        assert_error(first.wait(), ErrorKind::Mismatch, &[]);
        earlier
            .into_iter()
            .try_for_each(|sum| sum.wait().map(|sum| assert_eq!(sum, [6])))
    });
    Ok(())
}

fn a_mismatch_in_a_group_names_the_call_within_it() -> Result<()> {
    on_both_paths(2, |ranks| {
        let outcomes = ranks.iter().map(|(rank, stream)| {
            let len = |at: usize| if at == 30 { 5 + rank.rank() } else { 2 };
            rank.group(stream, |group| {
                (0..40)
                    .try_for_each(|at| group.all_reduce(stream.zeros::<u8>(len(at))?, Reduce::Max))
            })
        });
        let last = outcomes.collect::<Vec<_>>().remove(1);
        assert_error(
            last,
            ErrorKind::Mismatch,
            &[
                "5 u8 (call 31 in a group of 40)",
                "6 u8 (call 31 in a group of 40)",
            ],
        );
        Ok(())
    })
}

fn a_send_must_match_its_receive() -> Result<()> {
    on_both_paths(3, |ranks| {
        let [_, (sender, out), (receiver, into)] = ranks else {
            unreachable!()
        };
        let mut got = into.zeros::<u32>(2)?;
        sender.send(out, out.upload(&[7u32, 8])?, 2)?;
        receiver.receive(into, &mut got, 1)?;
        assert_eq!(into.download(&got)?.wait()?, [7, 8]);
        sender.send(out, out.upload(&[7u32, 8, 9])?, 2)?;
        let parts = [
            "send 2 from rank 1 to rank 2",
            "send of 3 u32",
            "receive of 2 u32",
        ];
        assert_error(
            receiver.receive(into, &mut got, 1),
            ErrorKind::Mismatch,
            &parts,
        );
        assert_error(out.sync(), ErrorKind::Mismatch, &parts);
        Ok(())
    })
}

fn a_bad_call_is_refused_and_takes_no_number() -> Result<()> {
    on_both_paths(2, |ranks| {
        let [(rank, stream), (other, elsewhere)] = ranks else {
            unreachable!()
        };
        let (three, mut four) = (stream.zeros::<f32>(3)?, stream.zeros::<f32>(4)?);
        let invalid =
            |outcome: Result<()>, part| assert_error(outcome, ErrorKind::InvalidArgument, &[part]);
        invalid(rank.broadcast(stream, &mut four, 2), "no rank 2");
        invalid(
            rank.all_reduce_into(stream, &three, &mut four, Reduce::Sum),
            "has 4 elements, but this call needs 3",
        );
        invalid(rank.all_gather_into(stream, &three, &mut four), "needs 6");
        invalid(
            rank.all_gather(stream, four.slice_mut(..3)?),
            "equal shares for 2 ranks",
        );
        invalid(rank.send(stream, &three, 0), "itself");
        invalid(
            rank.tagged(&"x".repeat(257)).barrier(stream),
            "at most 256 bytes",
        );
        invalid(
            rank.group(stream, |group| {
                group.send(four.slice(..3)?, 1)?;
                group.receive(four.slice_mut(2..)?, 1)
            }),
            "same elements",
        );
        assert_error(
            rank.all_reduce(elsewhere, &mut four, Reduce::Sum),
            ErrorKind::WrongDevice,
            &["rank 0 is on mock:0"],
        );
        assert_error(
            other.all_reduce(elsewhere, &mut four, Reduce::Sum),
            ErrorKind::WrongDevice,
            &["mock:0"],
        );
        assert_error(
            rank.all_reduce(stream, stream.zeros::<i16>(1)?, Reduce::Sum),
            ErrorKind::Unsupported,
            &["i16"],
        );
        let sums = [sum(rank, stream, &[1])?, sum(other, elsewhere, &[2])?];
        sums.into_iter()
            .try_for_each(|sum| sum.wait().map(|sum| assert_eq!(sum, [3])))
    })
}

fn one_ranks_calls_run_in_order_across_streams() -> Result<()> {
    on_both_paths(2, |ranks| {
        let side = ranks[0].0.device().stream("side")?;
        let hold = ranks[0].1.hold()?;
        let mut sums = vec![
            sum(&ranks[0].0, &ranks[0].1, &[1])?,
            sum(&ranks[0].0, &side, &[10])?,
        ];
        sums.extend([
            sum(&ranks[1].0, &ranks[1].1, &[2])?,
            sum(&ranks[1].0, &ranks[1].1, &[20])?,
        ]);
        assert!(!sums[1].is_done()?);
        drop(hold);
        assert_eq!(
            sums.into_iter()
                .map(|sum| sum.wait())
                .collect::<Result<Vec<_>>>()?,
            [[3], [30], [3], [30]]
        );
        Ok(())
    })
}

fn a_barrier_holds_every_stream_until_the_last_arrives() -> Result<()> {
    on_both_paths(3, |ranks| {
        let hold = ranks[2].1.hold()?;
        ranks
            .iter()
            .try_for_each(|(rank, stream)| rank.barrier(stream))?;
        let passed = ranks[0].1.record()?;
        assert!((0..100).all(|_| passed.is_done().is_ok_and(|done| !done)));
        drop(hold);
        passed.wait()
    })
}

fn a_timeout_says_who_is_behind_and_where() -> Result<()> {
    let ranks = ranks(&simulator(3, false).build(), 1)?;
    ranks
        .iter()
        .try_for_each(|(rank, stream)| rank.tagged("warm-up").barrier(stream))?;
    let sums = [0, 2].map(|at| sum(&ranks[at].0, &ranks[at].1, &[1]));
    for sum in sums {
        let parts = [
            "call 2, all_reduce",
            "rank 1: has not made the call",
            "last calls of rank 1:\n  call 1, barrier tagged \"warm-up\" at tests/",
        ];
        assert_error(sum?.wait(), ErrorKind::Timeout, &parts);
    }
    assert_eq!(ranks[0].0.lost_ranks(), [1]);
    assert_error(
        ranks[1].0.barrier(&ranks[1].1),
        ErrorKind::Timeout,
        &["rank 1"],
    );
    Ok(())
}

fn a_timeout_names_a_rank_whose_stream_is_held() -> Result<()> {
    let ranks = ranks(&simulator(2, false).build(), 1)?;
    let _hold = ranks[1].1.hold()?;
    ranks
        .iter()
        .try_for_each(|(rank, stream)| rank.barrier(stream))?;
    assert_error(
        ranks[0].1.sync(),
        ErrorKind::Timeout,
        &["rank 1: has made the call, but its stream is held"],
    );
    Ok(())
}

fn survivors_regroup_and_carry_on() -> Result<()> {
    for through_host in [false, true] {
        simulator(3, through_host).check(|mock| {
            let mut ranks = ranks(mock, 600)?;
            let pending = sum(&ranks[0].0, &ranks[0].1, &[1])?;
            ranks.remove(1);
            assert_error(pending.wait(), ErrorKind::PeerLost, &["rank 1 has left"]);
            assert_eq!(ranks[1].0.lost_ranks(), [1]);
            let carry_on = |(old, _): &(Collective, Stream)| {
                let new = old.regroup(&[2, 0])?;
                assert_eq!((new.rank(), new.size()), (usize::from(old.rank() == 0), 2));
                sum(
                    &new,
                    &new.device().stream("again")?,
                    &[old.rank() as i32 + 1],
                )
            };
            let sums = ranks.iter().map(carry_on).collect::<Result<Vec<_>>>()?;
            sums.into_iter()
                .try_for_each(|sum| sum.wait().map(|sum| assert_eq!(sum, [4])))
        });
    }
    Ok(())
}

/// Even and odd ranks part, each in reverse order, and the last rank joins neither.
pub fn split_and_gather(world: &Collective) -> Result<()> {
    let (rank, last) = (world.rank(), world.size() - 1);
    let Some(half) = world.split((rank < last).then_some(rank % 2), last - rank)? else {
        assert_eq!(rank, last);
        return Ok(());
    };
    let stream = half.device().stream("half")?;
    let mut all = stream.empty::<u64>(half.size())?;
    half.all_gather_into(&stream, stream.upload(&[rank as u64])?, &mut all)?;
    let expected: Vec<_> = (0..last as u64)
        .rev()
        .filter(|other| other % 2 == rank as u64 % 2)
        .collect();
    assert_eq!(stream.download(&all)?.wait()?, expected);
    assert_eq!(expected[half.rank()], rank as u64);
    Ok(())
}

fn a_split_orders_each_colour_by_key() -> Result<()> {
    for through_host in [false, true] {
        simulator(6, through_host).check(|mock| mock.ranks(split_and_gather).into_iter().collect());
    }
    Ok(())
}

fn asking_again_gives_the_same_communicator_until_it_fails() -> Result<()> {
    let devices = simulator(2, false).build().devices()?;
    let streams = devices
        .iter()
        .map(|device| device.stream("main"))
        .collect::<Result<Vec<_>>>()?;
    let (first, second) = (Collective::local(&devices)?, Collective::local(&devices)?);
    let sums = [
        sum(&first[0], &streams[0], &[1])?,
        sum(&second[1], &streams[1], &[2])?,
    ];
    sums.into_iter()
        .try_for_each(|sum| sum.wait().map(|sum| assert_eq!(sum, [3])))?;

    first[0].barrier(&streams[0])?;
    assert_error(
        sum(&first[1], &streams[1], &[2]),
        ErrorKind::Mismatch,
        &["call 2"],
    );
    assert_error(second[0].check(), ErrorKind::Mismatch, &[]);
    Collective::local(&devices)?[0].check()?;
    assert_error(
        Collective::local(&[]),
        ErrorKind::InvalidArgument,
        &["at least one"],
    );
    assert_error(
        Collective::local(&[devices[0].clone(), devices[0].clone()]),
        ErrorKind::InvalidArgument,
        &["twice"],
    );
    Ok(())
}

fn queued_calls_finish_after_all_handles_are_dropped() -> Result<()> {
    for through_host in [false, true] {
        simulator(2, through_host).check(|mock| {
            let ranks = ranks(mock, 600)?;
            let hold = ranks[0].1.hold()?;
            let sums = ranks
                .into_iter()
                .map(|(rank, stream)| sum(&rank, &stream, &[4]))
                .collect::<Result<Vec<_>>>()?;
            drop(hold);
            sums.into_iter()
                .try_for_each(|sum| sum.wait().map(|sum| assert_eq!(sum, [8])))
        });
    }
    Ok(())
}

fn a_thousand_and_twenty_four_ranks_agree_and_reduce() -> Result<()> {
    let ranks = ranks(&simulator(1024, false).build(), 600)?;
    let sums = ranks
        .iter()
        .map(|(rank, stream)| sum(rank, stream, &[rank.rank() as i32]))
        .collect::<Result<Vec<_>>>()?;
    sums.into_iter()
        .try_for_each(|sum| sum.wait().map(|sum| assert_eq!(sum, [1023 * 512])))?;

    let mut outcomes: Vec<_> = ranks
        .iter()
        .map(|(rank, stream)| sum(rank, stream, &vec![0; 1 + usize::from(rank.rank() == 777)]))
        .collect();
    assert_error(
        outcomes.remove(5)?.wait(),
        ErrorKind::Mismatch,
        &[
            "\n  rank 777: all_reduce (sum) of 2 i32",
            "7 and 1015 more: ",
        ],
    );
    Ok(())
}
