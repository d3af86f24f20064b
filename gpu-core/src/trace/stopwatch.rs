//! Device times from a pair of timestamps around each operation, which are read once they are seen
//! complete and never waited for.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::Result;
use crate::backend::{Activity, Event, Scheduler, Ticket};
use crate::sync::lock;

/// How many laps gather before they are looked at. A query can make a backend submit its batch.
const UNREAD: usize = 256;

/// The most laps that are kept. The times of later ones are dropped until the device catches up.
const MOST: usize = 1 << 16;

pub(super) struct Stopwatch {
    clock: Arc<dyn Scheduler>,
    laps: Mutex<Laps>,
    /// The latest timestamp that was read, and its time. Timestamps only give differences, and lose
    /// precision over long ones. It is locked while laps are being read.
    anchor: Mutex<Option<(Box<dyn Event>, Duration)>>,
}

#[derive(Default)]
struct Laps {
    unread: Vec<Lap>,
    /// How many more come before the next reading. It grows with what the last one left, so that
    /// reading costs a constant for each lap.
    due: usize,
}

struct Lap {
    ticket: Ticket,
    /// No later than the first timestamp.
    queued: Duration,
    timestamps: [Box<dyn Event>; 2],
}

impl Stopwatch {
    pub fn new(clock: Arc<dyn Scheduler>) -> Self {
        Self {
            clock,
            laps: Mutex::default(),
            anchor: Mutex::new(None),
        }
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    pub fn add(&self, ticket: Ticket, queued: Duration, timestamps: [Box<dyn Event>; 2]) {
        let mut laps = lock(&self.laps);
        laps.due = laps.due.saturating_sub(1);
        let crowded = laps.due == 0;
        if laps.unread.len() < MOST {
            laps.unread.push(Lap {
                ticket,
                queued,
                timestamps,
            });
        }
        drop(laps);
        if crowded && let Ok(mut anchor) = self.anchor.try_lock() {
            self.read_from(&mut anchor);
        }
    }

    /// Reports every lap that has ended.
    pub fn read(&self) {
        self.read_from(&mut lock(&self.anchor));
    }

    pub fn abandon(&self) {
        let laps = std::mem::take(&mut *lock(&self.laps));
        drop(laps);
    }

    fn read_from(&self, anchor: &mut Option<(Box<dyn Event>, Duration)>) {
        let unread = std::mem::take(&mut lock(&self.laps).unread);
        let mut running = Vec::new();
        for lap in unread {
            match lap.timestamps[1].is_done() {
                Ok(false) => running.push(lap),
                // An error is the program's to hear, from its own calls. Here it drops a record.
                done => drop(done.and_then(|_| lap.report(anchor))),
            }
        }
        let mut laps = lock(&self.laps);
        laps.due = running.len() + UNREAD;
        laps.unread.splice(..0, running);
    }
}

impl Lap {
    fn report(self, anchor: &mut Option<(Box<dyn Event>, Duration)>) -> Result<()> {
        let [begin, end] = self.timestamps;
        let start = match anchor {
            // One of the two differences is zero.
            Some((known, time)) => {
                (*time + begin.since(&**known)?).saturating_sub(known.since(&*begin)?)
            }
            None => self.queued,
        };
        let times = start..start + end.since(&*begin)?;
        self.ticket.ran(Activity::new(self.ticket.kind(), times));
        *anchor = Some((begin, start));
        Ok(())
    }
}
