//! The control channel, with a thread and a simulator of its own for each rank, all on loopback.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use gpulane::mock::Mock;
use gpulane::{
    Collective, CommunicatorOptions, Device, ErrorKind, Invitation, Meeting, Reduce, Result,
};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};

pub fn tests() -> Vec<Trial> {
    tests![
        strangers_and_garbage_do_not_keep_ranks_from_joining,
        a_rank_that_never_joins_is_named_by_the_others,
        ranks_that_disagree_on_the_size_are_refused,
        a_mismatch_deep_in_the_tree_reaches_every_rank,
        two_ranks_keep_talking_after_the_root_has_left,
        an_exchange_with_no_group_times_out_as_it_would_on_nccl,
        a_port_is_free_again_once_the_ranks_have_met,
        an_invitation_parses_as_it_prints_and_hides_its_token,
    ]
}

fn device() -> Result<Device> {
    Mock::builder().build().device(0)
}

fn within(seconds: u64) -> CommunicatorOptions {
    CommunicatorOptions::default().with_timeout(Duration::from_secs(seconds))
}

/// Joins as each of `guests`, a rank and the size that it expects, and as rank 0 of `size`.
fn job<T: Send>(
    meeting: Meeting,
    size: usize,
    guests: &[(usize, usize)],
    seconds: u64,
    run: impl Fn(Collective) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    let (invitation, options) = (&meeting.invitation().clone(), &within(seconds));
    std::thread::scope(|scope| {
        let run = &run;
        let join = |&(rank, size)| {
            scope.spawn(move || {
                run(Collective::join(
                    &device()?,
                    rank,
                    size,
                    invitation,
                    options,
                )?)
            })
        };
        let guests: Vec<_> = guests.iter().map(join).collect();
        let root = device().and_then(|device| run(meeting.start(&device, size, options)?));
        [root]
            .into_iter()
            .chain(guests.into_iter().map(|guest| guest.join().unwrap()))
            .collect()
    })
}

fn everyone<T: Send>(
    size: usize,
    run: impl Fn(Collective) -> Result<T> + Sync,
) -> Result<Vec<Result<T>>> {
    let guests: Vec<_> = (1..size).map(|rank| (rank, size)).collect();
    Ok(job(Meeting::open("127.0.0.1:0")?, size, &guests, 120, run))
}

fn count_ranks(world: &Collective, len: usize) -> Result<Vec<u32>> {
    let stream = world.device().stream("main")?;
    let mut ones = stream.upload(&vec![1u32; len])?;
    world.all_reduce(&stream, &mut ones, Reduce::Sum)?;
    stream.download(&ones)?.wait()
}

fn strangers_and_garbage_do_not_keep_ranks_from_joining() -> Result<()> {
    let meeting = Meeting::open("127.0.0.1:0")?;
    let invitation = meeting.invitation().clone();
    let address = invitation
        .to_string()
        .rsplit_once('@')
        .unwrap()
        .1
        .to_owned();
    let root =
        std::thread::spawn(move || count_ranks(&meeting.start(&device()?, 2, &within(120))?, 1));

    let _silent = TcpStream::connect(&address)?;
    for garbage in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        &[0xff; 64],
        &[0; 64],
        &[9, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9],
    ] {
        let mut stranger = TcpStream::connect(&address)?;
        stranger.write_all(garbage)?;
        assert_eq!(
            stranger.read(&mut [0; 8]).unwrap_or(0),
            0,
            "a stranger is hung up on, and told nothing"
        );
    }
    let forged = Invitation::new(&address, "another job's token")?;
    assert_error(
        Collective::join(&device()?, 1, 2, &forged, &within(120)),
        ErrorKind::Mismatch,
        &["another token"],
    );

    assert_eq!(
        count_ranks(
            &Collective::join(&device()?, 1, 2, &invitation, &within(120))?,
            1
        )?,
        [2]
    );
    assert_eq!(root.join().unwrap()?, [2]);
    Ok(())
}

fn a_rank_that_never_joins_is_named_by_the_others() -> Result<()> {
    for outcome in job(
        Meeting::open("127.0.0.1:0")?,
        4,
        &[(1, 4), (3, 4)],
        2,
        |_| Ok(()),
    ) {
        assert_error(outcome, ErrorKind::Timeout, &["rank 2 of 4 did not join"]);
    }
    Ok(())
}

fn ranks_that_disagree_on_the_size_are_refused() -> Result<()> {
    for outcome in job(Meeting::open("127.0.0.1:0")?, 2, &[(1, 3)], 120, |_| Ok(())) {
        assert_error(
            outcome,
            ErrorKind::Mismatch,
            &["rank 1 joins a job of 3 ranks, but rank 0 has one of 2"],
        );
    }
    Ok(())
}

fn a_mismatch_deep_in_the_tree_reaches_every_rank() -> Result<()> {
    let outcomes = everyone(24, |world| {
        assert_eq!(count_ranks(&world, 2)?, [24, 24]);
        // A rank that is still in the first call when the second fails would lose both.
        static ALL_HAVE_THE_SUM: std::sync::Barrier = std::sync::Barrier::new(24);
        ALL_HAVE_THE_SUM.wait();
        count_ranks(&world, if world.rank() == 22 { 6 } else { 4 })
    })?;
    for outcome in outcomes {
        assert_error(
            outcome,
            ErrorKind::Mismatch,
            &[
                "call 2",
                "\n  rank 22: all_reduce (sum) of 6 u32",
                "and 15 more: all_reduce (sum) of 4 u32",
            ],
        );
    }
    Ok(())
}

fn two_ranks_keep_talking_after_the_root_has_left() -> Result<()> {
    let root_has_left = std::sync::Barrier::new(3);
    let outcomes = everyone(3, |world| {
        let (rank, stream) = (world.rank(), world.device().stream("main")?);
        let world = (rank > 0).then_some(world);
        root_has_left.wait();
        let Some(world) = world else { return Ok(()) };
        let mut got = stream.zeros::<u64>(1)?;
        world.group(&stream, |group| {
            group.send(stream.upload(&[rank as u64])?, 3 - rank)?;
            group.receive(&mut got, 3 - rank)
        })?;
        assert_eq!(stream.download(&got)?.wait()?, [3 - rank as u64]);
        Ok(())
    })?;
    outcomes.into_iter().collect()
}

fn an_exchange_with_no_group_times_out_as_it_would_on_nccl() -> Result<()> {
    let exchange = |world: Collective| {
        let (stream, peer) = (world.device().stream("main")?, 1 - world.rank());
        let (x, mut y) = (stream.upload(&[1u32])?, stream.zeros::<u32>(1)?);
        world.send(&stream, &x, peer)?;
        world.receive(&stream, &mut y, peer)?;
        stream.sync()
    };
    for outcome in job(Meeting::open("127.0.0.1:0")?, 2, &[(1, 2)], 2, exchange) {
        assert_error(outcome, ErrorKind::Timeout, &["must group the calls"]);
    }
    Ok(())
}

fn a_port_is_free_again_once_the_ranks_have_met() -> Result<()> {
    let (device, meeting) = (device()?, Meeting::open("127.0.0.1:0")?);
    let invitation = meeting.invitation().clone();
    let first = meeting.start(&device, 1, &within(120))?;
    let again = (0..30).map(|_| Collective::join(&device, 0, 1, &invitation, &within(120)));
    let again = again.collect::<Result<Vec<_>>>()?;
    assert_eq!(
        [count_ranks(&first, 1)?, count_ranks(&again[29], 1)?],
        [[1]; 2]
    );
    Ok(())
}

fn an_invitation_parses_as_it_prints_and_hides_its_token() -> Result<()> {
    let invitation = Invitation::new("[::1]:29600", "s3cr@t")?;
    assert_eq!(
        format!(" {invitation}\n").parse::<Invitation>()?,
        invitation
    );
    assert!(!format!("{invitation:?}").contains("s3cr"));
    for text in [
        "",
        "token",
        "token@host",
        "@host:1",
        "token@:1",
        "token@host:70000",
    ] {
        assert_error(text.parse::<Invitation>(), ErrorKind::InvalidArgument, &[]);
    }
    Ok(())
}
