//! What the errors of local ranks say, and what is left after them.

use gpulane::{Collective, ErrorKind, Reduce, Result, Stream};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};
use crate::simulated::{on_both_paths, ranks, simulator, sum};

pub fn tests() -> Vec<Trial> {
    tests![
        a_mismatch_names_the_call_the_odd_rank_and_both_source_lines,
        a_mismatch_leaves_the_results_of_earlier_calls_good,
        a_mismatch_in_a_group_names_the_call_within_it,
        a_send_must_match_its_receive,
        a_timeout_says_who_is_behind_and_where,
        a_timeout_names_a_rank_whose_stream_is_held,
        survivors_regroup_and_carry_on,
        a_timeout_of_a_send_names_the_peer_that_is_held_or_groups_otherwise,
    ]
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

fn a_timeout_of_a_send_names_the_peer_that_is_held_or_groups_otherwise() -> Result<()> {
    for (held, words) in [
        (true, "rank 1: has made the call, but its stream is held"),
        (false, "rank 1: has not done its part of a send or receive"),
    ] {
        let ranks = ranks(&simulator(2, false).build(), 1)?;
        let [(sender, out), (receiver, into)] = &ranks[..] else {
            unreachable!()
        };
        let (x, _hold) = (out.zeros::<u8>(1)?, held.then(|| into.hold()));
        sender.group(out, |group| (0..2).try_for_each(|_| group.send(&x, 1)))?;
        (0..2).try_for_each(|_| receiver.receive(into, into.zeros::<u8>(1)?, 0))?;
        assert_error(out.sync(), ErrorKind::Timeout, &[words]);
    }
    Ok(())
}
