//! Rounds whose data goes through the host, for backends with no collectives of their own.
//!
//! One rank, the hub, gathers all inputs and works out every result. That is simple and gives all
//! ranks the same floats, but it suits only tests and small jobs.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::arithmetic;
use super::call::{Call, Pair, Plan, Shape};
use super::communicator::Communicator;
use super::round::Entrant;
use crate::backend::{Blocked, CollectiveKind, Origin, Region, Scheduler};
use crate::error::error;
use crate::memory::allocation::Allocation;
use crate::order::{Passage, Point};
use crate::stream::SideStream;
use crate::{Device, Result};

/// Bytes between two ranks arrive in order within one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Joining,
    Collective,
    Send,
}

/// Bytes that have arrived for the ranks in this process.
pub(super) type Mail = BTreeMap<(Pair, Topic), VecDeque<u8>>;

impl Communicator {
    pub fn deliver(&self, pair: Pair, topic: Topic, bytes: &[u8]) {
        let mut state = self.lock();
        state.mail.entry((pair, topic)).or_default().extend(bytes);
        Self::wake_sleepers(state);
    }

    pub fn mail(&self, pair: Pair, topic: Topic, bytes: &[u8]) {
        match &self.session {
            Some(session) if pair.to != self.first_rank => session.send_data(pair.to, topic, bytes),
            _ => self.deliver(pair, topic, bytes),
        }
    }

    /// Waits for the next `len` bytes, or gives `None` at the deadline.
    pub fn collect(
        &self,
        scheduler: &dyn Scheduler,
        (pair, topic): (Pair, Topic),
        len: usize,
        origin: Origin,
        deadline: Option<Duration>,
    ) -> Result<Option<Vec<u8>>> {
        let explain = || format!("the data of rank {}", pair.from);
        let mut outcome = Ok(None);
        scheduler.block(
            &Blocked::new(origin, &explain).until(deadline),
            &mut |waker| {
                let mut state = self.lock();
                let mail = state.mail.entry((pair, topic)).or_default();
                if mail.len() >= len {
                    outcome = Ok(Some(mail.drain(..len).collect()));
                } else if let Some(failure) = &state.failure {
                    outcome = Err(failure.clone());
                } else {
                    state.sleepers.push(waker.clone());
                    return false;
                }
                true
            },
        )?;
        outcome
    }

    pub fn run_staged(self: &Arc<Self>, serial: u64, entrant: Entrant) {
        let Entrant {
            member,
            plan,
            passage,
        } = entrant;
        let this = self.clone();
        passage.finish_on_thread("a collective", move |passage| {
            if let Err(cause) = this.stage(member, &plan, passage) {
                this.blame(member, cause);
                return this.check();
            }
            drop(plan);
            let (now, mut state) = (this.clock.now(), this.lock());
            state.members[member].ledger.end_through(serial, now);
            drop(state);
            this.advance(member);
            Ok(())
        });
    }

    fn stage(&self, member: usize, plan: &Plan, passage: &Passage) -> Result<()> {
        let (engine, origin, rank) = (&passage.engine, plan.origin, self.first_rank + member);
        engine.wait_for(
            Point {
                seq: passage.point.seq - 1,
                ..passage.point
            },
            origin,
        )?;
        crate::profile::staged_collective(passage, plan.bytes(), &origin);
        let device = Device::of(engine, self.devices[member]);
        let side = SideStream::new(&device, origin)?;
        let download = |region: Region<'_>| {
            let bridge = Allocation::staging(&device, region.len, origin)?;
            // SAFETY: the region is a use of the gate, with all earlier work complete, and the
            // bridge is this thread's alone.
            unsafe {
                side.copy(region, bridge.view().region())?;
                bridge.view().host::<u8>().map(<[u8]>::to_vec)
            }
        };
        let take = |from: usize, topic, len| {
            let bytes = self.collect(
                &*engine.scheduler,
                (Pair { from, to: rank }, topic),
                len,
                origin,
                None,
            )?;
            bytes.ok_or_else(|| error!(Other, "the scheduler ended a wait early"))
        };
        let route = |shape: &Shape| match shape.kind {
            CollectiveKind::Send { peer } | CollectiveKind::Receive { peer } => (peer, Topic::Send),
            CollectiveKind::Reduce { root, .. }
            | CollectiveKind::Broadcast { root }
            | CollectiveKind::Gather { root }
            | CollectiveKind::Scatter { root } => (root, Topic::Collective),
            _ => (0, Topic::Collective),
        };

        // Every rank sends before it waits, so the calls of a group can match in any order.
        let calls = || plan.calls.iter().filter(|call| call.shape.count > 0);
        for Call { shape, send, .. } in calls().filter(|call| call.shape.pair(rank).is_some()) {
            if let Some(send) = send {
                self.mail(
                    Pair {
                        from: rank,
                        to: route(shape).0,
                    },
                    Topic::Send,
                    &download(send.borrow())?,
                );
            }
        }
        for Call {
            shape,
            send,
            receive,
        } in calls()
        {
            let (hub, topic) = route(shape);
            if topic == Topic::Collective {
                if let Some(send) = send {
                    self.mail(
                        Pair {
                            from: rank,
                            to: hub,
                        },
                        topic,
                        &download(send.borrow())?,
                    );
                }
                if hub == rank {
                    let input = |from| {
                        take(
                            from,
                            topic,
                            shares_sent(shape.kind, from, self.size) * shape.share_bytes(),
                        )
                    };
                    let inputs = (0..self.size).map(input).collect::<Result<Vec<_>>>()?;
                    distribute(shape, &inputs, |to, bytes| {
                        self.mail(Pair { from: rank, to }, topic, bytes)
                    });
                }
            }
            if let Some(region) = receive.as_ref().map(|receive| receive.borrow()) {
                let bytes = take(hub, topic, region.len)?;
                let bridge = Allocation::staging(&device, region.len, origin)?;
                // SAFETY: as in `download`.
                unsafe {
                    bridge.view().host_mut::<u8>()?.copy_from_slice(&bytes);
                    side.copy(bridge.view().region(), region)?;
                }
            }
        }
        // The process may end as soon as this round has.
        self.session
            .iter()
            .for_each(|session| session.flush(self.options.timeout));
        Ok(())
    }
}

fn shares_sent(kind: CollectiveKind, rank: usize, size: usize) -> usize {
    match kind {
        CollectiveKind::Broadcast { root } => usize::from(rank == root),
        CollectiveKind::Scatter { root } => usize::from(rank == root) * size,
        CollectiveKind::ReduceScatter { .. } | CollectiveKind::AllToAll => size,
        _ => 1,
    }
}

/// Gives each rank its result, in one or more pieces.
fn distribute(shape: &Shape, inputs: &[Vec<u8>], mut give: impl FnMut(usize, &[u8])) {
    let reduced = shape
        .reduction()
        .map(|(reduce, number)| [arithmetic::reduce(reduce, number, inputs)]);
    let sources = reduced
        .as_ref()
        .map_or(inputs, |reduced| reduced)
        .iter()
        .filter(|source| !source.is_empty());
    let share = shape.share_bytes();
    for source in sources {
        match shape.kind {
            CollectiveKind::Reduce { root, .. } | CollectiveKind::Gather { root } => {
                give(root, source)
            }
            CollectiveKind::ReduceScatter { .. }
            | CollectiveKind::Scatter { .. }
            | CollectiveKind::AllToAll => {
                source
                    .chunks(share)
                    .enumerate()
                    .for_each(|(rank, share)| give(rank, share));
            }
            _ => (0..inputs.len()).for_each(|rank| give(rank, source)),
        }
    }
}
