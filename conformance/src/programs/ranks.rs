//! Programs of collectives: the ranks make the same calls, each at its own pace and on any stream.

use gpu_core::{Collective, Reduce, Result, SliceMut, Stream, Waits};
use proptest::collection::vec;
use proptest::prelude::*;

use super::for_random;
use crate::Subject;
use crate::case::Fixture;
use crate::check::{Check, Stop};
use crate::lab::Lab;
use crate::world::{World, connect};

cases! {
    C1: ranks_at_any_pace_get_the_sequential_results;
}

const RANKS: usize = 3;

/// Each rank's buffer.
type Words = [u32; RANKS];

#[derive(Clone, Copy, Debug)]
enum Round {
    AllReduce,
    Broadcast {
        root: usize,
    },
    AllGather,
    AllToAll,
    /// One rank sends to the next, and the third takes no part.
    Send {
        from: usize,
    },
    /// Each rank sends its first word to the next one's last, in a group.
    Ring,
}

impl Round {
    fn predict(self, all: [Words; RANKS]) -> [Words; RANKS] {
        let word = |rank: usize, at: usize| match self {
            Self::AllReduce => all
                .iter()
                .fold(0u32, |sum, words| sum.wrapping_add(words[at])),
            Self::Broadcast { root } => all[root][at],
            Self::AllGather => all[at][at],
            Self::AllToAll => all[at][rank],
            Self::Send { from } if rank == (from + 1) % RANKS => all[from][at],
            Self::Ring if at == RANKS - 1 => all[(rank + RANKS - 1) % RANKS][0],
            Self::Send { .. } | Self::Ring => all[rank][at],
        };
        std::array::from_fn(|rank| std::array::from_fn(|at| word(rank, at)))
    }

    fn call(self, rank: &Collective, stream: &Stream, x: SliceMut<'_, u32>) -> Result<()> {
        let (next, previous) = ((rank.rank() + 1) % RANKS, (rank.rank() + RANKS - 1) % RANKS);
        match self {
            Self::AllReduce => rank.all_reduce(stream, x, Reduce::Sum),
            Self::Broadcast { root } => rank.broadcast(stream, x, root),
            Self::AllGather => rank.all_gather(stream, x),
            Self::AllToAll => rank.all_to_all(stream, x),
            Self::Send { from } if from == rank.rank() => rank.send(stream, x, next),
            Self::Send { from } if from == previous => rank.receive(stream, x, previous),
            Self::Send { .. } => Ok(()),
            Self::Ring => {
                let [first, last] = x.into_disjoint([0..1, RANKS - 1..RANKS])?;
                rank.group(stream, |group| {
                    group.send(first, next).and(group.receive(last, previous))
                })
            }
        }
    }
}

/// A rank makes its next call, on one of its streams and perhaps behind a hold.
#[derive(Clone, Copy, Debug)]
struct Turn {
    rank: usize,
    stream: usize,
    holds: bool,
    releases: bool,
}

/// Each round has the buffer, of two, that it works on.
fn run(lab: &Lab<RANKS>, rounds: &[(Round, usize)], turns: &[Turn]) -> Check {
    let ranks = connect(lab, lab.host.patience)?;
    let streams = [
        lab.stream_on_each(Waits::Inferred)?,
        lab.stream_on_each(Waits::Inferred)?,
    ];
    let word = |buffer: usize, rank: usize, at: usize| 1 << (10 * buffer + RANKS * rank + at);
    let mut values: [[Words; RANKS]; 2] = [0, 1]
        .map(|buffer| std::array::from_fn(|rank| std::array::from_fn(|at| word(buffer, rank, at))));
    let upload =
        |rank: usize| streams[0][rank].upload(&[values[0][rank], values[1][rank]].concat());
    let mut buffers = (0..RANKS).map(upload).collect::<Result<Vec<_>>>()?;
    let predict = |&(round, buffer): &(Round, usize)| {
        values[buffer] = round.predict(values[buffer]);
        values[buffer]
    };
    let expected: Vec<_> = rounds.iter().map(predict).collect();

    let catch_up = (0..RANKS * rounds.len()).map(|at| Turn {
        rank: at / rounds.len(),
        stream: 0,
        holds: false,
        releases: false,
    });
    let (mut called, mut holds, mut downloads) = ([0; RANKS], Vec::new(), Vec::new());
    for turn in turns.iter().copied().chain(catch_up) {
        let (rank, stream) = (turn.rank, &streams[turn.stream][turn.rank]);
        let Some(&(round, buffer)) = rounds.get(called[rank]) else {
            continue;
        };
        if turn.releases {
            holds.pop();
        }
        if turn.holds {
            holds.push(stream.hold()?);
        }
        let part = RANKS * buffer..RANKS * (buffer + 1);
        round.call(&ranks[rank], stream, buffers[rank].slice_mut(part.clone())?)?;
        downloads.push((
            called[rank],
            rank,
            stream.download(buffers[rank].slice(part)?)?,
        ));
        called[rank] += 1;
    }
    drop((buffers, ranks, holds));
    for (number, rank, download) in downloads {
        let (found, expected) = (download.wait()?, expected[number][rank]);
        ensure!(
            found == expected,
            "after round {number} rank {rank} has {found:?}, not {expected:?}"
        );
    }
    Ok(())
}

fn ranks_at_any_pace_get_the_sequential_results(subject: &Subject) -> Check {
    let round = prop_oneof![
        Just(Round::AllReduce),
        (0..RANKS).prop_map(|root| Round::Broadcast { root }),
        Just(Round::AllGather),
        Just(Round::AllToAll),
        (0..RANKS).prop_map(|from| Round::Send { from }),
        Just(Round::Ring),
    ];
    let turn = (
        0..RANKS,
        0..2usize,
        prop::bool::weighted(0.15),
        prop::bool::weighted(0.15),
    )
        .prop_map(|(rank, stream, holds, releases)| Turn {
            rank,
            stream,
            holds,
            releases,
        });
    // Shrinking would turn a backend that cannot connect into a failure.
    World::<RANKS>::each(subject, |_| Ok(()))?;
    let inputs = (
        vec((round, 0..2usize), 1..10),
        vec(turn, 0..40),
        any::<bool>(),
    );
    for_random(
        subject,
        8,
        subject.programs.div_ceil(10),
        inputs,
        |(rounds, turns, plain)| {
            let lab = if plain {
                Lab::plain(subject)?
            } else {
                Lab::open(subject)?
            };
            run(&lab, &rounds, &turns).map_err(|(Stop::Failed(why) | Stop::Unsupported(why))| {
                Stop::Failed(format!(
                    "{why}\nthrough the host: {plain}\nrounds: {rounds:?}\nturns: {turns:?}"
                ))
            })
        },
    )
}
