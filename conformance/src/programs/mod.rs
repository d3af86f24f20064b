//! Random programs on the safe handles, against a sequential model.

mod action;
mod generate;
mod model;
mod run;

use std::cell::{Cell, RefCell};

use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use self::generate::Mix;
use crate::Subject;
use crate::check::{Check, Stop};
use crate::kernels::runs_kernels;
use crate::lab::Lab;
use crate::probe::Disguise;

cases! {
    O3: inferred_waits_give_every_program_its_sequential_values;
    O4: explicit_waits_refuse_exactly_the_calls_that_race;
    O5: held_streams_block_only_what_depends_on_them;
    O6: refusals_and_failures_change_nothing_else;
    M1: drops_and_reuse_on_two_devices_change_no_value;
}

fn inferred_waits_give_every_program_its_sequential_values(subject: &Subject) -> Check {
    check(
        subject,
        0,
        Mix {
            explicit: 0.0,
            ..Mix::EVEN
        },
    )
}

fn explicit_waits_refuse_exactly_the_calls_that_race(subject: &Subject) -> Check {
    check(
        subject,
        1,
        Mix {
            explicit: 0.8,
            order: 3,
            ..Mix::EVEN
        },
    )
}

fn held_streams_block_only_what_depends_on_them(subject: &Subject) -> Check {
    check(
        subject,
        2,
        Mix {
            holds: 5,
            ..Mix::EVEN
        },
    )
}

fn refusals_and_failures_change_nothing_else(subject: &Subject) -> Check {
    check(
        subject,
        3,
        Mix {
            faults: 3,
            ..Mix::EVEN
        },
    )
}

fn drops_and_reuse_on_two_devices_change_no_value(subject: &Subject) -> Check {
    check(
        subject,
        4,
        Mix {
            churn: 5,
            second_device: 0.4,
            ..Mix::EVEN
        },
    )
}

/// How many programs share a backend. They inherit each other's pools, as parts of a real one do.
const BATCH: u32 = 20;

/// Runs this case's share of the subject's programs, and shrinks the first that fails.
fn check(subject: &Subject, number: u32, mix: Mix) -> Check {
    let cases = subject.programs.saturating_add(number) / CASES.len() as u32;
    if cases == 0 {
        return Err(Stop::Unsupported(
            "too few random programs were asked for".into(),
        ));
    }
    let mut runner = TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(subject.seed.wrapping_mul(16).wrapping_add(number.into())),
        failure_persistence: None,
        max_shrink_iters: 4000,
        max_shrink_time: subject.patience().as_millis() as u32,
        ..Config::default()
    });
    let (lab, passed, shrinking) = (RefCell::new(None::<Lab<2>>), Cell::new(0), Cell::new(false));
    let outcome = runner.run(&generate::steps(mix), |steps| {
        // Every other batch hides what the backend can do, and stages even the smallest write.
        let plain = passed.get() / BATCH % 2 == 1;
        let disguise = Disguise {
            plain,
            direct_write_bytes: plain.then_some(0),
            buffer_bytes: None,
        };
        let attempt = || -> Check<_> {
            let lab = lab
                .take()
                .map_or_else(|| Lab::disguised(subject, disguise), Ok)?;
            let program = model::plan(&steps, runs_kernels(lab.device().info()));
            run::run(&lab, &program)?;
            Ok(lab)
        };
        match attempt() {
            // Each attempt to shrink gets a fresh backend, so that what is printed fails on its own.
            Ok(_) if shrinking.get() => {}
            Ok(used) => {
                passed.set(passed.get() + 1);
                lab.replace((passed.get() % BATCH != 0).then_some(used));
            }
            Err(Stop::Failed(why) | Stop::Unsupported(why)) => {
                shrinking.set(true);
                return Err(TestCaseError::fail(format!("on {disguise:?}: {why}")));
            }
        }
        Ok(())
    });
    outcome.map_err(|error| match error {
        TestError::Fail(why, _) | TestError::Abort(why) => {
            Stop::Failed(format!("with seed {}, {why}", subject.seed))
        }
    })
}
