//! Failed work and lost devices, and all that they take with them.

use std::cell::Cell;
use std::sync::Arc;

use super::capture::{Role, awaited_in_capture};
use super::{Engine, LaneId, Point, State};
use crate::{Device, Error, ErrorKind, Result};

/// The commands `from..=until` of a lane have failed or were ordered after a failure.
pub(super) struct Failure {
    from: u64,
    /// `u64::MAX` until the lane goes to another stream.
    pub until: u64,
    error: Error,
}

pub(super) struct Loss {
    /// The device's first fatal error, until a call has returned it.
    unreported: Option<Error>,
    /// What every later call returns.
    lost: Error,
}

/// A host function's own failure, for which no call of the program has failed.
#[derive(Clone, Debug)]
pub struct Unheard {
    point: Point,
    /// What it returned, or the text of its panic.
    pub error: Error,
    /// Whether it panicked.
    pub panicked: bool,
}

thread_local! {
    static QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Makes calls whose errors do not reach the program's own threads.
pub(crate) fn quietly<R>(calls: impl FnOnce() -> R) -> R {
    let outer = QUIET.replace(true);
    let result = calls();
    QUIET.set(outer);
    result
}

/// All such failures on the backend of `device`, for a simulator to fail a test with.
pub fn unheard(device: &Device) -> Vec<Unheard> {
    device.engine.lock().unheard.clone()
}

impl State {
    /// Why the command at `point` has no result, if it has none.
    #[inline]
    pub(super) fn failure_at(&self, point: Point) -> Option<&Error> {
        let failures = &self[point.lane].failures;
        let failure =
            failures.get(failures.partition_point(|failure| failure.until < point.seq))?;
        (failure.from <= point.seq).then_some(&failure.error)
    }

    #[inline]
    pub fn check_device(&mut self, device: usize) -> Result<()> {
        match &mut self.devices[device].loss {
            Some(loss) => Err(loss.unreported.take().unwrap_or_else(|| loss.lost.clone())),
            None => Ok(()),
        }
    }

    #[inline]
    pub fn check_point(&mut self, point: Point) -> Result<()> {
        if point.is_captured() {
            return Err(awaited_in_capture());
        }
        if !self.any_failure {
            return Ok(());
        }
        let outcome = (self.check_device(self[point.lane].device))
            .and_then(|()| self.failure_at(point).cloned().map_or(Ok(()), Err));
        outcome.inspect_err(|_| self.hear(point))
    }

    /// Notes that the program is told of a failure that `point` is ordered after.
    #[cold]
    fn hear(&mut self, point: Point) {
        if !QUIET.get() {
            let after = &self.lanes[point.lane.0].actual;
            self.unheard.retain(|Unheard { point: failed, .. }| {
                !(after.covers(*failed) || (failed.lane == point.lane && failed.seq <= point.seq))
            });
        }
    }

    /// Notes that the host function at `point` is about to fail its lane.
    pub fn host_function_failed(&mut self, point: Point, error: &Error, panicked: bool) {
        /// A test is told of the first, and only tests ask.
        const KEPT: usize = 16;
        if self.unheard.len() < KEPT {
            // The user's own error may own handles, which must not be dropped under the lock.
            let error = Error::new(error.kind(), error);
            self.unheard.push(Unheard {
                point,
                error,
                panicked,
            });
        }
    }

    /// Whether `lane` can take another command.
    #[inline]
    pub fn check_lane(&mut self, lane: LaneId) -> Result<()> {
        if self[lane].role == Role::Spent {
            return Err(self.spent(lane));
        }
        self.check_point(Point {
            lane,
            seq: self[lane].queued + 1,
        })
    }

    /// Fails the command at `point`, and everything that is ordered after it on any lane.
    pub fn fail(&mut self, point: Point, error: &Error) {
        self.any_failure = true;
        for id in (0..self.lanes.len()).map(LaneId) {
            let lane = &self[id];
            let from = if id == point.lane {
                point.seq
            } else if lane.actual.covers(point) {
                // Each wait has a mark before it, so this is where the lane came to depend on `point`.
                let unaffected = lane
                    .marks
                    .iter()
                    .take_while(|mark| !mark.actual.covers(point))
                    .last();
                unaffected.map_or(lane.completed, |mark| mark.point.seq) + 1
            } else {
                continue;
            };
            let lane = &mut self[id];
            match lane
                .failures
                .last_mut()
                .filter(|failure| failure.until == u64::MAX)
            {
                Some(failure) => failure.from = failure.from.min(from),
                None => lane.failures.push(Failure {
                    from,
                    until: u64::MAX,
                    error: error.clone(),
                }),
            }
            let waiters = std::mem::take(&mut lane.waiters);
            self.wake(waiters.into_values());
        }
    }

    /// Takes in an error of the backend: a fatal one loses the device, any other fails `point`.
    pub(super) fn backend_failed(&mut self, point: Point, error: &Error) {
        if error.is_fatal() {
            self.lose(self[point.lane].device, error);
        } else {
            self.fail(point, error);
        }
    }

    pub(super) fn lose(&mut self, device: usize, cause: &Error) {
        if self.devices[device].loss.is_some() {
            return;
        }
        let lost = Error::caused_by(
            ErrorKind::DeviceLost,
            format_args!("device {device} was lost earlier"),
            cause.clone(),
        );
        self.any_failure = true;
        for lane in (0..self.lanes.len()).map(LaneId) {
            if self[lane].device == device {
                self.fail(
                    Point {
                        lane,
                        seq: self[lane].completed + 1,
                    },
                    &lost,
                );
            }
        }
        self.devices[device].loss = Some(Loss {
            unreported: Some(cause.clone()),
            lost,
        });
    }
}

impl Engine {
    /// Takes in an error of the backend that belongs to no command, and gives the one to return.
    #[cold]
    pub fn report(self: &Arc<Self>, device: usize, error: Error) -> Error {
        if !error.is_fatal() {
            return error;
        }
        let mut state = self.lock();
        state.lose(device, &error);
        state.check_device(device).err().unwrap_or(error)
    }
}
