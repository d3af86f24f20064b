//! Queues a graph's calls again, as one call to the program and to other threads.

mod check;
mod submit;

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Graph, scratch};
use crate::access::{Reservation, Submission};
use crate::backend::Origin;
use crate::capture::Captures;
use crate::error::error;
use crate::id::QueueId;
use crate::ir::{GraphIr, KeptBlock, NodeKind, Partition};
use crate::pool::{BlockRef, Space};
use crate::sched::QueueHandle;
use crate::{ErrorKind, Result, Stream, Waits, stream, trace};

impl Stream {
    /// Queues the calls of `graph` again, ordered and checked as if they were made now.
    ///
    /// Those of the stream that [`capture`](Self::capture) lent go on this one, which may be any
    /// stream of the graph's device. Those of the streams that joined come after the earlier work of
    /// the same streams, whose later work follows the whole replay.
    ///
    /// # Errors
    ///
    /// `Capture` while a guard of [`Pinned`](crate::Pinned) memory lives that conflicts with the
    /// calls, and `Race` as for each of them. A replay that is refused has queued nothing.
    /// One that races inside a capture fails that capture too.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let (device, origin) = (self.device(), Origin::caller());
        if graph.device() != device {
            device.check_family(graph.device(), "the graph")?;
            return Err(error!(
                WrongDevice,
                "stream {:?} of {device} cannot replay a graph of {}\n\
                 help: capture a graph for each device",
                self.name(),
                graph.device(),
            ));
        }
        let replay = Replay {
            main: self,
            captures: &device.family.captures,
            graph: &graph.0.ir(),
            captured_at: &graph.0.origin,
            origin: &origin,
            mode: match self.is_capturing() {
                true => Mode::Captured,
                false if trace::can_follow_graphs(device.platform(), &origin) => Mode::Native,
                false => Mode::CallByCall,
            },
        };
        match replay.mode {
            Mode::Captured => replay.record_again(),
            _ => replay.run(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// With the native graphs that there are.
    Native,
    /// Without them, for a profile that could not see into them.
    CallByCall,
    /// Into another capture.
    Captured,
}

#[derive(Clone, Copy)]
struct Replay<'a> {
    main: &'a Stream,
    captures: &'a Captures,
    graph: &'a GraphIr,
    captured_at: &'a Origin,
    origin: &'a Origin,
    mode: Mode,
}

impl<'a> Replay<'a> {
    fn queue(&self, branch: QueueId) -> &'a Arc<QueueHandle> {
        let side = branch.0.checked_sub(1);
        side.map_or(self.main.queue(), |side| &self.graph.sides[side])
    }

    fn again(&self, captured: &Origin) -> Origin {
        trace::replayed(captured, self.captured_at, self.origin)
    }

    /// The streams that joined, unless one is the stream that replays.
    fn sides(&self) -> impl Iterator<Item = &'a Arc<QueueHandle>> {
        let main = self.main.queue();
        (self.graph.sides.iter()).filter(move |side| !Arc::ptr_eq(side, main))
    }

    fn run(&self) -> Result<()> {
        let main = self.main.queue();
        // One command is checked and queued in one step, like a launch.
        if let Some(partition) = self.single_command() {
            let scratch = Vec::from_iter(self.graph.whole_slabs());
            match self.submit_partition(main, partition, &scratch, main.waits) {
                // Its calls can say more, and scratch memory is no cause for a race.
                Err(vague) if matches!(vague.kind(), ErrorKind::Race | ErrorKind::Capture) => {}
                outcome => return outcome.and_then(|()| self.release_sides()),
            }
        }
        let accesses =
            (self.graph).with_scratch(self.graph.accesses.borrow(), self.graph.whole_slabs());
        let only = self.graph.sides.is_empty().then_some(main.queue.id);
        let _reservation = Reservation::for_call(&main.runtime, only, &accesses, self.origin)?;
        self.check()?;
        self.take_scratch()?;
        if let Some(fused) = (self.graph.fused.as_ref()).filter(|_| !self.origin.is_profiled())
            && let Some(outcome) = fused.submit(&Submission {
                waits: Waits::Inferred,
                ..self.main.submission("replay", self.origin, &accesses)
            })
        {
            return outcome;
        }
        // The ranks of a communicator agree on all the replay's collectives in one trip.
        let _votes = crate::comm::VoteBatch::open();
        match (&self.graph.merged, self.mode) {
            (Some(merged), Mode::Native) => {
                for side in self.sides().filter(|side| !self.follows(side)) {
                    self.follow([main], side)?;
                }
                self.submit_nodes(merged)?;
            }
            _ => self.submit_nodes(&self.graph.nodes)?,
        }
        self.release_sides()
    }

    /// The graph's partition, if it is one native graph that needs no reservation and no other stream.
    fn single_command(&self) -> Option<&'a Partition> {
        let [node] = self.graph.native_nodes() else {
            return None;
        };
        let NodeKind::Partition(partition) = &node.kind else {
            return None;
        };
        // Another thread's call on a side could come in before that has waited, and be a race.
        let is_idle = |side: &Arc<QueueHandle>| {
            [side.waits, self.main.waits()] == [Waits::Inferred; 2]
                && !side.is_capturing()
                && side.check().is_ok()
                && self.follows(side)
        };
        let is_native = self.mode == Mode::Native && partition.native.is_some();
        (is_native && !partition.accesses.has_guards() && self.sides().all(is_idle))
            .then_some(partition)
    }

    /// Whether the stream that replays is known to come after all that `side` has queued.
    fn follows(&self, side: &QueueHandle) -> bool {
        let theirs = side.queue.lock();
        let (work, waits) = (side.queue.at(theirs.last_work), theirs.declared.clone());
        drop(theirs);
        let ours = self.main.queue().queue.lock();
        let is_declared = |point| ours.is_declared(&side.runtime, point);
        !side.is_adopted() && is_declared(work) && waits.all(is_declared)
    }

    /// Makes `waiters` wait for all that `queue` has.
    fn follow<'b>(
        &self,
        waiters: impl IntoIterator<Item = &'b Arc<QueueHandle>>,
        queue: &Arc<QueueHandle>,
    ) -> Result<()> {
        let (end, _) = stream::record(self.captures, queue, false, *self.origin)?;
        (waiters.into_iter()).try_for_each(|it| stream::wait(self.captures, it, &end, *self.origin))
    }

    /// Puts the later work of the streams that joined after the replay, wherever their calls ran.
    fn release_sides(&self) -> Result<()> {
        match self.graph.sides.is_empty() {
            true => Ok(()),
            false => self.follow(self.sides(), self.main.queue()),
        }
    }

    /// Orders the replay after the last one that used its scratch memory, whatever became of that.
    fn take_scratch(&self) -> Result<()> {
        if self.graph.scratch.is_empty() {
            return Ok(());
        }
        let accesses = (self.graph).with_scratch(SmallVec::new(), self.graph.whole_slabs());
        let submission = Submission {
            waits: Waits::Inferred,
            ..self.main.submission("replay", self.origin, &accesses)
        };
        // SAFETY: there are no operations.
        unsafe { stream::submit_uncaptured(self.main.device(), &submission, &[]) }
    }

    /// Records the calls in the capture that the stream is in. The slabs become temporaries of that.
    fn record_again(&self) -> Result<()> {
        self.check()?;
        let (main, device) = (self.main.queue(), self.main.device());
        let slabs = self.graph.slabs.iter().map(|slab| {
            let pool = device
                .sibling(slab.device)
                .memory_pool(Space::Device)
                .clone();
            let request = scratch::request(slab.bytes, self.captured_at);
            let block = self.captures.allocate(&pool, main, &request)?;
            Ok(Arc::new(KeptBlock::new(BlockRef::owning(&pool, block))))
        });
        let mut graph = self.graph.clone();
        graph.move_to(slabs.collect::<Result<_>>()?, None);
        let moved = Replay {
            graph: &graph,
            ..*self
        };
        let recorded = (moved.submit_nodes(&graph.nodes)).and_then(|()| self.release_sides());
        (graph.scratch.iter()).for_each(|slab| self.captures.handle_dropped(slab));
        // Races with the calls around it show only when part of it has been recorded.
        recorded.inspect_err(|error| self.captures.spoil(main, error))
    }
}
