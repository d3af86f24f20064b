//! Runs one closure under many schedules, or with each of its steps failing in turn.

use std::fmt::{self, Write};
use std::panic::{AssertUnwindSafe, Location, catch_unwind};

use gpu_core::backend::setting;
use gpu_core::internal::{panic_text, unreported_errors};
use gpu_core::{Error, ErrorKind, Result};

use crate::report::Source;
use crate::{Builder, Mock, Schedule};

const DEFAULT_SCHEDULES: u64 = 100;

/// How many leaked buffers a report lists.
const LISTED_LEAKS: usize = 8;

/// The first run of a [`Builder::try_check`] that went wrong. It prints with the line that replays it.
#[derive(Clone)]
pub struct Failure {
    error: Error,
    replay: Replay,
    /// Which run it was, and anything else that a reader should know. Empty if nothing ran.
    context: String,
}

impl Failure {
    /// What the closure returned, or what the simulator found. A panic or a leak has the kind `Other`.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The schedule that fails again when it is given to [`Builder::schedule`].
    pub fn schedule(&self) -> Schedule {
        self.replay.schedule
    }

    fn of_settings(error: Error) -> Self {
        Self {
            error,
            replay: Replay {
                schedule: Schedule::Latest,
                step: None,
            },
            context: String::new(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{}", self.error, self.context)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

/// One run of [`Builder::fail_each_step`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FailedStep {
    /// What was made to fail, with its source line.
    pub step: String,
    /// What the closure returned.
    pub outcome: Result<()>,
}

/// All that one run depends on, as `GPULANE_REPLAY` spells it.
#[derive(Clone, Copy)]
struct Replay {
    schedule: Schedule,
    step: Option<u64>,
}

impl Replay {
    fn from_environment() -> Result<Option<Self>> {
        let Some(text) = setting("GPULANE_REPLAY") else {
            return Ok(None);
        };
        let lower = text.to_ascii_lowercase();
        let parse = || {
            let (schedule, step) = match lower.split_once(',') {
                Some((schedule, step)) => (
                    schedule,
                    Some(step.trim().strip_prefix("step:")?.trim().parse().ok()?),
                ),
                None => (&*lower, None),
            };
            Some(Self {
                schedule: schedule.parse().ok()?,
                step,
            })
        };
        parse().map(Some).ok_or_else(|| {
            error!(
                InvalidArgument,
                "GPULANE_REPLAY is {text:?}; set it to what a failure printed, such as latest, earliest, random:7 or latest,step:3"
            )
        })
    }

    /// The test harness names each test's thread after it.
    fn command(self) -> String {
        let step = self
            .step
            .map(|step| format!(",step:{step}"))
            .unwrap_or_default();
        let package = setting("CARGO_PKG_NAME")
            .map(|name| format!(" -p {name}"))
            .unwrap_or_default();
        let setting = format!("GPULANE_REPLAY={}{step}", self.schedule);
        let is_path = |name: &&str| {
            name.chars()
                .all(|c| c.is_alphanumeric() || c == '_' || c == ':')
        };
        match std::thread::current()
            .name()
            .filter(|name| *name != "main")
            .filter(is_path)
        {
            Some(test) => format!("{setting} cargo test{package} {test} -- --exact"),
            None => setting,
        }
    }
}

/// What one run came to.
struct Run {
    returned: Result<()>,
    /// A panic, a leak, or what the simulator found and the closure was never told.
    finding: Option<Error>,
    steps: u64,
    failed_step: Option<String>,
    /// Whether a thread blocked where the simulator could not see it.
    strayed: bool,
}

impl Run {
    fn failure(&self, error: Error, replay: Replay, which: fmt::Arguments<'_>) -> Failure {
        let mut context = format!("\n\nfailed {which}\nreplay: {}", replay.command());
        if self.strayed {
            context +=
                "\nnote: a thread blocked or ran outside the simulator, so a replay may differ";
        }
        Failure {
            error,
            replay,
            context,
        }
    }
}

/// Running a closure many times.
impl Builder {
    /// Runs `test` on a fresh simulator under each of many schedules: [`Schedule::Latest`],
    /// [`Schedule::Earliest`], and then random ones. `GPULANE_REPLAY` picks a single one.
    ///
    /// Host functions, and threads from [`Mock::scope`], take turns as the schedule says. Work that is
    /// still queued when `test` returns is run and checked too.
    ///
    /// # Panics
    ///
    /// With the line that replays the run, if `test` returns an error, panics or leaves buffers alive,
    /// or if its work has a bug, or a host function fails, and no wait told it of that.
    #[track_caller]
    pub fn check(self, test: impl FnMut(&Mock) -> Result<()>) {
        if let Err(failure) = self.try_check(test) {
            panic!("{failure}");
        }
    }

    /// Like [`check`](Self::check), but returns the failure.
    #[track_caller]
    pub fn try_check(self, mut test: impl FnMut(&Mock) -> Result<()>) -> Result<(), Failure> {
        let replay = Replay::from_environment().map_err(Failure::of_settings)?;
        let only = replay.map(|replay| replay.schedule).or(self.schedule);
        let count = self.schedule_count().map_err(Failure::of_settings)?;
        let count = if only.is_some() { 1 } else { count };
        for index in 0..count {
            let schedule = only.unwrap_or(match index {
                0 => Schedule::Latest,
                1 => Schedule::Earliest,
                _ => Schedule::Random(self.seed.wrapping_add(index - 2)),
            });
            let replay = Replay {
                schedule,
                step: None,
            };
            let run = self
                .run(replay, Location::caller(), &mut test)
                .map_err(Failure::of_settings)?;
            if let Some(error) = run.returned.clone().err().or(run.finding.clone()) {
                let which = format!("under schedule {} of {count}, {schedule}", index + 1);
                return Err(run.failure(error, replay, format_args!("{which}")));
            }
        }
        Ok(())
    }

    /// Runs `test` once as it is, and then once for each step in it that can fail, with that step
    /// failing: each allocation, new stream, kernel load, transfer, launch and collective call.
    ///
    /// `test` may return the error or recover. The result says which it did for each step.
    ///
    /// ```
    /// let steps = gpu_mock::Mock::builder().fail_each_step(|mock| {
    ///     let stream = mock.device(0)?.stream("main")?;
    ///     let x = stream.upload(&[1, 2])?;
    ///     stream.download(&x)?.wait().map(drop)
    /// });
    /// assert_eq!(steps.len(), 5);
    /// assert!(steps.iter().all(|step| step.outcome.is_err()), "{steps:#?}");
    /// ```
    ///
    /// # Panics
    ///
    /// With the line that replays the run, if the first one fails as in [`check`](Self::check), or if
    /// a later one panics, leaks, deadlocks, races or reads what was never written.
    #[track_caller]
    pub fn fail_each_step(self, mut test: impl FnMut(&Mock) -> Result<()>) -> Vec<FailedStep> {
        match self.try_each_step(Location::caller(), &mut test) {
            Ok(steps) => steps,
            Err(failure) => panic!("{failure}"),
        }
    }

    fn try_each_step(
        &self,
        source: Source,
        test: &mut dyn FnMut(&Mock) -> Result<()>,
    ) -> Result<Vec<FailedStep>, Failure> {
        let asked = Replay::from_environment().map_err(Failure::of_settings)?;
        let schedule = asked.map_or(self.chosen_schedule(), |replay| replay.schedule);
        let steps = match asked.and_then(|replay| replay.step) {
            Some(step) => step..=step,
            None => {
                let replay = Replay {
                    schedule,
                    step: None,
                };
                let run = self
                    .run(replay, source, test)
                    .map_err(Failure::of_settings)?;
                if let Some(error) = run.returned.clone().err().or(run.finding.clone()) {
                    return Err(run.failure(error, replay, format_args!("with no step failing")));
                }
                1..=run.steps
            }
        };
        steps
            .map(|number| {
                let replay = Replay {
                    schedule,
                    step: Some(number),
                };
                let run = self
                    .run(replay, source, test)
                    .map_err(Failure::of_settings)?;
                let step = run
                    .failed_step
                    .clone()
                    .unwrap_or_else(|| "the closure took fewer steps this time".into());
                let is_bug = |error: &Error| {
                    matches!(
                        error.kind(),
                        ErrorKind::Deadlock | ErrorKind::Race | ErrorKind::Uninitialized
                    )
                };
                match run
                    .returned
                    .clone()
                    .err()
                    .filter(is_bug)
                    .or(run.finding.clone())
                {
                    Some(error) => {
                        Err(run.failure(error, replay, format_args!("at step {number}: {step}")))
                    }
                    None => Ok(FailedStep {
                        step,
                        outcome: run.returned,
                    }),
                }
            })
            .collect()
    }

    fn schedule_count(&self) -> Result<u64> {
        let count = match (self.schedules, setting("GPULANE_SCHEDULES")) {
            (Some(count), _) => count,
            (None, None) => DEFAULT_SCHEDULES,
            (None, Some(text)) => text.parse().map_err(|_| {
                error!(
                    InvalidArgument,
                    "GPULANE_SCHEDULES is {text:?}; set it to a number, such as 1000"
                )
            })?,
        };
        if count == 0 {
            return Err(error!(
                InvalidArgument,
                "a check of 0 schedules could never fail; ask for at least 1"
            ));
        }
        Ok(count)
    }

    fn run(
        &self,
        replay: Replay,
        source: Source,
        test: &mut dyn FnMut(&Mock) -> Result<()>,
    ) -> Result<Run> {
        let mut settings = self.clone().schedule(replay.schedule);
        settings.failing_step = replay.step;
        let mock = settings.build();
        let devices = mock.devices()?;
        let simulator = &mock.simulator;

        let membership = simulator.threads.enter(source);
        let outcome = catch_unwind(AssertUnwindSafe(|| test(&mock)));
        let stuck = simulator.threads.outlast_others();
        drop(membership);
        let (unreported, steps, failed_step) = simulator.with(|machine| {
            machine.run_all();
            Ok((
                machine.findings.unreported(),
                machine.plan.steps,
                machine.plan.failed.take(),
            ))
        })?;
        let strayed = simulator.threads.close();

        let (returned, panic) = match outcome {
            Ok(returned) => (returned, None),
            Err(payload) => (
                Ok(()),
                Some(error!(
                    Other,
                    "the closure panicked: {}",
                    panic_text(&*payload)
                )),
            ),
        };
        // An error path may well drop a stream whose host function met the injected failure.
        let unheard = (devices.first().into_iter().flat_map(unreported_errors))
            .find(|unheard| unheard.panicked || replay.step.is_none())
            .map(|unheard| {
                let text = "a host function failed, and nothing waited for it";
                Error::caused_by(unheard.error.kind(), text, unheard.error)
            });
        let leaks = || {
            if self.allow_leaks {
                None
            } else {
                leaks(&devices)
            }
        };
        Ok(Run {
            returned,
            finding: panic.or(unreported).or(stuck).or(unheard).or_else(leaks),
            steps,
            failed_step: failed_step.map(|step| step.to_string()),
            strayed,
        })
    }
}

fn leaks(devices: &[gpu_core::Device]) -> Option<Error> {
    let alive = devices.iter().flat_map(|device| {
        device
            .live_buffers()
            .into_iter()
            .map(move |buffer| (device, buffer))
    });
    let alive: Vec<_> = alive.collect();
    let mut text = match alive.len() {
        0 => return None,
        1 => "1 buffer is still alive at the end".to_owned(),
        count => format!("{count} buffers are still alive at the end"),
    };
    for (device, buffer) in alive.iter().take(LISTED_LEAKS) {
        let _ = write!(text, "\n  {buffer} on {device}");
    }
    Some(error!(
        Other,
        "{text}\nhelp: look for `mem::forget`, a cycle of `Arc`s, or a value such as a `Mirrored` that \
         outlives the closure; `allow_leaks` turns this check off"
    ))
}
