//! How long work takes on the virtual clock, and what can overlap.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::{Time, nanoseconds};

/// A path that data takes. Each device moves one thing at a time over each, beside one kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// From the host to a device. The default is 25 GB/s.
    Upload,
    /// From a device to the host. The default is 25 GB/s.
    Download,
    /// Copies and fills within a device. The default is 1,000 GB/s.
    Local,
    /// Copies between devices. The default is 100 GB/s.
    Peer,
    /// Collectives, which are costed as a ring. The default is 100 GB/s.
    Collective,
}

pub(crate) const LINKS: usize = 5;

type KernelCost = Arc<dyn Fn(u64) -> Duration + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Costs {
    pub bytes_per_second: [f64; LINKS],
    pub latency: [Duration; LINKS],
    pub kernels: BTreeMap<String, KernelCost>,
    pub other_kernels: Duration,
    /// Whether the user set any of these.
    pub chosen: bool,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            bytes_per_second: [25e9, 25e9, 1e12, 100e9, 100e9],
            latency: [Duration::ZERO; LINKS],
            kernels: BTreeMap::new(),
            other_kernels: Duration::from_micros(10),
            chosen: false,
        }
    }
}

impl Costs {
    pub fn transfer(&self, link: Link, bytes: f64) -> Time {
        let moving = (bytes * 1e9 / self.bytes_per_second[link as usize]).ceil() as Time;
        nanoseconds(self.latency[link as usize]).saturating_add(moving)
    }

    pub fn kernel(&self, name: &str, threads: u64) -> Time {
        nanoseconds(
            self.kernels
                .get(name)
                .map_or(self.other_kernels, |cost| cost(threads)),
        )
    }
}

impl fmt::Debug for Costs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Costs")
            .field("bytes_per_second", &self.bytes_per_second)
            .field("latency", &self.latency)
            .field("kernels", &self.kernels.keys())
            .finish_non_exhaustive()
    }
}

/// How many idle stretches an engine keeps for later work to fill. Older ones count as busy.
const IDLE_STRETCHES: usize = 64;

/// A part of a device that does one thing at a time.
#[derive(Default)]
pub(crate) struct Engine {
    /// In order, and never touching.
    busy: VecDeque<Range<Time>>,
}

impl Engine {
    /// Takes the first stretch of `length` that is free at or after `ready`. Work that is queued
    /// early but must wait does not hold up work that is ready.
    pub fn book(&mut self, ready: Time, length: Time) -> Range<Time> {
        let mut at = self.busy.partition_point(|busy| busy.end <= ready);
        let mut start = ready;
        while let Some(busy) = self.busy.get(at)
            && busy.start < start.saturating_add(length)
        {
            (start, at) = (busy.end, at + 1);
        }
        let booked = start..start.saturating_add(length);
        if booked.is_empty() {
            return booked;
        }
        let mut end = booked.end;
        if self.busy.get(at).is_some_and(|next| next.start == end) {
            end = self.busy.remove(at).map_or(end, |next| next.end);
        }
        match at.checked_sub(1).map(|before| &mut self.busy[before]) {
            Some(before) if before.end == start => before.end = end,
            _ => self.busy.insert(at, start..end),
        }
        if self.busy.len() > IDLE_STRETCHES {
            self.busy[1].start = self.busy[0].start;
            self.busy.pop_front();
        }
        booked
    }
}

#[cfg(test)]
mod tests {
    use super::Engine;

    #[test]
    fn an_engine_fills_the_first_idle_stretch_that_fits() {
        let mut engine = Engine::default();
        let asked = [(10, 5), (0, 4), (0, 7), (0, 6), (3, 1), (30, 0)];
        let booked = asked.map(|(ready, length)| engine.book(ready, length));
        assert_eq!(booked, [10..15, 0..4, 15..22, 4..10, 22..23, 30..30]);
        assert_eq!(engine.busy.len(), 1);
    }
}
