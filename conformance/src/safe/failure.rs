//! Errors of the backend, real and injected.

use std::error::Error as _;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use gpu_core::ErrorKind::{DeviceLost, KernelFault, Other};
use gpu_core::{Buffer, Capability, Error, Grid, Result, Stream, Waits};

use super::futures::park;
use crate::Subject;
use crate::case::Fixture;
use crate::check::{Check, equal, refused, same};
use crate::lab::{Lab, POLICIES, fetch};
use crate::probe::Call;

cases! {
    F1: an_error_from_any_call_of_the_backend_reaches_the_caller,
        handles_can_be_dropped_during_a_panic_with_work_held;
    F3: a_fault_is_reported_once_and_then_as_the_cause_of_a_lost_device,
        buffers_of_a_faulted_device_can_be_dropped_by_a_panic,
        a_fatal_error_from_any_call_loses_the_device,
        a_lost_device_wakes_every_waiter_and_future,
        a_lost_device_fails_only_what_another_device_ordered_after_it,
        failed_bytes_stay_failed_once_their_stream_is_idle,
        an_error_of_one_stream_spares_the_others,
        a_buffer_that_failed_work_only_read_can_be_read_and_written,
        overwriting_repairs_failed_bytes_and_no_others,
        buffers_that_a_host_functions_error_owns_are_freed;
}

const CALLS: [Call; 6] = [
    Call::Stream,
    Call::Allocate,
    Call::Submit,
    Call::Record,
    Call::Wait,
    Call::Query,
];

/// Makes every kind of call of the backend but `load`.
fn busy_program(lab: &Lab, held: bool) -> Result<Vec<u8>> {
    let (a, b) = (lab.stream()?, lab.stream()?);
    let hold = held.then(|| a.hold()).transpose()?;
    let (x, mut y) = (a.upload(&[1, 2])?, b.empty(2)?);
    b.copy(&x, &mut y)?;
    let download = b.download(&y)?;
    drop(hold);
    download.wait()
}

fn an_error_from_any_call_of_the_backend_reaches_the_caller(subject: &Subject) -> Check {
    for (call, held) in CALLS
        .into_iter()
        .flat_map(|call| [(call, false), (call, true)])
    {
        let lab = &Lab::open(subject)?;
        // The library's own polls may swallow an error that does not repeat, so this one does.
        lab.tap().fail_all(call, Other);
        let outcome = busy_program(lab, held);
        lab.tap().mend();
        refused(outcome, Other, &["injected"])?;
        same(&busy_program(lab, held)?, &[1, 2])?;
    }
    Ok(())
}

fn handles_can_be_dropped_during_a_panic_with_work_held(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let mut x = stream.zeros::<u32>(2)?;
    let unwound = catch_unwind(AssertUnwindSafe(|| -> Result<()> {
        let other = lab.stream()?;
        let _hold = other.hold()?;
        let (ones, pinned) = (other.upload(&[1; 2])?, lab.device().pinned::<u32>(2)?);
        other.copy(&ones, &mut x)?;
        let _alive = (other.download(&x)?, other.record()?, pinned.read()?);
        resume_unwind(Box::new("planned"))
    }));
    ensure!(unwound.is_err(), "the panic was not reached: {unwound:?}");
    same(&fetch(&stream, &x)?, &[1; 2])
}

/// Checks that every kind of call now says `DeviceLost`, with `first` as its cause.
#[track_caller]
fn is_lost(lab: &Lab, stream: &Stream, first: &Error) -> Check {
    let outcomes = [
        stream.sync(),
        stream.empty::<u8>(1).map(drop),
        stream.host_fn(|| Ok(())),
        lab.stream().map(drop),
        lab.device().pinned::<u8>(1).map(drop),
    ];
    for outcome in outcomes {
        let error = refused(outcome, DeviceLost, &[])?;
        equal(
            error.source().map(ToString::to_string),
            Some(first.to_string()),
        )?;
    }
    Ok(())
}

/// Runs into a real fault with buffers alive, and leaves through `leave`.
fn fault(lab: &Lab, stream: &Stream, leave: impl FnOnce(Error) -> Error) -> Check<Result<()>> {
    lab.require(Capability::NativeKernels)?;
    let (x, pinned) = (stream.zeros::<u32>(4)?, lab.device().pinned::<u32>(4)?);
    let _alive = (stream.download(&x)?, pinned);
    let launched = stream.launch(&lab.kernels()?.fault, Grid::threads(1), ());
    Ok(launched
        .and_then(|()| fetch(stream, &x))
        .map(drop)
        .map_err(leave))
}

fn a_fault_is_reported_once_and_then_as_the_cause_of_a_lost_device(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let first = refused(fault(lab, &stream, |error| error)?, KernelFault, &[])?;
    is_lost(lab, &stream, &first)
}

fn buffers_of_a_faulted_device_can_be_dropped_by_a_panic(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        fault(lab, &stream, |error| resume_unwind(Box::new(error)))
    }));
    let outcome = unwound.unwrap_or_else(|panic| match panic.downcast() {
        Ok(error) => Ok(Err(*error)),
        Err(panic) => resume_unwind(panic),
    });
    is_lost(lab, &stream, &refused(outcome?, KernelFault, &[])?)
}

fn a_fatal_error_from_any_call_loses_the_device(subject: &Subject) -> Check {
    for (call, held) in CALLS
        .into_iter()
        .flat_map(|call| [(call, false), (call, true)])
    {
        let lab = Lab::open(subject)?;
        let stream = lab.stream()?;
        lab.tap().fail_next(call, KernelFault);
        let first = refused(busy_program(&lab, held), KernelFault, &["injected"])?;
        is_lost(&lab, &stream, &first)?;
    }
    Ok(())
}

fn a_lost_device_wakes_every_waiter_and_future(lab: &Lab) -> Check {
    let [held, other] = lab.streams(Waits::Inferred)?;
    let (mut x, _hold) = (other.zeros::<u8>(1)?, held.hold()?);
    let (event, mut future) = (held.record()?, held.record()?.into_future());
    let woken = park(&mut future)?;
    let waiter = lab
        .host
        .thread(move || refused(event.wait(), DeviceLost, &["injected"]))?;
    lab.host.sleep(std::time::Duration::from_millis(2))?;
    lab.tap().fail_next(Call::Submit, DeviceLost);
    refused(other.fill(&mut x, 1), DeviceLost, &["injected"])?;
    waiter.join()?;
    woken.wait(&lab.host, "the waker of a future on a lost device")?;
    refused(lab.host.block_on(future), DeviceLost, &["injected"]).map(drop)
}

fn a_lost_device_fails_only_what_another_device_ordered_after_it(subject: &Subject) -> Check {
    for lab in Lab::<2>::both(subject)? {
        let [doomed, dependent] = lab.stream_on_each(Waits::Inferred)?;
        let (hold, apart) = (doomed.hold()?, lab.devices[1].stream("apart")?);
        let (x, mut y) = (doomed.upload(&[1u8])?, dependent.empty(1)?);
        dependent.copy(&x, &mut y)?;
        let download = dependent.download(&y)?;
        lab.tap().fail_next(Call::Submit, DeviceLost);
        drop(hold);
        refused(download.wait(), DeviceLost, &["injected"])?;
        refused(apart.download(&y), DeviceLost, &["injected"])?;
        same(&fetch(&apart, &apart.upload(&[2u8])?)?, &[2])?;
    }
    Ok(())
}

fn an_error_of_one_stream_spares_the_others(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let (good, mut bad, mut pinned) = (
        a.upload(&[1u8])?,
        a.zeros::<u8>(300)?,
        lab.device().pinned(1)?,
    );
    lab.tap().fail_next(Call::Submit, Other);
    let hold = a.hold()?;
    a.fill(bad.slice_mut(..1)?, 1)?;
    a.copy(&good, &mut pinned)?;
    drop(hold);
    refused(a.sync(), Other, &["injected"])?;
    refused(pinned.read(), Other, &["injected"])?;
    same(&fetch(&b, &good)?, &[1])?;
    // However much history follows, the failed bytes are not forgotten.
    for at in 1..bad.len() {
        b.fill(bad.slice_mut(at..=at)?, 2)?;
    }
    refused(b.download(&bad), Other, &["injected"]).map(drop)
}

fn failed_bytes_stay_failed_once_their_stream_is_idle(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let (mut bad, hold) = (a.zeros::<u8>(4)?, a.hold()?);
    a.fill(bad.slice_mut(..1)?, 1)?;
    drop(a.zeros::<u8>(4)?);
    lab.tap().fail_next(Call::Submit, Other);
    drop(hold);
    lab.host.poll(|| Ok(lab.device().pool().trim() > 0))?;
    refused(b.download(&bad), Other, &["injected"]).map(drop)
}

/// Queues `work` behind a host function that fails, on a stream that is then dropped.
fn fail_behind(lab: &Lab, work: impl FnOnce(&Stream) -> Result<()>) -> Check {
    let failing = lab.stream()?;
    let hold = failing.hold()?;
    failing.host_fn(|| Err(Error::other("planned")))?;
    work(&failing)?;
    drop(hold);
    refused(failing.sync(), Other, &["planned"]).map(drop)
}

fn a_buffer_that_failed_work_only_read_can_be_read_and_written(lab: &Lab) -> Check {
    for waits in POLICIES {
        let [stream] = lab.streams(waits)?;
        let (mut x, mut pinned) = (stream.upload(&[7u32, 7])?, lab.device().pinned::<u32>(2)?);
        fail_behind(lab, |failing| {
            failing.copy(&x, &mut failing.empty(2)?)?;
            failing.copy(&pinned, &mut failing.empty(2)?)
        })?;
        lab.slow_fill(&stream, x.slice_mut(..1)?, 8)?;
        same(&fetch(&stream, &x)?, &[8, 7])?;
        pinned.write()?.fill(9);
    }
    Ok(())
}

fn overwriting_repairs_failed_bytes_and_no_others(lab: &Lab) -> Check {
    for waits in POLICIES {
        let [stream] = lab.streams(waits)?;
        let (mut x, good) = (stream.zeros::<u32>(3)?, stream.upload(&[3])?);
        fail_behind(lab, |failing| failing.fill(&mut x, 9))?;
        stream.write(&[1], x.slice_mut(..1)?)?;
        stream.fill(x.slice_mut(1..2)?, 2)?;
        same(&fetch(&stream, x.slice(..2)?)?, &[1, 2])?;
        refused(stream.download(&x), Other, &["planned"])?;
        stream.copy(&good, x.slice_mut(2..)?)?;
        same(&fetch(&stream, &x)?, &[1, 2, 3])?;
    }
    Ok(())
}

fn buffers_that_a_host_functions_error_owns_are_freed(lab: &Lab) -> Check {
    #[derive(Debug)]
    struct Rejected(Buffer<u8>);
    impl std::error::Error for Rejected {}
    impl std::fmt::Display for Rejected {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "{} bytes were rejected", self.0.len())
        }
    }
    let stream = lab.stream()?;
    let (hold, rejected) = (stream.hold()?, Rejected(stream.zeros(3)?));
    stream.host_fn(|| Err(Error::other(rejected)))?;
    let event = stream.record()?;
    drop((hold, stream));
    let error = refused(event.wait(), Other, &["3 bytes were rejected"])?;
    ensure!(
        error.source().is_some_and(|source| source.is::<Rejected>()),
        "the user's value is gone"
    );
    drop((error, event));
    Ok(lab
        .host
        .poll(|| Ok(lab.device().live_buffers().is_empty()))?)
}
