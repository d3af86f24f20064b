//! Failures on demand.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_core::ErrorKind::{Compile, DeviceLost, InvalidArgument, KernelFault, OutOfMemory};
use gpu_core::{Grid, Result};
use gpu_mock::{Fault, Mock, Schedule};

use crate::kernels::{double, effect};
use crate::{assert_fails, next_line};

#[test]
fn the_nth_allocation_fails_once_even_from_the_cache() -> Result<()> {
    let mock = Mock::builder()
        .fault(Fault::OutOfMemory { allocation: 3 })
        .build();
    let stream = mock.device(0)?.stream("main")?;
    mock.inject(Fault::OutOfMemory { allocation: 5 })?;
    let kinds = [(); 6].map(|()| stream.empty::<u8>(8).err().map(|error| error.kind()));
    assert_eq!(
        kinds,
        [None, None, Some(OutOfMemory), None, Some(OutOfMemory), None]
    );
    let stats = stream.device().pool().stats();
    assert_eq!((stats.misses, stats.buffers, stats.in_use), (1, 0, 0));
    Ok(())
}

#[test]
fn a_full_device_refuses_until_room_is_made() {
    Mock::builder().memory(1 << 20).schedules(10).check(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        let most = stream.zeros::<u8>(768 << 10)?.named("most");
        assert_fails(
            stream.zeros::<u8>(512 << 10),
            OutOfMemory,
            &["262144 bytes free", "\"most\""],
        );
        drop(most);
        stream.zeros::<u8>(512 << 10).map(drop)
    });
}

#[test]
fn the_nth_launch_faults_when_it_runs() -> Result<()> {
    let mock = Mock::builder()
        .schedule(Schedule::Latest)
        .fault(Fault::Kernel { launch: 2 })
        .build();
    let (stream, kernel) = (mock.device(0)?.stream("main")?, effect("step", || ()));
    stream.launch(&kernel, Grid::threads(1), ())?;
    let first = stream.record()?;
    let line = next_line();
    stream.launch(&kernel, Grid::threads(1), ())?;
    first.wait()?;
    assert_fails(stream.sync(), KernelFault, &["injected", "`step`", &line]);
    assert_fails(stream.sync(), DeviceLost, &[&line]);
    Ok(())
}

#[test]
fn a_lost_device_fails_what_waits_for_it_and_nothing_else() {
    Mock::builder()
        .devices(3)
        .fault(Fault::DeviceLost {
            device: 0,
            after: 2,
        })
        .schedules(20)
        .check(|mock| {
            let [lost, waiting, apart] =
                [0, 1, 2].map(|index| mock.device(index).unwrap().stream("main").unwrap());
            let mut x = lost.zeros::<u8>(4)?;
            lost.sync()?;
            let mut doomed = || {
                lost.fill(&mut x, 1)?;
                lost.fill(&mut x, 2)?;
                waiting.wait(&lost.record()?)?;
                waiting.sync()
            };
            assert_fails(doomed(), DeviceLost, &["injected fault: device 0 is lost"]);
            assert_eq!(apart.download(&apart.upload(&[1])?)?.wait()?, [1]);
            mock.inject(Fault::DeviceLost {
                device: 2,
                after: 0,
            })?;
            assert_fails(apart.zeros::<u8>(1), DeviceLost, &["device 2"]);
            Ok(())
        });
}

#[test]
fn a_fault_that_could_never_strike_is_refused() {
    let never = Fault::Kernel { launch: 0 };
    assert_fails(
        Mock::builder().fault(never).build().device(0),
        InvalidArgument,
        &["number 1"],
    );
    let absent = Fault::DeviceLost {
        device: 1,
        after: 0,
    };
    assert_fails(
        Mock::builder().fault(absent).build().devices(),
        InvalidArgument,
        &["1 devices"],
    );
    assert_fails(
        Mock::builder().build().inject(absent),
        InvalidArgument,
        &["1 devices"],
    );
}

#[test]
fn each_step_fails_in_turn() {
    let kernel = double();
    let steps = Mock::builder().fail_each_step(|mock| {
        let stream = mock.device(0)?.stream("main")?;
        let (x, mut y) = (stream.upload(&[1u32])?, stream.empty::<u32>(1)?);
        stream.launch(&kernel, Grid::threads(1), (&x, &mut y))?;
        stream.sync()
    });
    let kinds: Vec<_> = steps
        .iter()
        .map(|step| step.outcome.clone().unwrap_err().kind())
        .collect();
    assert_eq!(
        kinds,
        [
            OutOfMemory,
            OutOfMemory,
            DeviceLost,
            OutOfMemory,
            Compile,
            KernelFault
        ],
        "{steps:#?}"
    );
}

#[test]
fn an_error_path_that_panics_or_leaks_is_reported_with_its_step() {
    let report = |leak: bool| {
        let test = |mock: &Mock| {
            let stream = mock.device(0)?.stream("main")?;
            let first = stream.empty::<u8>(1)?;
            match stream.empty::<u8>(1) {
                Err(_) if leak => std::mem::forget(first),
                second => drop(second.unwrap()),
            }
            Ok(())
        };
        let panic =
            catch_unwind(AssertUnwindSafe(|| Mock::builder().fail_each_step(test))).unwrap_err();
        *panic.downcast::<String>().unwrap()
    };
    for (text, cause) in [(report(false), "panicked"), (report(true), "still alive")] {
        for part in [
            cause,
            "at step 3: no room for the allocation at",
            "GPULANE_REPLAY=random:0,step:3",
        ] {
            assert!(text.contains(part), "{text}");
        }
    }
}
