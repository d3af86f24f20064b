//! Follows the statements. A state of `None` is a point that no path reaches.

use naga::{Block, CollectiveOperation, Function, GatherMode, Handle, Statement, SwitchCase};

use super::known::{Interval, Known, Varies};
use super::state::{Item, State};
use super::values::{Implications, MOST_IMPLICATIONS};
use super::{Frame, MOST_STEPS, Pass, Site, Target, Value};
use crate::walk;

const BREAK: u8 = 1;
const CONTINUE: u8 = 2;
const RETURN: u8 = 4;

/// The kinds of jump that leave a statement.
#[derive(Clone, Copy, Default)]
struct Jumps {
    all: u8,
    /// Those that may take only some of the threads that entered it.
    divergent: u8,
}

impl Jumps {
    /// Adds those of a part, which only some threads reach if they have `split` before it.
    fn add(&mut self, part: Self, split: bool) {
        self.all |= part.all;
        self.divergent |= if split { part.all } else { part.divergent };
    }

    fn without(self, kinds: u8) -> Self {
        Self {
            all: self.all & !kinds,
            divergent: self.divergent & !kinds,
        }
    }
}

type Outcome = (Option<State>, Jumps);

/// What has come round to the head of a loop in one variable.
pub(super) struct Carried {
    known: Known,
    times_grown: u8,
    has_narrowed: bool,
}

impl Carried {
    fn new(known: Known) -> Self {
        Self {
            known,
            times_grown: 0,
            has_narrowed: false,
        }
    }

    /// A bound that keeps moving goes straight to the end, so that the passes do too.
    fn grow(&mut self, more: Known) {
        let (old, mut new) = (self.known.range, self.known.join(more));
        if self.times_grown > 0 && new.range.low < old.low {
            new.range.low = i64::MIN;
        }
        if self.times_grown > 0 && new.range.high > old.high {
            new.range.high = i64::MAX;
        }
        if self.times_grown > 1 && new.range.zeros < old.zeros {
            new.range.zeros = 0;
        }
        (self.known, self.times_grown) = (new, self.times_grown.saturating_add(1));
    }

    /// Comes back from such an end, once, to what it really gave. That finds the 63 of `i = (i + 1) % 64`.
    fn narrow(&mut self, seen: Known) -> bool {
        let Interval { low, high, .. } = self.known.range;
        let is_widened = (low == i64::MIN || high == i64::MAX) && self.known.range != seen.range;
        let narrows = is_widened && !std::mem::replace(&mut self.has_narrowed, true);
        if narrows {
            self.known.range = seen.range;
        }
        narrows
    }
}

impl<'a> Pass<'a> {
    fn fork(&mut self, state: &State) -> State {
        self.memory.steps += state.size();
        state.clone()
    }

    fn join(&mut self, left: Option<State>, right: Option<State>) -> Option<State> {
        State::join(left, right, &mut self.symbols)
    }

    /// Follows a call, or with no `callee` the entry point. Gives the state after it, and its result.
    pub(super) fn inline(
        &mut self,
        callee: Option<Handle<Function>>,
        copy: usize,
        arguments: Vec<Item>,
        mut state: State,
    ) -> Option<(State, Item)> {
        let module = self.module;
        let (function, info) = walk::function(module, self.info, callee);
        let mut frame = Frame {
            function,
            info,
            id: callee.map_or(module.functions.len(), Handle::index),
            copy,
            arguments,
            values: vec![None; function.expressions.len()],
            result: state.variables.len(),
            broken: None,
            continued: None,
            returned: None,
        };
        state.variables.push(self.symbols.item(Known::NOTHING));
        let before = self.fork(&state).variables;
        for (_, local) in function.local_variables.iter() {
            let contents = match local.init {
                Some(init) => self.read(&frame, &state, init),
                None => self.symbols.item(Known::uniform(Interval::exactly(0))),
            };
            state.variables.push(contents);
        }
        let (end, jumps) = self.block(&mut frame, &function.body, state);
        let mut state = self.join(end, frame.returned)?;
        if jumps.divergent != 0 {
            state.reconverge(&before, &mut self.symbols);
        }
        let result = state.variables[frame.result];
        state.variables.truncate(frame.result);
        Some((state, result))
    }

    fn block(&mut self, frame: &mut Frame<'a>, block: &'a Block, state: State) -> Outcome {
        let (mut state, mut jumps) = (Some(state), Jumps::default());
        for statement in block {
            let Some(before) = state.take().filter(|_| self.memory.steps <= MOST_STEPS) else {
                break;
            };
            let (after, own) = self.statement(frame, statement, before);
            jumps.add(own, jumps.divergent != 0);
            state = after;
        }
        (state, jumps)
    }

    fn note_split(&mut self, frame: &Frame<'a>, (_, statement): Site, splits: bool) {
        *self.found.0[frame.id].splits.entry(statement).or_default() |= splits;
    }

    fn jump(&mut self, frame: &mut Frame<'a>, kind: u8, state: State) -> Outcome {
        let target = match kind {
            BREAK => &mut frame.broken,
            CONTINUE => &mut frame.continued,
            _ => &mut frame.returned,
        };
        *target = self.join(target.take(), Some(state));
        let (all, divergent) = (kind, 0);
        (None, Jumps { all, divergent })
    }

    fn statement(
        &mut self,
        frame: &mut Frame<'a>,
        statement: &'a Statement,
        mut state: State,
    ) -> Outcome {
        let site = (frame.copy, std::ptr::from_ref(statement).addr());
        if let Statement::Loop {
            ref body,
            ref continuing,
            break_if,
        } = *statement
        {
            return self.repeat(frame, site, [body, continuing], break_if, state);
        }
        let operands = walk::statement_operands(statement).into_iter();
        let x = Vec::from_iter(operands.map(|it| self.read(frame, &state, it)));
        let unbounded = |varies| Known {
            range: Interval::ANY,
            varies,
        };
        let known = match *statement {
            Statement::Emit(ref range) => {
                for value in range.clone() {
                    frame.values[value.index()] = Some(self.evaluate(frame, &state, value));
                }
                return (Some(state), Jumps::default());
            }
            Statement::Block(ref block) => return self.block(frame, block, state),
            Statement::If {
                ref accept,
                ref reject,
                ..
            } => return self.branch(frame, x[0], [reject, accept], state),
            Statement::Switch { ref cases, .. } => {
                return self.switch(frame, site, x[0], cases, state);
            }
            Statement::Break => return self.jump(frame, BREAK, state),
            Statement::Continue => return self.jump(frame, CONTINUE, state),
            Statement::Return { .. } => {
                if let Some(&result) = x.first() {
                    state.variables[frame.result] = result;
                }
                return self.jump(frame, RETURN, state);
            }
            Statement::Store { .. } => {
                self.store(&mut state, x[0], x[1]);
                Known::NOTHING
            }
            Statement::Call { function, .. } if matches!(self.target, Target::Cuda { is_intrinsic, .. } if is_intrinsic(function)) =>
            {
                let varies = x.iter().map(|it| it.known.varies.derived()).max();
                unbounded(varies.unwrap_or(Varies::FREELY))
            }
            Statement::Call {
                function, result, ..
            } => {
                let next = self.memory.copies.len() + 1;
                let copy = *self.memory.copies.entry(site).or_insert(next);
                let (state, item) = self.inline(Some(function), copy, x, state).unzip();
                if let Some(result) = result {
                    frame.values[result.index()] = item;
                }
                return (state, Jumps::default());
            }
            Statement::WorkGroupUniformLoad { .. } => unbounded(x[0].known.varies),
            Statement::SubgroupGather {
                mode: GatherMode::Broadcast(_) | GatherMode::Shuffle(_),
                ..
            } => unbounded(x[1].known.varies.derived()),
            Statement::SubgroupBallot { .. }
            | Statement::SubgroupGather {
                mode: GatherMode::BroadcastFirst,
                ..
            }
            | Statement::SubgroupCollectiveOperation {
                collective_op: CollectiveOperation::Reduce,
                ..
            } => unbounded(Varies::NEVER),
            _ => Known::NOTHING,
        };
        for result in walk::results(statement) {
            frame.values[result.index()] = Some(self.symbols.item(known));
        }
        (Some(state), Jumps::default())
    }

    /// `arms` are for a `condition` that is false and one that is true.
    fn branch(
        &mut self,
        frame: &mut Frame<'a>,
        condition: Item,
        arms: [&'a Block; 2],
        before: State,
    ) -> Outcome {
        let (split, implied) = (
            condition.known.varies != Varies::NEVER,
            self.implied(condition),
        );
        let mut jumps = Jumps::default();
        let [left, right] = [0, 1].map(|arm| {
            let mut state = self.fork(&before);
            state.assume(&implied[arm]);
            let (state, own) = self.block(frame, arms[arm], state);
            jumps.add(own, split);
            state
        });
        let (Some(left), Some(right)) = (&left, &right) else {
            return (left.or(right), jumps);
        };
        let flags = self.flags([left, right], &implied);
        let (left, right) = (self.fork(left), self.fork(right));
        let mut after = self.join(Some(left), Some(right));
        if let Some(after) = &mut after {
            if split {
                after.reconverge(&before.variables, &mut self.symbols);
            }
            let symbol =
                |(slot, implications): (usize, _)| (after.variables[slot].symbol, implications);
            self.implications.extend(flags.into_iter().map(symbol));
        }
        (after, jumps)
    }

    /// The variables whose value tells which arm of a branch ran, with what that implies. naga writes
    /// `a && b` as a branch on `a` that sets a variable to `b` or to `false`.
    fn flags(&self, arms: [&State; 2], implied: &Implications) -> Vec<(usize, Implications)> {
        let pairs = arms[0].variables.iter().zip(&arms[1].variables).enumerate();
        let flag = |(slot, (&left, &right)): (usize, (&Item, &Item))| {
            // naga's constant is in the arm for a false condition.
            let constant = left.known.range.constant()?;
            let outcome = usize::try_from(1 - constant).ok().filter(|&it| it < 2)?;
            let mut implications = Implications::default();
            let facts = [&implied[1][..], &self.implied(right)[outcome]].concat();
            implications[outcome] = facts.into_iter().take(MOST_IMPLICATIONS).collect();
            (left.symbol != right.symbol).then_some((slot, implications))
        };
        pairs.filter_map(flag).collect()
    }

    fn switch(
        &mut self,
        frame: &mut Frame<'a>,
        site: Site,
        selector: Item,
        cases: &'a [SwitchCase],
        before: State,
    ) -> Outcome {
        let (outer, split) = (frame.broken.take(), selector.known.varies != Varies::NEVER);
        let (mut after, mut jumps) = (None, Jumps::default());
        // In WGSL only an empty case falls through.
        for case in cases {
            let state = self.fork(&before);
            let (state, own) = self.block(frame, &case.body, state);
            jumps.add(own, split);
            after = self.join(after, state.filter(|_| !case.fall_through));
        }
        let mut after = self.join(after, std::mem::replace(&mut frame.broken, outer));
        let splits = split || jumps.divergent != 0;
        self.note_split(frame, site, splits);
        if let Some(after) = after.as_mut().filter(|_| splits) {
            after.reconverge(&before.variables, &mut self.symbols);
        }
        (after, jumps.without(BREAK))
    }

    fn repeat(
        &mut self,
        frame: &mut Frame<'a>,
        site: Site,
        [body, continuing]: [&'a Block; 2],
        break_if: Option<Value>,
        mut state: State,
    ) -> Outcome {
        let before = self.fork(&state).variables;
        let mut carried = self.memory.loops.remove(&site).unwrap_or_default();
        for (&slot, carried) in &carried {
            let known = state.refine(before[slot]).known.join(carried.known);
            state.variables[slot] = self.symbols.item(known);
        }
        let head = self.fork(&state).variables;
        let outer = (frame.broken.take(), frame.continued.take());

        let (state, mut jumps) = self.block(frame, body, state);
        let mut state = self.join(state, frame.continued.take());
        if let Some(state) = state.as_mut().filter(|_| jumps.divergent & CONTINUE != 0) {
            state.reconverge(&head, &mut self.symbols);
        }
        let mut state = state.and_then(|state| self.block(frame, continuing, state).0);
        if let (Some(state), Some(condition)) = (&mut state, break_if) {
            let condition = self.read(frame, state, condition);
            let ([unless, when], mut leaving) = (self.implied(condition), self.fork(state));
            leaving.assume(&when);
            state.assume(&unless);
            let (_, own) = self.jump(frame, BREAK, leaving);
            jumps.add(own, condition.known.varies != Varies::NEVER);
        }

        for (slot, head) in head.iter().enumerate() {
            let Some(back) = state.as_ref().map(|it| it.refine(it.variables[slot])) else {
                break;
            };
            let is_covered = head.known.join(back.known) == head.known;
            match carried.get_mut(&slot) {
                _ if back.symbol == head.symbol => continue,
                Some(carried) if is_covered => self.is_settled &= !carried.narrow(back.known),
                Some(carried) => {
                    carried.grow(back.known);
                    self.is_settled = false;
                }
                None => {
                    carried.insert(slot, Carried::new(back.known));
                    self.is_settled = false;
                }
            }
        }
        self.memory.loops.insert(site, carried);

        let mut after = frame.broken.take();
        if matches!(self.target, Target::Driver { .. }) {
            after = self.join(after, state);
        }
        (frame.broken, frame.continued) = outer;
        self.note_split(frame, site, jumps.divergent != 0);
        if jumps.divergent != 0 {
            // Threads leave in different turns, by whichever way.
            jumps.divergent = jumps.all;
            if let Some(after) = &mut after {
                after.reconverge(&before, &mut self.symbols);
            }
        }
        (after, jumps.without(BREAK | CONTINUE))
    }
}
