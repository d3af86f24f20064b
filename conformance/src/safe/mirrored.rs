//! Data that is mirrored on every device.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpu_core::{Buffer, Error, ErrorKind, Mirrored, MirroredProduct, Result, Stream, Waits};

use crate::check::{Check, equal, refused, same};
use crate::host::{Signal, lock};
use crate::lab::{Lab, POLICIES, fetch};

cases! {
    P1: many_threads_cause_one_transfer_for_each_device,
        a_device_that_never_asks_gets_no_copy,
        two_devices_transfer_independently;
    P2: get_orders_each_caller_after_the_transfer_and_does_not_wait,
        the_transfer_does_not_wait_for_the_callers_stream,
        a_later_get_costs_no_call;
    P3: a_failure_or_a_panic_publishes_nothing,
        a_waiting_thread_tries_again_when_the_first_fails,
        a_product_that_needs_itself_is_refused,
        a_product_may_use_another;
    P4: readers_of_a_replaced_table_each_see_their_own_version,
        a_version_is_freed_with_its_last_holder;
}

type Hook = Box<dyn Fn(&Stream, usize) -> Result<()> + Send + Sync>;

/// A table that runs a hook, with the number of the attempt, before each upload.
struct Table {
    values: Vec<u32>,
    attempts: AtomicUsize,
    hook: Hook,
}

impl MirroredProduct for Table {
    type OnDevice = Buffer<u32>;

    fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
        (self.hook)(stream, self.attempts.fetch_add(1, Ordering::SeqCst))?;
        stream.upload(&self.values)
    }
}

fn hooked(
    values: &[u32],
    hook: impl Fn(&Stream, usize) -> Result<()> + Send + Sync + 'static,
) -> Mirrored<Table> {
    Mirrored::new(Table {
        values: values.to_vec(),
        attempts: AtomicUsize::new(0),
        hook: Box::new(hook),
    })
}

fn table(values: &[u32]) -> Mirrored<Table> {
    hooked(values, |_, _| Ok(()))
}

fn attempts(table: &Mirrored<Table>) -> usize {
    table.host().attempts.load(Ordering::SeqCst)
}

#[track_caller]
fn holds(table: &Mirrored<Table>, stream: &Stream) -> Check {
    same(&fetch(stream, table.get(stream)?)?, &table.host().values)
}

fn many_threads_cause_one_transfer_for_each_device(lab: &Lab<2>) -> Check {
    let (host, devices) = (lab.host.clone(), lab.devices.clone());
    let table = hooked(&[1, 2, 3], move |_, _| host.sleep(Duration::from_millis(2)));
    let shared = table.clone();
    lab.host.threads(8, move |thread| {
        holds(
            &shared,
            &devices[thread % 2]
                .with_waits(Waits::Explicit)
                .stream("reader")?,
        )
    })?;
    equal(attempts(&table), 2)
}

fn a_device_that_never_asks_gets_no_copy(lab: &Lab<2>) -> Check {
    let table = table(&[1]);
    equal(attempts(&table), 0)?;
    holds(&table, &lab.devices[1].stream("reader")?)?;
    equal((attempts(&table), lab.taps[0].total()), (1, 0))
}

fn two_devices_transfer_independently(lab: &Lab<2>) -> Check {
    let [first, second] = lab.stream_on_each(Waits::Inferred)?;
    let (host, [begun, go]) = (lab.host.clone(), [Signal::default(), Signal::default()]);
    let (beginning, going) = (begun.clone(), go.clone());
    let table = hooked(&[1], move |_, attempt| {
        beginning.set();
        if attempt == 0 {
            going.wait(&host, "the other device's transfer")
        } else {
            Ok(())
        }
    });
    let shared = table.clone();
    let slow = lab.host.thread(move || holds(&shared, &first))?;
    begun.wait(&lab.host, "the first transfer")?;
    holds(&table, &second)?;
    go.set();
    slow.join()
}

fn get_orders_each_caller_after_the_transfer_and_does_not_wait(lab: &Lab) -> Check {
    for waits in POLICIES {
        let ([a, b, apart], hold) = (lab.streams(waits)?, Arc::new(Mutex::new(None)));
        let slot = hold.clone();
        let table = hooked(&[4, 5], move |stream, _| {
            stream.hold().map(|hold| *lock(&slot) = Some(hold))
        });
        let downloads = [a.download(table.get(&a)?)?, b.download(table.get(&b)?)?];
        ensure!(
            !downloads[0].is_done()? && !downloads[1].is_done()?,
            "a read overtook the transfer"
        );
        apart.sync()?;
        let hold = lock(&hold).take();
        drop(hold);
        downloads
            .into_iter()
            .try_for_each(|download| same(&download.wait()?, &[4, 5]))?;
    }
    Ok(())
}

fn the_transfer_does_not_wait_for_the_callers_stream(lab: &Lab) -> Check {
    let ([held, free], table) = (lab.streams(Waits::Explicit)?, table(&[6]));
    let _hold = held.hold()?;
    table.get(&held)?;
    holds(&table, &free)
}

fn a_later_get_costs_no_call(lab: &Lab) -> Check {
    let (stream, table) = (lab.stream()?, table(&[1]));
    let first = table.get(&stream)?;
    let (calls, clone) = (lab.tap().total(), table.clone());
    ensure!(
        std::ptr::eq(first, clone.get(&stream)?),
        "a clone has a copy of its own"
    );
    equal(lab.tap().total(), calls)
}

fn a_failure_or_a_panic_publishes_nothing(lab: &Lab) -> Check {
    let stream = lab.stream()?;
    let table = hooked(&[7], |_, attempt| match attempt {
        0 => Err(Error::other("planned")),
        1 => resume_unwind(Box::new("planned")),
        _ => Ok(()),
    });
    refused(table.get(&stream), ErrorKind::Other, &["planned"])?;
    ensure!(
        catch_unwind(AssertUnwindSafe(|| table.get(&stream))).is_err(),
        "the panic was swallowed"
    );
    holds(&table, &stream)?;
    equal(attempts(&table), 3)
}

fn a_waiting_thread_tries_again_when_the_first_fails(lab: &Lab) -> Check {
    let (host, device) = (lab.host.clone(), lab.device().clone());
    let table = hooked(&[8], move |_, attempt| {
        host.sleep(Duration::from_millis(2))?;
        if attempt == 0 {
            Err(Error::other("planned"))
        } else {
            Ok(())
        }
    });
    let shared = table.clone();
    let failed = lab.host.threads(4, move |_| {
        Ok(shared.get(&device.stream("reader")?).is_err())
    })?;
    equal(
        (
            failed.iter().filter(|&&failed| failed).count(),
            attempts(&table),
        ),
        (1, 2),
    )?;
    holds(&table, &lab.stream()?)
}

fn a_product_that_needs_itself_is_refused(lab: &Lab) -> Check {
    let own = Arc::new(Mutex::new(None::<Mirrored<Table>>));
    let slot = own.clone();
    let table = hooked(&[9], move |stream, _| {
        let own = lock(&slot).take();
        own.map_or(Ok(()), |own| own.get(stream).map(drop))
    });
    *lock(&own) = Some(table.clone());
    let stream = lab.stream()?;
    refused(table.get(&stream), ErrorKind::Deadlock, &["Table"])?;
    holds(&table, &stream)
}

fn a_product_may_use_another(lab: &Lab) -> Check {
    struct Copied(Mirrored<Table>);
    impl MirroredProduct for Copied {
        type OnDevice = Buffer<u32>;

        fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
            let mut copy = stream.empty(2)?;
            stream.copy(self.0.get(stream)?, &mut copy).map(|()| copy)
        }
    }
    let ([stream], copied) = (
        lab.streams(Waits::Explicit)?,
        Mirrored::new(Copied(table(&[1, 2]))),
    );
    same(&fetch(&stream, copied.get(&stream)?)?, &[1, 2])
}

fn readers_of_a_replaced_table_each_see_their_own_version(lab: &Lab) -> Check {
    let [held, slow, fresh] = lab.streams(Waits::Explicit)?;
    let mut current = table(&[1; 40]);
    let hold = held.hold()?;
    lab.stall(&slow)?;
    let old = [
        held.download(current.get(&held)?)?,
        slow.download(current.get(&slow)?)?,
    ];
    for len in [50, 60] {
        current = table(&vec![len; len as usize]);
        holds(&current, &fresh)?;
    }
    drop(hold);
    old.into_iter()
        .try_for_each(|download| same(&download.wait()?, &[1; 40]))
}

fn a_version_is_freed_with_its_last_holder(lab: &Lab) -> Check {
    let (stream, pool, table) = (lab.stream()?, lab.device().pool(), table(&[1; 64]));
    let (hold, clone) = (stream.hold()?, table.clone());
    let download = stream.download(table.get(&stream)?)?;
    drop(table);
    equal(pool.stats().buffers, 1)?;
    drop(clone);
    equal((pool.stats().buffers, pool.trim()), (0, 0))?;
    drop(hold);
    same(&download.wait()?, &[1; 64])?;
    equal(pool.trim(), 256)
}
