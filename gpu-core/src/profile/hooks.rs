//! What the rest of the core calls. With no profile running, each is one test of the call's origin.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::credit::this_thread;
use super::observer::{Operation, Record};
use super::session::{Family, Session};
use super::{Ticket, Workload, modules};
use crate::backend::{ActivityKind, Capability, Event, Op, Origin, Region, Stream};
use crate::order::{Engine, Passage, Point};
use crate::{Device, Result};

/// Where work goes.
#[derive(Clone, Copy)]
enum Queue {
    Lane(Point),
    /// A stream outside the engine's order, on the device of this index.
    Aside(usize),
}

/// An operation that is being handed to the backend.
struct Issue {
    ticket: Ticket,
    family: Arc<Family>,
    device: usize,
    /// The backend's time, if the operation needs timestamps.
    stamped: Option<Duration>,
    _followed: Option<Box<dyn Any>>,
}

/// What an operation is, and its bytes.
type Outline = (ActivityKind, usize);

fn outline(op: &Op<'_>) -> Outline {
    let direction = |from: &Region<'_>, to: &Region<'_>| match [from, to]
        .map(|region| region.memory.host_pointer().is_some())
    {
        [true, _] => ActivityKind::Upload,
        [_, true] => ActivityKind::Download,
        _ => ActivityKind::Copy,
    };
    match op {
        Op::Launch(_) => (ActivityKind::Kernel, 0),
        Op::Write { to, .. } => (ActivityKind::Upload, to.len),
        Op::Fill { to, .. } => (ActivityKind::Fill, to.len),
        Op::Copy { from, to } => (direction(from, to), to.len),
        Op::CopyRows { from, to, rows } => (direction(from, to), rows.count * rows.width),
        // A profiled replay goes call by call.
        Op::Graph(_) => (ActivityKind::Foreign, 0),
    }
}

fn describe(
    engine: &Arc<Engine>,
    queue: Queue,
    (kind, bytes): Outline,
    origin: &Origin,
) -> Option<(Arc<Family>, usize, Operation)> {
    let credit = &origin.credit;
    let family = Session::of(credit)?.attach(engine)?;
    let state = engine.lock();
    let (device, stream, position) = match queue {
        Queue::Lane(point) => {
            let lane = &state[point.lane];
            (lane.device, lane.name.clone(), Some(family.position(point)))
        }
        Queue::Aside(device) => (device, "through the host".into(), None),
    };
    let in_use = state.memory.device_bytes_in_use(device);
    drop(state);
    family.observer.record(Record::Memory {
        range: credit.range,
        bytes: in_use as u64,
    });
    let computes = matches!(kind, ActivityKind::Kernel | ActivityKind::Foreign);
    let operation = Operation {
        range: credit.range,
        device: family.device(device)?.0.number,
        stream,
        position,
        kind,
        kernel: None,
        bytes: bytes as u64,
        declared: Some(credit.declared).filter(|&work| computes && work != Workload::default()),
    };
    Some((family, device, operation))
}

impl Issue {
    fn begin(
        engine: &Arc<Engine>,
        queue: Queue,
        raw: &dyn Stream,
        outline: Outline,
        op: Option<&Op<'_>>,
        origin: &Origin,
    ) -> Option<Self> {
        let (family, device, mut operation) = describe(engine, queue, outline, origin)?;
        let mut code = Weak::new();
        if let Some(Op::Launch(launch)) = op
            && let Some(known) = modules::kernel_of(launch.module)
        {
            (operation.kernel, code) = (Some(known.0), known.1);
        }
        let (watched, stopwatch) = family.device(device)?;
        let (ticket, tracer) = (Ticket::new(watched, operation, code), family.tracer());
        let traced = (tracer.as_ref()).is_some_and(|tracer| tracer.times(outline.0));
        let can_stamp = engine.devices[device].info.supports(Capability::Timestamps);
        Some(Self {
            stamped: (!traced && can_stamp).then(|| stopwatch.now()),
            _followed: tracer.map(|tracer| tracer.follow(raw, &ticket)),
            ticket,
            family,
            device,
        })
    }

    fn time_with(&self, timestamps: [Box<dyn Event>; 2]) {
        if let (Some(queued), Some((_, stopwatch))) =
            (self.stamped, self.family.device(self.device))
        {
            stopwatch.add(self.ticket.clone(), queued, timestamps);
        }
    }
}

/// Submits `op`, which is the command at `point`.
///
/// # Safety
///
/// As for [`Stream::submit`].
#[inline(always)]
pub(crate) unsafe fn submit(
    engine: &Arc<Engine>,
    point: Point,
    raw: &dyn Stream,
    op: &Op<'_>,
    origin: &Origin,
) -> Result<()> {
    // SAFETY: this is what the caller promises.
    unsafe {
        if origin.is_profiled() {
            submit_profiled(engine, Queue::Lane(point), raw, op, origin)
        } else {
            raw.submit(op, origin)
        }
    }
}

/// Submits `op` on a stream that the engine does not know.
///
/// # Safety
///
/// As for [`Stream::submit`].
pub(crate) unsafe fn submit_aside(
    device: &Device,
    raw: &dyn Stream,
    op: &Op<'_>,
    origin: &Origin,
) -> Result<()> {
    // SAFETY: this is what the caller promises.
    unsafe { submit_profiled(&device.engine, Queue::Aside(device.index), raw, op, origin) }
}

/// # Safety
///
/// As for [`Stream::submit`].
#[cold]
#[inline(never)]
unsafe fn submit_profiled(
    engine: &Arc<Engine>,
    queue: Queue,
    raw: &dyn Stream,
    op: &Op<'_>,
    origin: &Origin,
) -> Result<()> {
    match &Issue::begin(engine, queue, raw, outline(op), Some(op), origin) {
        Some(issue) if issue.stamped.is_some() => {
            // SAFETY: this is what the caller promises.
            if let Some(timestamps) = unsafe { raw.submit_timed(op, origin) }? {
                issue.time_with(timestamps);
            }
            Ok(())
        }
        // SAFETY: this is what the caller promises.
        _ => unsafe { raw.submit(op, origin) },
    }
}

/// Measures what is queued at a gate for as long as it lives.
pub(crate) struct Measured<'a> {
    issue: Issue,
    raw: &'a dyn Stream,
    begin: Option<Box<dyn Event>>,
}

impl<'a> Measured<'a> {
    fn begin(passage: &'a Passage, outline: Outline, origin: &Origin) -> Option<Self> {
        let (queue, raw) = (Queue::Lane(passage.point), &*passage.raw);
        let issue = Issue::begin(&passage.engine, queue, raw, outline, None, origin)?;
        let begin = issue.stamped.and_then(|_| raw.timestamp().ok());
        Some(Self { issue, raw, begin })
    }
}

impl Drop for Measured<'_> {
    fn drop(&mut self) {
        if let Some(begin) = self.begin.take()
            && let Ok(end) = self.raw.timestamp()
        {
            self.issue.time_with([begin, end]);
        }
    }
}

/// Foreign code is about to queue work at `passage`.
pub(crate) fn external<'a>(passage: &'a Passage, origin: &Origin) -> Option<Measured<'a>> {
    Measured::begin(passage, (ActivityKind::Foreign, 0), origin)
}

/// The backend is about to queue a rank's part of a collective at `passage`.
pub(crate) fn collective<'a>(
    passage: &'a Passage,
    bytes: usize,
    origin: &Origin,
) -> Option<Measured<'a>> {
    // A backend has nothing to report on a call with no elements.
    (bytes > 0).then(|| Measured::begin(passage, (ActivityKind::Collective, bytes), origin))?
}

/// A collective goes through the host. Its device time is that of the copies that it makes.
pub(crate) fn staged_collective(passage: &Passage, bytes: usize, origin: &Origin) {
    let (queue, outline) = (
        Queue::Lane(passage.point),
        (ActivityKind::Collective, bytes),
    );
    if let Some((family, _, operation)) = describe(&passage.engine, queue, outline, origin) {
        family.observer.record(Record::Issued(&operation));
    }
}

/// The command at `to` waits for the work up to `from`. The engine may be locked.
pub(crate) fn waited(engine: &Arc<Engine>, from: Point, to: Point, origin: &Origin) {
    if let Some(family) = Session::of(&origin.credit).and_then(|session| session.family(engine)) {
        family.observer.record(Record::Wait {
            range: origin.credit.range,
            from: family.position(from),
            to: family.position(to),
            inferred: origin.inferred_after.is_some(),
        });
    }
}

/// A buffer has been allocated on `device`.
#[inline]
pub(crate) fn allocated(device: &Device, origin: &Origin) {
    if let Some(session) = Session::of(&origin.credit)
        && session.covers(&device.engine)
    {
        let in_use = (device.engine.lock().memory).device_bytes_in_use(device.index);
        session.observer.record(Record::Memory {
            range: origin.credit.range,
            bytes: in_use as u64,
        });
    }
}

/// Counts the thread as blocked on `point` for as long as it lives.
pub(crate) struct Blocked {
    family: Arc<Family>,
    range: u32,
    point: Point,
    since: Duration,
}

#[inline]
pub(crate) fn blocked(engine: &Arc<Engine>, point: Point, origin: &Origin) -> Option<Blocked> {
    let session = Session::of(&origin.credit)?;
    // A thread of the library that waits on a call's behalf keeps nobody from working.
    if origin.credit.thread != this_thread() {
        return None;
    }
    Some(Blocked {
        family: session.family(engine)?,
        range: origin.credit.range,
        point,
        since: session.observer.now(),
    })
}

impl Drop for Blocked {
    fn drop(&mut self) {
        let observer = &self.family.observer;
        observer.record(Record::Blocked {
            range: self.range,
            times: self.since..observer.now(),
            on: self.family.position(self.point),
        });
    }
}
