//! Stream order, events and conflicts.

use std::sync::{Arc, Mutex};

use gpu_core::{ErrorKind, Priority, Waits};

use crate::Subject;
use crate::check::{Check, equal, refused, same};
use crate::host::lock;
use crate::lab::{Lab, POLICIES, fetch};

cases! {
    O1: a_download_after_a_slow_kernel_sees_its_result,
        a_held_stream_keeps_its_order,
        priorities_change_no_result,
        a_buffer_stays_on_its_device_on_any_thread,
        many_threads_share_one_stream,
        many_threads_pass_one_buffer_between_their_streams;
    O2: an_event_covers_earlier_work_and_no_later,
        an_event_covers_what_its_stream_waited_for,
        an_event_outlives_its_stream,
        a_stream_waits_for_an_event_of_another_device;
    O3: a_missing_wait_is_added_for_each_kind_of_conflict,
        a_missing_wait_is_a_race_for_each_kind_of_conflict,
        a_race_names_the_buffer_the_streams_the_lines_and_the_fix,
        disjoint_slices_and_concurrent_reads_never_conflict,
        one_byte_in_common_is_a_conflict,
        the_calling_streams_policy_decides,
        a_write_waits_for_every_reader,
        conflicts_are_found_among_thousands_of_slices;
    O6: a_refused_call_leaves_no_trace_in_the_history,
        a_refused_large_write_has_written_nothing;
}

fn a_download_after_a_slow_kernel_sees_its_result(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let mut x = stream.zeros(4)?;
    lab.slow_fill(&stream, &mut x, 7)?;
    same(&fetch(&stream, &x)?, &[7; 4])
}

fn a_held_stream_keeps_its_order(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (mut x, mut downloads, mut holds) = (stream.zeros::<u32>(1)?, Vec::new(), Vec::new());
    for value in 0..6 {
        holds.push(stream.hold()?);
        stream.write(&[value], &mut x)?;
        downloads.push(stream.download(&x)?);
    }
    // The last hold goes first, before the stream has reached it.
    while let Some(hold) = holds.pop() {
        ensure!(!downloads[0].is_done()?, "work behind a hold is done");
        drop(hold);
    }
    (0..)
        .zip(downloads)
        .try_for_each(|(value, download)| same(&download.wait()?, &[value]))
}

fn priorities_change_no_result(lab: &Lab) -> Check {
    let (normal, mut order) = (lab.stream()?, Vec::new());
    let (mut x, mut seen) = (normal.zeros::<u32>(1)?, normal.zeros::<u32>(3)?);
    for (at, priority) in [Priority::Normal, Priority::High, Priority::Highest]
        .into_iter()
        .enumerate()
    {
        let stream = lab.device().stream_with_priority("urgent", priority)?;
        equal((stream.name(), stream.priority()), ("urgent", priority))?;
        lab.slow_fill(&normal, &mut x, at as u32 + 1)?;
        stream.copy(&x, seen.slice_mut(at..=at)?)?;
        order.push(at as u32 + 1);
    }
    same(&fetch(&normal, &seen)?, &order)
}

fn a_buffer_stays_on_its_device_on_any_thread(lab: &Lab<2>) -> Check {
    let [first, second] = lab.stream_on_each(Waits::Explicit)?;
    let x = first.upload(&[1u32, 2, 3])?;
    let other = second.zeros::<u32>(3)?;
    let thread = lab.host.thread(move || {
        let mut y = first.zeros(3)?;
        first.copy(&x, &mut y)?;
        ensure!(
            x.device() == first.device() && y.device() == first.device(),
            "a buffer has moved"
        );
        drop(x);
        Ok(fetch(&first, &y)?)
    })?;
    same(&thread.join()?, &[1, 2, 3])?;
    same(&fetch(&second, &other)?, &[0; 3])
}

fn many_threads_share_one_stream(lab: &Lab) -> Check {
    let [stream] = lab.streams(Waits::Explicit)?;
    let sharing = move |thread: usize| {
        for round in 0..40 {
            let value = (1000 * thread + round) as u32;
            let (x, mut y) = (stream.upload(&[value; 3])?, stream.empty(3)?);
            let hold = (round % 8 == thread).then(|| stream.hold()).transpose()?;
            stream.copy(&x, &mut y)?;
            drop((x, hold));
            same(&fetch(&stream, &y)?, &[value; 3])?;
        }
        Ok(())
    };
    lab.host.threads(6, sharing).map(drop)
}

fn many_threads_pass_one_buffer_between_their_streams(lab: &Lab) -> Check {
    // The threads take turns by a counter, since a simulator cannot see them wait for a lock.
    const THREADS: usize = 4;
    let (device, host) = (lab.device().clone(), lab.host.clone());
    let turn = Arc::new(Mutex::new((0, Some(lab.stream()?.zeros::<u32>(1)?))));
    let passing = move |thread: usize| {
        let (stream, mut seen) = (device.stream("passing")?, Vec::new());
        for value in (thread..60).step_by(THREADS) {
            host.poll(|| Ok(lock(&turn).0 == value))?;
            let mut x = lock(&turn).1.take().expect("the last thread put it back");
            seen.push((stream.download(&x)?, value as u32));
            stream.fill(&mut x, value as u32 + 1)?;
            *lock(&turn) = (value + 1, Some(x));
            drop(stream.zeros::<u32>(1)?);
        }
        seen.into_iter()
            .try_for_each(|(download, value)| same(&download.wait()?, &[value]))
    };
    lab.host.threads(THREADS, passing).map(drop)
}

fn an_event_covers_earlier_work_and_no_later(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let first = stream.hold()?;
    let event = stream.record()?;
    let _second = stream.hold()?;
    ensure!(!event.is_done()?, "an event behind a hold is done");
    drop(first);
    event.wait()?;
    ensure!(
        event.is_done()? && !stream.record()?.is_done()?,
        "the events do not tell the holds apart"
    );
    Ok(())
}

fn an_event_covers_what_its_stream_waited_for(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let hold = a.hold()?;
    let mut x = a.empty(2)?;
    lab.slow_fill(&a, &mut x, 3)?;
    b.wait(&a.record()?)?;
    c.wait(&b.record()?)?;
    let download = c.download(&x)?;
    ensure!(!download.is_done()?, "a wait did not pass a hold on");
    drop(hold);
    same(&download.wait()?, &[3; 2])
}

fn an_event_outlives_its_stream(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let hold = a.hold()?;
    let (x, event) = (a.upload(&[4u8])?, a.record()?);
    drop(a);
    let [later] = lab.streams(Waits::Explicit)?;
    later.sync()?;
    refused(later.download(&x), ErrorKind::Race, &[])?;
    b.wait(&event)?;
    drop(hold);
    same(&fetch(&b, &x)?, &[4])
}

fn a_stream_waits_for_an_event_of_another_device(subject: &Subject) -> Check {
    for lab in Lab::<2>::both(subject)? {
        let [here, there] = lab.stream_on_each(Waits::Explicit)?;
        let (mut far, mut near) = (there.empty(4)?, here.empty(4)?);
        let hold = there.hold()?;
        lab.slow_fill(&there, &mut far, 6)?;
        refused(here.copy(&far, &mut near), ErrorKind::Race, &[])?;
        here.wait(&there.record()?)?;
        here.copy(&far, &mut near)?;
        let download = here.download(&near)?;
        ensure!(!download.is_done()?, "a wait did not pass a hold on");
        drop(hold);
        same(&download.wait()?, &[6; 4])?;
    }
    Ok(())
}

fn a_missing_wait_is_added_for_each_kind_of_conflict(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let mut x = a.zeros::<u32>(2)?;
    lab.slow_fill(&a, &mut x, 1)?;
    same(&fetch(&b, &x)?, &[1; 2])?;

    lab.stall(&a)?;
    let before = a.download(&x)?;
    b.fill(&mut x, 2)?;
    b.sync()?;
    same(&before.wait()?, &[1; 2])?;

    lab.slow_fill(&a, &mut x, 3)?;
    b.fill(&mut x, 4)?;
    b.sync()?;
    same(&fetch(&a, &x)?, &[4; 2])
}

fn a_missing_wait_is_a_race_for_each_kind_of_conflict(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut x = a.upload(&[1u32])?;
    refused(
        b.download(&x),
        ErrorKind::Race,
        &["the write before the read"],
    )?;
    refused(
        b.fill(&mut x, 2),
        ErrorKind::Race,
        &["the first write before the second"],
    )?;
    b.wait(&a.record()?)?;
    let before = a.download(&x)?;
    refused(
        b.fill(&mut x, 2),
        ErrorKind::Race,
        &["the read before the write"],
    )?;
    b.wait(before.event())?;
    b.fill(&mut x, 2)?;
    same(&[fetch(&b, &x)?, before.wait()?].concat(), &[2, 1])
}

fn a_race_names_the_buffer_the_streams_the_lines_and_the_fix(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut x = a.empty::<u32>(10)?.named("activations");
    let (written, first) = (a.fill(x.slice_mut(2..7)?, 1), line!());
    let (read, second) = (b.download(x.slice(4..9)?), line!());
    written?;
    let [first, second] = [first, second].map(|line| format!("{}:{line}", file!()));
    let fix = ["record an event on \"a\"", "wait for it on \"b\""];
    let error = refused(
        read,
        ErrorKind::Race,
        &["\"activations\", elements 4..7", &first, &second],
    )?;
    refused(Err::<(), _>(error), ErrorKind::Race, &fix).map(drop)
}

fn disjoint_slices_and_concurrent_reads_never_conflict(lab: &Lab) -> Check {
    for waits in POLICIES {
        let [a, b] = lab.streams(waits)?;
        let (mut x, shared) = (a.zeros::<u8>(6)?, a.upload(&[1u8, 2, 3])?);
        a.sync()?;
        let hold = a.hold()?;
        a.copy(&shared, x.slice_mut(..3)?)?;
        b.copy(&shared, x.slice_mut(3..)?)?;
        b.fill(x.slice_mut(1..1)?, 9)?;
        b.sync()?;
        drop(hold);
        same(&fetch(&a, &x)?, &[1, 2, 3, 1, 2, 3])?;
    }
    Ok(())
}

fn one_byte_in_common_is_a_conflict(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut x = a.empty::<u8>(12)?;
    a.fill(x.slice_mut(4..8)?, 1)?;
    for range in [0..5, 7..12, 5..6, 0..12] {
        refused(b.fill(x.slice_mut(range)?, 2), ErrorKind::Race, &[])?;
    }
    b.fill(x.slice_mut(..4)?, 2)?;
    b.fill(x.slice_mut(8..)?, 3)?;
    a.sync()?;
    same(&fetch(&b, &x)?, &[[2; 4], [1; 4], [3; 4]].concat())
}

fn the_calling_streams_policy_decides(lab: &Lab) -> Check {
    let ([lenient], [strict]) = (lab.streams(Waits::Inferred)?, lab.streams(Waits::Explicit)?);
    equal([lenient.waits(), strict.waits()], POLICIES)?;
    ensure!(
        lenient.device() == strict.device(),
        "a policy made another device"
    );
    refused(
        strict.download(&lenient.upload(&[1u8])?),
        ErrorKind::Race,
        &[],
    )?;
    same(&fetch(&lenient, &strict.upload(&[2u8])?)?, &[2])
}

fn a_write_waits_for_every_reader(lab: &Lab) -> Check {
    for slow in 0..3 {
        let ([writer], readers) = (
            lab.streams(Waits::Inferred)?,
            lab.streams::<3>(Waits::Inferred)?,
        );
        let mut x = writer.upload(&[1u8; 4])?;
        let hold = readers[slow].hold()?;
        let reads = readers
            .iter()
            .map(|reader| reader.download(&x))
            .collect::<Result<Vec<_>, _>>()?;
        writer.fill(&mut x, 2)?;
        let written = writer.record()?;
        ensure!(
            !written.is_done()?,
            "a write did not wait for reader {slow}"
        );
        drop(hold);
        written.wait()?;
        reads
            .into_iter()
            .try_for_each(|read| same(&read.wait()?, &[1; 4]))?;
    }
    Ok(())
}

fn conflicts_are_found_among_thousands_of_slices(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let mut x = a.zeros::<u8>(2000)?;
    a.sync()?;
    c.fill(x.slice_mut(..1)?, 1)?;
    let unordered_read = c.download(x.slice(1..2)?)?;
    for at in 2..x.len() {
        a.fill(x.slice_mut(at..=at)?, 2)?;
        if at % 300 == 0 {
            a.sync()?;
        }
    }
    for at in [0, 1, 1801, 1999] {
        refused(b.fill(x.slice_mut(at..=at)?, 3), ErrorKind::Race, &[])?;
    }
    b.fill(x.slice_mut(2..=1800)?, 3)?;
    same(&unordered_read.wait()?, &[0])
}

fn a_refused_call_leaves_no_trace_in_the_history(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut clean = a.upload(&[1u8])?;
    a.sync()?;
    let mut racy = a.upload(&[2u8])?;
    let calls = lab.tap().total();
    refused(b.copy(&racy, &mut clean), ErrorKind::Race, &[])?;
    refused(b.copy(&clean, &mut racy), ErrorKind::Race, &[])?;
    equal(lab.tap().total(), calls)?;
    same(&[fetch(&a, &clean)?, fetch(&a, &racy)?].concat(), &[1, 2])?;
    Ok(a.fill(&mut clean, 3).and(a.fill(&mut racy, 3))?)
}

fn a_refused_large_write_has_written_nothing(subject: &Subject) -> Check {
    let lab = Lab::<1>::staging(subject)?;
    let ([a, b], len) = (lab.streams(Waits::Explicit)?, 3 << 20);
    let mut x = a.zeros::<u8>(len)?;
    a.sync()?;
    a.fill(x.slice_mut(len - 1..)?, 0)?;
    refused(b.write(&vec![1; len], &mut x), ErrorKind::Race, &[])?;
    let mut out = vec![2; len];
    refused(b.read(&x, &mut out), ErrorKind::Race, &[])?;
    same(&out, &vec![2; len])?;
    b.sync()?;
    same(&fetch(&a, &x)?, &vec![0; len])
}
