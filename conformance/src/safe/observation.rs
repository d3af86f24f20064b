//! What counts as order under `Waits::Explicit`, and what does not.

use gpu_core::{Capability, ErrorKind, Result, Stream, Waits};

use crate::check::{Check, refused, same};
use crate::lab::{Lab, POLICIES, fetch};

cases! {
    O4: work_that_happens_to_finish_first_still_races,
        each_way_to_observe_completion_orders_later_calls,
        since_observes_both_timestamps,
        an_observation_covers_nothing_after_its_event,
        a_false_is_done_observes_nothing,
        an_inferred_wait_is_not_the_programs_order,
        the_librarys_own_polling_hides_no_race,
        a_pinned_guard_observes_only_its_conflicts,
        a_finished_write_of_a_slice_still_races,
        a_wait_for_finished_work_is_passed_on,
        a_pinned_guard_waits_for_every_stream,
        another_threads_observation_counts,
        a_dropped_streams_work_still_races_with_new_streams,
        an_event_of_a_long_dropped_stream_still_orders_what_it_covers;
}

fn work_that_happens_to_finish_first_still_races(lab: &Lab) -> Check {
    for waits in POLICIES {
        let [a, b, c] = lab.streams(waits)?;
        let (x, y) = (a.upload(&[1u32])?.named("x"), b.upload(&[2u32])?);
        lab.let_finish(&a)?;
        c.wait(&b.record()?)?;
        if waits == Waits::Explicit {
            refused(c.download(&x), ErrorKind::Race, &["\"x\""])?;
            c.wait(&a.record()?)?;
        }
        same(&[fetch(&c, &x)?[0] + fetch(&c, &y)?[0]], &[3])?;
    }
    Ok(())
}

fn each_way_to_observe_completion_orders_later_calls(lab: &Lab) -> Check {
    let guarded = |stream: &Stream| {
        let mut pinned = stream.device().pinned::<u8>(1)?;
        stream.copy(&stream.zeros(1)?, &mut pinned).map(|()| pinned)
    };
    type Way<'a> = &'a dyn Fn(&Stream) -> Result<()>;
    let ways: [Way<'_>; 11] = [
        &|stream| stream.sync(),
        &|stream| stream.record()?.wait(),
        &|stream| {
            stream
                .record()
                .and_then(|event| lab.host.poll(|| event.is_done()))
        },
        &|stream| lab.host.block_on(stream.record()?),
        &|stream| fetch(stream, &stream.zeros::<u8>(1)?).map(drop),
        &|stream| {
            lab.host
                .block_on(stream.download(&stream.zeros::<u8>(0)?)?)
                .map(drop)
        },
        &|stream| stream.read(&stream.zeros::<u8>(1)?, &mut [0]),
        &|stream| stream.read(&stream.zeros::<u8>(0)?, &mut []),
        &|stream| guarded(stream)?.read().map(drop),
        &|stream| guarded(stream)?.write().map(drop),
        &|stream| {
            lab.host
                .block_on(async { guarded(stream)?.read_async().await.map(drop) })
        },
    ];
    for observe in ways {
        let [a, b, c] = lab.streams(Waits::Explicit)?;
        let x = a.upload(&[1u8])?;
        b.wait(&a.record()?)?;
        refused(c.download(&x), ErrorKind::Race, &[])?;
        observe(&b)?;
        same(&fetch(&c, &x)?, &[1])?;
    }
    Ok(())
}

fn since_observes_both_timestamps(lab: &Lab) -> Check {
    lab.require(Capability::Timestamps)?;
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let (x, y) = (a.upload(&[1u8])?, b.upload(&[2u8])?);
    b.timestamp()?.since(&a.timestamp()?)?;
    same(&[fetch(&c, &x)?, fetch(&c, &y)?].concat(), &[1, 2])
}

fn an_observation_covers_nothing_after_its_event(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let (x, event) = (a.upload(&[1u8])?, a.record()?);
    let (y, z) = (a.upload(&[2u8])?, c.upload(&[3u8])?);
    a.wait(&c.record()?)?;
    lab.let_finish(&a)?;
    event.wait()?;
    refused(b.download(&y), ErrorKind::Race, &[])?;
    refused(b.download(&z), ErrorKind::Race, &[])?;
    same(&fetch(&b, &x)?, &[1])
}

fn a_false_is_done_observes_nothing(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let x = a.upload(&[1u8])?;
    let _hold = a.hold()?;
    ensure!(!a.record()?.is_done()?, "an event behind a hold is done");
    refused(b.download(&x), ErrorKind::Race, &[]).map(drop)
}

fn an_inferred_wait_is_not_the_programs_order(lab: &Lab) -> Check {
    let ([a, strict], [lenient]) = (lab.streams(Waits::Explicit)?, lab.streams(Waits::Inferred)?);
    let x = a.upload(&[1u8])?;
    let download = lenient.download(&x)?;
    strict.wait(download.event())?;
    refused(strict.download(&x), ErrorKind::Race, &[])?;
    same(&download.wait()?, &[1])?;
    refused(strict.download(&x), ErrorKind::Race, &[])?;
    strict.wait(&a.record()?)?;
    same(&fetch(&strict, &x)?, &[1])
}

fn the_librarys_own_polling_hides_no_race(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let x = a.upload(&[1u8])?;
    for _ in 0..200 {
        drop((a.zeros::<u8>(1)?, a.record()?, b.zeros::<u8>(1)?));
    }
    lab.let_finish(&a)?;
    lab.device().pool().trim();
    refused(b.download(&x), ErrorKind::Race, &[]).map(drop)
}

fn a_pinned_guard_observes_only_its_conflicts(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let mut pinned = lab.device().pinned::<u8>(2)?;
    let (x, y) = (a.upload(&[1u8])?, b.upload(&[2u8])?);
    a.copy(&x, pinned.slice_mut(..1)?)?;
    b.copy(&y, pinned.slice_mut(1..)?)?;
    let later = a.upload(&[3u8])?;
    same(&pinned.slice(..1)?.read()?, &[1])?;
    refused(c.download(&y), ErrorKind::Race, &[])?;
    refused(c.download(&later), ErrorKind::Race, &[])?;
    same(&fetch(&c, &x)?, &[1])
}

fn another_threads_observation_counts(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let x = a.upload(&[1u8])?;
    lab.host.thread(move || Ok(a.sync()?))?.join()?;
    same(&fetch(&b, &x)?, &[1])
}

fn a_dropped_streams_work_still_races_with_new_streams(lab: &Lab) -> Check {
    let mut orphans = Vec::new();
    for value in 0..200u8 {
        let [short_lived] = lab.streams(Waits::Explicit)?;
        orphans.push(short_lived.upload(&[value])?);
        lab.let_finish(&short_lived)?;
    }
    let ([strict], [lenient]) = (lab.streams(Waits::Explicit)?, lab.streams(Waits::Inferred)?);
    for (value, orphan) in (0..).zip(&orphans) {
        refused(strict.download(orphan), ErrorKind::Race, &[])?;
        same(&fetch(&lenient, orphan)?, &[value])?;
    }
    Ok(())
}

fn an_event_of_a_long_dropped_stream_still_orders_what_it_covers(lab: &Lab) -> Check {
    for on_the_host in [false, true] {
        let [a, relay, b] = lab.streams(Waits::Explicit)?;
        let x = a.upload(&[1u8])?;
        relay.wait(&a.record()?)?;
        let event = relay.record()?;
        drop(relay);
        // Enough later streams to reuse whatever the library lets go of.
        for _ in 0..150 {
            lab.let_finish(&lab.stream()?)?;
        }
        if on_the_host {
            event.wait()?
        } else {
            b.wait(&event)?
        }
        same(&fetch(&b, &x)?, &[1])?;
    }
    Ok(())
}

fn a_finished_write_of_a_slice_still_races(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Explicit)?;
    let mut x = a.zeros::<u8>(4)?;
    a.fill(x.slice_mut(1..2)?, 1)?;
    lab.let_finish(&a)?;
    refused(b.download(&x), ErrorKind::Race, &[]).map(drop)
}

fn a_wait_for_finished_work_is_passed_on(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let (x, event) = (a.upload(&[1u8])?, a.record()?);
    lab.let_finish(&a)?;
    b.wait(&event)?;
    b.sync()?;
    same(&fetch(&c, &x)?, &[1])
}

fn a_pinned_guard_waits_for_every_stream(lab: &Lab) -> Check {
    let [a, b, c] = lab.streams(Waits::Explicit)?;
    let mut pinned = lab.device().pinned::<u8>(2)?;
    let (x, y) = (a.upload(&[1u8])?, b.upload(&[2u8])?);
    a.copy(&x, pinned.slice_mut(..1)?)?;
    b.copy(&y, pinned.slice_mut(1..)?)?;
    same(&pinned.read()?, &[1, 2])?;
    same(&[fetch(&c, &x)?, fetch(&c, &y)?].concat(), &[1, 2])
}
