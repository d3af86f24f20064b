//! Ranks on the simulator's threads, through the safe handles.

use std::time::Duration;

use gpu_core::ErrorKind::{
    Deadlock, DeviceLost, InvalidArgument, PeerLost, Timeout, Uninitialized,
};
use gpu_core::backend::CommunicatorOptions;
use gpu_core::{Collective, Error, Grid, Reduce, Result, Waits};
use gpu_mock::{Builder, Fault, Link, Mock, OperationKind};

use crate::kernels::effect;
use crate::{assert_fails, next_line};

const MS: Duration = Duration::from_millis(1);

/// With the simulator's own collectives, and through the host.
fn both_ways(devices: usize) -> [Builder; 2] {
    let builder = Mock::builder().devices(devices).schedules(20);
    [builder.clone(), builder.without_collectives()]
}

fn sum(world: &Collective, len: usize) -> Result<Vec<u32>> {
    let stream = world.device().stream("main")?;
    let mut x = stream.upload(&vec![world.rank() as u32 + 1; len])?;
    world.all_reduce(&stream, &mut x, Reduce::Sum)?;
    stream.download(&x)?.wait()
}

#[test]
fn a_bucket_is_reduced_before_it_is_refilled_from_another_stream() {
    for builder in both_ways(3) {
        builder.waits(Waits::Inferred).check(|mock| {
            let results = mock.ranks(|world| {
                let (a, b) = (world.device().stream("a")?, world.device().stream("b")?);
                let (mut bucket, mut sums) = (a.empty::<u32>(2)?, Vec::new());
                for value in [1, 5, 7] {
                    a.fill(&mut bucket, value)?;
                    world.all_reduce(&b, &mut bucket, Reduce::Sum)?;
                    sums.push(b.download(&bucket)?);
                }
                sums.into_iter()
                    .map(|sum| Ok(sum.wait()?[1]))
                    .collect::<Result<Vec<_>>>()
            });
            assert_eq!(
                results.into_iter().collect::<Result<Vec<_>>>()?,
                [[3, 15, 21]; 3]
            );
            Ok(())
        });
    }
}

#[test]
fn a_thousand_ranks_agree() {
    let sums = Mock::builder()
        .devices(1024)
        .build()
        .ranks(|world| sum(world, 1));
    assert_eq!(
        sums.into_iter().collect::<Result<Vec<_>>>().unwrap(),
        [[1024 * 1025 / 2]; 1024]
    );
}

#[test]
fn a_rank_that_returns_early_is_named_to_the_others() {
    for builder in both_ways(3) {
        builder.check(|mock| {
            let mut outcomes = mock.ranks(|world| {
                if world.rank() == 2 {
                    Err(Error::other("no data"))
                } else {
                    sum(world, 1)
                }
            });
            assert_eq!(outcomes.pop().unwrap().unwrap_err().to_string(), "no data");
            outcomes
                .into_iter()
                .for_each(|outcome| assert_fails(outcome, PeerLost, &["rank 2"]));
            Ok(())
        });
    }
}

#[test]
fn two_communicators_in_opposite_orders_deadlock_at_once_with_the_cycle() {
    for builder in both_ways(2) {
        builder.check(|mock| {
            let second = Collective::connect(&mock.devices()?, &CommunicatorOptions::default())?;
            let outcomes = mock.ranks(|world| {
                let mut order = [world, &second[world.rank()]];
                order.rotate_left(world.rank());
                order
                    .into_iter()
                    .try_for_each(|ranks| sum(ranks, 1).map(drop))
            });
            for outcome in outcomes {
                let parts = [
                    "rank 0 waits at",
                    "which rank 1 has not called",
                    "rank 1 waits at",
                    "which rank 0 has not called",
                ];
                assert_fails(outcome, Deadlock, &parts);
            }
            assert!(mock.now() < MS);
            Ok(())
        });
    }
}

#[test]
fn a_deadlock_of_many_ranks_shows_the_one_that_differs() {
    let line = std::sync::OnceLock::new();
    let mut outcomes = Mock::builder().devices(100).build().ranks(|world| {
        if world.rank() != 77 {
            return sum(world, 1).map(drop);
        }
        let stream = world.device().stream("stuck")?;
        let _hold = stream.hold()?;
        line.set(next_line()).unwrap();
        stream.sync()
    });
    assert_fails(
        outcomes.remove(0),
        Deadlock,
        &[
            &format!("rank 77 waits at {}", line.get().unwrap()),
            "and 95 more threads",
        ],
    );
}

#[test]
fn a_late_rank_times_out_on_the_virtual_clock_and_a_timely_one_does_not() {
    for (delay, on_host) in [(59, true), (61, true), (59, false), (61, false)] {
        let (late, delay) = (delay > 60, Duration::from_secs(delay));
        Mock::builder().devices(2).schedules(10).check(|mock| {
            let options = CommunicatorOptions::default().with_timeout(Duration::from_secs(60));
            let ranks = Collective::connect(&mock.devices()?, &options)?;
            if !on_host {
                mock.inject(Fault::SlowRank { rank: 1, delay })?;
            }
            let outcomes = mock.ranks(|world| {
                if on_host && world.rank() == 1 {
                    mock.sleep(delay);
                }
                sum(&ranks[world.rank()], 1)
            });
            for outcome in outcomes {
                if late {
                    assert_fails(outcome, Timeout, &["60.0s"])
                } else {
                    assert_eq!(outcome?, [3])
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_rank_that_never_comes_is_a_timeout_on_a_thread_that_the_simulator_did_not_start() -> Result<()>
{
    let options = CommunicatorOptions::default().with_timeout(20 * MS);
    let ranks = Collective::connect(&Mock::builder().devices(2).build().devices()?, &options)?;
    assert_fails(sum(&ranks[0], 1), Timeout, &["rank 1"]);
    Ok(())
}

#[test]
fn a_rank_that_dies_in_a_collective_is_named_to_the_others() {
    Mock::builder()
        .devices(3)
        .fault(Fault::DeadRank { rank: 1, call: 2 })
        .schedules(50)
        .check(|mock| {
            let outcomes = mock.ranks(|world| sum(world, 1).and_then(|_| sum(world, 1)));
            for (rank, outcome) in outcomes.into_iter().enumerate() {
                assert_fails(
                    outcome,
                    if rank == 1 { DeviceLost } else { PeerLost },
                    &["rank 1"],
                );
            }
            Ok(())
        });
}

#[test]
fn no_failing_step_makes_the_ranks_hang_or_leak() {
    for (seed, builder) in (0..6).zip(both_ways(2).into_iter().cycle()) {
        let steps = builder.seed(seed).fail_each_step(|mock| {
            mock.ranks(|world| sum(world, 1).map(drop))
                .into_iter()
                .collect()
        });
        assert!(
            steps.len() >= 12 && steps.iter().all(|step| step.outcome.is_err()),
            "{steps:#?}"
        );
    }
}

#[test]
fn what_one_rank_never_wrote_is_reported_on_all() {
    let outcomes = Mock::builder().devices(2).build().ranks(|world| {
        let stream = world.device().stream("main")?;
        let mut x = stream
            .empty::<u32>(2)?
            .named(&format!("gradients {}", world.rank()));
        stream.fill(x.slice_mut(..world.rank() + 1)?, 1)?;
        world.all_reduce(&stream, &mut x, Reduce::Sum)?;
        stream.download(&x)?.wait()
    });
    outcomes.into_iter().for_each(|outcome| {
        assert_fails(outcome, Uninitialized, &["\"gradients 0\", elements 1..2"])
    });
}

#[test]
fn a_step_takes_twelve_milliseconds_when_its_all_reduce_overlaps_a_kernel() {
    let kernel = effect("backward", || ());
    let free = [Link::Local, Link::Collective]
        .into_iter()
        .fold(Mock::builder(), |builder, link| {
            builder.bandwidth(link, f64::INFINITY)
        });
    let builder = free
        .devices(4)
        .kernel_time("backward", 5 * MS)
        .latency(Link::Collective, 2 * MS);
    builder.schedules(20).check(|mock| {
        let ends = mock.ranks(|world| {
            let (compute, network) = (
                world.device().stream("compute")?,
                world.device().stream("network")?,
            );
            for _ in 0..2 {
                let mut gradients = compute.zeros::<f32>(8)?;
                compute.launch(&kernel, Grid::threads(1), ())?;
                network.wait(&compute.record()?)?;
                world.all_reduce(&network, &mut gradients, Reduce::Average)?;
            }
            network.sync().map(|()| mock.now())
        });
        assert_eq!(
            ends.into_iter().collect::<Result<Vec<_>>>()?,
            [12 * MS; 4],
            "{}",
            mock.trace()
        );
        let trace = mock.trace();
        let first = trace
            .iter()
            .find(|op| matches!(op.kind, OperationKind::Collective(_)))
            .unwrap();
        assert_eq!((first.start, first.end), (5 * MS, 7 * MS));
        Ok(())
    });
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    let trace = |seed| {
        let mock = Mock::builder()
            .devices(3)
            .seed(seed)
            .without_collectives()
            .build();
        for _ in 0..2 {
            mock.ranks(|world| sum(world, 4))
                .into_iter()
                .for_each(|sum| assert_eq!(sum.unwrap(), [6; 4]));
        }
        mock.trace()
    };
    assert!((0..20).all(|seed| trace(seed) == trace(seed)));
    assert_ne!(trace(1), trace(2));
}

#[test]
fn ranks_of_no_devices_is_an_error_and_not_an_empty_success() {
    assert_fails(
        Mock::builder()
            .devices(0)
            .build()
            .ranks(|_| Ok(()))
            .remove(0),
        InvalidArgument,
        &["at least one"],
    );
}
