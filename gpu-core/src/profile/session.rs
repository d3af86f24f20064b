//! The profile that is running, and what it keeps for each backend and device.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, Weak};
use std::time::Duration;

use super::observer::{Observer, Position, Record, Timing};
use super::stopwatch::Stopwatch;
use super::{Credit, Witness};
use crate::backend::{Capability, Scheduler, Tracer};
use crate::error::error;
use crate::lock::lock;
use crate::order::{Engine, Point};
use crate::{Device, Result};

/// The number of the profile that is running, or zero.
static RUNNING: AtomicU32 = AtomicU32::new(0);
static CURRENT: RwLock<Option<Arc<Session>>> = RwLock::new(None);

#[inline(always)]
pub(super) fn is_running() -> bool {
    RUNNING.load(Ordering::Relaxed) != 0
}

pub(super) struct Session {
    pub number: u32,
    pub observer: Arc<dyn Observer>,
    /// The one backend that is profiled, if not all are.
    only: Option<Weak<Engine>>,
    /// `None` once the profile has stopped.
    families: Mutex<Option<Vec<Arc<Family>>>>,
}

/// The devices of one engine.
pub(super) struct Family {
    number: u64,
    engine: Weak<Engine>,
    pub observer: Arc<dyn Observer>,
    timing: OnceLock<Timing>,
    /// Taken when the profile stops, since a tracer may hold a tool that others want.
    tracer: Mutex<Option<Arc<dyn Tracer>>>,
    devices: Box<[OnceLock<Instruments>]>,
}

/// The two are apart because the stopwatch holds tickets, which hold the device.
type Instruments = (Arc<Watched>, Stopwatch);

/// A device that has been used.
pub(super) struct Watched {
    pub observer: Arc<dyn Observer>,
    /// The observer's number for it.
    pub number: usize,
    /// From the backend's clock to the observer's, in nanoseconds.
    offset: AtomicI64,
}

impl Session {
    pub fn current() -> Option<Arc<Self>> {
        let current = CURRENT.read().unwrap_or_else(PoisonError::into_inner);
        current.clone()
    }

    /// The profile in which a call was made, if it still runs.
    #[inline]
    pub fn of(credit: &Credit) -> Option<Arc<Self>> {
        if credit.profile == 0 {
            return None;
        }
        Self::current().filter(|session| session.number == credit.profile)
    }

    pub fn covers(&self, engine: &Engine) -> bool {
        (self.only.as_ref()).is_none_or(|only| std::ptr::eq(only.as_ptr(), engine))
    }

    /// Calls no backend, and takes no lock of the engine.
    pub fn family(&self, engine: &Arc<Engine>) -> Option<Arc<Family>> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut families = lock(&self.families);
        let families = families.as_mut().filter(|_| self.covers(engine))?;
        let is_its = |family: &&Arc<Family>| family.engine.as_ptr() == Arc::as_ptr(engine);
        if let Some(family) = families.iter().find(is_its) {
            return Some(family.clone());
        }
        families.push(Arc::new(Family {
            number: MADE.fetch_add(1, Ordering::Relaxed),
            engine: Arc::downgrade(engine),
            observer: self.observer.clone(),
            timing: OnceLock::new(),
            tracer: Mutex::new(None),
            devices: engine.devices.iter().map(|_| OnceLock::new()).collect(),
        }));
        families.last().cloned()
    }

    /// The family of `engine`, with its tracer started.
    pub fn attach(&self, engine: &Arc<Engine>) -> Option<Arc<Family>> {
        let family = self.family(engine)?;
        family.timing.get_or_init(|| {
            let began = self.observer.now();
            self.forget_closed();
            let timing = family.start_tracer(engine);
            let spent = self.observer.now().saturating_sub(began);
            self.observer.record(Record::Overhead(spent));
            timing
        });
        Some(family)
    }

    /// A test may open a simulator for each of endless schedules.
    fn forget_closed(&self) {
        let is_closed = |family: &mut Arc<Family>| family.engine.strong_count() == 0;
        let closed: Vec<_> = lock(&self.families)
            .iter_mut()
            .flat_map(|families| families.extract_if(.., is_closed))
            .collect();
        closed.iter().for_each(|family| family.close());
    }
}

impl Family {
    fn start_tracer(self: &Arc<Self>, engine: &Engine) -> Timing {
        match engine.backend.tracer(Witness(Arc::downgrade(self))) {
            Ok(Some(tracer)) => {
                *lock(&self.tracer) = Some(tracer);
                Timing::Tracer
            }
            Ok(None) => Timing::Timestamps,
            Err(cause) => {
                self.observer.record(Record::Note(&format!(
                    "{} is timed with events, which adds a few microseconds to each operation, \
                     shows `external` code as one piece, and gives no counters: {cause}",
                    engine.backend.name()
                )));
                Timing::Fallback
            }
        }
    }

    pub fn tracer(&self) -> Option<Arc<dyn Tracer>> {
        lock(&self.tracer).clone()
    }

    pub fn position(&self, point: Point) -> Position {
        Position {
            lane: (self.number, point.lane.0),
            number: point.seq,
        }
    }

    /// `None` until the family is attached.
    pub fn device(&self, index: usize) -> Option<&Instruments> {
        let slot = self.devices.get(index)?;
        if let Some(known) = slot.get() {
            return Some(known);
        }
        let (engine, timing) = (self.engine.upgrade()?, *self.timing.get()?);
        let device = &engine.devices[index];
        let can_tell = timing == Timing::Tracer || device.info.supports(Capability::Timestamps);
        let timing = if can_tell { timing } else { Timing::None };
        let id = format!("{}:{index}", engine.backend.name());
        let peaks = device.raw.peak_rates();
        let watched = Watched {
            observer: self.observer.clone(),
            number: self.observer.device(&id, &device.info, peaks, timing),
            offset: AtomicI64::new(signed(self.observer.now()) - signed(engine.scheduler.now())),
        };
        let stopwatch = Stopwatch::new(engine.scheduler.clone());
        Some(slot.get_or_init(|| (Arc::new(watched), stopwatch)))
    }

    fn flush(&self) {
        self.tracer().inspect(|tracer| tracer.flush());
        for (_, stopwatch) in self.devices.iter().filter_map(OnceLock::get) {
            stopwatch.read();
        }
    }

    /// What has not been reported by now never will be, and counts as dropped.
    fn close(&self) {
        self.flush();
        let tracer = lock(&self.tracer).take();
        drop(tracer);
        for (_, stopwatch) in self.devices.iter().filter_map(OnceLock::get) {
            stopwatch.abandon();
        }
    }
}

fn signed(time: Duration) -> i64 {
    time.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Watched {
    /// A time of the backend on the observer's clock. Work cannot start before it is `issued`, so
    /// where it seems to, as a simulator's does, the device's clock is set forward for good.
    pub fn align(&self, start: Duration, issued: Duration) -> Duration {
        let least = signed(issued) - signed(start);
        let offset = self.offset.fetch_max(least, Ordering::Relaxed).max(least);
        Duration::from_nanos(signed(start).saturating_add(offset).unsigned_abs())
    }
}

/// Gives `observer` the records of all devices, or of those that share a backend with `only`,
/// until the result is dropped.
///
/// # Errors
///
/// `InvalidArgument` if a profile is running already.
pub fn observe(observer: Arc<dyn Observer>, only: Option<&Device>) -> Result<Observation> {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let mut current = CURRENT.write().unwrap_or_else(PoisonError::into_inner);
    if current.is_some() {
        return Err(error!(
            InvalidArgument,
            "a profile is running already, and a process has one at a time\n\
             help: stop it first, or unset GPULANE_PROFILE; `snapshot` reads the one that runs"
        ));
    }
    let session = Arc::new(Session {
        number: STARTED.fetch_add(1, Ordering::Relaxed) % u32::MAX + 1,
        observer,
        only: only.map(|device| Arc::downgrade(&device.engine)),
        families: Mutex::new(Some(Vec::new())),
    });
    *current = Some(session.clone());
    RUNNING.store(session.number, Ordering::Relaxed);
    drop(current);
    if let Some(device) = only {
        session.attach(&device.engine);
    }
    Ok(Observation(session))
}

/// Keeps a profile running. Dropping it reports what has ended, and waits for no device.
pub struct Observation(Arc<Session>);

impl Observation {
    /// Reports the work that has ended so far.
    pub fn flush(&self) {
        let families = lock(&self.0.families).clone();
        families.iter().flatten().for_each(|family| family.flush());
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        RUNNING.store(0, Ordering::Relaxed);
        let families = lock(&self.0.families).take();
        families.iter().flatten().for_each(|family| family.close());
        // Only now may the next profile start, and ask for the tools that the tracers held.
        *CURRENT.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl std::fmt::Debug for Observation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Observation").field(&self.0.number).finish()
    }
}

/// The clock by which `device` tells time.
pub fn clock_of(device: &Device) -> Arc<dyn Scheduler> {
    device.engine.scheduler.clone()
}

/// A backend has been opened. Its tracer starts now, to see foreign work from the first.
pub(crate) fn opened(engine: &Arc<Engine>) -> Result<()> {
    crate::range::sinks::start_tools()?;
    Session::current().and_then(|session| session.attach(engine));
    Ok(())
}
