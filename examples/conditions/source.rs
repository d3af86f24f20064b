//! Hands out the events of several runs at once, in a jumble.

use std::ops::Range;

use gpulane::{IntervalStore, Result, Version};

use super::detector::{self, RUNS};
use super::products::Calibration;

/// How many runs have events arriving at the same time.
pub const OPEN_RUNS: usize = 3;

pub struct Event {
    pub run: u32,
    pub number: u32,
    pub calibration: Version<u32, Calibration>,
}

/// A run that has events left. It holds its version, so that the store cannot free that between two
/// of them, however the threads are scheduled.
struct OpenRun {
    run: u32,
    events: Range<u32>,
    calibration: Version<u32, Calibration>,
}

pub struct Source {
    calibrations: IntervalStore<u32, Calibration>,
    events_in_a_run: u32,
    unopened: Range<u32>,
    open: Vec<OpenRun>,
    turn: u32,
}

impl Source {
    pub fn new(calibrations: IntervalStore<u32, Calibration>, events_in_a_run: u32) -> Self {
        Self {
            calibrations,
            events_in_a_run,
            unopened: RUNS,
            open: Vec::new(),
            turn: 0,
        }
    }

    /// Waits if slow events of old runs keep the store at its limit.
    pub fn next(&mut self) -> Result<Option<Event>> {
        while self.open.len() < OPEN_RUNS
            && let Some(run) = self.unopened.next()
        {
            self.open.push(OpenRun {
                run,
                events: 0..self.events_in_a_run,
                calibration: self.calibrations.at(&run)?,
            });
        }
        self.turn = self.turn.wrapping_add(1);
        let Some(at) = (detector::hash([self.turn]) as usize).checked_rem(self.open.len()) else {
            return Ok(None);
        };
        let open = &mut self.open[at];
        let event = open.events.next().map(|number| Event {
            run: open.run,
            number,
            calibration: open.calibration.clone(),
        });
        self.open.retain(|open| !open.events.is_empty());
        Ok(event)
    }
}
