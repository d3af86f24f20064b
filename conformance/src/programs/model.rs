//! The contract as a sequential model. It turns steps into calls, and predicts the outcome of each.
//!
//! It shares no idea with the core's tracker: order is a plain set of earlier work, and history is
//! kept byte by byte.

use std::collections::{BTreeMap, BTreeSet};

use gpu_core::{ErrorKind, Waits};

use super::action::{Action, Call, Observe, Place};
use super::generate::{Kind, Step};
use crate::check::noise;
use crate::kernels::mix;

const LENGTHS: [usize; 6] = [8, 16, 16, 23, 0, 300];

/// What comes before some moment, as the numbers of the actions that queued it.
#[derive(Clone, Default)]
struct Past {
    /// By the program's own doing.
    declared: BTreeSet<usize>,
    /// With the least waits that conflicts call for.
    needed: BTreeSet<usize>,
}

impl Past {
    fn join(&mut self, other: &Self) {
        self.declared.extend(&other.declared);
        self.needed.extend(&other.needed);
    }
}

struct Stream {
    device: usize,
    waits: Waits,
    past: Past,
    failed: bool,
}

#[derive(Clone, Default)]
struct Byte {
    value: u8,
    write: Option<usize>,
    reads: Vec<usize>,
}

struct Memory {
    /// `None` for pinned memory.
    device: Option<usize>,
    bytes: Vec<Byte>,
}

#[derive(Default)]
struct Model {
    program: Vec<Action>,
    streams: BTreeMap<usize, Stream>,
    memories: BTreeMap<usize, Memory>,
    events: BTreeMap<usize, Past>,
    downloads: BTreeMap<usize, (Past, Vec<u8>)>,
    holds: BTreeSet<usize>,
    table: Vec<u8>,
    /// The past of each piece of work, itself included.
    work: BTreeMap<usize, Past>,
    observed: BTreeSet<usize>,
    failed: BTreeSet<usize>,
}

/// The program that `steps` stand for. It ends by reading all that is still alive.
pub(super) fn plan(steps: &[Step], has_kernels: bool) -> Vec<Action> {
    let mut model = Model::default();
    for step in steps
        .iter()
        .filter(|step| has_kernels || !matches!(step.kind, Kind::Mix | Kind::Stall))
    {
        // A step that finds no handle to suit it does nothing.
        let _ = model.take(step);
    }
    model.finish();
    model.program
}

fn pick(keys: impl Iterator<Item = usize>, choice: usize) -> Option<usize> {
    let keys: Vec<_> = keys.collect();
    keys.get(choice.checked_rem(keys.len())?).copied()
}

impl Model {
    /// A new handle is named for the action that makes it.
    fn next(&self) -> usize {
        self.program.len()
    }

    fn emit(&mut self, call: Call, refusal: Option<ErrorKind>) -> Option<()> {
        self.program.push(Action { call, refusal });
        refusal.is_none().then_some(())
    }

    fn stream_refusal(&self, s: usize) -> Option<ErrorKind> {
        self.streams[&s].failed.then_some(ErrorKind::Other)
    }

    fn memory(&self, choice: usize, suits: impl Fn(Option<usize>) -> bool) -> Option<usize> {
        pick(
            self.memories
                .iter()
                .filter(|(_, memory)| suits(memory.device))
                .map(|(m, _)| *m),
            choice,
        )
    }

    fn place(&self, step: &Step, suits: impl Fn(Option<usize>) -> bool) -> Option<Place> {
        let memory = self.memory(step.picks[0], suits)?;
        let all = self.memories[&memory].bytes.len();
        let range = step.part.map_or(0..all, |[start, _, len]| {
            let start = start % (all + 1);
            start..start + len % (all - start + 1)
        });
        Some(Place { memory, range })
    }

    /// A source and a destination of equal length in whole `unit`s, which do not overlap.
    fn pair(
        &self,
        step: &Step,
        unit: usize,
        suits: impl Fn(Option<usize>) -> bool,
    ) -> Option<(Place, Place)> {
        let to = self.place(step, &suits)?;
        let source = self.memory(step.picks[1], &suits)?;
        let all = self.memories[&source].bytes.len();
        let from = step.part.map_or(0, |[_, start, _]| start % (all + 1)) / unit * unit;
        let start = to.range.start / unit * unit;
        let apart = if source == to.memory {
            from.abs_diff(start)
        } else {
            usize::MAX
        };
        let len = to.range.len().min(all - from).min(apart) / unit * unit;
        Some((
            Place {
                memory: source,
                range: from..from + len,
            },
            Place {
                range: start..start + len,
                ..to
            },
        ))
    }

    fn bytes(&mut self, place: &Place) -> &mut [Byte] {
        &mut self
            .memories
            .get_mut(&place.memory)
            .expect("places are of live memory")
            .bytes[place.range.clone()]
    }

    fn values(&mut self, place: &Place) -> Vec<u8> {
        self.bytes(place).iter().map(|byte| byte.value).collect()
    }

    fn set(&mut self, place: &Place, values: impl IntoIterator<Item = u8>) {
        self.bytes(place)
            .iter_mut()
            .zip(values)
            .for_each(|(byte, value)| byte.value = value);
    }

    fn conflicts(&mut self, read: Option<&Place>, written: Option<&Place>) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        for place in read.into_iter().chain(written) {
            found.extend(self.bytes(place).iter().filter_map(|byte| byte.write));
        }
        if let Some(place) = written {
            found.extend(self.bytes(place).iter().flat_map(|byte| byte.reads.clone()));
        }
        found
    }

    fn refusal(&self, s: usize, conflicts: &BTreeSet<usize>) -> Option<ErrorKind> {
        let stream = &self.streams[&s];
        let ordered = |work| stream.past.declared.contains(work) || self.observed.contains(work);
        if stream.failed || !conflicts.is_disjoint(&self.failed) {
            Some(ErrorKind::Other)
        } else {
            (stream.waits == Waits::Explicit && !conflicts.iter().all(ordered))
                .then_some(ErrorKind::Race)
        }
    }

    fn past(&mut self, s: usize) -> &mut Past {
        &mut self
            .streams
            .get_mut(&s)
            .expect("steps pick live streams")
            .past
    }

    /// Emits a call that is work on `s`. `None` if it is refused.
    fn queue(
        &mut self,
        s: usize,
        call: Call,
        read: Option<&Place>,
        written: Option<&Place>,
    ) -> Option<()> {
        let (id, conflicts) = (self.next(), self.conflicts(read, written));
        self.emit(call, self.refusal(s, &conflicts))?;
        let mut past = self.past(s).clone();
        past.needed
            .extend(conflicts.iter().flat_map(|work| &self.work[work].needed));
        past.needed.insert(id);
        past.declared.insert(id);
        *self.past(s) = past.clone();
        self.work.insert(id, past);
        if let Some(place) = read {
            self.bytes(place)
                .iter_mut()
                .for_each(|byte| byte.reads.push(id));
        }
        if let Some(place) = written {
            self.bytes(place)
                .iter_mut()
                .for_each(|byte| (byte.write, byte.reads) = (Some(id), Vec::new()));
        }
        Some(())
    }

    /// Releases the holds that a wait for `past` needs gone, and no others.
    fn release_for(&mut self, past: &Past) {
        for h in &self.holds & &past.needed {
            self.holds.remove(&h);
            self.emit(Call::Release { h }, None);
        }
    }

    fn observe(&mut self, past: &Past) {
        self.release_for(past);
        self.observed.extend(&past.declared);
    }

    fn add_memory(&mut self, m: usize, device: Option<usize>, len: usize) -> Place {
        self.memories.insert(
            m,
            Memory {
                device,
                bytes: vec![Byte::default(); len],
            },
        );
        Place {
            memory: m,
            range: 0..len,
        }
    }

    fn add_stream(&mut self, device: usize, waits: Waits) -> usize {
        let s = self.next();
        self.streams.insert(
            s,
            Stream {
                device,
                waits,
                past: Past::default(),
                failed: false,
            },
        );
        self.emit(Call::Stream { s, device, waits }, None);
        s
    }

    fn record(&mut self, s: usize) -> Option<usize> {
        let e = self.next();
        self.emit(Call::Record { s, e }, self.stream_refusal(s))?;
        self.events.insert(e, self.streams[&s].past.clone());
        Some(e)
    }

    fn wait(&mut self, s: usize, e: usize) -> Option<()> {
        self.emit(Call::Wait { s, e }, self.stream_refusal(s))?;
        let event = self.events[&e].clone();
        self.past(s).join(&event);
        Some(())
    }

    fn sync(&mut self, s: usize) -> Option<()> {
        let (past, refusal) = (self.past(s).clone(), self.stream_refusal(s));
        if refusal.is_none() {
            self.observe(&past);
        }
        self.emit(Call::Sync { s }, refusal)
    }

    fn read(&mut self, s: usize, from: Place) -> Option<()> {
        let conflicts = self.conflicts(Some(&from), None);
        if self.refusal(s, &conflicts).is_none() {
            let mut past = self.past(s).clone();
            conflicts
                .iter()
                .for_each(|work| past.join(&self.work[work]));
            self.release_for(&past);
        }
        let expected = self.values(&from);
        self.queue(
            s,
            Call::Read {
                s,
                from: from.clone(),
                expected,
            },
            Some(&from),
            None,
        )?;
        let past = self.past(s).clone();
        self.observe(&past);
        Some(())
    }

    fn guard(&mut self, call: Call, read: Option<&Place>, written: Option<&Place>) -> Option<()> {
        let conflicts = self.conflicts(read, written);
        if !conflicts.is_disjoint(&self.failed) {
            // With more conflicts, the contract leaves open which the guard observes before it fails.
            (conflicts.len() == 1).then_some(())?;
            return self.emit(call, Some(ErrorKind::Other));
        }
        for work in conflicts {
            self.observe(&self.work[&work].clone());
        }
        self.emit(call, None)
    }

    fn read_guard(&mut self, from: Place) -> Option<()> {
        let expected = self.values(&from);
        self.guard(
            Call::ReadGuard {
                from: from.clone(),
                expected,
            },
            Some(&from),
            None,
        )
    }

    fn take_download(&mut self, d: usize, how: Observe) -> Option<()> {
        let (past, expected) = self.downloads.remove(&d)?;
        self.observe(&past);
        self.emit(Call::Take { d, how, expected }, None)
    }

    fn take(&mut self, step: &Step) -> Option<()> {
        let (id, value, device) = (self.next(), step.value, step.device);
        let (len, pinned) = (
            LENGTHS[step.picks[0] % LENGTHS.len()],
            |at: Option<usize>| at.is_none(),
        );
        match step.kind {
            Kind::Stream => (self.streams.len() < 5)
                .then(|| self.add_stream(device, step.waits))
                .map(drop),
            Kind::Pinned => {
                self.add_memory(id, None, len);
                self.emit(Call::Pinned { device, m: id, len }, None)
            }
            Kind::DropMemory => {
                let m = self.memory(step.picks[0], |_| true)?;
                self.memories.remove(&m);
                self.emit(Call::DropMemory { m }, None)
            }
            // Freeing waits for the whole device on some drivers, which would hide much if it were common.
            Kind::Trim => (value < 64).then(|| self.emit(Call::Trim { device }, None))?,
            Kind::NewMirror => {
                self.table = noise(16, value);
                self.emit(
                    Call::NewMirror {
                        data: self.table.clone(),
                    },
                    None,
                )
            }
            Kind::Take => self.take_download(
                pick(self.downloads.keys().copied(), step.picks[0])?,
                step.how,
            ),
            Kind::DropDownload => {
                let d = pick(self.downloads.keys().copied(), step.picks[0])?;
                self.downloads.remove(&d);
                self.emit(Call::DropDownload { d }, None)
            }
            Kind::ReadGuard => self.read_guard(self.place(step, pinned)?),
            Kind::WriteGuard => {
                let to = self.place(step, pinned)?;
                self.guard(
                    Call::WriteGuard {
                        to: to.clone(),
                        value,
                    },
                    None,
                    Some(&to),
                )?;
                self.set(&to, std::iter::repeat(value));
                Some(())
            }
            Kind::Observe => {
                let e = pick(self.events.keys().copied(), step.picks[0])?;
                let past = self.events[&e].clone();
                if !past.needed.is_disjoint(&self.holds) {
                    self.emit(Call::NotDone { e }, None);
                }
                self.observe(&past);
                self.emit(Call::Observe { e, how: step.how }, None)
            }
            Kind::Release => {
                let h = pick(self.holds.iter().copied(), step.picks[0])?;
                self.holds.remove(&h);
                self.emit(Call::Release { h }, None)
            }
            _ => self.take_on(pick(self.streams.keys().copied(), step.stream)?, step, len),
        }
    }

    /// The steps that need a stream.
    fn take_on(&mut self, s: usize, step: &Step, len: usize) -> Option<()> {
        let (id, value, here) = (self.next(), step.value, Some(self.streams[&s].device));
        let local = |at| at == here;
        match step.kind {
            Kind::DropStream => {
                (self.streams.len() > 1).then(|| self.streams.remove(&s))?;
                self.emit(Call::DropStream { s }, None)
            }
            Kind::Upload | Kind::Empty | Kind::Stall | Kind::FromMirror
                if self.streams[&s].failed =>
            {
                self.emit(Call::Empty { s, m: id, len }, Some(ErrorKind::Other))
            }
            Kind::Upload => {
                let (to, data) = (self.add_memory(id, here, len), noise(len, value));
                self.set(&to, data.clone());
                self.queue(s, Call::Upload { s, m: id, data }, None, Some(&to))
            }
            Kind::Empty => {
                let to = self.add_memory(id, here, len);
                self.emit(Call::Empty { s, m: id, len }, None);
                // The first user may be any stream, and must not race with the block's last owner.
                let users = self
                    .streams
                    .iter()
                    .filter(|(_, other)| local(Some(other.device)) && !other.failed);
                let s = pick(users.map(|(s, _)| *s), step.picks[1])?;
                self.set(&to, std::iter::repeat(value));
                self.queue(
                    s,
                    Call::Fill {
                        s,
                        to: to.clone(),
                        value,
                    },
                    None,
                    Some(&to),
                )
            }
            Kind::Fill => {
                let to = self.place(step, local)?;
                self.queue(
                    s,
                    Call::Fill {
                        s,
                        to: to.clone(),
                        value,
                    },
                    None,
                    Some(&to),
                )?;
                self.set(&to, std::iter::repeat(value));
                Some(())
            }
            Kind::Write => {
                let to = self.place(step, local)?;
                let data = noise(to.range.len(), value);
                self.queue(
                    s,
                    Call::Write {
                        s,
                        to: to.clone(),
                        data: data.clone(),
                    },
                    None,
                    Some(&to),
                )?;
                self.set(&to, data);
                Some(())
            }
            Kind::Copy => {
                let (from, to) = self.pair(step, 1, |_| true)?;
                let call = Call::Copy {
                    s,
                    from: from.clone(),
                    to: to.clone(),
                };
                let ends = [&from, &to].map(|end| self.memories[&end.memory].device);
                if !ends.contains(&here) && ends != [None; 2] {
                    return self.emit(call, Some(ErrorKind::WrongDevice));
                }
                self.queue(s, call, Some(&from), Some(&to))?;
                let values = self.values(&from);
                self.set(&to, values);
                Some(())
            }
            Kind::Mix => {
                let ((from, to), a) = (self.pair(step, 4, local)?, u32::from(value) | 1);
                self.queue(
                    s,
                    Call::Mix {
                        s,
                        a,
                        from: from.clone(),
                        to: to.clone(),
                    },
                    Some(&from),
                    Some(&to),
                )?;
                let [x, y] = [&from, &to]
                    .map(|end| bytemuck::pod_collect_to_vec::<u8, u32>(&self.values(end)));
                self.set(
                    &to,
                    x.into_iter()
                        .zip(y)
                        .flat_map(|(x, y)| mix(a, x, y).to_ne_bytes()),
                );
                Some(())
            }
            Kind::Stall => self.queue(s, Call::Stall { s }, None, None),
            Kind::HostFn | Kind::FailingHostFn => {
                let (to, fails) = (
                    self.place(step, |at| at.is_none())?,
                    step.kind != Kind::HostFn,
                );
                self.queue(
                    s,
                    Call::HostFn {
                        s,
                        to: to.clone(),
                        fails,
                    },
                    None,
                    Some(&to),
                )?;
                let values = self.values(&to);
                self.set(&to, values.into_iter().map(|byte| byte.wrapping_add(1)));
                // Until the host has seen the failure, later calls could go either way.
                fails.then(|| self.release_for(&self.work[&id].clone()))?;
                self.failed.insert(id);
                self.streams.get_mut(&s)?.failed = true;
                self.sync(s)
            }
            Kind::FromMirror => {
                let mut to = self.place(step, local).filter(|_| !self.table.is_empty())?;
                to.range.end = to.range.end.min(to.range.start + self.table.len());
                self.queue(s, Call::FromMirror { s, to: to.clone() }, None, Some(&to))?;
                self.set(&to, self.table.clone());
                Some(())
            }
            Kind::Download => {
                let from = self.place(step, local)?;
                self.queue(
                    s,
                    Call::Download {
                        s,
                        d: id,
                        from: from.clone(),
                    },
                    Some(&from),
                    None,
                )?;
                let download = (self.past(s).clone(), self.values(&from));
                self.downloads.insert(id, download).map(drop)
            }
            Kind::Read => self.read(s, self.place(step, local)?),
            Kind::Record => self.record(s).map(drop),
            Kind::Wait => self.wait(s, pick(self.events.keys().copied(), step.picks[0])?),
            Kind::Follow => {
                let e = self.record(pick(self.streams.keys().copied(), step.picks[0])?)?;
                self.wait(s, e)
            }
            Kind::Sync => self.sync(s),
            Kind::Hold => {
                self.queue(s, Call::Hold { s, h: id }, None, None)?;
                self.holds.insert(id).then_some(())
            }
            Kind::WrongLength => {
                let to = self.place(step, local)?;
                let data = noise(to.range.len() + 1, value);
                self.emit(
                    Call::Write { s, to, data },
                    Some(ErrorKind::InvalidArgument),
                )
            }
            Kind::WrongDevice => {
                let to = self.place(step, |at| at.is_some() && at != here)?;
                self.emit(Call::Fill { s, to, value }, Some(ErrorKind::WrongDevice))
            }
            _ => None,
        }
    }

    fn finish(&mut self) {
        let readers = [0, 1].map(|device| self.add_stream(device, Waits::Inferred));
        for memory in self.memories.keys().copied().collect::<Vec<_>>() {
            let Memory { device, bytes } = &self.memories[&memory];
            let all = Place {
                memory,
                range: 0..bytes.len(),
            };
            match *device {
                Some(device) => self.read(readers[device], all),
                None => self.read_guard(all),
            };
        }
        while let Some(&d) = self.downloads.keys().next() {
            self.take_download(d, Observe::Wait);
        }
        for s in self.streams.keys().copied().collect::<Vec<_>>() {
            self.sync(s);
        }
    }
}
