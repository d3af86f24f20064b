//! The simulator's own collectives, through the backend traits.

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use gpu_core::ErrorKind::{DeviceLost, Other, PeerLost, Uninitialized};
use gpu_core::backend::CollectiveKind::{self, *};
use gpu_core::backend::{
    Access, Backend, Collective, CollectiveCall, Device, Memory, Op, Origin, Region, Stream,
};
use gpu_core::{Number, Reduce as How, Result, bf16, f16};
use gpu_mock::{Builder, Fault, Link, Mock};

use crate::assert_fails;
use crate::raw::{stream, submit};

struct World {
    backend: Arc<dyn Backend>,
    ranks: Vec<Rank>,
}

struct Rank {
    device: Arc<dyn Device>,
    stream: Box<dyn Stream>,
    collective: Box<dyn Collective>,
}

/// A rank, its operation, what it sends, and how many elements it receives.
type Call<'a, T> = (usize, CollectiveKind, &'a [T], usize);

impl World {
    fn new(builder: Builder) -> Self {
        let backend = builder.backend();
        let devices = backend.devices().unwrap();
        let connected = backend.connect(
            &devices.iter().map(|device| &**device).collect::<Vec<_>>(),
            &Default::default(),
        );
        let rank = |(device, collective): (Arc<dyn Device>, _)| Rank {
            stream: stream(&*device, "main"),
            device,
            collective,
        };
        Self {
            ranks: devices
                .into_iter()
                .zip(connected.unwrap().unwrap())
                .map(rank)
                .collect(),
            backend,
        }
    }

    /// Runs one group, and gives what each call received.
    fn round<T: Number>(&self, count: usize, calls: &[Call<'_, T>]) -> Result<Vec<Result<Vec<T>>>> {
        let mut memories = Vec::new();
        for &(rank, _, sent, received) in calls {
            let (rank, sent) = (&self.ranks[rank], bytemuck::cast_slice(sent));
            let (send, receive) = (
                rank.device.allocate(sent.len() + 1)?,
                rank.device.allocate(received * size_of::<T>() + 1)?,
            );
            if !sent.is_empty() {
                submit(
                    &*rank.stream,
                    Op::Write {
                        data: sent,
                        to: Region::new(&send, 0..sent.len()),
                    },
                )?;
            }
            memories.push((send, receive));
        }
        let mut submit = || {
            calls.iter().zip(&memories).try_for_each(
                |(&(rank, kind, sent, received), (send, receive))| {
                    let region = |memory, len: usize| {
                        (len > 0).then(|| Region::new(memory, 0..len * size_of::<T>()))
                    };
                    self.ranks[rank].call(CollectiveCall::new(
                        kind,
                        T::TYPE,
                        count,
                        region(send, sent.len()),
                        region(receive, received),
                    ))
                },
            )
        };
        // SAFETY: no group is open, and the closure only submits calls to the backend.
        unsafe { self.backend.group(&mut submit) }?;
        Ok(calls
            .iter()
            .zip(&memories)
            .map(|(&(rank, .., received), (_, receive))| self.ranks[rank].read(receive, received))
            .collect())
    }

    fn all_reduce<T: Number>(&self, how: How, values: &[T]) -> Vec<Result<Vec<T>>> {
        let calls: Vec<_> = values
            .chunks(1)
            .enumerate()
            .map(|(rank, value)| (rank, AllReduce { reduce: how }, value, 1))
            .collect();
        self.round(1, &calls).unwrap()
    }
}

impl Rank {
    fn call(&self, call: CollectiveCall<'_>) -> Result<()> {
        // SAFETY: the simulator refuses a bad call before it runs, and keeps the memory of a good one.
        unsafe {
            self.collective
                .submit(&*self.stream, &call, &Origin::caller())
        }
    }

    fn read<T: Pod>(&self, memory: &Arc<dyn Memory>, len: usize) -> Result<Vec<T>> {
        let bytes = len * size_of::<T>();
        let pinned = self.device.allocate_pinned(bytes + 1)?;
        if len > 0 {
            submit(
                &*self.stream,
                Op::Copy {
                    from: Region::new(memory, 0..bytes),
                    to: Region::new(&pinned, 0..bytes),
                },
            )?;
        }
        self.stream.record()?.wait()?;
        pinned.host_access(0..bytes, Access::Read)?;
        // SAFETY: pinned memory is aligned and initialised, and the copy into it is complete.
        Ok(unsafe {
            std::slice::from_raw_parts(pinned.host_pointer().unwrap().as_ptr().cast::<T>(), len)
        }
        .to_vec())
    }
}

#[test]
fn each_operation_matches_its_definition() -> Result<()> {
    type Each = [&'static [i32]; 3];
    let (one, three): (Each, Each) = (
        [&[1], &[10], &[100]],
        [&[1, 2, 3], &[10, 20, 30], &[100, 200, 300]],
    );
    let cases: [(CollectiveKind, Each, Each); 8] = [
        (AllReduce { reduce: How::Sum }, one, [&[111]; 3]),
        (
            Reduce {
                reduce: How::Max,
                root: 1,
            },
            one,
            [&[], &[100], &[]],
        ),
        (Broadcast { root: 2 }, [&[], &[], &[7]], [&[7]; 3]),
        (AllGather, one, [&[1, 10, 100]; 3]),
        (
            ReduceScatter { reduce: How::Sum },
            three,
            [&[111], &[222], &[333]],
        ),
        (Gather { root: 2 }, one, [&[], &[], &[1, 10, 100]]),
        (
            Scatter { root: 1 },
            [&[], &[4, 5, 6], &[]],
            [&[4], &[5], &[6]],
        ),
        (
            AllToAll,
            three,
            [&[1, 10, 100], &[2, 20, 200], &[3, 30, 300]],
        ),
    ];
    // Shares of two elements, so that a mistaken share size shows.
    let widen = |values: &[i32]| {
        values
            .iter()
            .flat_map(|&value| [value, 2 * value])
            .collect::<Vec<_>>()
    };
    for (seed, (kind, sent, expected)) in (0..).zip(cases) {
        let (sent, expected) = (sent.map(widen), expected.map(widen));
        let calls = [2, 0, 1].map(|rank| (rank, kind, &sent[rank][..], expected[rank].len()));
        let received = World::new(Mock::builder().devices(3).seed(seed)).round(2, &calls)?;
        assert_eq!(
            received.into_iter().collect::<Result<Vec<_>>>()?,
            [2, 0, 1].map(|rank| expected[rank].clone()),
            "{kind:?}"
        );
    }
    Ok(())
}

#[test]
fn sends_match_receives_in_order_for_each_pair() -> Result<()> {
    let calls: [Call<'_, u8>; 6] = [
        (1, Receive { peer: 0 }, &[], 1),
        (0, Send { peer: 1 }, &[1], 0),
        (0, Receive { peer: 1 }, &[], 1),
        (0, Send { peer: 1 }, &[2], 0),
        (1, Send { peer: 0 }, &[3], 0),
        (1, Receive { peer: 0 }, &[], 1),
    ];
    let world = World::new(Mock::builder().devices(3));
    assert_eq!(
        world
            .round(1, &calls)?
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .concat(),
        [1, 3, 2]
    );
    assert_fails(
        world.round(1, &calls[..3]),
        Other,
        &["lacks the matching call"],
    );
    Ok(())
}

#[test]
fn every_number_type_takes_every_reduction() {
    let world = World::new(Mock::builder().devices(3));
    let hows = [How::Sum, How::Product, How::Min, How::Max, How::Average];
    macro_rules! expect {
        ($values:expr, $expected:expr) => {
            for (how, expected) in hows.into_iter().zip($expected) {
                world
                    .all_reduce(how, &$values)
                    .into_iter()
                    .for_each(|found| assert_eq!(found.unwrap(), [expected], "{how}"));
            }
        };
    }
    macro_rules! integers {
        ($($signed:ty, $unsigned:ty);*) => {$(
            expect!([-9 as $signed, 4, -3], [-8, 108, -9, 4, -2]);
            expect!([<$unsigned>::MAX, 2, 7], [8, <$unsigned>::MAX - 13, 2, <$unsigned>::MAX, 2]);
        )*};
    }
    integers!(i8, u8; i16, u16; i32, u32; i64, u64);
    let (values, expected) = ([1.5f32, -2.0, 8.0], [7.5f32, -24.0, -2.0, 8.0, 2.5]);
    expect!(values, expected);
    expect!(values.map(f64::from), expected.map(f64::from));
    expect!(values.map(f16::from_f32), expected.map(f16::from_f32));
    expect!(values.map(bf16::from_f32), expected.map(bf16::from_f32));
}

#[test]
fn a_thousand_ranks_get_the_same_bits() {
    let world = World::new(Mock::builder().devices(1024));
    let values: Vec<_> = (1..=1024).map(|rank| 1.0 / rank as f32).collect();
    let expected = [values.iter().sum::<f32>()];
    assert!(
        world
            .all_reduce(How::Sum, &values)
            .into_iter()
            .all(|found| found.unwrap() == expected)
    );
    assert_eq!(
        world
            .all_reduce(How::Average, &[-1i8; 1024])
            .remove(9)
            .unwrap(),
        [0]
    );
}

#[test]
fn a_gather_in_place_works_and_carries_a_gap_to_the_right_share() -> Result<()> {
    let world = World::new(Mock::builder().devices(2));
    let memories = [
        world.ranks[0].device.allocate(4)?,
        world.ranks[1].device.allocate(4)?,
    ];
    submit(
        &*world.ranks[0].stream,
        Op::Write {
            data: &[1, 2],
            to: Region::new(&memories[0], 0..2),
        },
    )?;
    submit(
        &*world.ranks[1].stream,
        Op::Write {
            data: &[3],
            to: Region::new(&memories[1], 2..3),
        },
    )?;
    let mut submit = || {
        (0..2).try_for_each(|rank| {
            let (share, all) = (
                Region::new(&memories[rank], 2 * rank..2 * rank + 2),
                Region::new(&memories[rank], 0..4),
            );
            world.ranks[rank].call(CollectiveCall::new(
                AllGather,
                u8::TYPE,
                2,
                Some(share),
                Some(all),
            ))
        })
    };
    // SAFETY: no group is open, and the closure only submits calls to the backend.
    unsafe { world.backend.group(&mut submit) }?;
    for (rank, memory) in world.ranks.iter().zip(&memories) {
        assert_eq!(rank.read::<u8>(memory, 3)?, [1, 2, 3]);
        assert_fails(rank.read::<u8>(memory, 4), Uninitialized, &["bytes 3..4"]);
    }
    Ok(())
}

#[test]
fn calls_that_disagree_are_refused() {
    let world = World::new(Mock::builder().devices(2));
    let (sum, max) = (
        AllReduce { reduce: How::Sum },
        AllReduce { reduce: How::Max },
    );
    assert_fails(
        world.round(1, &[(0, sum, &[1][..], 1), (1, max, &[1], 1)]),
        Other,
        &["rank 1 differs"],
    );
    assert_fails(
        world.round(1, &[(0, sum, &[1][..], 1), (1, sum, &[1], 2)]),
        Other,
        &["rank 1 has the wrong regions"],
    );
}

#[test]
fn a_collective_ends_after_the_slowest_rank_plus_the_cost_of_a_ring() -> Result<()> {
    let ms = Duration::from_millis(1);
    let free = Mock::builder()
        .bandwidth(Link::Upload, f64::INFINITY)
        .bandwidth(Link::Download, f64::INFINITY);
    let costed = free
        .devices(4)
        .bandwidth(Link::Collective, 1e3)
        .latency(Link::Collective, ms);
    let world = World::new(costed.fault(Fault::SlowRank {
        rank: 2,
        delay: 100 * ms,
    }));
    let start = world.ranks[0].stream.timestamp()?;
    world.all_reduce(How::Sum, &[1u32; 4]);
    assert_eq!(
        world.ranks[0].stream.timestamp()?.since(&*start)?,
        (100 + 1 + 6) * ms
    );
    Ok(())
}

#[test]
fn a_dead_rank_loses_its_device_and_is_named_to_the_others() {
    let world = World::new(
        Mock::builder()
            .devices(3)
            .fault(Fault::DeadRank { rank: 1, call: 2 }),
    );
    assert_eq!(
        world.all_reduce(How::Sum, &[1, 2, 3]).remove(1).unwrap(),
        [6]
    );
    world.ranks[0].collective.health().unwrap();
    for (rank, outcome) in world
        .all_reduce(How::Sum, &[1, 2, 3])
        .into_iter()
        .enumerate()
    {
        assert_fails(
            outcome,
            if rank == 1 { DeviceLost } else { PeerLost },
            &["rank 1 dies"],
        );
    }
    assert_fails(world.ranks[0].collective.health(), PeerLost, &["rank 1"]);
}
