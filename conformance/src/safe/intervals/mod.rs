//! Products with a version for each interval of validity.

pub(super) mod dependent;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use gpu_core::ErrorKind::{Deadlock, InvalidArgument, Other, Timeout};
use gpu_core::{
    Buffer, Error, Interval, IntervalStore, IntervalStoreBuilder, MirroredProduct, Result, Stream,
    Version, Waits,
};

use crate::check::{Check, equal, refused, same};
use crate::host::{Signal, lock};
use crate::lab::{Lab, fetch};
use crate::probe::Call;

cases! {
    P1: many_threads_cause_one_version_for_each_interval_and_one_copy_for_each_device,
        two_versions_are_produced_independently,
        a_prefetch_produces_and_transfers_ahead_of_demand,
        the_first_use_of_a_version_prefetches_the_next_across_a_gap;
    P3: a_version_that_fails_or_panics_takes_no_place_and_is_tried_again,
        a_failed_prefetch_is_reported_to_the_call_that_needs_the_version,
        a_version_that_needs_itself_is_refused;
    P4: overlapping_empty_and_missing_intervals_are_named,
        a_finders_wrong_answers_are_named,
        the_version_used_least_recently_makes_room,
        freeing_a_version_waits_for_no_stream_and_spoils_no_work,
        at_the_limit_a_call_waits_for_a_version_to_be_dropped,
        a_wait_for_room_ends_with_the_versions_that_are_held,
        a_prefetch_frees_no_version_that_is_in_use,
        any_number_of_prefetches_take_few_threads_and_no_stream,
        threads_with_keys_out_of_order_never_pass_the_limit;
}

type Store = IntervalStore<u32, Table>;

/// What has happened to one store's tables.
#[derive(Default)]
struct Log {
    alive: AtomicUsize,
    most_alive: AtomicUsize,
    /// The start of the interval, and the device.
    transfers: Mutex<Vec<(u32, usize)>>,
}

impl Log {
    fn transfers(&self) -> Vec<(u32, usize)> {
        let mut transfers = lock(&self.transfers).clone();
        transfers.sort_unstable();
        transfers
    }
}

/// Holds the start of its interval.
struct Table(u32, Arc<Log>);

impl Table {
    fn new(start: u32, log: &Arc<Log>) -> Self {
        log.most_alive
            .fetch_max(log.alive.fetch_add(1, SeqCst) + 1, SeqCst);
        Self(start, log.clone())
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.1.alive.fetch_sub(1, SeqCst);
    }
}

impl MirroredProduct for Table {
    type OnDevice = Buffer<u32>;

    fn to_device(&self, stream: &Stream) -> Result<Buffer<u32>> {
        lock(&self.1.transfers).push((self.0, stream.device().index()));
        stream.upload(&[self.0; 64])
    }
}

/// A store with a version for every ten keys below 100.
fn tens<const N: usize>(lab: &Lab<N>) -> IntervalStoreBuilder<u32> {
    let intervals = (0..10).rev().map(|at| 10 * at..10 * at + 10);
    lab.device().interval_store("tens").intervals(intervals)
}

/// Runs `hook` with the start of the interval before it produces a table.
fn hooked(
    builder: IntervalStoreBuilder<u32>,
    hook: impl Fn(u32) -> Result<()> + Send + Sync + 'static,
) -> Result<(Store, Arc<Log>)> {
    let log = Arc::<Log>::default();
    let shared = log.clone();
    let store = builder.build(move |demand| {
        let start = *demand.interval().start();
        hook(start).map(|()| Table::new(start, &shared))
    })?;
    Ok((store, log))
}

fn logged(builder: IntervalStoreBuilder<u32>) -> Result<(Store, Arc<Log>)> {
    hooked(builder, |_| Ok(()))
}

#[track_caller]
fn holds(version: &Version<u32, Table>, stream: &Stream, start: u32) -> Check {
    same(&fetch(stream, version.get(stream)?)?, &[start; 64])
}

/// The starts of the live versions of a store of [`tens`]. Asking makes them the most recent.
fn live(store: &Store) -> Vec<u32> {
    let starts = (0..100).step_by(10);
    starts.filter(|key| store.try_at(key).is_some()).collect()
}

fn many_threads_cause_one_version_for_each_interval_and_one_copy_for_each_device(
    lab: &Lab<2>,
) -> Check {
    let (host, devices) = (lab.host.clone(), lab.devices.clone());
    let (store, log) = hooked(tens(lab), move |_| host.sleep(Duration::from_millis(1)))?;
    equal(
        (store.interval_at(&19)?, store.stats().produced),
        (Some((10..20).into()), 0),
    )?;
    let shared = store.clone();
    lab.host.threads(8, move |thread| {
        let stream = devices[thread % 2]
            .with_waits(Waits::Explicit)
            .stream("events")?;
        [(9, 0), (10, 10), (0, 0), (19, 10)]
            .into_iter()
            .try_for_each(|(key, start)| holds(&shared.at(&key)?, &stream, start))
    })?;
    equal(store.stats().produced, 2)?;
    same(&log.transfers(), &[(0, 0), (0, 1), (10, 0), (10, 1)])
}

fn two_versions_are_produced_independently(lab: &Lab) -> Check {
    let (host, [begun, go]) = (lab.host.clone(), [Signal::default(), Signal::default()]);
    let (beginning, going) = (begun.clone(), go.clone());
    let (store, _) = hooked(tens(lab), move |start| {
        beginning.set();
        if start == 0 {
            going.wait(&host, "the other version")
        } else {
            Ok(())
        }
    })?;
    let shared = store.clone();
    let slow = lab.host.thread(move || Ok(shared.at(&0)?.host().0))?;
    begun.wait(&lab.host, "the first version")?;
    ensure!(
        store.try_at(&0).is_none(),
        "a version is there before it is produced"
    );
    holds(&store.at(&10)?, &lab.stream()?, 10)?;
    go.set();
    equal(slow.join()?, 0)
}

fn a_prefetch_produces_and_transfers_ahead_of_demand(lab: &Lab<2>) -> Check {
    let (host, go) = (lab.host.clone(), Signal::default());
    let going = go.clone();
    let (store, log) = hooked(tens(lab), move |_| {
        going.wait(&host, "the return of `prefetch`")
    })?;
    store.prefetch(&25, &lab.devices[1])?;
    go.set();
    lab.host.poll(|| Ok(!log.transfers().is_empty()))?;
    holds(&store.at(&20)?, &lab.devices[1].stream("events")?, 20)?;
    equal(
        (store.stats().produced, log.transfers()),
        (1, vec![(20, 1)]),
    )?;
    lab.host.poll(|| Ok(store.stats().held == 0))?;
    Ok(())
}

fn the_first_use_of_a_version_prefetches_the_next_across_a_gap(lab: &Lab) -> Check {
    let builder = lab
        .device()
        .interval_store("runs")
        .intervals([0..5, 8..9, 9..12]);
    let ((store, log), stream) = (logged(builder.prefetch_next(true))?, lab.stream()?);
    holds(&store.at(&1)?, &stream, 0)?;
    lab.host
        .poll(|| Ok(log.transfers().len() > 1 && store.stats().held == 0))?;
    // A prefetch is no use, so it sets off no other.
    lab.host.sleep(Duration::from_millis(2))?;
    same(&log.transfers(), &[(0, 0), (8, 0)])?;
    holds(&store.at(&8)?, &stream, 8)?;
    lab.host
        .poll(|| Ok(log.transfers().len() > 2 && store.stats().held == 0))?;
    equal(
        (store.stats().produced, log.transfers()),
        (3, vec![(0, 0), (8, 0), (9, 0)]),
    )
}

fn a_version_that_fails_or_panics_takes_no_place_and_is_tried_again(lab: &Lab) -> Check {
    let attempts = AtomicUsize::new(0);
    let (store, _) = hooked(tens(lab).limit(1), move |_| {
        match attempts.fetch_add(1, SeqCst) {
            0 => Err(Error::other("planned")),
            1 => resume_unwind(Box::new("planned")),
            _ => Ok(()),
        }
    })?;
    refused(store.at(&0), Other, &["planned"])?;
    let panicked = catch_unwind(AssertUnwindSafe(|| store.at(&0))).is_err();
    equal((panicked, store.stats()), (true, Default::default()))?;
    holds(&store.at(&0)?, &lab.stream()?, 0)
}

fn a_failed_prefetch_is_reported_to_the_call_that_needs_the_version(lab: &Lab) -> Check {
    let (tried, attempts) = (Signal::default(), AtomicUsize::new(0));
    let trying = tried.clone();
    let (store, _) = hooked(tens(lab), move |_| {
        let first = attempts.fetch_add(1, SeqCst) == 0;
        trying.set();
        if first {
            resume_unwind(Box::new("planned"));
        }
        Err(Error::other("planned"))
    })?;
    store.prefetch(&0, lab.device())?;
    tried.wait(&lab.host, "the prefetch")?;
    refused(store.at(&0), Other, &["planned"])?;
    Ok(lab.host.poll(|| Ok(store.stats().live == 0))?)
}

fn a_version_that_needs_itself_is_refused(lab: &Lab) -> Check {
    let own = Arc::new(OnceLock::<Store>::new());
    let weak = Arc::downgrade(&own);
    let (store, _) = hooked(tens(lab), move |start| {
        let own = weak.upgrade().and_then(|own| own.get().cloned());
        own.map_or(Ok(()), |own| own.at(&start).map(drop))
    })?;
    own.get_or_init(|| store.clone());
    refused(store.at(&15), Deadlock, &["10..20", "tens"])?;
    drop(own);
    holds(&store.at(&15)?, &lab.stream()?, 10)
}

fn overlapping_empty_and_missing_intervals_are_named(lab: &Lab) -> Check {
    let gains = || lab.device().interval_store::<u32>("gains");
    let open_ended = [Interval::from(5..), (9..12).into()];
    for (builder, words) in [
        (
            gains().intervals([20..30, 1..5, 10..21]),
            &["10..21 and 20..30", "in 20..21"][..],
        ),
        (gains().intervals(open_ended), &["5.. and 9..12"]),
        (gains().intervals([1..2, 1..2]), &["overlap"]),
        (gains().intervals([1..2, 7..7]), &["7..7", "empty"]),
        (gains().changes_at([3, 3]), &["3..3", "empty"]),
        (gains().changes_at([3]).limit(0), &["`limit`"]),
        (gains(), &["no intervals"]),
    ] {
        refused(
            logged(builder),
            InvalidArgument,
            &[words, &["\"gains\""]].concat(),
        )?;
    }
    let (store, _) = logged(gains().intervals([10..20, 30..40]))?;
    let words = [
        "\"gains\" has no interval for 20",
        "before it is 10..20",
        "after it is 30..40",
    ];
    refused(store.at(&20), InvalidArgument, &words)?;
    for key in [9, 29, 40] {
        equal(store.interval_at(&key)?, None)?;
    }
    let (store, _) = logged(gains().changes_at([30, 10]))?;
    equal(*store.at(&29)?.interval(), (10..30).into())?;
    equal(*store.at(&u32::MAX)?.interval(), (30..).into())
}

fn a_finders_wrong_answers_are_named(lab: &Lab) -> Check {
    let (store, _) = logged(lab.device().interval_store("online").finder(|&key| {
        Ok(Some(Interval::from(match key {
            0 => 0..15,
            10..20 => 10..20,
            20 => 15..25,
            30 => 20..30,
            40 => return Ok(None),
            _ => return Err(Error::other("planned")),
        })))
    }))?;
    holds(&store.at(&12)?, &lab.stream()?, 10)?;
    refused(
        store.at(&0),
        InvalidArgument,
        &["10..20 and 0..15", "online"],
    )?;
    refused(store.at(&20), InvalidArgument, &["10..20 and 15..25"])?;
    refused(
        store.at(&30),
        InvalidArgument,
        &["20..30", "does not contain"],
    )?;
    refused(store.at(&40), InvalidArgument, &["no interval for 40"])?;
    refused(store.at(&50), Other, &["planned"])?;
    equal(store.stats().live, 1)
}

fn the_version_used_least_recently_makes_room(lab: &Lab) -> Check {
    let (store, log) = logged(tens(lab).limit(3))?;
    let oldest = store.at(&0)?.clone();
    for key in [10, 20, 10, 30] {
        store.at(&key)?;
    }
    same(&live(&store), &[0, 10, 30])?;
    let stats = store.stats();
    equal((stats.live, stats.held, stats.produced), (3, 1, 4))?;
    equal((store.trim(), log.alive.load(SeqCst)), (2, 1))?;
    drop(store);
    holds(&oldest, &lab.stream()?, 0)?;
    drop(oldest);
    equal(
        (log.alive.load(SeqCst), log.most_alive.load(SeqCst)),
        (0, 3),
    )
}

fn freeing_a_version_waits_for_no_stream_and_spoils_no_work(lab: &Lab) -> Check {
    let ((store, _), [held, slow]) = (logged(tens(lab).limit(1))?, lab.streams(Waits::Explicit)?);
    let (hold, mut downloads) = (held.hold()?, Vec::new());
    for start in (0..50).step_by(10) {
        lab.stall(&slow)?;
        for stream in [&held, &slow] {
            downloads.push((start, stream.download(store.at(&start)?.get(stream)?)?));
        }
        equal(lab.device().pool().stats().buffers, 1)?;
    }
    slow.sync()?;
    drop(hold);
    downloads
        .into_iter()
        .try_for_each(|(start, it)| same(&it.wait()?, &[start; 64]))
}

fn at_the_limit_a_call_waits_for_a_version_to_be_dropped(lab: &Lab) -> Check {
    let (store, log) = logged(tens(lab).limit(1))?;
    let (first, shared) = (store.at(&0)?, store.clone());
    let waiting = lab.host.thread(move || Ok(shared.at(&10)?.host().0))?;
    lab.host.sleep(Duration::from_millis(3))?;
    equal(store.stats().produced, 1)?;
    drop(first);
    equal((waiting.join()?, log.most_alive.load(SeqCst)), (10, 1))
}

fn a_wait_for_room_ends_with_the_versions_that_are_held(lab: &Lab) -> Check {
    for timeout in [Duration::ZERO, Duration::from_millis(2)] {
        let (store, _) = logged(tens(lab).limit(2).timeout(timeout))?;
        let held = (store.at(&0)?, store.at(&10)?, store.at(&11)?);
        let words = ["20..30", "0..10 has 1", "10..20 has 2", file!()];
        refused(store.at(&20), Timeout, &words)?;
        drop(held);
        store.at(&20)?;
    }
    Ok(())
}

fn a_prefetch_frees_no_version_that_is_in_use(lab: &Lab) -> Check {
    let (store, log) = logged(tens(lab).limit(2))?;
    let held = store.at(&0)?;
    store.at(&10)?;
    store.prefetch(&20, lab.device())?;
    lab.host.sleep(Duration::from_millis(5))?;
    equal(store.stats().produced, 2)?;
    drop(held);
    // The hint does nothing while the first is still under way.
    lab.host.poll(|| {
        store.prefetch(&20, lab.device())?;
        Ok(!log.transfers().is_empty())
    })?;
    same(&live(&store), &[10, 20])
}

fn any_number_of_prefetches_take_few_threads_and_no_stream(lab: &Lab) -> Check {
    let (asked, go) = (Arc::new(AtomicUsize::new(0)), Signal::default());
    let (host, asking, going) = (lab.host.clone(), asked.clone(), go.clone());
    let builder = lab.device().interval_store("slow").finder(move |_| {
        asking.fetch_add(1, SeqCst);
        going.wait(&host, "the count of threads")?;
        Ok(Some((0..100).into()))
    });
    let (store, log) = logged(builder.limit(3))?;
    for (keys, threads) in [(1, 1), (20, 3)] {
        (0..20).try_for_each(|at| store.prefetch(&(at % keys), lab.device()))?;
        lab.host.poll(|| Ok(asked.load(SeqCst) >= threads))?;
        lab.host.sleep(Duration::from_millis(3))?;
        equal(asked.load(SeqCst), threads)?;
    }
    go.set();
    lab.host
        .poll(|| Ok(!log.transfers().is_empty() && store.stats().held == 0))?;
    // That is the private one of `to_device`.
    equal(lab.tap().count(Call::Stream), 1)
}

fn threads_with_keys_out_of_order_never_pass_the_limit(lab: &Lab<2>) -> Check {
    let (store, log) = logged(tens(lab).limit(3).prefetch_next(true))?;
    let (shared, devices) = (store.clone(), lab.devices.clone());
    lab.host.threads(8, move |thread| {
        let stream = devices[thread % 2]
            .with_waits(Waits::Explicit)
            .stream("events")?;
        let noise = crate::check::noise(12, (thread * 37) as u8);
        (0..).zip(noise).try_for_each(|(step, noise)| {
            let key = 5 * step + u32::from(noise) % 45;
            holds(&shared.at(&key)?, &stream, key / 10 * 10)
        })
    })?;
    lab.host.poll(|| Ok(store.stats().held == 0))?;
    equal(log.most_alive.load(SeqCst), 3)
}
