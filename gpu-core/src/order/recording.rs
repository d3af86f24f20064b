//! One open capture: a small tracker of its own, which gathers calls into runs.
//!
//! A run ends wherever someone may have to wait for its last call or before the next one. So the
//! runs can be queued in the order in which they ended, each as one command.

use std::collections::BTreeMap;
use std::ops::Range;

use super::history::Record;
use super::{CaptureId, Clock, History, Kept, LaneId, Point, Seen, Use};
use crate::backend::{Access, Origin};
use crate::error::error;
use crate::graph::script::{Action, Call, Run, Script, Step, Work, merged};
use crate::memory::block::BlockId;
use crate::{Error, Result, Stream};

pub(super) struct Recording {
    pub id: CaptureId,
    pub origin: Origin,
    /// The real work that is no concern of the capture's.
    pub before: Clock,
    /// Where the stream that `capture` was called on stood.
    pub original: Point,
    /// Why it can give no graph.
    pub spoiled: Option<Error>,
    branches: Vec<Branch>,
    histories: BTreeMap<BlockId, History>,
    events: BTreeMap<u64, Captured>,
    script: Script,
}

struct Branch {
    stream: Stream,
    joined: Origin,
    /// Its last point, the last that the first branch must wait for, and the last before `run`.
    seq: u64,
    owed: u64,
    ended: u64,
    declared: Clock,
    run: Vec<Call>,
    /// The blocks that its launches have used as scratch.
    scratch: Vec<BlockId>,
}

/// An event of the capture.
struct Captured {
    step: usize,
    at: Seen,
}

impl Recording {
    pub fn new(id: CaptureId, origin: Origin, before: Clock, original: Point) -> Self {
        Self {
            id,
            origin,
            before,
            original,
            spoiled: None,
            branches: Vec::new(),
            histories: BTreeMap::new(),
            events: BTreeMap::new(),
            script: Script::default(),
        }
    }

    pub fn add_branch(&mut self, stream: &Stream, joined: Origin) -> LaneId {
        self.branches.push(Branch {
            stream: stream.clone(),
            joined,
            seq: 1,
            owed: 1,
            ended: 1,
            declared: Clock::default(),
            run: Vec::new(),
            scratch: Vec::new(),
        });
        LaneId(self.branches.len() - 1)
    }

    pub fn stream(&self, branch: LaneId) -> &Stream {
        &self.branches[branch.0].stream
    }

    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.branches.iter().map(|branch| &branch.stream)
    }

    pub fn scratch(&mut self, branch: LaneId) -> &mut Vec<BlockId> {
        &mut self.branches[branch.0].scratch
    }

    pub fn has_event(&self, event: u64) -> bool {
        self.events.contains_key(&event)
    }

    pub fn keeps(&self, block: BlockId) -> bool {
        self.histories.contains_key(&block)
    }

    pub fn keep(&mut self, kept: Kept) {
        let history = self.histories.entry(kept.allocation().id).or_default();
        history.reset(kept.allocation().bytes);
        self.script.kept.push(kept);
    }

    /// Visits the captured accesses that `used` conflicts with.
    pub fn conflicts(&self, used: &Use, visit: impl FnMut(&Record, Access, Range<usize>)) {
        if let Some(history) = self.histories.get(&used.block) {
            history.conflicts(&used.range, used.access, visit);
        }
    }

    pub fn is_declared(&self, point: Point, branch: LaneId) -> bool {
        point.lane == branch || self.branches[branch.0].declared.covers(point)
    }

    fn next_point(&mut self, lane: LaneId) -> Point {
        let seq = &mut self.branches[lane.0].seq;
        *seq += 1;
        Point { lane, seq: *seq }
    }

    fn push(&mut self, branch: LaneId, action: Action) {
        self.script.steps.push(Step { branch, action });
    }

    fn end_run(&mut self, lane: LaneId) {
        let branch = &mut self.branches[lane.0];
        branch.ended = branch.seq;
        if !branch.run.is_empty() {
            let (mut declared, seq) = (Clock::default(), branch.seq);
            declared.join(Point { lane, seq }, &branch.declared);
            let run = Run::new(std::mem::take(&mut branch.run), declared);
            self.push(lane, Action::Run(run));
        }
    }

    /// Adds a call whose blocks are kept. At each replay the engine infers its waits for `unordered`.
    /// `guarded` are its uses that the host may wait for, and it `crosses` if it leaves its device.
    pub fn add(
        &mut self,
        branch: LaneId,
        call: Call,
        unordered: &[Point],
        guarded: Vec<Use>,
        crosses: bool,
    ) {
        let alone = crosses || matches!(call.work, Work::Gated(_));
        if alone || !unordered.is_empty() {
            self.end_run(branch);
        }
        for point in unordered {
            if point.seq > self.branches[point.lane.0].ended {
                self.end_run(point.lane);
            }
        }
        let point = self.next_point(branch);
        for used in &call.uses {
            let record = Record {
                point,
                what: call.what,
                location: call.origin.location,
                declared: Clock::default(),
            };
            let history = self.histories.entry(used.block).or_default();
            history.add(&used.range, used.access, record);
        }
        self.branches[branch.0].owed = point.seq;
        self.branches[branch.0].run.push(call);
        if alone || !guarded.is_empty() {
            self.end_run(branch);
        }
        self.script.guarded.extend(guarded);
    }

    pub fn record(&mut self, branch: LaneId, event: u64, origin: Origin) {
        self.end_run(branch);
        let at = Seen {
            point: self.next_point(branch),
            declared: self.branches[branch.0].declared.clone(),
        };
        let step = self.script.steps.len();
        self.events.insert(event, Captured { step, at });
        self.push(branch, Action::Record(origin));
    }

    /// Adds a wait for an event that the capture has.
    pub fn join(&mut self, branch: LaneId, event: u64, origin: Origin) {
        let Captured { step, at } = &self.events[&event];
        let (step, at) = (*step, at.clone());
        if !self.is_declared(at.point, branch) {
            self.end_run(branch);
            self.next_point(branch);
            self.branches[branch.0]
                .declared
                .join(at.point, &at.declared);
            self.push(branch, Action::Join(step, origin));
        }
    }

    /// Adds a wait for an event from outside. That is older than any replay, so the wait goes ahead
    /// of the run and does not end it.
    pub fn wait(&mut self, branch: LaneId, event: &Seen, origin: Origin) {
        let at = self.next_point(branch);
        self.push(branch, Action::Wait(event.clone(), at, origin));
    }

    /// `bypassed` says whether the original stream has been given work meanwhile.
    pub fn finish(mut self, bypassed: bool) -> Result<Script> {
        self.spoiled.take().map_or(Ok(()), Err)?;
        let (main, began) = (LaneId(0), self.origin.location);
        for (lane, side) in (0..).map(LaneId).zip(&self.branches) {
            if !self.is_declared(
                Point {
                    lane,
                    seq: side.owed,
                },
                main,
            ) {
                return Err(error!(
                    Capture,
                    "stream {:?} joined the capture of {began} at {}, and was not joined back\n\
                     help: after its last call, record an event on it and wait for that on the capturing stream",
                    side.stream.name(),
                    side.joined.location,
                ));
            }
        }
        self.end_run(main);
        if bypassed && self.script.runs().next().is_none() {
            return Err(error!(
                Capture,
                "the capture at {began} recorded nothing, while work was queued on stream {:?} itself\n\
                 help: make the calls on the stream that the closure is given",
                self.stream(main).name(),
            ));
        }
        self.script.guarded = merged(&self.script.guarded);
        self.script.sides = self.streams().skip(1).cloned().collect();
        Ok(self.script)
    }
}
