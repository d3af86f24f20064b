//! The model's graphs: a replay is the captured calls again, or nothing at all.

use std::collections::BTreeMap;

use gpu_core::{ErrorKind, Waits};

use super::action::{Call, Place};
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
        let older = pick(self.graphs.keys().copied(), step.picks[1]);
        if let Some(old) = older.filter(|_| step.value % 4 < 2)
            && self.recapture_with_new_values(old, step.value).is_some()
        {
            return Some(());
        }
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
                Kind::Fill | Kind::Write | Kind::Rows | Kind::Runs | Kind::Mix => step.kind,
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
        let here = |place: &Place| {
            self.memories[&place.memory].device == Some(kind.0) && place.view.is_none()
        };
        let calls = actions.into_iter().map(|action| match action.call {
            Call::Copy { s, from, to }
                if step.value.is_multiple_of(2)
                    && self.streams[&s].device == kind.0
                    && here(&from)
                    && here(&to) =>
            {
                Call::Relay { s, from, to }
            }
            call => call,
        });
        let graph = Graph {
            s,
            kind,
            calls: calls.collect(),
        };
        self.add_graph(graph, older.filter(|_| step.value % 4 == 2), refusal)
    }

    fn add_graph(
        &mut self,
        graph: Graph,
        replaces: Option<usize>,
        refusal: Option<ErrorKind>,
    ) -> Option<()> {
        let (s, g, calls) = (graph.s, self.next(), graph.calls.clone());
        self.emit(
            Call::Capture {
                s,
                g,
                calls,
                replaces,
            },
            refusal,
        )?;
        self.graphs.retain(|&old, _| Some(old) != replaces);
        self.graphs.insert(g, graph);
        Some(())
    }

    /// Makes the calls of `old` again with some values changed, if all their handles are alive.
    fn recapture_with_new_values(&mut self, old: usize, change: u8) -> Option<()> {
        let (mut graph, shift) = (self.graphs[&old].clone(), self.next() - old);
        self.streams.get(&graph.s)?;
        for (at, call) in graph.calls.iter_mut().enumerate() {
            self.streams.get(call.stream_mut()?)?;
            for place in call.places() {
                (self.memories.get(&place.memory)?.view == place.view).then_some(())?;
            }
            let change = change * (change >> (at % 8) & 1);
            match call {
                Call::Fill { value, .. } => *value ^= change,
                Call::Write { data, .. } => data.iter_mut().for_each(|byte| *byte ^= change),
                Call::Mix { a, .. } => *a += 2 * u32::from(change),
                // Their numbers may have gone to other events since.
                Call::Record { e, .. } | Call::Wait { e, .. } => *e += shift,
                _ => {}
            }
        }
        self.add_graph(graph, Some(old), None)
    }

    pub fn replay(&mut self, g: usize, choice: usize) -> Option<()> {
        let graph = self.graphs[&g].clone();
        let alike = self.streams.iter();
        let alike = alike.filter(|(_, stream)| (stream.device, stream.waits) == graph.kind);
        let s = pick(alike.map(|(s, _)| *s), choice)?;

        let trial = match self.replayed(s, g, &graph) {
            Ok(trial) => trial,
            // With no refusal, a call of it would race within a view, and the replay is left out.
            Err(refusal) => return self.emit(Call::Replay { s, g }, Some(refusal?)),
        };
        // A replay is one call, so any part of it may wait for what a later part needs.
        let mut needs = trial.streams[&s].past.clone();
        needs
            .needed
            .retain(|hold| !self.streams[&s].past.needed.contains(hold));
        // And it may wait for the last replay in the same scratch memory.
        if graph
            .calls
            .iter()
            .any(|call| matches!(call, Call::Relay { .. } | Call::Mix { indirect: true, .. }))
        {
            needs.needed.extend(&self.holds);
        }
        self.release_for(&needs);
        let first = self.next();
        *self = self.replayed(s, g, &graph).ok()?;
        let second = self.next();
        if choice % 3 == 1
            && let Ok(twice) = self.replayed(s, g, &graph)
        {
            *self = twice;
            self.program[first].call = Call::ReplayTwice { s, g };
            self.program[second].call = Call::Replayed;
        }
        // How much of a forked replay a guard observes depends on the backend.
        let mut places = graph.calls.iter().flat_map(Call::places);
        let is_pinned = |place: &Place| {
            let memory = self.memories.get(&place.memory);
            memory.is_some_and(|memory| memory.device.is_none())
        };
        if !graph.sides().is_empty() && places.any(is_pinned) {
            self.sync(s)?;
        }
        Some(())
    }

    /// The model after the replay, or the refusal of one of its calls.
    fn replayed(&self, s: usize, g: usize, graph: &Graph) -> Result<Self, Option<ErrorKind>> {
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
                Call::Relay { s, from, to } => model.work(Call::Copy { s, from, to }),
                call => model.work(call),
            }
            .ok_or_else(|| model.program[model.next() - 1].refusal)?;
        }
        for side in graph.sides() {
            model.follow(side, s);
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

impl Graph {
    /// The streams that joined.
    fn sides(&self) -> Vec<usize> {
        let waiters = self.calls.iter().filter_map(|call| match *call {
            Call::Wait { s, .. } => Some(s).filter(|&s| s != self.s),
            _ => None,
        });
        waiters.collect()
    }
}

impl Call {
    /// The memory of a call that can be captured.
    fn places(&self) -> Vec<&Place> {
        match self {
            Self::Fill { to, .. } | Self::Write { to, .. } => vec![to],
            Self::Copy { from, to, .. }
            | Self::Relay { from, to, .. }
            | Self::Rows { from, to, .. }
            | Self::Runs { from, to, .. }
            | Self::Mix { from, to, .. } => vec![from, to],
            _ => Vec::new(),
        }
    }

    /// The stream of a call that can be captured.
    fn stream_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Fill { s, .. }
            | Self::Write { s, .. }
            | Self::Copy { s, .. }
            | Self::Relay { s, .. }
            | Self::Rows { s, .. }
            | Self::Runs { s, .. }
            | Self::Mix { s, .. }
            | Self::Record { s, .. }
            | Self::Wait { s, .. } => Some(s),
            _ => None,
        }
    }
}
