//! Queues a graph's steps again. All that can refuse them is checked before the first is queued.

use smallvec::SmallVec;

use super::Graph;
use super::script::{Action, Call, Run, Script, Work};
use crate::backend::{Op, Origin, OwnedOp};
use crate::error::error;
use crate::order::{LaneId, Loan, Point, Request, Seen, State, Use};
use crate::{Error, Result, Stream, Waits};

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
            script: &graph.0.script,
            capture: &graph.0.origin,
            origin,
            captured: self.is_capturing(),
        };
        replay.calls().try_for_each(|call| match &call.work {
            Work::Gated(gated) => gated.check(),
            Work::Ops(_) => Ok(()),
        })?;
        replay.rehearse(&mut device.engine.lock())?;
        let _loans = replay.borrow()?;
        replay.queue().inspect_err(|error| {
            // Races with the calls around it show only when part of it has been recorded.
            if replay.captured {
                device.engine.spoil_capture(self.0.lane, error);
            }
        })
    }
}

struct Replay<'a> {
    main: &'a Stream,
    script: &'a Script,
    capture: &'a Origin,
    origin: Origin,
    /// Whether the replay is itself being captured.
    captured: bool,
}

impl<'a> Replay<'a> {
    fn stream(&self, branch: LaneId) -> &'a Stream {
        let side = branch.0.checked_sub(1);
        side.map_or(self.main, |side| &self.script.sides[side])
    }

    fn again(&self, captured: &Origin) -> Origin {
        captured.replayed(self.capture, &self.origin)
    }

    fn branches(&self) -> impl Iterator<Item = LaneId> {
        (0..=self.script.sides.len()).map(LaneId)
    }

    /// The first call of each run. A gated call has a run to itself.
    fn calls(&self) -> impl Iterator<Item = &'a Call> {
        self.script.runs().filter_map(|(_, run)| run.calls.first())
    }

    fn rehearse(&self, state: &mut State) -> Result<()> {
        for branch in self.branches() {
            let lane = self.stream(branch).0.lane;
            state.check_lane(lane)?;
            state.check_may_follow(lane, self.main.0.lane, self.origin)?;
        }
        for step in &self.script.steps {
            if let Action::Wait(event, ..) = &step.action {
                state.check_point(event.point)?;
            }
        }
        for (branch, run) in self.script.runs() {
            let stream = self.stream(branch);
            let mut examine = |what, origin, uses| {
                let request = stream.request(what, origin, uses);
                if self.captured {
                    return state.examine_for_capture(self.main.0.lane, &request);
                }
                state.examine_ahead(&request, |state, point| self.is_declared(state, run, point))
            };
            if let Err(vague) = examine("replay", self.origin, &run.uses) {
                // A call of the run can say more, unless this was a device's one report of its loss.
                let mut calls = run.calls.iter().filter(|_| !vague.is_fatal());
                let exact =
                    calls.find_map(|call| examine(call.what, call.origin, &call.uses).err());
                return Err(exact.map_or(vague, |exact| self.locate(exact)));
            }
        }
        Ok(())
    }

    fn locate(&self, error: Error) -> Error {
        if !matches!(
            error.kind(),
            crate::ErrorKind::Race | crate::ErrorKind::Capture
        ) {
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

    /// Whether the program has put `point`, which was queued before the replay, before `run`.
    fn is_declared(&self, state: &State, run: &Run, point: Point) -> bool {
        let through_a_stream = self.branches().any(|lane| {
            run.declared.covers(Point { lane, seq: 1 })
                && state.is_declared(point, self.stream(lane).0.lane)
        });
        through_a_stream
            || self.script.steps.iter().any(|step| {
                matches!(&step.action, Action::Wait(event, at, _)
                    if run.declared.covers(*at) && event.covers(point))
            })
    }

    /// Keeps guards off the graph's pinned memory until all its uses are on record.
    fn borrow(&self) -> Result<SmallVec<[Loan<'a>; 2]>> {
        let engine = &self.main.device().engine;
        let uses = self.script.guarded.iter().filter(|_| !self.captured);
        uses.map(|used| engine.lend_to_replay(used, self.origin))
            .collect()
    }

    fn queue(&self) -> Result<()> {
        let mut events = SmallVec::<[(usize, Seen); 4]>::new();
        for (index, step) in self.script.steps.iter().enumerate() {
            let stream = self.stream(step.branch);
            match &step.action {
                Action::Run(run) => self.queue_run(stream, run)?,
                Action::Record(origin) => events.push((index, stream.event(false, *origin)?.seen)),
                Action::Join(record, origin) => {
                    let at = events.partition_point(|(index, _)| index < record);
                    stream.follow(&events[at].1, self.again(origin))?;
                }
                Action::Wait(event, _, origin) => stream.follow(event, self.again(origin))?,
            }
        }
        Ok(())
    }

    fn queue_run(&self, stream: &Stream, run: &Run) -> Result<()> {
        // A profile needs each call on its own, to credit it to its range and to count it.
        let whole = !self.captured && !self.origin.is_profiled();
        if let Some(graph) = run.native.as_ref().filter(|_| whole) {
            let request = Request {
                long: run.long,
                ..self.request(stream, "replay", self.origin, &run.uses)
            };
            // SAFETY: the graph is this device's, and does what the run's calls do. Its uses cover
            // theirs, the script holds their memory, and no guard that conflicts is alive.
            return unsafe { stream.submit(&request, &[Op::Graph(graph)]) }.map(drop);
        }
        run.calls.iter().try_for_each(|call| {
            let request = Request {
                long: call.long,
                ..self.request(stream, call.what, self.again(&call.origin), &call.uses)
            };
            match &call.work {
                // This never runs them, even if another thread has ended the capture meanwhile.
                work if self.captured => stream.capture_call(&request, work),
                Work::Gated(gated) => gated.clone().queue(stream, &request),
                Work::Ops(ops) => OwnedOp::with_all(ops, |ops| {
                    // SAFETY: the call vouched for the operations and their uses on this device, the
                    // script holds their memory, and no guard that conflicts is alive.
                    unsafe { stream.submit(&request, ops) }.map(drop)
                }),
            }
        })
    }

    /// Races have been looked for by now. Another thread's call must not cause one halfway.
    fn request<'u>(
        &self,
        stream: &Stream,
        what: &'static str,
        origin: Origin,
        uses: &'u [Use],
    ) -> Request<'u> {
        let mut request = stream.request(what, origin, uses);
        if !self.captured {
            (request.waits, request.capturable) = (Waits::Inferred, false);
        }
        request
    }
}
