//! NCCL calls that hang, fail or must not be made, on the fake NCCL in `nccl.c`.

use std::sync::Barrier;
use std::time::Duration;

use gpulane::cuda::devices;
use gpulane::{Collective, CommunicatorOptions, Error, ErrorKind, Meeting, Reduce, Result, Stream};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};
use crate::machine::run;

// What an all-reduce of so many elements does.
const NEVER_ENDS: usize = 2;
const NEVER_CONNECTS: usize = 3;
const LOSES_ITS_PEER: usize = 4;
const KILLS_DEVICE_0: usize = 5;

pub fn tests() -> Vec<Trial> {
    tests![
        a_first_unchecked_call_whose_peer_never_comes_ends_at_the_deadline,
        a_failed_launch_does_not_let_an_earlier_call_end_as_good,
        a_rank_whose_device_dies_in_a_call_is_named,
        a_receive_that_differs_from_its_send_never_reaches_nccl,
    ]
}

pub fn run_as_child(program: &str) -> Result<()> {
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_secs(60));
        eprintln!("the program hangs");
        std::process::exit(1)
    });
    match program {
        "absent peer" => call_unchecked_alone(),
        "failed launch" => fail_behind_a_stuck_call(),
        "dead device" => lose_a_device(),
        "other length" => receive_another_length(),
        _ => Err(Error::other("no such program")),
    }
}

/// Runs two ranks as if they were processes. Neither leaves before the other is done.
fn two_ranks(seconds: u64, run: impl Fn(&Collective, &Stream) -> Result<()> + Sync) -> Result<()> {
    let (devices, meeting) = (devices()?, Meeting::open("127.0.0.1:0")?);
    let options = CommunicatorOptions::default().with_timeout(Duration::from_secs(seconds));
    let (invitation, done) = (meeting.invitation().clone(), Barrier::new(2));
    let run = |world: Collective| {
        let outcome = run(&world, &world.device().stream("main")?);
        done.wait();
        outcome
    };
    std::thread::scope(|scope| {
        let second =
            scope.spawn(|| run(Collective::join(&devices[1], 1, 2, &invitation, &options)?));
        run(meeting.start(&devices[0], 2, &options)?).and(second.join().unwrap())
    })
}

fn sum(world: &Collective, stream: &Stream, len: usize) -> Result<()> {
    world.all_reduce(stream, stream.empty::<u32>(len)?, Reduce::Sum)
}

fn call_unchecked_alone() -> Result<()> {
    two_ranks(2, |world, stream| {
        if world.rank() == 0 {
            // SAFETY: this NCCL touches no memory.
            let outcome = sum(&unsafe { world.unchecked() }, stream, NEVER_CONNECTS);
            assert_error(
                outcome,
                ErrorKind::Timeout,
                &["rank 1: has not made the call"],
            );
        }
        Ok(())
    })
}

fn a_first_unchecked_call_whose_peer_never_comes_ends_at_the_deadline() -> Result<()> {
    run("absent peer", &[]).map(drop)
}

fn fail_behind_a_stuck_call() -> Result<()> {
    let world = Collective::local(&devices()?[..1])?.remove(0);
    let stream = world.device().stream("main")?;
    sum(&world, &stream, NEVER_ENDS)?;
    let earlier = stream.record()?;
    let words = ["an error of a remote rank"];
    assert_error(
        sum(&world, &stream, LOSES_ITS_PEER),
        ErrorKind::PeerLost,
        &words,
    );
    assert_error(earlier.wait(), ErrorKind::PeerLost, &words);
    Ok(())
}

fn a_failed_launch_does_not_let_an_earlier_call_end_as_good() -> Result<()> {
    run("failed launch", &[]).map(drop)
}

fn lose_a_device() -> Result<()> {
    two_ranks(600, |world, stream| {
        let called = sum(world, stream, KILLS_DEVICE_0);
        if world.rank() == 1 {
            let words = ["rank 0 has failed", "LAUNCH_FAILED"];
            assert_error(
                called.and_then(|()| stream.sync()),
                ErrorKind::PeerLost,
                &words,
            );
        }
        Ok(())
    })
}

fn a_rank_whose_device_dies_in_a_call_is_named() -> Result<()> {
    run("dead device", &[]).map(drop)
}

fn receive_another_length() -> Result<()> {
    two_ranks(600, |world, stream| {
        if world.rank() == 0 {
            world.send(stream, stream.empty::<u32>(8)?, 1)?;
        }
        // Rank 1 has heard of the send once this returns, as messages keep their order.
        let _later = world.regroup(&[0, 1])?;
        let outcome = match world.rank() {
            0 => stream.sync(),
            _ => world.receive(stream, stream.empty::<u32>(4)?, 0),
        };
        assert_error(outcome, ErrorKind::Mismatch, &["8 u32", "4 u32"]);
        Ok(())
    })
}

fn a_receive_that_differs_from_its_send_never_reaches_nccl() -> Result<()> {
    let output = run("other length", &[])?;
    assert!(
        !output.contains("ncclRecv") && !output.contains("ncclSend"),
        "{output}"
    );
    Ok(())
}
