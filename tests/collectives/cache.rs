//! The communicators that `Collective::local` keeps.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Barrier;

use gpulane::mock::Mock;
use gpulane::{Collective, CommunicatorOptions, Device, ErrorKind, Pending, Reduce, Result};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};

pub fn tests() -> Vec<Trial> {
    tests![
        each_thread_may_ask_for_its_own_rank_before_each_call,
        threads_that_ask_at_once_get_one_communicator,
        a_panic_makes_a_kept_rank_leave,
        local_ranks_that_regroup_with_other_options_get_a_mismatch,
    ]
}

/// Asks for all ranks, keeps one, and drops that too once its call is queued.
fn add_ranks(devices: &[Device], rank: usize) -> Result<Pending<Vec<u32>>> {
    let world = Collective::local(devices)?.swap_remove(rank);
    let stream = world.device().stream("main")?;
    let mut x = stream.upload(&[rank as u32])?;
    world.all_reduce(&stream, &mut x, Reduce::Sum)?;
    stream.download(&x)
}

fn each_thread_may_ask_for_its_own_rank_before_each_call() -> Result<()> {
    Mock::builder().devices(3).schedules(20).check(|mock| {
        let devices = &mock.devices()?;
        mock.scope(|scope| {
            let steps = |rank| (0..3).map(move |_| add_ranks(devices, rank)?.wait());
            let threads = [0, 1, 2].map(|rank| scope.spawn(move || steps(rank).collect()));
            threads.into_iter().try_for_each(|thread| {
                let sums: Result<Vec<_>> = thread.join();
                sums.map(|sums| assert_eq!(sums, [[3]; 3]))
            })
        })
    });
    Ok(())
}

fn threads_that_ask_at_once_get_one_communicator() -> Result<()> {
    for _ in 0..20 {
        // So many devices keep the first thread connecting while the others arrive.
        let (devices, start) = (
            Mock::builder().devices(256).build().devices()?,
            Barrier::new(4),
        );
        let ask = || {
            start.wait();
            Collective::local(&devices).unwrap().swap_remove(0)
        };
        let ranks = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(ask))
                .map(|thread| thread.join().unwrap())
        });
        let same = |rank: &Collective| std::ptr::eq(rank.options(), ranks[0].options());
        assert!(ranks.iter().all(same));
    }
    Ok(())
}

fn a_panic_makes_a_kept_rank_leave() -> Result<()> {
    let devices = Mock::builder().devices(2).build().devices()?;
    let (sum, other) = (
        add_ranks(&devices, 0)?,
        Collective::local(&devices)?.swap_remove(1),
    );
    let _ = catch_unwind(AssertUnwindSafe(move || {
        let _rank = other;
        resume_unwind(Box::new(()))
    }));
    assert_error(sum.wait(), ErrorKind::PeerLost, &["rank 1 has left"]);
    Ok(())
}

fn local_ranks_that_regroup_with_other_options_get_a_mismatch() -> Result<()> {
    let ranks = Collective::local(&Mock::builder().devices(2).build().devices()?)?;
    let first = ranks[0].regroup(&[0, 1])?;
    let options = CommunicatorOptions::default().with_network("IB");
    let parts = ["rank 1 asks for the network \"IB\"", "any network"];
    let second = ranks[1].regroup_with(&[0, 1], &options);
    assert_error(second, ErrorKind::Mismatch, &parts);
    assert_error(first.check(), ErrorKind::Mismatch, &parts);
    Ok(())
}
