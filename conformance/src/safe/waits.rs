//! What inferred waits cost.

use gpu_core::{Capability, Result, Waits};

use crate::Subject;
use crate::check::{Check, equal, same};
use crate::lab::{Lab, POLICIES, fetch};
use crate::probe::Call;

cases! {
    O5: an_inferred_wait_does_not_reach_a_later_hold,
        an_inferred_wait_does_not_reach_a_later_wait,
        work_on_one_stream_costs_one_call_each,
        accesses_that_are_already_ordered_cost_no_call,
        one_wait_serves_all_the_conflicts_with_one_stream,
        the_backend_gets_the_waits_that_it_claims_and_no_others,
        a_finished_access_needs_no_wait,
        a_buffer_gets_events_of_its_own_only_while_it_crosses_streams;
}

fn an_inferred_wait_does_not_reach_a_later_hold(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let mut x = a.empty(1)?;
    lab.slow_fill(&a, &mut x, 1)?;
    let _hold = a.hold()?;
    same(&fetch(&b, &x)?, &[1])
}

fn an_inferred_wait_does_not_reach_a_later_wait(lab: &Lab) -> Check {
    let [a, b, held] = lab.streams(Waits::Inferred)?;
    let _hold = held.hold()?;
    let (x, stuck) = (a.upload(&[1u8])?, held.upload(&[2u8])?);
    a.copy(&stuck, &mut a.empty(1)?)?;
    let y = b.upload(&[3u8])?;
    b.wait(&held.record()?)?;
    let reader = lab.stream()?;
    same(
        &[fetch(&reader, &x)?, fetch(&reader, &y)?].concat(),
        &[1, 3],
    )
}

fn work_on_one_stream_costs_one_call_each(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let (mut x, mut y) = (stream.zeros::<u32>(8)?, stream.zeros(8)?);
    let before = lab.tap().total();
    for value in 0..50 {
        stream.fill(&mut x, value)?;
        stream.copy(x.slice(2..)?, y.slice_mut(..6)?)?;
    }
    equal(lab.tap().total() - before, 100)
}

fn accesses_that_are_already_ordered_cost_no_call(lab: &Lab) -> Check {
    for waits in POLICIES {
        let [a, b, c] = lab.streams(waits)?;
        let (mut x, mut y) = (a.zeros::<u32>(8)?, c.zeros(8)?);
        let event = a.record()?;
        b.wait(&event)?;
        c.wait(&b.record()?)?;
        let before = lab.tap().total();
        c.wait(&event)?;
        c.copy(&x, &mut y)?;
        c.fill(&mut x, 1)?;
        equal(lab.tap().total() - before, 2)?;
    }
    Ok(())
}

fn one_wait_serves_all_the_conflicts_with_one_stream(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let (mut x, mut y) = (a.empty::<u32>(8)?, a.empty(8)?);
    for at in 0..8 {
        a.fill(x.slice_mut(at..=at)?, at as u32)?;
        a.record()?;
    }
    a.fill(&mut y, 0)?;
    b.copy(&x, &mut y)?;
    b.copy(&x, &mut y)?;
    equal(lab.tap().count(Call::Wait), 1)?;
    same(&fetch(&b, &y)?, &[0, 1, 2, 3, 4, 5, 6, 7])?;

    // This time the call's last argument has the older conflict.
    a.fill(&mut y, 0)?;
    a.record()?;
    a.fill(&mut x, 9)?;
    b.copy(&x, &mut y)?;
    equal(lab.tap().count(Call::Wait), 2)
}

fn a_finished_access_needs_no_wait(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let (mut x, event) = (a.zeros::<u32>(8)?, a.record()?);
    event.wait()?;
    let before = lab.tap().total();
    b.fill(&mut x, 1)?;
    b.wait(&event)?;
    ensure!(event.is_done()?, "an event is not done after its wait");
    equal(lab.tap().total() - before, 1)
}

fn a_buffer_gets_events_of_its_own_only_while_it_crosses_streams(lab: &Lab) -> Check {
    let [a, b] = lab.streams(Waits::Inferred)?;
    let events = |call: &mut dyn FnMut() -> Result<()>| -> Result<usize> {
        let before = lab.tap().count(Call::Record);
        (0..50).try_for_each(|_| call())?;
        Ok(lab.tap().count(Call::Record) - before)
    };
    let (mut other, mut x) = (a.zeros::<u8>(4)?, a.zeros::<u8>(4)?);
    // The write was the stream's last work, so the wait for it took on nothing else.
    fetch(&b, &x)?;
    equal(events(&mut || a.fill(&mut x, 1))?, 0)?;

    a.fill(&mut other, 1)?;
    fetch(&b, &x)?;
    equal(events(&mut || a.copy(&x, &mut other))?, 0)?;
    // Each wait that such an event serves earns more of them.
    for value in 0..20 {
        a.fill(&mut x, value)?;
        fetch(&b, &x)?;
    }
    let after_writes = events(&mut || a.fill(&mut x, 2))?;
    ensure!(
        (6..=16).contains(&after_writes),
        "50 writes made {after_writes} events"
    );

    // The host waits for reads of pinned memory too.
    let mut pinned = lab.device().pinned::<u8>(4)?;
    a.copy(&pinned, &mut other)?;
    a.fill(&mut other, 1)?;
    pinned.write()?;
    let after_reads = events(&mut || a.copy(&pinned, &mut other))?;
    ensure!(
        (6..=16).contains(&after_reads),
        "50 uploads made {after_reads} events"
    );
    Ok(())
}

fn the_backend_gets_the_waits_that_it_claims_and_no_others(subject: &Subject) -> Check {
    for lab in Lab::<2>::both(subject)? {
        let [here, there] = lab.stream_on_each(Waits::Inferred)?;
        let peer_waits = usize::from(lab.device().supports(Capability::PeerWaits));
        for (other, waits) in [(lab.stream()?, 1), (there, 1 + peer_waits)] {
            let _x = other.zeros::<u8>(1)?;
            here.wait(&other.record()?)?;
            here.sync()?;
            equal(lab.tap().count(Call::Wait), waits)?;
        }
    }
    Ok(())
}
