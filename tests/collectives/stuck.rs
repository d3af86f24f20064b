//! NCCL calls that hang, fail or must not be made, on the fake NCCL in `nccl.c`.

use std::sync::Barrier;
use std::time::Duration;

use gpulane::cuda::devices;
use gpulane::{
    Buffer, Collective, CommunicatorOptions, Error, ErrorKind, Event, Meeting, Reduce, Result,
    Stream,
};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};
use crate::machine::run;

// What an all-reduce of so many elements does.
const NEVER_ENDS: usize = 2;
const NEVER_CONNECTS: usize = 3;
const LOSES_ITS_PEER: usize = 4;
const KILLS_DEVICE_0: usize = 5;
const NEVER_RETURNS: usize = 6;

pub fn tests() -> Vec<Trial> {
    tests![
        a_first_unchecked_call_whose_peer_never_comes_ends_at_the_deadline,
        every_wait_ends_though_a_thread_of_the_library_stays_inside_nccl,
        a_failed_launch_does_not_let_an_earlier_call_end_as_good,
        a_rank_whose_device_dies_in_a_call_is_named,
        the_exit_waits_for_an_abort_that_is_under_way,
        a_receive_that_differs_from_its_send_never_reaches_nccl,
        nccl_captures_a_graph_only_when_all_ranks_replay_it,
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
        "no return" => stay_inside_nccl(),
        "failed launch" => fail_behind_a_stuck_call(),
        "exit" => exit_during_an_abort(),
        "dead device" => lose_a_device(),
        "replays" => replay_gathers(),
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
            let (unchecked, mut x) = (unsafe { world.unchecked() }, stream.empty(NEVER_CONNECTS)?);
            unchecked.all_reduce(stream, &mut x, Reduce::Sum)?;
            let parts = ["rank 1: has not made the call"];
            assert_error(stream.sync(), ErrorKind::Timeout, &parts);
            // This waits until NCCL has let go of the memory.
            let repair = world.device().stream("repair")?;
            repair.fill(&mut x, 1u32)?;
            repair.sync()?;
        }
        Ok(())
    })
}

fn a_first_unchecked_call_whose_peer_never_comes_ends_at_the_deadline() -> Result<()> {
    run("absent peer", &[]).map(drop)
}

/// Two ranks of this process with a stream each, and the end of a call of both that stays on the device.
fn stuck_ranks(timeout: Duration) -> Result<(Vec<Collective>, [Stream; 2], Event)> {
    let (devices, options) = (devices()?, CommunicatorOptions::default());
    let ranks = Collective::connect(&devices[..2], &options.with_timeout(timeout))?;
    let streams = [devices[0].stream("main")?, devices[1].stream("main")?];
    (ranks.iter().zip(&streams)).try_for_each(|(rank, stream)| sum(rank, stream, NEVER_ENDS))?;
    let end = streams[0].record()?;
    Ok((ranks, streams, end))
}

fn stay_inside_nccl() -> Result<()> {
    let (ranks, streams, earlier) = stuck_ranks(Duration::from_secs(2))?;
    let mut x = streams[0].empty::<u32>(NEVER_RETURNS)?;
    ranks[0].all_reduce(&streams[0], &mut x, Reduce::Sum)?;
    sum(&ranks[1], &streams[1], NEVER_RETURNS)?;
    // This wait is in the driver, and only an abort ends it.
    assert_error(earlier.wait(), ErrorKind::Timeout, &["call 1"]);
    assert_error(streams[1].sync(), ErrorKind::Timeout, &["call 1"]);
    // NCCL might yet write the buffer.
    let repair = ranks[0].device().stream("repair")?;
    let repaired = repair.fill(&mut x, 1).and_then(|()| repair.sync());
    assert!(repaired.is_err());
    let fresh = ranks[0].device().stream("fresh")?;
    assert_eq!(fresh.download(&fresh.upload(&[5])?)?.wait()?, [5]);
    Ok(())
}

fn every_wait_ends_though_a_thread_of_the_library_stays_inside_nccl() -> Result<()> {
    run("no return", &[]).map(drop)
}

fn fail_behind_a_stuck_call() -> Result<()> {
    let (ranks, streams, earlier) = stuck_ranks(Duration::from_secs(600))?;
    sum(&ranks[0], &streams[0], LOSES_ITS_PEER)?;
    let later = sum(&ranks[1], &streams[1], LOSES_ITS_PEER).and_then(|()| streams[1].sync());
    let words = ["an error of a remote rank"];
    assert_error(earlier.wait(), ErrorKind::PeerLost, &words);
    assert_error(later, ErrorKind::PeerLost, &words);
    Ok(())
}

fn a_failed_launch_does_not_let_an_earlier_call_end_as_good() -> Result<()> {
    run("failed launch", &[]).map(drop)
}

fn exit_during_an_abort() -> Result<()> {
    let (_ranks, _streams, end) = stuck_ranks(Duration::from_secs(1))?;
    assert_error(end.wait(), ErrorKind::Timeout, &["call 1"]);
    std::process::exit(0)
}

fn the_exit_waits_for_an_abort_that_is_under_way() -> Result<()> {
    run("exit", &[]).map(drop)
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

fn replay_gathers() -> Result<()> {
    static TURN: Barrier = Barrier::new(2);
    two_ranks(600, |world, stream| {
        let (mut x, mut y) = (stream.zeros::<u32>(2)?, stream.zeros::<u32>(2)?);
        let calls = |s: &Stream, x: &mut Buffer<u32>, y: &mut Buffer<u32>| {
            (0..3).try_for_each(|_| world.all_gather(s, &mut *x))?;
            s.copy(&*x, y)
        };
        let graph = stream.capture(|s| calls(s, &mut x, &mut y))?;
        for turn in 0..7 {
            stream.fill(&mut x, turn)?;
            match (turn, world.rank()) {
                (3, 1) => calls(stream, &mut x, &mut y)?,
                _ => stream.replay(&graph)?,
            }
            assert_eq!(stream.download(&y)?.wait()?, [turn; 2]);
            if TURN.wait().is_leader() {
                println!("turn");
            }
            TURN.wait();
        }
        Ok(())
    })
}

fn nccl_captures_a_graph_only_when_all_ranks_replay_it() -> Result<()> {
    let output = run("replays", &[])?;
    let calls = output
        .split("turn")
        .map(|it| it.matches("ncclAllGather").count());
    // In parts; captured; launched; in parts, twice, until the ranks are in step; captured; launched.
    assert_eq!(Vec::from_iter(calls), [6, 6, 0, 6, 6, 6, 0, 0], "{output}");
    Ok(())
}

fn receive_another_length() -> Result<()> {
    two_ranks(600, |world, stream| {
        if world.rank() == 0 {
            world.send(stream, stream.empty::<u32>(8)?, 1)?;
        }
        // Rank 1 has heard of the send once this returns, as votes keep their order.
        let _later = world.regroup(&[0, 1])?;
        let outcome = match world.rank() {
            0 => Ok(()),
            _ => world.receive(stream, stream.empty::<u32>(4)?, 0),
        };
        assert_error(
            outcome.and_then(|()| stream.sync()),
            ErrorKind::Mismatch,
            &["8 u32", "4 u32"],
        );
        Ok(())
    })
}

fn a_receive_that_differs_from_its_send_never_reaches_nccl() -> Result<()> {
    for shared in ["on", "off"] {
        let output = run("other length", &[("GPULANE_SHM", shared)])?;
        assert!(
            !output.contains("ncclRecv") && !output.contains("ncclSend"),
            "{output}"
        );
    }
    Ok(())
}
