//! What each operation leaves in the ranks' buffers.

use std::fmt::Debug;

use gpu_core::{Buffer, Collective, Number, Reduce, Result, SliceMut, Stream, bf16, f16};

use crate::Subject;
use crate::check::{Check, equal, same};
use crate::world::World;

cases! {
    C1: every_number_type_has_every_reduction,
        integers_wrap_and_averages_round_toward_zero,
        an_average_of_floats_that_fits_does_not_overflow,
        float_sums_are_close_and_equal_on_all_ranks,
        operations_in_place_match_their_definition,
        operations_into_another_buffer_match_their_definition,
        a_gather_in_place_keeps_the_roots_own_share,
        a_group_exchanges_around_a_ring,
        a_world_of_one_and_a_count_of_zero_work;
}

fn every_number_type_has_every_reduction(subject: &Subject) -> Check {
    fn reduces<T: Number + PartialEq + Debug>(world: &World<2>, of: fn(u8) -> T) -> Check {
        let results = [
            (Reduce::Sum, [8, 12, 2]),
            (Reduce::Product, [12, 27, 0]),
            (Reduce::Min, [2, 3, 0]),
            (Reduce::Max, [6, 9, 2]),
            (Reduce::Average, [4, 6, 1]),
        ];
        results.into_iter().try_for_each(|(reduce, expected)| {
            let input = |rank: usize| [[2, 9, 0], [6, 3, 2]][rank].map(of).to_vec();
            world.gives(
                input,
                |rank, stream, x| rank.all_reduce(stream, x, reduce),
                |_| expected.map(of).to_vec(),
            )
        })
    }
    World::each(subject, |world| {
        reduces(&world, |n| n)?;
        reduces(&world, u8::cast_signed)?;
        reduces(&world, i32::from)?;
        reduces(&world, u32::from)?;
        reduces(&world, i64::from)?;
        reduces(&world, u64::from)?;
        reduces(&world, f16::from)?;
        reduces(&world, bf16::from)?;
        reduces(&world, f32::from)?;
        reduces(&world, f64::from)
    })
}

fn integers_wrap_and_averages_round_toward_zero(subject: &Subject) -> Check {
    World::<2>::each(subject, |world| {
        let input = |rank: usize| vec![[i32::MAX, 1][rank], [-4, 1][rank], [2, 1][rank]];
        world.gives(
            input,
            |rank, stream, x| rank.all_reduce(stream, x, Reduce::Sum),
            |_| vec![i32::MIN, -3, 3],
        )?;
        world.gives(
            input,
            |rank, stream, x| rank.all_reduce(stream, x, Reduce::Min),
            |_| vec![1, -4, 1],
        )?;
        let input = |rank| input(rank)[1..].to_vec();
        world.gives(
            input,
            |rank, stream, x| rank.all_reduce(stream, x, Reduce::Average),
            |_| vec![-1, 1],
        )
    })
}

fn an_average_of_floats_that_fits_does_not_overflow(subject: &Subject) -> Check {
    fn keeps<T: Number + PartialEq + Debug>(world: &World<2>, value: T) -> Check {
        world.gives(
            |_| vec![value],
            |rank, stream, x| rank.all_reduce(stream, x, Reduce::Average),
            |_| vec![value],
        )
    }
    World::each(subject, |world| {
        keeps(&world, f16::from_f32(40_000.0))?;
        keeps(&world, f32::MAX)?;
        keeps(&world, f64::MAX)
    })
}

fn float_sums_are_close_and_equal_on_all_ranks(subject: &Subject) -> Check {
    World::<3>::each(subject, |world| {
        let value = |rank: usize, at: usize| {
            ((at * 3 + rank) as f32).sin() * 10f32.powi((at + rank) as i32 % 7)
        };
        let input = |rank| (0..1001).map(|at| value(rank, at)).collect();
        let sums = world.run(input, |rank, stream, x| {
            rank.all_reduce(stream, x, Reduce::Sum)
        })?;
        for (at, &sum) in sums[0].iter().enumerate() {
            let terms = [0, 1, 2].map(|rank| f64::from(value(rank, at)));
            let bound =
                3.0 * f64::from(f32::EPSILON) * terms.iter().map(|term| term.abs()).sum::<f64>();
            ensure!(
                (f64::from(sum) - terms.iter().sum::<f64>()).abs() <= bound,
                "{terms:?} made {sum}"
            );
        }
        sums.iter().try_for_each(|other| same(other, &sums[0]))
    })
}

/// Rank r has 10r + 1, 10r + 2 and so on.
fn counting(len: u32) -> impl Fn(usize) -> Vec<u32> + Copy {
    move |rank| (1..=len).map(|at| 10 * rank as u32 + at).collect()
}

fn operations_in_place_match_their_definition(subject: &Subject) -> Check {
    World::<3>::each(subject, |world| {
        let (input, rows) = (counting(3), |rows: [&'static [u32]; 3]| {
            move |rank: usize| rows[rank].to_vec()
        });
        let sum = Reduce::Sum;
        world.gives(
            input,
            |r, s, x| r.all_reduce(s, x.slice_mut(1..2)?, sum),
            rows([&[1, 36, 3], &[11, 36, 13], &[21, 36, 23]]),
        )?;
        world.gives(
            input,
            |r, s, x| r.reduce(s, x, sum, 1),
            rows([&[1, 2, 3], &[33, 36, 39], &[21, 22, 23]]),
        )?;
        world.gives(input, |r, s, x| r.broadcast(s, x, 2), |_| input(2))?;
        world.gives(input, |r, s, x| r.all_gather(s, x), |_| vec![1, 12, 23])?;
        world.gives(
            input,
            |r, s, x| r.reduce_scatter(s, x, sum),
            rows([&[33, 2, 3], &[11, 36, 13], &[21, 22, 39]]),
        )?;
        world.gives(
            input,
            |r, s, x| r.all_to_all(s, x),
            rows([&[1, 11, 21], &[2, 12, 22], &[3, 13, 23]]),
        )?;
        let rooted = rows([&[1], &[11, 12, 13], &[21]]);
        world.gives(
            rooted,
            |r, s, x| r.gather(s, x, 1),
            rows([&[1], &[1, 12, 21], &[21]]),
        )?;
        world.gives(
            rooted,
            |r, s, x| r.scatter(s, x, 1),
            rows([&[11], &[11, 12, 13], &[13]]),
        )?;
        // Moves take any element, of any size.
        let odd = |rank: usize| vec![[rank as u8; 3]; 5];
        world.gives(odd, |r, s, x| r.broadcast(s, x, 1), |_| odd(1))
    })
}

fn operations_into_another_buffer_match_their_definition(subject: &Subject) -> Check {
    type Call = fn(&Collective, &Stream, SliceMut<'_, u32>, SliceMut<'_, u32>) -> Result<()>;
    World::<2>::each(subject, |world| {
        // Each rank has 4 words. The call reads the first `sent`, and writes from the third on.
        let table: [(Call, usize, [&[u32]; 2]); 8] = [
            (
                |r, s, x, y| r.all_reduce_into(s, x, y, Reduce::Sum),
                2,
                [&[12, 14], &[12, 14]],
            ),
            (
                |r, s, x, y| r.reduce_into(s, x, y, Reduce::Max, 0),
                2,
                [&[11, 12], &[]],
            ),
            (
                |r, s, x, y| r.broadcast_into(s, x, y, 1),
                2,
                [&[11, 12], &[11, 12]],
            ),
            (
                |r, s, x, y| r.all_gather_into(s, x, y),
                1,
                [&[1, 11], &[1, 11]],
            ),
            (
                |r, s, x, y| r.reduce_scatter_into(s, x, y, Reduce::Sum),
                2,
                [&[12], &[14]],
            ),
            (|r, s, x, y| r.gather_into(s, x, y, 1), 1, [&[], &[1, 11]]),
            (|r, s, x, y| r.scatter_into(s, x, y, 1), 2, [&[11], &[12]]),
            (
                |r, s, x, y| r.all_to_all_into(s, x, y),
                2,
                [&[1, 11], &[2, 12]],
            ),
        ];
        table.into_iter().try_for_each(|(call, sent, received)| {
            let expected = |rank: usize| {
                let mut words = counting(4)(rank);
                words[2..2 + received[rank].len()].copy_from_slice(received[rank]);
                words
            };
            let split = |rank: &Collective, stream: &Stream, x: &mut Buffer<u32>| {
                let [from, to] = x.disjoint_mut([0..sent, 2..2 + received[rank.rank()].len()])?;
                call(rank, stream, from, to)
            };
            world.gives(counting(4), split, expected)
        })
    })
}

fn a_gather_in_place_keeps_the_roots_own_share(subject: &Subject) -> Check {
    World::<2>::each(subject, |world| {
        let input = |rank| if rank == 0 { vec![10u32] } else { vec![0, 20] };
        equal(
            &*world.run(input, |rank, stream, x| rank.gather(stream, x, 1))?[1],
            &[10, 20],
        )
    })
}

fn a_group_exchanges_around_a_ring(subject: &Subject) -> Check {
    World::<3>::each(subject, |world| {
        let exchange = |rank: &Collective, stream: &_, x: &mut Buffer<u32>| {
            let [from, to, sum] = x.disjoint_mut([0..1, 1..2, 2..3])?;
            rank.group(stream, |group| {
                group.receive(to, (rank.rank() + 2) % 3)?;
                group.all_reduce(sum, Reduce::Sum)?;
                group.send(from, (rank.rank() + 1) % 3)
            })
        };
        world.gives(counting(3), exchange, |rank| {
            [[1, 21, 39], [11, 1, 39], [21, 11, 39]][rank].to_vec()
        })
    })
}

fn a_world_of_one_and_a_count_of_zero_work(subject: &Subject) -> Check {
    World::<1>::each(subject, |world| {
        equal((world.ranks[0].rank(), world.ranks[0].size()), (0, 1))?;
        world.gives(
            counting(2),
            |r, s, x| r.all_reduce(s, x, Reduce::Average),
            counting(2),
        )?;
        world.gives(
            counting(2),
            |r, s, x| r.all_to_all(s, x).and(r.barrier(s)),
            counting(2),
        )
    })?;
    World::<2>::each(subject, |world| {
        world.gives(
            counting(0),
            |r, s, x| r.all_reduce(s, x, Reduce::Sum),
            counting(0),
        )?;
        world.gives(
            counting(1),
            |r, s, x| r.all_reduce(s, x, Reduce::Sum),
            |_| vec![12],
        )
    })
}
