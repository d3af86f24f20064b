//! The backend's own collectives, on as many of its devices as it has, up to three.

use gpu_core::backend::{
    Collective, CollectiveCall, CollectiveKind as Kind, CommunicatorOptions, Origin,
    StreamDescriptor,
};
use gpu_core::{ErrorKind, NumberType, Reduce, Result};

use super::rig::{Queue, Rig};
use crate::check::{Check, Stop, same};

cases! {
    C1: reductions_match_their_definition,
        moves_match_their_definition,
        sends_match_receives_in_order;
}

/// The words of a share.
const SHARE: usize = 3;

/// Around each region, and never to be touched.
const MARGIN: u32 = 0xdead;

struct Ranks<'a> {
    rig: &'a Rig,
    queues: Vec<Queue>,
    ranks: Vec<Box<dyn Collective>>,
}

impl<'a> Ranks<'a> {
    fn connect(rig: &'a Rig) -> Check<Self> {
        let devices: Vec<_> = rig
            .opened
            .devices
            .iter()
            .take(3)
            .map(|device| &**device)
            .collect();
        let ranks = match rig
            .opened
            .backend
            .connect(&devices, &CommunicatorOptions::default())
        {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                return Err(Stop::Unsupported(error.to_string()));
            }
            outcome => outcome?.ok_or(Stop::Unsupported(
                "the backend has no collectives of its own".into(),
            ))?,
        };
        ensure!(
            ranks.len() == devices.len(),
            "{} devices made {} ranks",
            devices.len(),
            ranks.len()
        );
        let queues =
            (0..ranks.len()).map(|rank| rig.queue_on(rank, &StreamDescriptor::new("rank")));
        Ok(Self {
            rig,
            queues: queues.collect::<Result<_>>()?,
            ranks,
        })
    }

    /// Submits one group. Each call has its rank, what it sends and what it must receive.
    fn check(&self, calls: &[(usize, Kind, Vec<u32>, Vec<u32>)]) -> Check {
        let padded = |words: &[u32]| [&[MARGIN], words, &[MARGIN]].concat();
        let mut blocks = Vec::new();
        for (rank, _, send, expected) in calls {
            let zeros = |len| {
                self.rig
                    .memory_on(*rank, bytemuck::cast_slice(&padded(&vec![0; len])))
            };
            blocks.push((zeros(send.len())?, zeros(expected.len())?));
        }
        // The inputs arrive late, so a call that is not in stream order finds zeros.
        for ((rank, _, send, _), (block, _)) in calls.iter().zip(&blocks) {
            self.rig.stall(&self.queues[*rank])?;
            self.queues[*rank].write(bytemuck::cast_slice(&padded(send)), block.all())?;
        }
        let mut submit = || {
            calls
                .iter()
                .zip(&blocks)
                .try_for_each(|(&(rank, kind, ..), (send, receive))| {
                    let [send, receive] = [send, receive]
                        .map(|block| (block.len > 8).then(|| block.at(4..block.len - 4)));
                    let reduces = matches!(
                        kind,
                        Kind::AllReduce { .. } | Kind::Reduce { .. } | Kind::ReduceScatter { .. }
                    );
                    let (number, count) = if reduces {
                        (NumberType::U32, SHARE)
                    } else {
                        (NumberType::U8, 4 * SHARE)
                    };
                    let call = CollectiveCall::new(kind, number, count, send, receive);
                    // SAFETY: the regions are apart, of the lengths that the kind defines, and kept by
                    // the rig. The group has every rank's call, each on a stream of its own device.
                    unsafe {
                        self.ranks[rank].submit(&*self.queues[rank].raw, &call, &Origin::caller())
                    }
                })
        };
        // SAFETY: no group is open, and the closure only submits calls to the backend.
        unsafe { self.rig.opened.backend.group(&mut submit) }?;
        for ((rank, kind, _, expected), (_, receive)) in calls.iter().zip(&blocks) {
            let found = self.rig.words_of(&self.queues[*rank], receive)?;
            ensure!(
                found == padded(expected),
                "rank {rank} of {kind:?} got {found:?}, not {:?}",
                padded(expected)
            );
            self.ranks[*rank].health()?;
        }
        calls
            .iter()
            .zip(&blocks)
            .try_for_each(|((rank, _, send, _), (block, _))| {
                same(
                    &self.rig.words_of(&self.queues[*rank], block)?,
                    &padded(send),
                )
            })
    }

    /// One call for each rank, from what `part` says that it sends and receives.
    fn all(&self, kind: Kind, part: impl Fn(usize) -> (Vec<u32>, Vec<u32>)) -> Check {
        let call = |rank| (rank, part(rank));
        let calls = (0..self.ranks.len())
            .map(call)
            .map(|(rank, (send, receive))| (rank, kind, send, receive));
        self.check(&calls.collect::<Vec<_>>())
    }
}

/// Share `at` of what `rank` has.
fn share(rank: usize, at: usize) -> Vec<u32> {
    (0..SHARE)
        .map(|word| (2 + 100 * at + 7 * ((rank + word) % 3) + 20 * rank) as u32)
        .collect()
}

fn only(wanted: bool, words: Vec<u32>) -> Vec<u32> {
    if wanted { words } else { Vec::new() }
}

fn reductions_match_their_definition(rig: &Rig) -> Check {
    let ranks = Ranks::connect(rig)?;
    let (size, root) = (ranks.ranks.len(), ranks.ranks.len() - 1);
    for reduce in [Reduce::Sum, Reduce::Product, Reduce::Min, Reduce::Max] {
        let reduced = |at| -> Vec<u32> {
            let column = |word: usize| (0..size).map(move |rank| share(rank, at)[word]);
            let combine = |a: u32, b: u32| match reduce {
                Reduce::Sum => a + b,
                Reduce::Product => a * b,
                Reduce::Min => a.min(b),
                _ => a.max(b),
            };
            (0..SHARE)
                .filter_map(|word| column(word).reduce(combine))
                .collect()
        };
        ranks.all(Kind::AllReduce { reduce }, |rank| {
            (share(rank, 0), reduced(0))
        })?;
        ranks.all(Kind::Reduce { reduce, root }, |rank| {
            (share(rank, 0), only(rank == root, reduced(0)))
        })?;
        let shares = |rank| (0..size).flat_map(|at| share(rank, at)).collect();
        ranks.all(Kind::ReduceScatter { reduce }, |rank| {
            (shares(rank), reduced(rank))
        })?;
    }
    Ok(())
}

fn moves_match_their_definition(rig: &Rig) -> Check {
    let ranks = Ranks::connect(rig)?;
    let (size, root) = (ranks.ranks.len(), ranks.ranks.len() - 1);
    let shares_of = |rank| (0..size).flat_map(|at| share(rank, at)).collect();
    let from_each = |at| (0..size).flat_map(|rank| share(rank, at)).collect();
    ranks.all(Kind::Broadcast { root }, |rank| {
        (only(rank == root, share(root, 0)), share(root, 0))
    })?;
    ranks.all(Kind::AllGather, |rank| (share(rank, 0), from_each(0)))?;
    ranks.all(Kind::Gather { root }, |rank| {
        (share(rank, 0), only(rank == root, from_each(0)))
    })?;
    ranks.all(Kind::Scatter { root }, |rank| {
        (only(rank == root, shares_of(root)), share(root, rank))
    })?;
    ranks.all(Kind::AllToAll, |rank| (shares_of(rank), from_each(rank)))
}

fn sends_match_receives_in_order(rig: &Rig) -> Check {
    rig.require_two_devices()?;
    Ranks::connect(rig)?.check(&[
        (0, Kind::Receive { peer: 1 }, Vec::new(), share(1, 0)),
        (0, Kind::Send { peer: 1 }, share(0, 1), Vec::new()),
        (0, Kind::Send { peer: 1 }, share(0, 2), Vec::new()),
        (1, Kind::Receive { peer: 0 }, Vec::new(), share(0, 1)),
        (1, Kind::Receive { peer: 0 }, Vec::new(), share(0, 2)),
        (1, Kind::Send { peer: 0 }, share(1, 0), Vec::new()),
    ])
}
