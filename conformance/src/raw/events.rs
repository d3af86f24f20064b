//! Stream order, events and timestamps.

use std::time::Duration;

use gpu_core::backend::{Event, Scheduler, StreamDescriptor};
use gpu_core::{Capability, Priority};

use super::rig::{Block, Queue, Rig};
use crate::check::{Check, Stop, equal, same};
use crate::host::Signal;

cases! {
    O1: operations_take_effect_in_the_order_queued,
        a_write_does_not_overtake_earlier_work,
        a_long_queue_loses_nothing,
        a_stream_can_move_to_another_thread,
        any_name_and_priority_make_a_stream,
        the_gate_holds_a_stream_after_the_calls_return;
    O2: a_host_wait_covers_all_earlier_work,
        polling_alone_sees_work_complete_and_never_early,
        a_complete_event_stays_complete,
        an_event_of_an_empty_stream_completes,
        a_read_after_a_wait_sees_the_write,
        a_write_after_a_wait_spares_the_earlier_read,
        an_event_covers_its_streams_waits,
        every_one_of_several_waits_counts,
        several_streams_can_wait_for_one_event,
        a_notified_waker_is_woken_when_the_work_is_complete,
        a_waker_is_woken_for_an_event_that_is_already_complete,
        a_stream_waits_for_another_devices_event;
    M1: dropping_a_stream_cancels_nothing;
    T1: a_timestamp_is_an_event_too,
        time_between_timestamps_covers_the_work_and_fits_the_hosts,
        time_from_a_later_timestamp_is_zero;
}

/// Queues, behind the gate, work that ends with 7s in the pinned memory that is returned.
fn late_sevens(rig: &Rig, queue: &Queue) -> Check<Block> {
    let (x, out) = (rig.memory(&[0; 16])?, rig.pinned(&[0; 16])?);
    rig.stall(queue)?;
    queue.fill(&[7], x.all())?;
    queue.copy(x.all(), out.all())?;
    Ok(out)
}

fn operations_take_effect_in_the_order_queued(rig: &Rig) -> Check {
    let (queue, x, out) = (rig.queue()?, rig.memory(&[0; 4])?, rig.memory(&[0; 12])?);
    let threes = rig.pinned(&[3; 4])?;
    rig.stall(&queue)?;
    queue.fill(&[1], x.all())?;
    queue.copy(x.all(), out.at(0..4))?;
    queue.fill(&[2], x.all())?;
    queue.copy(x.all(), out.at(4..8))?;
    queue.copy(threes.all(), x.all())?;
    queue.copy(x.all(), out.at(8..12))?;
    same(
        &rig.contents(&queue, &out)?,
        &[[1; 4], [2; 4], [3; 4]].concat(),
    )
}

fn a_write_does_not_overtake_earlier_work(rig: &Rig) -> Check {
    let (queue, x, old) = (rig.queue()?, rig.memory(&[1; 8])?, rig.memory(&[0; 8])?);
    rig.stall(&queue)?;
    queue.copy(x.all(), old.all())?;
    queue.fill(&[2], x.all())?;
    queue.write(&[3; 8], x.all())?;
    same(&rig.contents(&queue, &old)?, &[1; 8])?;
    same(&rig.contents(&queue, &x)?, &[3; 8])
}

fn a_long_queue_loses_nothing(rig: &Rig) -> Check {
    let counts: Vec<u32> = (1..=1500).collect();
    let (queue, x, out) = (
        rig.queue()?,
        rig.words(&[0])?,
        rig.words(&vec![0; counts.len()])?,
    );
    rig.stall(&queue)?;
    for (at, count) in counts.iter().enumerate() {
        queue.write(&count.to_ne_bytes(), x.all())?;
        queue.copy(x.all(), out.at(4 * at..4 * at + 4))?;
    }
    same(&rig.words_of(&queue, &out)?, &counts)
}

fn a_stream_can_move_to_another_thread(rig: &Rig) -> Check {
    let (queue, x) = (rig.queue()?, rig.memory(&[0; 8])?);
    rig.stall(&queue)?;
    queue.fill(&[1], x.all())?;
    let (device, moved) = (rig.device().clone(), x.clone());
    let thread = rig.host.thread(move || {
        drop((device.allocate(16)?, device.allocate_pinned(16)?));
        queue.fill(&[2], moved.at(4..8))?;
        queue.sync()?;
        Ok(queue)
    })?;
    same(
        &rig.contents(&thread.join()?, &x)?,
        &[1, 1, 1, 1, 2, 2, 2, 2],
    )
}

fn any_name_and_priority_make_a_stream(rig: &Rig) -> Check {
    let long = "x".repeat(10_000);
    let priorities = [Priority::Normal, Priority::High, Priority::Highest];
    for (name, priority) in ["", "nul\0 \"quote\" %s\n流", &long]
        .into_iter()
        .zip(priorities)
    {
        let mut descriptor = StreamDescriptor::new(name);
        descriptor.priority = priority;
        let queue = rig.queue_on(0, &descriptor)?;
        let out = late_sevens(rig, &queue)?;
        queue.sync()?;
        same(&out.peek()?, &[7; 16])?;
    }
    Ok(())
}

/// Shows how much the other cases prove: where this is unsupported, no missing wait could show.
fn the_gate_holds_a_stream_after_the_calls_return(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    for _ in 0..10 {
        let out = late_sevens(rig, &queue)?;
        let event = queue.record()?;
        if !event.is_done()? {
            event.wait()?;
            ensure!(event.is_done()?, "an event is not done after its wait");
            return same(&out.peek()?, &[7; 16]);
        }
    }
    Err(Stop::Unsupported(
        "work is complete by the first poll of its event".into(),
    ))
}

fn a_host_wait_covers_all_earlier_work(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    // The second round catches an event that is the first one over again.
    for _ in 0..2 {
        let out = late_sevens(rig, &queue)?;
        queue.sync()?;
        same(&out.peek()?, &[7; 16])?;
    }
    Ok(())
}

fn polling_alone_sees_work_complete_and_never_early(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    let out = late_sevens(rig, &queue)?;
    let event = queue.record()?;
    rig.host.poll(|| event.is_done())?;
    same(&out.peek()?, &[7; 16])
}

fn a_complete_event_stays_complete(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    late_sevens(rig, &queue)?;
    let first = queue.record()?;
    first.wait()?;
    late_sevens(rig, &queue)?;
    let second = queue.record()?;
    ensure!(
        first.is_done()? && first.is_done()?,
        "later work undid a complete event"
    );
    first.wait()?;
    Ok(second.wait()?)
}

fn an_event_of_an_empty_stream_completes(rig: &Rig) -> Check {
    let (a, b) = (rig.queue()?, rig.queue()?);
    let event = a.record()?;
    b.wait(&*event)?;
    a.wait(&*event)?;
    rig.host.poll(|| event.is_done())?;
    Ok(a.sync().and(b.sync())?)
}

fn a_read_after_a_wait_sees_the_write(rig: &Rig) -> Check {
    let (a, b) = (rig.queue()?, rig.queue()?);
    let (x, out) = (rig.memory(&[0; 8])?, rig.pinned(&[0; 8])?);
    // The second round catches a stream that waits for each other stream only once.
    for value in [1, 2] {
        rig.stall(&a)?;
        a.fill(&[value], x.all())?;
        b.follow(&a)?;
        b.copy(x.all(), out.all())?;
        b.sync()?;
        same(&out.peek()?, &[value; 8])?;
    }
    Ok(())
}

fn a_write_after_a_wait_spares_the_earlier_read(rig: &Rig) -> Check {
    let (a, b) = (rig.queue()?, rig.queue()?);
    let (x, old) = (rig.memory(&[1; 8])?, rig.memory(&[0; 8])?);
    rig.stall(&a)?;
    a.copy(x.all(), old.all())?;
    b.follow(&a)?;
    b.write(&[2; 8], x.all())?;
    same(&rig.contents(&b, &x)?, &[2; 8])?;
    same(&rig.contents(&a, &old)?, &[1; 8])
}

fn an_event_covers_its_streams_waits(rig: &Rig) -> Check {
    let (a, b, c) = (rig.queue()?, rig.queue()?, rig.queue()?);
    let out = late_sevens(rig, &a)?;
    b.follow(&a)?;
    c.follow(&b)?;
    c.sync()?;
    same(&out.peek()?, &[7; 16])
}

fn every_one_of_several_waits_counts(rig: &Rig) -> Check {
    let queues = [rig.queue()?, rig.queue()?, rig.queue()?];
    let (last, x, out) = (rig.queue()?, rig.memory(&[0; 12])?, rig.pinned(&[0; 12])?);
    for slow in 0..3 {
        rig.stall(&queues[slow])?;
        for (at, queue) in queues.iter().enumerate() {
            queue.fill(&[slow as u8 + 1], x.at(4 * at..4 * at + 4))?;
            last.follow(queue)?;
        }
        last.copy(x.all(), out.all())?;
        last.sync()?;
        same(&out.peek()?, &[slow as u8 + 1; 12])?;
    }
    Ok(())
}

fn several_streams_can_wait_for_one_event(rig: &Rig) -> Check {
    let (a, b, c, x) = (
        rig.queue()?,
        rig.queue()?,
        rig.queue()?,
        rig.memory(&[0; 8])?,
    );
    rig.stall(&a)?;
    a.fill(&[5], x.all())?;
    let event = a.record()?;
    b.wait(&*event)?;
    c.wait(&*event)?;
    same(&rig.contents(&c, &x)?, &[5; 8])?;
    same(&rig.contents(&b, &x)?, &[5; 8])
}

fn notify(event: &dyn Event) -> Check<Signal> {
    let woken = Signal::default();
    if !event.notify(&woken.waker()) {
        return Err(Stop::Unsupported("events have no `notify`".into()));
    }
    Ok(woken)
}

fn a_notified_waker_is_woken_when_the_work_is_complete(rig: &Rig) -> Check {
    let queue = rig.queue()?;
    let out = late_sevens(rig, &queue)?;
    let event = queue.record()?;
    for woken in [notify(&*event)?, notify(&*event)?] {
        woken.wait(&rig.host, "the waker that `notify` took")?;
        ensure!(
            event.is_done()?,
            "the waker was woken before the work was complete"
        );
    }
    same(&out.peek()?, &[7; 16])
}

fn a_waker_is_woken_for_an_event_that_is_already_complete(rig: &Rig) -> Check {
    let event = rig.queue()?.record()?;
    event.wait()?;
    Ok(notify(&*event)?.wait(&rig.host, "the waker that `notify` took")?)
}

fn a_stream_waits_for_another_devices_event(rig: &Rig) -> Check {
    rig.require(Capability::PeerWaits)?;
    let (here, there) = (rig.queue()?, rig.second_device_queue()?);
    let (x, bridge) = (rig.memory_on(1, &[9; 8])?, rig.pinned(&[0; 8])?);
    let y = rig.memory(&[0; 8])?;
    rig.stall(&there)?;
    there.copy(x.all(), bridge.all())?;
    here.follow(&there)?;
    here.copy(bridge.all(), y.all())?;
    same(&rig.contents(&here, &y)?, &[9; 8])
}

fn dropping_a_stream_cancels_nothing(rig: &Rig) -> Check {
    let (a, b) = (rig.queue()?, rig.queue()?);
    let out = late_sevens(rig, &a)?;
    let event = a.record()?;
    drop(a);
    b.wait(&*event)?;
    b.sync()?;
    ensure!(event.is_done()?, "an event is not done after a wait for it");
    same(&out.peek()?, &[7; 16])
}

fn a_timestamp_is_an_event_too(rig: &Rig) -> Check {
    rig.require(Capability::Timestamps)?;
    let (a, b) = (rig.queue()?, rig.queue()?);
    let out = late_sevens(rig, &a)?;
    a.raw.timestamp()?.wait()?;
    same(&out.peek()?, &[7; 16])?;
    let out = late_sevens(rig, &a)?;
    b.wait(&*a.raw.timestamp()?)?;
    b.sync()?;
    same(&out.peek()?, &[7; 16])
}

/// Three complete timestamps with work between them, and the host's time around them all.
fn timestamps(rig: &Rig) -> Check<([Box<dyn Event>; 3], Duration)> {
    rig.require(Capability::Timestamps)?;
    let (queue, ballast) = (rig.queue()?, rig.blank_on(0, 1 << 20)?);
    let before = rig.host.now();
    let after_work = || -> Check<_> {
        rig.stall(&queue)?;
        queue.fill(&[1], ballast.all())?;
        Ok(queue.raw.timestamp()?)
    };
    let stamps = [after_work()?, after_work()?, after_work()?];
    stamps.iter().try_for_each(|stamp| stamp.wait())?;
    Ok((stamps, rig.host.now() - before))
}

fn time_between_timestamps_covers_the_work_and_fits_the_hosts(rig: &Rig) -> Check {
    let ([start, middle, end], host) = timestamps(rig)?;
    let (first, second) = (middle.since(&*start)?, end.since(&*middle)?);
    let whole = end.since(&*start)?;
    ensure!(
        !first.is_zero() && !second.is_zero(),
        "work took no time: {first:?}, {second:?}"
    );
    let slack = whole / 50 + Duration::from_micros(5);
    ensure!(
        whole.abs_diff(first + second) <= slack,
        "{first:?} and {second:?} make {whole:?}"
    );
    ensure!(
        whole <= host + slack,
        "the device took {whole:?} within the host's {host:?}"
    );
    equal(end.since(&*start)?, whole)
}

fn time_from_a_later_timestamp_is_zero(rig: &Rig) -> Check {
    let ([start, _, end], _) = timestamps(rig)?;
    equal(start.since(&*end)?, Duration::ZERO)?;
    equal(end.since(&*end)?, Duration::ZERO)
}
