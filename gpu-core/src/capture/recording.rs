//! One open capture, which finds the conflicts among its calls and gathers them into partitions.
//!
//! A partition ends wherever someone may have to wait for its last call, or before the next one. So
//! the partitions can be queued in the order in which they ended, each as one command.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::set_role;
use super::temporaries::Temporaries;
use crate::access::{BufferAccess, Fences, Hazard, LockedBuffers, Submission};
use crate::backend::{DeviceKind, Origin};
use crate::error::{Error, Result, error};
use crate::id::{BlockId, CaptureId, Frontier, QueueId, Timepoint, VectorClock};
use crate::ir::{Accesses, Call, GraphIr, KeptBlock, Node, NodeKind, Partition, Work};
use crate::pool::{Block, BlockRef};
use crate::sched::{QueueHandle, Role, SyncPoint, Waits};
use crate::track::History;

const MAIN: QueueId = QueueId(0);

pub(super) struct Recording {
    pub id: CaptureId,
    pub origin: Origin,
    /// The real work that was queued before the capture, and so cannot conflict with it.
    pub older: VectorClock,
    /// Why it can give no graph.
    pub spoiled: Option<Error>,
    pub temporaries: Temporaries,
    /// The stream that `capture` was called on, and its last number then.
    original: (Arc<QueueHandle>, u64),
    branches: Vec<Branch>,
    /// The node of each event, and what it covers.
    events: BTreeMap<u64, (usize, SyncPoint)>,
    blocks: BTreeMap<BlockId, KeptBlock>,
    calls: usize,
    nodes: Vec<Node>,
}

struct Branch {
    queue: Arc<QueueHandle>,
    joined: Origin,
    /// Its last number.
    seq: u64,
    /// The number of its last call, which the first branch must wait for.
    last_call: u64,
    /// Its last number before `open`.
    closed_to: u64,
    declared: VectorClock,
    /// The calls of the partition that has not ended.
    open: Vec<Call>,
}

impl Recording {
    pub fn new(
        id: CaptureId,
        origin: Origin,
        older: VectorClock,
        original: &Arc<QueueHandle>,
    ) -> Self {
        Self {
            id,
            origin,
            older,
            spoiled: None,
            temporaries: Temporaries::default(),
            original: (original.clone(), original.queue.end().seq),
            branches: Vec::new(),
            events: BTreeMap::new(),
            blocks: BTreeMap::new(),
            calls: 0,
            nodes: Vec::new(),
        }
    }

    pub fn add_branch(&mut self, queue: &Arc<QueueHandle>, joined: Origin) -> QueueId {
        set_role(queue, Role::Capturing);
        let (queue, declared) = (queue.clone(), VectorClock::default());
        self.branches.push(Branch {
            queue,
            joined,
            seq: 1,
            last_call: 1,
            closed_to: 1,
            declared,
            open: Vec::new(),
        });
        QueueId(self.branches.len() - 1)
    }

    pub fn branch_of(&self, queue: &QueueHandle) -> Option<QueueId> {
        self.branches
            .iter()
            .position(|branch| branch.queue.serial == queue.serial)
            .map(QueueId)
    }

    pub fn has_event(&self, event: u64) -> bool {
        self.events.contains_key(&event)
    }

    fn is_declared(&self, point: Timepoint, branch: QueueId) -> bool {
        point.queue == branch || self.branches[branch.0].declared.covers(point)
    }

    fn next_point(&mut self, branch: QueueId) -> Timepoint {
        let seq = &mut self.branches[branch.0].seq;
        *seq += 1;
        Timepoint {
            queue: branch,
            seq: *seq,
        }
    }

    fn end_partition(&mut self, id: QueueId) {
        let branch = &mut self.branches[id.0];
        branch.closed_to = branch.seq;
        if branch.open.is_empty() {
            return;
        }
        let (calls, mut declared) = (std::mem::take(&mut branch.open), VectorClock::default());
        declared.join(
            Timepoint {
                queue: id,
                seq: branch.seq,
            },
            &branch.declared,
        );
        let is_long = calls.iter().any(|call| call.fences == Fences::Around);
        let fences = if is_long {
            Fences::Around
        } else {
            Fences::None
        };
        let partition = Partition {
            calls,
            accesses: Accesses::default(),
            fences,
            declared,
            native: None,
        };
        self.nodes.push(Node {
            branch: id,
            kind: NodeKind::Partition(partition),
        });
    }

    /// Adds a call to `branch`, or refuses it and changes nothing.
    pub fn add_call<'a>(
        &mut self,
        branch: QueueId,
        submission: &Submission<'a>,
        work: &Work,
    ) -> Result<(), Box<Hazard<'a>>> {
        let Submission {
            queue, accesses, ..
        } = *submission;
        let mut buffers = LockedBuffers::new(&queue.runtime, accesses);
        let unordered = self.examine(branch, submission, &mut buffers)?;

        // A native graph has only its own device's operations, and a replay infers the waits between partitions.
        let leaves_device = |access: &BufferAccess<'_>| {
            !access.block.is_pinned() && access.block.device != queue.queue.device
        };
        let stands_alone = matches!(work, Work::Host(_)) || accesses.iter().any(leaves_device);
        if stands_alone || !unordered.is_empty() {
            self.end_partition(branch);
        }
        for point in unordered.iter() {
            if point.seq > self.branches[point.queue.0].closed_to {
                self.end_partition(point.queue);
            }
        }
        let point = self.next_point(branch);
        for BufferAccess { block, bytes } in accesses {
            let captured = &mut buffers.state(block).captured;
            let at = captured
                .iter()
                .position(|(id, _)| *id == self.id)
                .unwrap_or_else(|| {
                    captured.push((self.id, History::default()));
                    captured.len() - 1
                });
            captured[at].1.add(
                &bytes.extent,
                bytes.access,
                &submission.record(point),
                &|_, _| false,
            );
        }
        drop(buffers);

        for BufferAccess { block, .. } in accesses {
            self.blocks
                .entry(block.id)
                .or_insert_with(|| KeptBlock::new(BlockRef::new(block)));
            if matches!(work, Work::Host(_)) {
                self.temporaries.exclude(block);
            }
        }
        self.branches[branch.0].last_call = point.seq;
        self.branches[branch.0].open.push(Call {
            number: self.calls,
            what: submission.what,
            origin: crate::trace::captured(submission.origin),
            fences: submission.fences,
            accesses: Accesses::new(accesses),
            work: work.clone(),
        });
        self.calls += 1;
        // A guard of pinned memory should not have to wait for the rest of the graph.
        if stands_alone || accesses.iter().any(|access| access.block.has_guards()) {
            self.end_partition(branch);
        }
        Ok(())
    }

    /// The captured calls that `submission` conflicts with and is not ordered after.
    fn examine<'a>(
        &self,
        branch: QueueId,
        submission: &Submission<'a>,
        buffers: &mut LockedBuffers<'a, '_>,
    ) -> Result<Frontier, Box<Hazard<'a>>> {
        let is_declared = |point| self.is_declared(point, branch);
        let (mut unordered, mut race) = (Frontier::default(), None);
        for access in submission.accesses {
            let state = buffers.state(access.block);
            Hazard::with_uncaptured(state, access, |point| self.older.covers(point))
                .map_or(Ok(()), Err)?;
            for (_, history) in state.captured.iter().filter(|(id, _)| *id == self.id) {
                history.conflicts(
                    (&access.bytes.extent, access.bytes.access),
                    None,
                    is_declared,
                    |earlier, kind, common| {
                        unordered.insert(earlier.point);
                        if submission.waits == Waits::Explicit {
                            race.get_or_insert_with(|| Hazard::race(access, earlier, kind, common));
                        }
                    },
                );
            }
            let earlier_buffers = self.temporaries.pending_uses(access.block);
            earlier_buffers
                .filter(|&point| !is_declared(point))
                .for_each(|point| unordered.insert(point));
        }
        race.map_or(Ok(unordered), Err)
    }

    /// A new hold on the block of a dead temporary, all of whose uses come before `branch`.
    pub fn reuse_temporary(&mut self, branch: QueueId, class: usize) -> Option<Arc<Block>> {
        let Branch {
            queue, declared, ..
        } = &self.branches[branch.0];
        let device = queue.queue.device;
        // A simulator knows a buffer's bounds and unwritten bytes by its block.
        if queue.runtime.platform.devices[device].info.kind == DeviceKind::Simulated {
            return None;
        }
        let is_ordered = |point: Timepoint| point.queue == branch || declared.covers(point);
        self.temporaries.reuse(
            (self.id, &self.blocks),
            (device, class),
            is_ordered,
            self.calls,
        )
    }

    pub fn add_event(&mut self, branch: QueueId, event: u64, origin: Origin) {
        self.end_partition(branch);
        let covered = SyncPoint::new(
            self.next_point(branch),
            self.branches[branch.0].declared.clone(),
        );
        self.events.insert(event, (self.nodes.len(), covered));
        self.nodes.push(Node {
            branch,
            kind: NodeKind::Record(origin),
        });
    }

    /// Adds a wait for an event that the capture has.
    pub fn add_join(&mut self, branch: QueueId, event: u64, origin: Origin) {
        let (node, covered) = self.events[&event].clone();
        if !self.is_declared(covered.point, branch) {
            self.end_partition(branch);
            self.next_point(branch);
            self.branches[branch.0]
                .declared
                .join(covered.point, &covered.declared);
            self.nodes.push(Node {
                branch,
                kind: NodeKind::Join(node, origin),
            });
        }
    }

    /// Adds a wait for an event from outside. That is older than any replay, so the wait goes ahead
    /// of the open partition and does not end it.
    pub fn add_outside_wait(&mut self, branch: QueueId, event: &SyncPoint, origin: Origin) {
        let at = self.next_point(branch);
        self.nodes.push(Node {
            branch,
            kind: NodeKind::Wait(event.clone(), at, origin),
        });
    }

    /// Lets the streams run again, and the work outside use the buffers.
    pub fn release(&self) {
        for block in self.blocks.values() {
            block.lock().captured.retain(|(id, _)| *id != self.id);
        }
        for (at, branch) in self.branches.iter().enumerate() {
            set_role(
                &branch.queue,
                if at == MAIN.0 {
                    Role::Expired
                } else {
                    Role::Running
                },
            );
        }
    }

    pub fn finish(mut self) -> Result<GraphIr> {
        self.spoiled.take().map_or(Ok(()), Err)?;
        let began = self.origin.location;
        for (queue, side) in (0..).map(QueueId).zip(&self.branches) {
            if !self.is_declared(
                Timepoint {
                    queue,
                    seq: side.last_call,
                },
                MAIN,
            ) {
                return Err(error!(
                    Capture,
                    "stream {:?} joined the capture of {began} at {}, and was not joined back\n\
                     help: after its last call, record an event on it and wait for that on the capturing stream",
                    side.queue.name(),
                    side.joined.location,
                ));
            }
        }
        self.end_partition(MAIN);
        let (original, seq) = &self.original;
        if self.calls == 0 && original.queue.lock().last_work > *seq {
            return Err(error!(
                Capture,
                "the capture at {began} recorded nothing, while work was queued on stream {:?} itself\n\
                 help: make the calls on the stream that the closure is given",
                original.name(),
            ));
        }
        let mut graph = GraphIr {
            nodes: self.nodes,
            sides: self.branches[1..]
                .iter()
                .map(|branch| branch.queue.clone())
                .collect(),
            reserved: Accesses::default(),
            blocks: self.blocks.into_values().collect(),
        };
        self.temporaries
            .separate_survivors(&mut graph, self.origin)?;
        graph.summarize();
        Ok(graph)
    }
}
