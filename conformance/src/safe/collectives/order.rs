//! The place of collectives in streams and among threads.

use gpu_core::{Collective, ErrorKind, Reduce, Stream, Waits};

use crate::Subject;
use crate::check::{Check, refused, same};
use crate::lab::Lab;
use crate::lab::{POLICIES, fetch};
use crate::probe::Call;
use crate::world::World;

cases! {
    O3: refilling_a_bucket_does_not_overtake_its_all_reduce;
    M1: a_buffer_dropped_before_its_all_reduce_is_agreed_blocks_no_allocation;
    M4: a_collective_with_bad_arguments_is_refused_and_harms_nothing;
    C1: calls_on_different_streams_run_in_call_order,
        a_split_makes_communicators_of_its_own;
    C4: one_thread_drives_all_ranks_with_a_download_in_between,
        a_barrier_holds_streams_and_not_the_host,
        each_rank_can_have_a_thread_of_its_own;
}

fn refilling_a_bucket_does_not_overtake_its_all_reduce(subject: &Subject) -> Check {
    World::<2>::each(subject, |world| {
        for waits in POLICIES {
            let mut results = Vec::new();
            for (rank, a) in world.ranks.iter().zip(world.lab.stream_on_each(waits)?) {
                let (b, mut bucket) = (a.device().stream("b")?, a.empty::<u32>(4)?);
                a.fill(&mut bucket, 1)?;
                b.wait(&a.record()?)?;
                rank.all_reduce(&b, &mut bucket, Reduce::Sum)?;
                let result = b.download(&bucket)?;
                if waits == Waits::Explicit {
                    refused(a.fill(&mut bucket, 5), ErrorKind::Race, &[])?;
                    a.wait(result.event())?;
                }
                a.fill(&mut bucket, 5)?;
                results.push((a.download(&bucket)?, result));
            }
            for (refilled, result) in results {
                same(
                    &[refilled.wait()?, result.wait()?].concat(),
                    &[[5; 4], [2; 4]].concat(),
                )?;
            }
        }
        Ok(())
    })
}

fn a_buffer_dropped_before_its_all_reduce_is_agreed_blocks_no_allocation(
    subject: &Subject,
) -> Check {
    World::<2>::each(
        subject,
        |World {
             ranks,
             streams: [first, second],
             lab,
         }| {
            ranks[0].all_reduce(&first, &mut first.upload(&[1u32; 4])?, Reduce::Sum)?;
            let other = lab.stream()?;
            let nines = other.upload(&[9u32; 4])?;
            other.sync()?;
            let mut y = second.upload(&[2u32; 4])?;
            ranks[1].all_reduce(&second, &mut y, Reduce::Sum)?;
            same(&fetch(&second, &y)?, &[3; 4])?;
            first.sync()?;
            same(&fetch(&other, &nines)?, &[9; 4])
        },
    )
}

fn a_collective_with_bad_arguments_is_refused_and_harms_nothing(subject: &Subject) -> Check {
    use ErrorKind::{InvalidArgument, Unsupported, WrongDevice};
    World::<2>::each(subject, |world| {
        let (rank, [stream, other]) = (&world.ranks[0], &world.streams);
        let (mut x, mut y, mut far) = (
            stream.zeros::<u32>(3)?,
            stream.zeros::<u32>(4)?,
            other.zeros::<u32>(3)?,
        );
        refused(rank.broadcast(stream, &mut x, 2), InvalidArgument, &["2"])?;
        refused(rank.all_gather(stream, &mut x), InvalidArgument, &["3"])?;
        refused(
            rank.all_reduce_into(stream, &x, &mut y, Reduce::Sum),
            InvalidArgument,
            &["3", "4"],
        )?;
        refused(rank.send(stream, &x, 0), InvalidArgument, &[])?;
        refused(
            rank.all_reduce(other, &mut far, Reduce::Sum),
            WrongDevice,
            &[],
        )?;
        refused(
            rank.all_reduce(stream, &mut far, Reduce::Sum),
            WrongDevice,
            &[],
        )?;
        refused(
            rank.all_reduce(stream, &mut stream.zeros::<i16>(1)?, Reduce::Sum),
            Unsupported,
            &["i16"],
        )?;
        let overlapping = rank.group(stream, |group| {
            group.all_reduce(&mut y, Reduce::Sum)?;
            group.broadcast(y.slice_mut(3..)?, 0)
        });
        refused(overlapping, InvalidArgument, &[])?;
        refused(Collective::local(&[]), InvalidArgument, &[])?;
        refused(
            Collective::local(&[rank.device().clone(), rank.device().clone()]),
            InvalidArgument,
            &["twice"],
        )?;
        world.gives(
            |_| vec![1u32],
            |rank, stream, x| rank.all_reduce(stream, x, Reduce::Sum),
            |_| vec![2],
        )
    })
}

/// Whether new work on `stream` stays on the host.
fn is_held(lab: &Lab<2>, stream: &Stream) -> Check<bool> {
    let submitted = || lab.taps[stream.device().index()].count(Call::Submit);
    let before = submitted();
    stream.zeros::<u8>(1)?;
    Ok(submitted() == before)
}

fn calls_on_different_streams_run_in_call_order(subject: &Subject) -> Check {
    World::<2>::each(subject, |world| {
        let (others, mut downloads) = (world.lab.stream_on_each(Waits::Explicit)?, Vec::new());
        let hold = world.streams[0].hold()?;
        for (at, rank) in world.ranks.iter().enumerate() {
            for (stream, value) in [(&world.streams[at], 1u32), (&others[at], 10)] {
                let mut x = stream.upload(&[value])?;
                rank.all_reduce(stream, &mut x, Reduce::Sum)?;
                downloads.push((stream.download(&x)?, 2 * value));
            }
        }
        ensure!(
            is_held(&world.lab, &others[0])? && is_held(&world.lab, &others[1])?,
            "the second call overtook the first"
        );
        drop(hold);
        downloads
            .into_iter()
            .try_for_each(|(download, sum)| same(&download.wait()?, &[sum]))
    })
}

fn a_split_makes_communicators_of_its_own(subject: &Subject) -> Check {
    World::<3>::each(
        subject,
        |World {
             ranks,
             streams,
             lab,
         }| {
            let outcomes = lab.host.threads(3, move |at| {
                let part = ranks[at]
                    .split(Some(at % 2), 2 - at)?
                    .expect("it gave a colour");
                let mut x = streams[at].upload(&[1u32 << at])?;
                part.all_reduce(&streams[at], &mut x, Reduce::Sum)?;
                Ok((part.rank(), part.size(), fetch(&streams[at], &x)?[0]))
            })?;
            same(&outcomes, &[(1, 2, 5), (0, 1, 2), (0, 2, 5)])
        },
    )
}

fn one_thread_drives_all_ranks_with_a_download_in_between(subject: &Subject) -> Check {
    World::<2>::each(
        subject,
        |World {
             ranks,
             streams: [first, second],
             ..
         }| {
            let (mut x, mut y) = (first.upload(&[1u32])?, second.upload(&[2u32])?);
            ranks[0].all_reduce(&first, &mut x, Reduce::Sum)?;
            let download = first.download(&x)?;
            ensure!(
                !download.is_done()?,
                "an all-reduce ended before the other rank called it"
            );
            ranks[1].all_reduce(&second, &mut y, Reduce::Sum)?;
            same(&[download.wait()?, fetch(&second, &y)?].concat(), &[3, 3])
        },
    )
}

fn a_barrier_holds_streams_and_not_the_host(subject: &Subject) -> Check {
    World::<2>::each(
        subject,
        |World {
             ranks,
             streams: [first, second],
             lab,
         }| {
            let hold = second.hold()?;
            ranks[0].barrier(&first)?;
            ranks[1].barrier(&second)?;
            ensure!(
                is_held(&lab, &first)?,
                "a stream passed a barrier that another has not reached"
            );
            drop(hold);
            Ok(first.sync().and(second.sync())?)
        },
    )
}

fn each_rank_can_have_a_thread_of_its_own(subject: &Subject) -> Check {
    World::<3>::each(
        subject,
        |World {
             ranks,
             streams,
             lab,
         }| {
            let rounds = move |at: usize| {
                for round in 0..20 {
                    let mut x = streams[at].upload(&[round + at as u32; 5])?;
                    ranks[at].all_reduce(&streams[at], &mut x, Reduce::Sum)?;
                    if (round as usize + at).is_multiple_of(3) {
                        same(&fetch(&streams[at], &x)?, &[3 * round + 3; 5])?;
                    }
                }
                Ok(streams[at].sync()?)
            };
            lab.host.threads(3, rounds).map(drop)
        },
    )
}
