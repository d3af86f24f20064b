//! The model's graphs: a replay is the captured calls again, or nothing at all.

use std::collections::BTreeMap;

use gpu_core::Waits;

use super::action::{Action, Call};
use super::generate::{Kind, Step};
use super::model::Model;
use super::steps::pick;

#[derive(Clone)]
pub(super) struct Graph {
    /// The stream that captured, which its calls name.
    s: usize,
    kind: (usize, Waits),
    calls: Vec<Call>,
}

impl Model {
    /// Captures some of the calls that `body` stands for. They fork to a second stream and join.
    pub fn capture(&mut self, s: usize, step: &Step, body: &[Step]) -> Option<()> {
        let (g, kind) = (
            self.next(),
            (self.streams[&s].device, self.streams[&s].waits),
        );
        let alike = self.streams.iter().filter(|(_, side)| side.waits == kind.1);
        let side = pick(alike.map(|(side, _)| *side), step.picks[0])?;
        let body = &body[..body.len().min(1 + step.picks[1] % 8)];
        let fork = usize::from(step.value) % body.len().max(1);
        let join = (fork + usize::from(step.value) / 64).min(body.len().checked_sub(1)?);

        // Only the calls' order among themselves can refuse a capture.
        let mut trial = self.clone();
        trial.observed.extend(0..g);
        for (at, step) in body.iter().enumerate() {
            if at == fork {
                trial.follow(side, s);
            }
            let kind = match step.kind {
                Kind::Fill | Kind::Write | Kind::Rows | Kind::Mix => step.kind,
                _ => Kind::Copy,
            };
            let forked = (fork..=join).contains(&at) && step.stream % 2 == 0;
            let step = Step {
                kind,
                ..step.clone()
            };
            trial.take_on(if forked { side } else { s }, &step, 0);
            if at == join {
                trial.follow(s, side);
            }
        }
        let actions = trial.program.split_off(g);
        let refusal = actions.iter().find_map(|action| action.refusal);
        let calls: Vec<_> = actions.into_iter().map(|action| action.call).collect();
        self.emit(
            Call::Capture {
                s,
                g,
                calls: calls.clone(),
            },
            refusal,
        )?;
        self.graphs.insert(g, Graph { s, kind, calls }).map(drop)
    }

    pub fn replay(&mut self, g: usize, choice: usize) -> Option<()> {
        let graph = self.graphs[&g].clone();
        let alike = self.streams.iter();
        let alike = alike.filter(|(_, stream)| (stream.device, stream.waits) == graph.kind);
        let s = pick(alike.map(|(s, _)| *s), choice)?;

        let trial = match self.replayed(s, g, &graph) {
            Ok(trial) => trial,
            Err(refused) => return self.emit(Call::Replay { s, g }, refused.refusal),
        };
        // A replay is one call, so any part of it may wait for what a later part needs.
        let mut needs = trial.streams[&s].past.clone();
        needs
            .needed
            .retain(|hold| !self.streams[&s].past.needed.contains(hold));
        self.release_for(&needs);
        *self = self.replayed(s, g, &graph).ok()?;
        Some(())
    }

    /// The model after the replay, or the call of it that is refused.
    fn replayed(&self, s: usize, g: usize, graph: &Graph) -> Result<Self, Action> {
        let mut model = self.clone();
        model.emit(Call::Replay { s, g }, None);
        let start = model.next();
        model.memories.extend(self.dropped_memories.clone());
        model.streams.extend(self.dropped_streams.clone());
        let mut events = BTreeMap::new();
        for mut call in graph.calls.iter().cloned() {
            if let Some(own) = call.stream_mut().filter(|own| **own == graph.s) {
                *own = s;
            }
            match call {
                Call::Record { s, e } => model.record(s).map(|new| events.insert(e, new)).map(drop),
                Call::Wait { s, e } => model.wait(s, events[&e]),
                call => model.work(call),
            }
            .ok_or_else(|| model.program[model.next() - 1].clone())?;
        }
        for action in &mut model.program[start..] {
            action.call = Call::Replayed;
        }
        model.events.retain(|&e, _| e < start);
        for (m, memory) in &mut model.dropped_memories {
            *memory = model.memories.remove(m).expect("it was put there above");
        }
        for (s, stream) in &mut model.dropped_streams {
            *stream = model.streams.remove(s).expect("it was put there above");
        }
        Ok(model)
    }
}

impl Call {
    /// The stream of a call that can be captured.
    fn stream_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Fill { s, .. }
            | Self::Write { s, .. }
            | Self::Copy { s, .. }
            | Self::Rows { s, .. }
            | Self::Mix { s, .. }
            | Self::Record { s, .. }
            | Self::Wait { s, .. } => Some(s),
            _ => None,
        }
    }
}
