//! Streams and events: positions in the device's one list of commands.

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use gpu_core::backend::{self, Arg, Launch, Op, Origin};
use gpu_core::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::exit::Pass;
use crate::kernel::{Argument, Kernel};
use crate::memory::{HostSpan, Span, WORD};
use crate::open::Open;
use crate::queue::{Command, Commands, Queue, finish_work_before_exit};
use crate::transfer::Transfers;

pub struct Stream {
    open: Arc<Open>,
    /// The last command that the stream has queued or waited for. Calls never overlap.
    last: AtomicU64,
}

impl Stream {
    pub fn new(open: Arc<Open>) -> Self {
        finish_work_before_exit();
        Self {
            open,
            last: AtomicU64::new(0),
        }
    }

    fn push(&self, commands: impl IntoIterator<Item = Command>) -> Result<()> {
        let group = self.open.listener.as_ref().and_then(|to| to.innermost());
        let last = self.open.queue.push(commands, group)?;
        self.last.store(last, Ordering::Relaxed);
        Ok(())
    }

    fn last(&self) -> u64 {
        self.last.load(Ordering::Relaxed)
    }

    fn event(&self, ticks: Option<Arc<OnceLock<u64>>>) -> Box<dyn backend::Event> {
        let (queue, number) = (self.open.queue.clone(), self.last());
        queue.mark(number);
        Box::new(Event {
            queue,
            number,
            ticks,
        })
    }

    /// The commands that do `op`.
    ///
    /// # Safety
    ///
    /// Its regions lie inside their memory.
    unsafe fn translate(&self, op: &Op<'_>, commands: &mut Commands) -> Result<()> {
        let mut transfers = Transfers::new(&self.open, commands);
        let device = |region| Span::of(region).ok_or_else(foreign);
        // SAFETY: this is what the caller promises.
        let host = |region| unsafe { HostSpan::of(region) }.ok_or_else(foreign);
        match *op {
            Op::Launch(ref launch) => {
                let (kernel, arguments) = parts_of(launch)?;
                kernel.launch(&self.open, launch.groups, &arguments, commands)
            }
            Op::Copy { from, to } => match (Span::of(from), Span::of(to)) {
                (Some(from), Some(to)) => transfers.copy(from, to),
                (Some(from), None) => transfers.download(from, &host(to)?),
                (None, _) => transfers.upload(&host(from)?, device(to)?),
            },
            Op::Write { data, to } => transfers.write(data, device(to)?),
            Op::Fill { pattern, to } => transfers.fill(pattern, device(to)?),
            _ => Err(unknown()),
        }
    }
}

fn parts_of<'a>(launch: &Launch<'a>) -> Result<(&'a Kernel, SmallVec<[Argument<'a>; 8]>)> {
    let kernel = (&**launch.module as &dyn Any).downcast_ref();
    let mut arguments = SmallVec::new();
    for arg in launch.args {
        arguments.push(match *arg {
            Arg::Buffer(region, _) => Argument::Buffer(Span::of(region).ok_or_else(foreign)?),
            Arg::Value(bytes) => Argument::Value(bytes),
            _ => return Err(unknown()),
        });
    }
    Ok((kernel.ok_or_else(foreign)?, arguments))
}

impl backend::Stream for Stream {
    unsafe fn prepare(&self, op: &Op<'_>) -> Result<()> {
        let _pass = Pass::take();
        match op {
            Op::Launch(launch) => {
                let (kernel, arguments) = parts_of(launch)?;
                kernel.prepare(&self.open, launch.groups, &arguments)
            }
            // Whole words need no kernel, and translating them would copy the data.
            Op::Write { to, .. } if ((to.offset | to.len) as u64).is_multiple_of(WORD) => Ok(()),
            // SAFETY: the core promises that regions lie inside their memory.
            _ => unsafe { self.translate(op, &mut Commands::new()) },
        }
    }

    unsafe fn submit(&self, op: &Op<'_>, _: &Origin) -> Result<()> {
        let _pass = Pass::take();
        let mut commands = Commands::new();
        // SAFETY: the core promises that regions lie inside their memory.
        unsafe { self.translate(op, &mut commands) }?;
        self.push(commands)
    }

    // One push, so that no other stream's commands come between the timestamps.
    unsafe fn submit_timed(
        &self,
        op: &Op<'_>,
        _: &Origin,
    ) -> Result<Option<[Box<dyn backend::Event>; 2]>> {
        let _pass = Pass::take();
        let mut commands = Commands::new();
        // SAFETY: this is what the caller promises.
        unsafe { self.translate(op, &mut commands) }?;
        let ticks = [(); 2].map(|()| Arc::new(OnceLock::new()));
        let [begin, end] = ticks.clone().map(Command::Timestamp);
        self.push([begin].into_iter().chain(commands).chain([end]))?;
        // Nobody waits for these, so they are no reason to end a batch early.
        Ok(Some(ticks.map(|ticks| {
            Box::new(Event {
                queue: self.open.queue.clone(),
                number: self.last(),
                ticks: Some(ticks),
            }) as _
        })))
    }

    fn record(&self) -> Result<Box<dyn backend::Event>> {
        Ok(self.event(None))
    }

    fn timestamp(&self) -> Result<Box<dyn backend::Event>> {
        let features = self.open.context.device.features();
        if !features.contains(wgpu::Features::TIMESTAMP_QUERY) {
            let text = "this device lacks `wgpu::Features::TIMESTAMP_QUERY`";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let ticks = Arc::new(OnceLock::new());
        self.push([Command::Timestamp(ticks.clone())])?;
        Ok(self.event(Some(ticks)))
    }

    fn wait(&self, event: &dyn backend::Event, _: &Origin) -> Result<()> {
        // Later commands follow the event's on the one queue anyway. Only later events need to know.
        let number = Event::of(event, &self.open.queue)?.number;
        self.last.fetch_max(number, Ordering::Relaxed);
        Ok(())
    }

    fn external(
        &self,
        _: &[Arg<'_>],
        _: &Origin,
        queue: &mut dyn FnMut(*mut c_void),
    ) -> Result<()> {
        self.open.queue.flush(self.last())?;
        queue(std::ptr::null_mut());
        self.push([Command::Follow])
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream(after command {})", self.last())
    }
}

struct Event {
    queue: Arc<Queue>,
    number: u64,
    /// The device's clock, for a timestamp that is complete.
    ticks: Option<Arc<OnceLock<u64>>>,
}

impl Event {
    fn of<'a>(event: &'a dyn backend::Event, queue: &Arc<Queue>) -> Result<&'a Self> {
        let event = (event as &dyn Any).downcast_ref::<Self>();
        event
            .filter(|event| Arc::ptr_eq(&event.queue, queue))
            .ok_or_else(foreign)
    }

    fn ticks(&self) -> Result<u64> {
        match self.ticks.as_ref().and_then(|ticks| ticks.get()) {
            // Some releases of macOS leave them all so.
            Some(0) => Err(Error::new(
                ErrorKind::Unsupported,
                "the driver has left a timestamp at zero",
            )),
            Some(&ticks) => Ok(ticks),
            None => Err(Error::new(
                ErrorKind::InvalidArgument,
                "the event is not a complete timestamp",
            )),
        }
    }
}

impl backend::Event for Event {
    fn is_done(&self) -> Result<bool> {
        self.queue.is_done(self.number)
    }

    fn wait(&self) -> Result<()> {
        self.queue.wait(self.number)
    }

    fn notify(&self, waker: &Waker) -> bool {
        self.queue.notify(self.number, waker);
        true
    }

    fn since(&self, start: &dyn backend::Event) -> Result<Duration> {
        let start = Self::of(start, &self.queue)?;
        let ticks = self.ticks()?.saturating_sub(start.ticks()?);
        let period = self.queue.context.queue.get_timestamp_period();
        let nanoseconds = ticks as f64 * f64::from(period);
        Ok(Duration::from_nanos(nanoseconds as u64))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event(after command {})", self.number)
    }
}

fn foreign() -> Error {
    let text = "a wgpu stream was given something that is not its device's";
    Error::new(ErrorKind::WrongDevice, text)
}

fn unknown() -> Error {
    let text = "the wgpu backend does not know this kind of operation";
    Error::new(ErrorKind::Unsupported, text)
}
