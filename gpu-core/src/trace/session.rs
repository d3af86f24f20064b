//! The profile that is running, and what it keeps for each backend and device.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, Weak};
use std::time::Duration;

use super::observer::{Observer, Position, Record, Timing};
use super::stopwatch::Stopwatch;
use crate::Result;
use crate::backend::{Attribution, Capability, Tracer, Witness, range_sinks};
use crate::error::error;
use crate::id::Timepoint;
use crate::platform::Platform;
use crate::sync::lock;

static CURRENT: RwLock<Option<Arc<Session>>> = RwLock::new(None);

pub(super) struct Session {
    pub number: u32,
    pub observer: Arc<dyn Observer>,
    /// The one backend that is profiled, if not all are.
    only: Option<Weak<Platform>>,
    /// `None` once the profile has stopped.
    families: Mutex<Option<Vec<Arc<Family>>>>,
}

/// The devices of one backend.
pub(super) struct Family {
    number: u64,
    platform: Weak<Platform>,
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
    pub fn of(attribution: &Attribution) -> Option<Arc<Self>> {
        if attribution.profile == 0 {
            return None;
        }
        Self::current().filter(|session| session.number == attribution.profile)
    }

    pub fn covers(&self, platform: &Platform) -> bool {
        (self.only.as_ref()).is_none_or(|only| std::ptr::eq(only.as_ptr(), platform))
    }

    /// Calls no backend, and takes no ranked lock.
    pub fn family(&self, platform: &Arc<Platform>) -> Option<Arc<Family>> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let mut families = lock(&self.families);
        let families = families.as_mut().filter(|_| self.covers(platform))?;
        let is_its = |family: &&Arc<Family>| family.platform.as_ptr() == Arc::as_ptr(platform);
        if let Some(family) = families.iter().find(is_its) {
            return Some(family.clone());
        }
        families.push(Arc::new(Family {
            number: MADE.fetch_add(1, Ordering::Relaxed),
            platform: Arc::downgrade(platform),
            observer: self.observer.clone(),
            timing: OnceLock::new(),
            tracer: Mutex::new(None),
            devices: platform.devices.iter().map(|_| OnceLock::new()).collect(),
        }));
        families.last().cloned()
    }

    /// The family of `platform`, with its tracer started.
    pub fn attach(&self, platform: &Arc<Platform>) -> Option<Arc<Family>> {
        let family = self.family(platform)?;
        family.timing.get_or_init(|| {
            let began = self.observer.now();
            self.forget_closed();
            let timing = family.start_tracer(platform);
            let spent = self.observer.now().saturating_sub(began);
            self.observer.record(Record::Overhead(spent));
            timing
        });
        Some(family)
    }

    /// A test may open a simulator for each of endless schedules.
    fn forget_closed(&self) {
        let is_closed = |family: &mut Arc<Family>| family.platform.strong_count() == 0;
        let closed: Vec<_> = lock(&self.families)
            .iter_mut()
            .flat_map(|families| families.extract_if(.., is_closed))
            .collect();
        closed.iter().for_each(|family| family.close());
    }
}

impl Family {
    fn start_tracer(self: &Arc<Self>, platform: &Platform) -> Timing {
        match platform
            .backend
            .tracer(Witness(Arc::<Self>::downgrade(self)))
        {
            Ok(Some(tracer)) => {
                *lock(&self.tracer) = Some(tracer);
                Timing::Tracer
            }
            Ok(None) => Timing::Timestamps,
            Err(cause) => {
                self.observer.record(Record::Note(&format!(
                    "{} is timed with events, which adds a few microseconds to each operation, \
                     shows `external` code as one piece, and gives no counters: {cause}",
                    platform.backend.name()
                )));
                Timing::Fallback
            }
        }
    }

    pub fn tracer(&self) -> Option<Arc<dyn Tracer>> {
        lock(&self.tracer).clone()
    }

    pub fn position(&self, point: Timepoint) -> Position {
        Position {
            queue: (self.number, point.queue.0),
            number: point.seq,
        }
    }

    /// `None` until the family is attached.
    pub fn device(&self, index: usize) -> Option<&Instruments> {
        let slot = self.devices.get(index)?;
        if let Some(known) = slot.get() {
            return Some(known);
        }
        let (platform, timing) = (self.platform.upgrade()?, *self.timing.get()?);
        let device = &platform.devices[index];
        let can_tell = timing == Timing::Tracer || device.info.supports(Capability::Timestamps);
        let timing = if can_tell { timing } else { Timing::None };
        let id = platform.device_name(index);
        let peaks = device.raw.peak_rates();
        let watched = Watched {
            observer: self.observer.clone(),
            number: self.observer.device(&id, &device.info, peaks, timing),
            offset: AtomicI64::new(signed(self.observer.now()) - signed(platform.scheduler.now())),
        };
        let stopwatch = Stopwatch::new(platform.scheduler.clone());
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

/// Gives `observer` the records of all devices, or of those of `only`,
/// until the result is dropped.
///
/// # Errors
///
/// `InvalidArgument` if a profile is running already.
pub(crate) fn observe(
    observer: Arc<dyn Observer>,
    only: Option<&Arc<Platform>>,
) -> Result<Observation> {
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
        only: only.map(Arc::downgrade),
        families: Mutex::new(Some(Vec::new())),
    });
    *current = Some(session.clone());
    Attribution::start(super::attribution::here);
    drop(current);
    if let Some(platform) = only {
        session.attach(platform);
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
        Attribution::stop();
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

/// A backend has been opened. Its tracer starts now, to see foreign work from the first.
pub(crate) fn opened(platform: &Arc<Platform>) -> Result<()> {
    range_sinks::start_tools()?;
    Session::current().and_then(|session| session.attach(platform));
    Ok(())
}
