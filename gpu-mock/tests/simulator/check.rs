//! `check`: what fails it, and how a failure replays.

use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::ErrorKind::{Deadlock, KernelFault, Other, Race};
use gpu_core::{Error, Grid, Result, Waits};
use gpu_mock::{Mock, Schedule};

use crate::kernels::effect;
use crate::{assert_error, next_line};

/// Fails only if one thread has got to just the right steps when the other looks.
fn rarely_wrong(mock: &Mock) -> Result<()> {
    let stream = mock.device(0)?.stream("main")?;
    let (steps, seen) = (AtomicUsize::new(0), AtomicUsize::new(0));
    mock.scope(|scope| {
        scope.spawn(|| {
            (0..6).try_for_each(|_| {
                stream
                    .sync()
                    .map(|()| _ = steps.fetch_add(1, Ordering::Relaxed))
            })
        });
        (0..2).try_for_each(|_| {
            stream
                .sync()
                .map(|()| _ = seen.fetch_add(steps.load(Ordering::Relaxed), Ordering::Relaxed))
        })
    })?;
    match seen.into_inner() {
        7 => Err(Error::other("the rare interleaving")),
        _ => Ok(()),
    }
}

#[test]
fn a_check_runs_the_two_extremes_and_then_seeds() {
    let mut schedules = Vec::new();
    Mock::builder().seed(40).schedules(4).check(|mock| {
        schedules.push(mock.schedule());
        Ok(())
    });
    assert_eq!(
        schedules,
        [
            Schedule::Latest,
            Schedule::Earliest,
            Schedule::Random(40),
            Schedule::Random(41)
        ]
    );
}

#[test]
fn the_printed_line_replays_a_rare_failure_at_once() {
    let builder = Mock::builder().schedules(2_000);
    if std::env::var_os("GPULANE_REPLAY").is_some() {
        return builder.check(rarely_wrong);
    }
    let failure = builder.clone().try_check(rarely_wrong).unwrap_err();
    assert!(
        matches!(failure.schedule(), Schedule::Random(1..)),
        "{failure}"
    );
    for _ in 0..20 {
        builder
            .clone()
            .schedule(failure.schedule())
            .try_check(rarely_wrong)
            .unwrap_err();
    }

    let name = "check::the_printed_line_replays_a_rare_failure_at_once";
    // Only cargo names the package, and this test may have been started without it.
    let package = std::env::var("CARGO_PKG_NAME").map_or("", |_| " -p gpu-mock");
    let line = format!(
        "GPULANE_REPLAY={} cargo test{package} {name} -- --exact",
        failure.schedule()
    );
    let setting = line.split(' ').next().unwrap();
    // With one test thread, older harnesses leave it named `main`.
    let expected = if std::thread::current().name() == Some(name) {
        &line
    } else {
        setting
    };
    assert!(failure.to_string().contains(expected), "{failure}");
    let replay = |value: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command
            .args([name, "--exact"])
            .env("GPULANE_REPLAY", value)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stdout).unwrap(),
        )
    };
    let (passed, text) = replay(&failure.schedule().to_string());
    assert!(
        !passed && text.contains("the rare interleaving") && text.contains("schedule 1 of 1"),
        "{text}"
    );
    assert!(replay(" Latest ").0);
    let (passed, text) = replay("lastest");
    assert!(
        !passed && text.contains("GPULANE_REPLAY is \"lastest\""),
        "{text}"
    );
}

#[test]
fn a_panic_fails_with_its_message() {
    let failure = Mock::builder().try_check(|mock| {
        assert_ne!(mock.schedule(), Schedule::Earliest, "too early");
        Ok(())
    });
    let failure = failure.unwrap_err();
    assert_error(failure.error(), Other, &["too early"]);
    assert_eq!(failure.schedule(), Schedule::Earliest);
}

#[test]
fn a_race_fails_under_the_first_schedule_and_under_lucky_ones() {
    for builder in [
        Mock::builder(),
        Mock::builder().schedule(Schedule::Earliest),
    ] {
        let failure = builder.waits(Waits::Explicit).try_check(|mock| {
            let (a, b) = (mock.device(0)?.stream("a")?, mock.device(0)?.stream("b")?);
            b.download(&a.zeros::<u8>(1)?)?.wait().map(drop)
        });
        let failure = failure.unwrap_err();
        assert_eq!(failure.error().kind(), Race);
        assert!(failure.to_string().contains("schedule 1 of"), "{failure}");
    }
}

#[test]
fn a_buffer_that_outlives_the_closure_is_listed() {
    let (mut kept, mut line) = (Vec::new(), String::new());
    let mut leak = |mock: &Mock| {
        let stream = mock.device(1)?.stream("main")?;
        line = next_line();
        kept.push(stream.zeros::<u32>(3)?.named("table"));
        Ok(())
    };
    let builder = Mock::builder().devices(2).schedules(3);
    builder.clone().allow_leaks().check(&mut leak);
    let failure = builder.try_check(&mut leak).unwrap_err();
    assert_error(
        failure.error(),
        Other,
        &[&format!("12 bytes \"table\" allocated at {line} on mock:1")],
    );
}

#[test]
fn a_fault_in_work_that_nobody_waits_for_is_found() {
    let kernel = effect("late", || panic!("unseen"));
    let failure = Mock::builder().try_check(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        stream.host_fn(|| Ok(()))?;
        stream.launch(&kernel, Grid::threads(1), ())
    });
    let failure = failure.unwrap_err();
    assert_error(failure.error(), KernelFault, &["unseen"]);
    assert_eq!(failure.schedule(), Schedule::Latest);
}

#[test]
fn a_fault_fails_a_check_under_every_schedule_unless_the_closure_was_told() {
    let kernel = effect("late", || panic!("unseen"));
    for seed in 0..30 {
        let builder = Mock::builder().schedule(Schedule::Random(seed));
        let program = |mock: &Mock| {
            let stream = mock.device(0)?.stream("main")?;
            stream.launch(&kernel, Grid::threads(1), ())?;
            Ok(stream)
        };
        assert!(
            builder
                .clone()
                .try_check(|mock| program(mock).map(drop))
                .is_err(),
            "seed {seed}"
        );
        builder.check(|mock| {
            assert!(program(mock)?.sync().is_err());
            Ok(())
        });
    }
}

#[test]
fn a_host_function_that_is_stuck_at_the_end_is_found() {
    let failure = Mock::builder().try_check(|mock| {
        let (held, other) = (
            mock.device(0)?.stream("held")?,
            mock.device(0)?.stream("other")?,
        );
        std::mem::forget(held.hold()?);
        other.host_fn(move || held.sync())
    });
    assert_error(
        failure.unwrap_err().error(),
        Deadlock,
        &["thread (host function)", "`hold`"],
    );
}

#[test]
fn a_host_functions_failure_fails_a_check_unless_a_call_returned_it() {
    let functions: [fn() -> Result<()>; 2] =
        [|| Err(Error::other("no luck")), || panic!("no luck")];
    for function in functions {
        let run = |waits: bool| {
            Mock::builder().schedules(5).try_check(|mock| {
                let (stream, other) = (mock.device(0)?.stream("a")?, mock.device(0)?.stream("b")?);
                let hold = stream.hold()?;
                stream.host_fn(function)?;
                other.wait(&stream.record()?)?;
                // This one is told, and the closure is not.
                other.host_fn(|| Ok(()))?;
                drop(hold);
                if waits {
                    assert_error(&other.sync().unwrap_err(), Other, &["no luck"]);
                }
                Ok(())
            })
        };
        run(true).unwrap();
        assert_error(
            run(false).unwrap_err().error(),
            Other,
            &["nothing waited", "no luck"],
        );
    }
}

#[test]
fn a_failure_is_heard_through_external_code_and_not_through_a_tensors_deleter() {
    let run = |calls_external: bool| {
        Mock::builder().schedules(10).try_check(|mock| {
            let stream = mock.device(0)?.stream("a")?;
            let tensor = stream.export(stream.zeros::<f32>(1)?, &[1])?;
            stream.host_fn(|| Err(Error::other("no luck")))?;
            if calls_external {
                // SAFETY: the closure queues nothing.
                let refused = unsafe { stream.external((), |_| Ok(())) };
                assert_error(&refused.unwrap_err(), Other, &["no luck"]);
            }
            mock.sleep(std::time::Duration::from_secs(1));
            drop(tensor);
            Ok(())
        })
    };
    run(true).unwrap();
    let failure = run(false).unwrap_err();
    assert_eq!(failure.schedule(), Schedule::Latest);
    assert_error(failure.error(), Other, &["nothing waited"]);
}
