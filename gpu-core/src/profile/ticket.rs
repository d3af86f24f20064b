//! The handles through which a backend's tracer reports.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::observer::{Operation, Record};
use super::session::{Family, Watched};
use crate::backend::{Activity, ActivityKind, Counters, KernelCode};

/// One operation of a profile, for a [`Tracer`](crate::backend::Tracer) to report on.
///
/// Its methods are quick, call no backend, and work on any thread and under any lock. If the last
/// clone is dropped with no time reported, the profile counts a dropped record.
#[derive(Clone)]
pub struct Ticket(Arc<Inner>);

struct Inner {
    operation: Operation,
    device: Arc<Watched>,
    code: Weak<KernelCode>,
    issued: Duration,
    ran: AtomicBool,
    counted: AtomicBool,
}

impl Ticket {
    pub(super) fn new(device: &Arc<Watched>, operation: Operation, code: Weak<KernelCode>) -> Self {
        device.observer.record(Record::Issued(&operation));
        Self(Arc::new(Inner {
            operation,
            device: device.clone(),
            code,
            issued: device.observer.now(),
            ran: AtomicBool::new(false),
            counted: AtomicBool::new(false),
        }))
    }

    /// What the operation is.
    pub fn kind(&self) -> ActivityKind {
        self.0.operation.kind
    }

    /// The kernel that it launches, unless that is foreign or has been dropped.
    pub fn kernel(&self) -> Option<Arc<KernelCode>> {
        self.0.code.upgrade()
    }

    /// Reports time that the device spent on the operation, which may come in several pieces.
    pub fn ran(&self, mut activity: Activity<'_>) {
        let Inner { device, .. } = &*self.0;
        let length = activity.times.end.saturating_sub(activity.times.start);
        let start = device.align(activity.times.start, self.0.issued);
        activity.times = start..start.saturating_add(length);
        device.observer.record(Record::Ran {
            operation: &self.0.operation,
            activity: &activity,
            first: !self.0.ran.swap(true, Ordering::Relaxed),
        });
    }

    /// Whether the user wants counters for the operation's next kernel. A yes counts towards the
    /// user's limit, so ask once for each kernel, and only if it can be counted.
    pub fn claim_counters(&self) -> bool {
        (self.0.device.observer).claim_counters(self.0.operation.range)
    }

    /// Reports the counters of a kernel. Its `name` is needed only if it is foreign.
    pub fn counted(&self, name: &str, counters: &Counters) {
        self.0.device.observer.record(Record::Counted {
            operation: &self.0.operation,
            name,
            counters,
            first: !self.0.counted.swap(true, Ordering::Relaxed),
        });
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !*self.ran.get_mut() {
            (self.device.observer).record(Record::Untimed(&self.operation));
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.0.operation).finish()
    }
}

/// Takes from a [`Tracer`](crate::backend::Tracer) what belongs to no operation of the core.
/// Once the profile has stopped it does nothing.
#[derive(Clone, Debug)]
pub struct Witness(pub(super) Weak<Family>);

impl Witness {
    /// A ticket for work that foreign code is queuing by itself, on the calling thread and on the
    /// backend's device of this index. It goes to the thread's innermost range.
    pub fn foreign(&self, device: usize) -> Option<Ticket> {
        let family = self.0.upgrade()?;
        let (device, _) = family.device(device)?;
        let operation = Operation {
            range: family.observer.innermost(),
            device: device.number,
            stream: "other libraries".into(),
            position: None,
            kind: ActivityKind::Foreign,
            kernel: None,
            bytes: 0,
            declared: None,
        };
        Some(Ticket::new(device, operation, Weak::new()))
    }

    /// The calling thread has just lost `time` to measuring, which its ranges then leave out.
    pub fn overhead(&self, time: Duration) {
        self.record(Record::Overhead(time));
    }

    /// The times of so many pieces of foreign work were lost.
    pub fn dropped(&self, records: u64) {
        self.record(Record::Dropped(records));
    }

    /// Tells the reader of the profile something, such as how to get the permission for counters.
    pub fn note(&self, text: &str) {
        self.record(Record::Note(text));
    }

    fn record(&self, record: Record<'_>) {
        if let Some(family) = self.0.upgrade() {
            family.observer.record(record);
        }
    }
}
