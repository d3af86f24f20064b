//! The order and the life of calls among ranks in one process.

use std::time::Duration;

use gpulane::mock::Link;
use gpulane::{Collective, ErrorKind, Reduce, Result};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};
use crate::simulated::{on_both_paths, ranks, simulator, sum};

pub fn tests() -> Vec<Trial> {
    tests![
        a_bad_call_is_refused_and_takes_no_number,
        a_split_orders_each_colour_by_key,
        asking_again_gives_the_same_communicator_until_it_fails,
        queued_calls_finish_after_all_handles_are_dropped,
        a_mismatch_among_1024_ranks_names_the_odd_one,
        a_lone_ranks_calls_keep_their_order_with_and_without_a_gate,
        a_call_with_no_gate_waits_for_the_one_before_it_on_another_stream,
        a_send_that_sets_off_a_long_chain_does_not_overflow_the_stack,
    ]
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

fn a_mismatch_among_1024_ranks_names_the_odd_one() -> Result<()> {
    let ranks = ranks(&simulator(1024, false).build(), 600)?;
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

fn a_lone_ranks_calls_keep_their_order_with_and_without_a_gate() -> Result<()> {
    simulator(1, false).check(|mock| {
        let (world, main) = &ranks(mock, 600)?[0];
        let side = world.device().stream("side")?;
        let first = sum(world, main, &[1])?;
        let hold = main.hold()?;
        let (held, behind) = (sum(world, main, &[2])?, sum(world, &side, &[3])?);
        assert_eq!(first.wait()?, [1]);
        mock.sleep(Duration::from_secs(1));
        assert!(!behind.is_done()?);
        drop(hold);
        assert_eq!([held.wait()?, behind.wait()?], [[2], [3]]);

        let on_each = |stream| (0..40).try_for_each(|_| sum(world, stream, &[4]).map(drop));
        mock.scope(|scope| {
            let other = scope.spawn(|| on_each(&side));
            on_each(main).and(other.join())
        })?;
        main.sync().and(side.sync())
    });
    Ok(())
}

fn a_call_with_no_gate_waits_for_the_one_before_it_on_another_stream() -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let mock = simulator(1, false).latency(Link::Local, SECOND).build();
    let (world, main) = &ranks(&mock, 600)?[0];
    let side = world.device().stream("side")?;
    let ready = side.zeros::<u8>(1)?;
    side.sync()?;
    let start = mock.now();
    // Filling this buffer takes a second.
    world.all_reduce(main, main.zeros::<u8>(1)?, Reduce::Sum)?;
    world.all_reduce(&side, ready, Reduce::Sum)?;
    side.sync()?;
    assert!(mock.now() >= start + SECOND);
    Ok(())
}

fn a_send_that_sets_off_a_long_chain_does_not_overflow_the_stack() -> Result<()> {
    const SIZE: usize = 300;
    let chain = || {
        let ranks = ranks(&simulator(SIZE, false).build(), 600)?;
        let pass_on = |(rank, stream): &(Collective, gpulane::Stream)| {
            let (at, mut x) = (rank.rank(), stream.upload(&[rank.rank() + 7])?);
            if at > 0 {
                rank.receive(stream, &mut x, at - 1)?;
            }
            if at + 1 < SIZE {
                rank.send(stream, &x, at + 1)?;
            }
            stream.download(&x)
        };
        let passed = ranks
            .iter()
            .rev()
            .map(pass_on)
            .collect::<Result<Vec<_>>>()?;
        (passed.into_iter()).try_for_each(|x| x.wait().map(|x| assert_eq!(x, [7])))
    };
    let thread = std::thread::Builder::new().stack_size(512 << 10);
    thread.spawn(chain)?.join().unwrap()
}
