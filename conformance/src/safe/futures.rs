//! Events and downloads as futures.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use gpu_core::{Error, ErrorKind, Result};

use crate::Subject;
use crate::check::{Check, equal, refused, same};
use crate::host::Signal;
use crate::lab::{Lab, fetch};
use crate::probe::Call;

cases! {
    O2: a_future_is_woken_with_no_further_call,
        every_future_of_one_event_is_woken,
        a_future_wakes_the_waker_of_its_last_poll,
        futures_of_held_work_cause_no_polling;
    M1: a_future_may_be_dropped_at_any_point,
        a_future_keeps_one_waker_and_a_dropped_one_none;
    M2: pinned_guards_can_be_awaited,
        a_dropped_wait_for_a_guard_changes_nothing;
    F3: a_failure_wakes_the_futures_behind_it,
        a_loss_that_only_polling_finds_wakes_every_future;
    G2: a_report_names_the_line_that_awaited_a_guard;
}

/// Polls a future that must not be ready, and returns the flag that its waker sets.
#[track_caller]
pub(super) fn park(future: &mut (impl Future + Unpin)) -> Check<Signal> {
    let woken = Signal::default();
    let poll = Pin::new(future).poll(&mut Context::from_waker(&woken.waker()));
    ensure!(
        matches!(poll, Poll::Pending),
        "a future behind a hold is ready"
    );
    Ok(woken)
}

fn a_future_is_woken_with_no_further_call(subject: &Subject) -> Check {
    for lab in Lab::<1>::both(subject)? {
        let stream = lab.stream()?;
        let (hold, mut x) = (stream.hold()?, stream.empty(2)?);
        lab.slow_fill(&stream, &mut x, 4)?;
        let mut download = stream.download(&x)?;
        let woken = park(&mut download)?;
        drop(hold);
        woken.wait(&lab.host, "a download's waker")?;
        same(&lab.host.block_on(download)?, &[4; 2])?;
    }
    Ok(())
}

fn every_future_of_one_event_is_woken(subject: &Subject) -> Check {
    for lab in Lab::<1>::both(subject)? {
        let stream = lab.stream()?;
        let hold = stream.hold()?;
        lab.stall(&stream)?;
        let (event, host) = (stream.record()?, lab.host.clone());
        let awaiting = lab.host.thread(move || {
            let inner = host.clone();
            host.threads(4, move |_| Ok(inner.block_on(&event)?))
        })?;
        lab.host.sleep(Duration::from_millis(1))?;
        drop(hold);
        awaiting.join()?;
        ensure!(
            stream.record()?.is_done()?,
            "a future was ready before its event"
        );
    }
    Ok(())
}

fn a_future_wakes_the_waker_of_its_last_poll(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let hold = stream.hold()?;
    let mut future = stream.record()?.into_future();
    park(&mut future)?;
    let last = park(&mut future)?;
    drop(hold);
    last.wait(&lab.host, "the last waker")?;
    Ok(lab.host.block_on(future)?)
}

fn a_future_may_be_dropped_at_any_point(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (x, hold) = (stream.upload(&[1u8; 8])?, stream.hold()?);
    drop(stream.download(&x)?);
    let mut polled = stream.download(&x)?;
    park(&mut polled)?;
    drop(polled);
    // These must not get the memory that the dropped downloads will still write.
    let pinned = [lab.device().pinned::<u8>(8)?, lab.device().pinned(8)?];
    drop(hold);
    same(&fetch(&stream, &x)?, &[1; 8])?;
    pinned
        .iter()
        .try_for_each(|pinned| same(&pinned.read()?, &[0; 8]))
}

fn pinned_guards_can_be_awaited(subject: &Subject) -> Check {
    for lab in Lab::<1>::both(subject)? {
        let stream = lab.stream()?;
        let (mut x, mut pinned) = (stream.empty(2)?, lab.device().pinned::<u32>(2)?);
        lab.slow_fill(&stream, &mut x, 5)?;
        stream.copy(&x, &mut pinned)?;
        same(&lab.host.block_on(pinned.read_async())?, &[5; 2])?;
        lab.slow_fill(&stream, &mut x, 0)?;
        stream.copy(&pinned, &mut x)?;
        lab.host.block_on(pinned.write_async())?.fill(6);
        same(&fetch(&stream, &x)?, &[5; 2])?;
    }
    Ok(())
}

fn a_failure_wakes_the_futures_behind_it(lab: &Lab) -> Check {
    let (a, b) = (lab.stream()?, lab.stream()?);
    let hold = a.hold()?;
    a.host_fn(|| Err(Error::other("planned")))?;
    let _never_released = b.hold()?;
    b.wait(&a.record()?)?;
    let mut futures = [a.record()?.into_future(), b.record()?.into_future()];
    let wakers = futures
        .iter_mut()
        .map(park)
        .collect::<Result<Vec<_>, _>>()?;
    drop(hold);
    for (future, woken) in futures.into_iter().zip(wakers) {
        woken.wait(&lab.host, "the waker of a future behind a failure")?;
        refused(lab.host.block_on(future), ErrorKind::Other, &["planned"])?;
    }
    Ok(())
}

fn futures_of_held_work_cause_no_polling(subject: &Subject) -> Check {
    for lab in Lab::<1>::both(subject)? {
        let stream = lab.stream()?;
        let x = stream.zeros::<u8>(1)?;
        stream.sync()?;
        let _hold = stream.hold()?;
        let mut future = stream.download(&x)?;
        let (woken, calls) = (park(&mut future)?, lab.tap().total());
        lab.host.sleep(Duration::from_millis(10))?;
        equal((woken.is_set(), lab.tap().total()), (false, calls))?;
    }
    Ok(())
}

fn a_future_keeps_one_waker_and_a_dropped_one_none(subject: &Subject) -> Check {
    struct Task;
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    for lab in Lab::<1>::both(subject)? {
        let (stream, tasks) = (lab.stream()?, [(); 3].map(|()| Arc::new(Task)));
        let kept = |tasks: &[Arc<Task>]| tasks.iter().any(|task| Arc::strong_count(task) > 1);
        lab.stall(&stream)?;
        let mut future = stream.record()?.into_future();
        for task in &tasks {
            let waker = Waker::from(task.clone());
            if Pin::new(&mut future)
                .poll(&mut Context::from_waker(&waker))
                .is_ready()
            {
                break;
            }
        }
        // Once the work is complete, a thread that is waking one may still have it.
        let (earlier_kept, was_done) = (kept(&tasks[..2]), future.is_done()?);
        ensure!(!earlier_kept || was_done, "an earlier poll's waker is kept");
        let event = future.event().clone();
        drop(future);
        ensure!(
            !kept(&tasks) || event.is_done()?,
            "a dropped future's waker is kept"
        );
    }
    Ok(())
}

fn a_dropped_wait_for_a_guard_changes_nothing(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (x, mut pinned) = (stream.upload(&[3u8; 2])?, lab.device().pinned::<u8>(2)?);
    let hold = stream.hold()?;
    stream.copy(&x, &mut pinned)?;
    park(&mut std::pin::pin!(pinned.read_async()))?;
    park(&mut std::pin::pin!(pinned.write_async()))?;
    stream.copy(x.slice(..1)?, pinned.slice_mut(1..)?)?;
    drop(hold);
    same(&lab.host.block_on(pinned.write_async())?, &[3; 2])
}

fn a_loss_that_only_polling_finds_wakes_every_future(subject: &Subject) -> Check {
    let lab = Lab::<1>::plain(subject)?;
    let (held, running) = (lab.stream()?, lab.stream()?);
    let _never_released = held.hold()?;
    let mut behind_the_hold = held.record()?.into_future();
    let woken = park(&mut behind_the_hold)?;
    lab.stall(&running)?;
    let event = running.record()?;
    lab.tap().fail_next(Call::Query, ErrorKind::DeviceLost);
    refused(
        lab.host.block_on(event),
        ErrorKind::DeviceLost,
        &["injected"],
    )?;
    woken.wait(&lab.host, "the waker of a future on a lost device")?;
    refused(
        lab.host.block_on(behind_the_hold),
        ErrorKind::DeviceLost,
        &["injected"],
    )
    .map(drop)
}

fn a_report_names_the_line_that_awaited_a_guard(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (x, mut pinned) = (stream.zeros(1)?, lab.device().pinned::<u8>(1)?);
    let graph = stream.capture(|stream| stream.copy(&x, &mut pinned))?;
    let here = format!("taken at {}", file!());
    let reading = lab.host.block_on(pinned.read_async())?;
    refused(stream.replay(&graph), ErrorKind::Capture, &[&here])?;
    drop(reading);
    let _writing = lab.host.block_on(pinned.write_async())?;
    refused(stream.replay(&graph), ErrorKind::Capture, &[&here]).map(drop)
}
