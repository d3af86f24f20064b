//! Queues a graph's nodes again. All that can refuse them is checked before the first is queued.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Graph;
use crate::access::{Dependencies, LockedBuffers, Order, Reservation, Submission};
use crate::backend::{Op, Origin, OwnedOp};
use crate::capture::Captures;
use crate::error::error;
use crate::id::{QueueId, Timepoint, VectorClock};
use crate::ir::{Accesses, GraphIr, NodeKind, Partition, Work};
use crate::sched::{QueueHandle, Runtime, SyncPoint};
use crate::{Error, ErrorKind, Result, Stream, Waits, stream, trace};

impl Stream {
    /// Queues the calls of `graph` again, ordered and checked as if they were made now.
    ///
    /// Those of the stream that [`capture`](Self::capture) lent go on this one, which may be any
    /// stream of the graph's device. Those of the streams that joined go on the same streams again.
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
            graph: &graph.0.ir,
            captured_at: &graph.0.origin,
            origin: &origin,
            is_captured: self.is_capturing(),
        };
        match replay.single_command() {
            Some(partition) => replay.run_whole(partition),
            None => replay.run_in_parts(),
        }
    }
}

struct Replay<'a> {
    main: &'a Stream,
    captures: &'a Captures,
    graph: &'a GraphIr,
    captured_at: &'a Origin,
    origin: &'a Origin,
    /// Whether the replay is itself being captured.
    is_captured: bool,
}

impl<'a> Replay<'a> {
    fn queue(&self, branch: QueueId) -> &'a Arc<QueueHandle> {
        let side = branch.0.checked_sub(1);
        side.map_or(self.main.queue(), |side| &self.graph.sides[side])
    }

    fn again(&self, captured: &Origin) -> Origin {
        trace::replayed(captured, self.captured_at, self.origin)
    }

    /// A profile needs each call on its own, to credit it to its range and to count it.
    fn uses_native_graphs(&self) -> bool {
        !self.is_captured && !self.origin.is_profiled()
    }

    /// The graph's partition, if it is one native graph that no guard can conflict with.
    fn single_command(&self) -> Option<&'a Partition> {
        let [node] = &self.graph.nodes[..] else {
            return None;
        };
        let NodeKind::Partition(partition) = &node.kind else {
            return None;
        };
        let has_guards = partition
            .accesses
            .0
            .iter()
            .any(|(block, _)| block.has_guards());
        (partition.native.is_some() && self.uses_native_graphs() && !has_guards)
            .then_some(partition)
    }

    /// One command is checked and queued in one step, like a launch.
    fn run_whole(&self, partition: &Partition) -> Result<()> {
        let queue = self.main.queue();
        self.submit_partition(queue, partition, queue.waits)
            .or_else(|vague| match vague.kind() {
                ErrorKind::Race | ErrorKind::Capture => self.check().and(Err(vague)),
                _ => Err(vague),
            })
    }

    fn run_in_parts(&self) -> Result<()> {
        let accesses = if self.is_captured {
            SmallVec::new()
        } else {
            self.graph.reserved.borrow()
        };
        let _reservation =
            Reservation::for_call(&self.main.queue().runtime, &accesses, self.origin)?;
        self.check()?;
        self.submit_nodes().inspect_err(|error| {
            // Races with the calls around it show only when part of it has been recorded.
            if self.is_captured {
                self.captures.spoil(self.main.queue(), error);
            }
        })
    }

    /// Gives the error that any part of the replay would be refused with.
    fn check(&self) -> Result<()> {
        let (main, runtime) = (self.main.queue(), &self.main.queue().runtime);
        // A call that needs the host has a partition to itself.
        for (_, partition) in self.graph.partitions() {
            if let Work::Host(call) = &partition.calls[0].work {
                call.check()?;
            }
        }
        let mut clocks = SmallVec::<[_; 4]>::new();
        for queue in (0..=self.graph.sides.len()).map(|branch| self.queue(QueueId(branch))) {
            queue.check()?;
            self.captures
                .check_not_elsewhere(queue, main, self.origin)?;
            clocks.push((queue.queue.id, queue.queue.lock().declared.clone()));
        }
        for node in &self.graph.nodes {
            if let NodeKind::Wait(event, ..) = &node.kind {
                runtime.check(event.point)?;
            }
        }
        for (branch, partition) in self.graph.partitions() {
            let order = BeforePartition {
                graph: self.graph,
                partition,
                clocks: &clocks,
            };
            let examine =
                |what, origin, accesses| self.examine(branch, (what, origin, accesses), &order);
            if let Err(vague) = examine("replay", self.origin, &partition.accesses) {
                // One of the calls can say more, unless this was a device's one report of its loss.
                let mut calls = partition.calls.iter().filter(|_| !vague.is_fatal());
                let exact =
                    calls.find_map(|call| examine(call.what, &call.origin, &call.accesses).err());
                return Err(exact.map_or(vague, |exact| self.locate(exact)));
            }
        }
        Ok(())
    }

    fn examine(
        &self,
        branch: QueueId,
        (what, origin, accesses): (&'static str, &Origin, &Accesses),
        order: &impl Order,
    ) -> Result<()> {
        let (queue, accesses) = (self.queue(branch), accesses.borrow());
        let submission = Submission::new(queue, what, origin, &accesses);
        if self.is_captured {
            return self
                .captures
                .check_capturable(self.main.queue(), &submission);
        }
        let mut buffers = LockedBuffers::new(&queue.runtime, &accesses);
        let found = buffers.examine(
            &queue.runtime,
            queue.waits,
            (order, None),
            &mut Dependencies::default(),
        );
        drop(buffers);
        found.map_err(|hazard| hazard.into_error(&submission))
    }

    fn locate(&self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Race | ErrorKind::Capture) {
            return error;
        }
        let at = self.origin.location;
        Error::new(
            error.kind(),
            format_args!(
                "{error}\nnote: in the replay at {}:{}",
                at.file(),
                at.line()
            ),
        )
    }

    fn submit_nodes(&self) -> Result<()> {
        let mut events = SmallVec::<[(usize, SyncPoint); 4]>::new();
        for (index, node) in self.graph.nodes.iter().enumerate() {
            let queue = self.queue(node.branch);
            match &node.kind {
                // `check` has looked for races, and the waits between partitions are the library's.
                NodeKind::Partition(partition) if !self.is_captured => {
                    self.submit_partition(queue, partition, Waits::Inferred)?
                }
                NodeKind::Partition(partition) => {
                    self.submit_partition(queue, partition, queue.waits)?
                }
                NodeKind::Record(origin) => events.push((
                    index,
                    stream::record(self.captures, queue, false, *origin)?.0,
                )),
                NodeKind::Join(record, origin) => {
                    let at = events.partition_point(|(index, _)| index < record);
                    stream::wait(self.captures, queue, &events[at].1, self.again(origin))?;
                }
                NodeKind::Wait(event, _, origin) => {
                    stream::wait(self.captures, queue, event, self.again(origin))?
                }
            }
        }
        Ok(())
    }

    fn submit_partition(
        &self,
        queue: &Arc<QueueHandle>,
        partition: &Partition,
        waits: Waits,
    ) -> Result<()> {
        if let Some(graph) = partition
            .native
            .as_ref()
            .filter(|_| self.uses_native_graphs())
        {
            let accesses = partition.accesses.borrow();
            let submission = Submission {
                waits,
                fences: partition.fences,
                ..Submission::new(queue, "replay", self.origin, &accesses)
            };
            // SAFETY: the graph is this device's, and does what the partition's calls do. Its accesses
            // cover theirs, the graph keeps their memory, and no guard that conflicts is alive.
            return unsafe {
                stream::submit_uncaptured(self.main.device(), &submission, &[Op::Graph(graph)])
            };
        }
        partition.calls.iter().try_for_each(|call| {
            let (accesses, origin) = (call.accesses.borrow(), self.again(&call.origin));
            let submission = Submission {
                waits,
                fences: call.fences,
                ..Submission::new(queue, call.what, &origin, &accesses)
            };
            match &call.work {
                // This never runs them, even if another thread has ended the capture meanwhile.
                work if self.is_captured => stream::capture(self.captures, &submission, work),
                Work::Host(call) => call.clone().submit(&submission),
                // SAFETY: the call vouched for the operations and their accesses on this device, the
                // graph keeps their memory, and no guard that conflicts is alive.
                Work::Ops(ops) => OwnedOp::with_all(ops, |ops| unsafe {
                    stream::submit_uncaptured(self.main.device(), &submission, ops)
                }),
            }
        })
    }
}

/// What the program will have ordered before a partition, of the work that is older than the replay.
struct BeforePartition<'a> {
    graph: &'a GraphIr,
    partition: &'a Partition,
    /// Each branch's queue, and what is declared before its next command.
    clocks: &'a [(QueueId, VectorClock)],
}

impl Order for BeforePartition<'_> {
    fn is_declared(&self, runtime: &Runtime, point: Timepoint) -> bool {
        let follows = |at| self.partition.declared.covers(at);
        let through_a_stream =
            (0..)
                .map(QueueId)
                .zip(self.clocks)
                .any(|(branch, (queue, declared))| {
                    follows(Timepoint {
                        queue: branch,
                        seq: 1,
                    }) && (point.queue == *queue || declared.covers(point))
                });
        let through_an_event = || {
            let mut nodes = self.graph.nodes.iter();
            nodes.any(|node| matches!(&node.kind, NodeKind::Wait(event, at, _) if follows(*at) && event.covers(point)))
        };
        through_a_stream || runtime.is_observed(point) || through_an_event()
    }

    /// The missing waits are added when the partition is queued.
    fn follows(&self, _: &Runtime, _: Timepoint) -> bool {
        true
    }
}
