//! Versions that are made from the versions of other stores.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gpu_core::ErrorKind::InvalidArgument;
use gpu_core::{
    Buffer, IntervalStore, IntervalStoreBuilder, MirroredProduct, Result, Stream, Version, Waits,
};

use super::{Store, Table, holds, live, logged, tens};
use crate::check::{Check, equal, refused, same};
use crate::lab::{Lab, fetch};

cases! {
    P4: a_dependent_product_changes_whenever_one_of_its_sources_does,
        a_dependency_that_was_not_declared_is_refused,
        a_dependent_product_neither_waits_for_room_nor_takes_any,
        a_dependency_counts_as_a_use_of_its_version,
        a_graph_outlives_the_version_that_it_captured;
}

/// Is finished on the device: it has one buffer for each of its tables, copied from that table's.
struct Copies(Vec<Version<u32, Table>>);

impl MirroredProduct for Copies {
    type OnDevice = Vec<Buffer<u32>>;

    fn to_device(&self, stream: &Stream) -> Result<Self::OnDevice> {
        let copy = |table: &Version<u32, Table>| {
            let mut copy = stream.empty(64)?;
            stream.copy(table.get(stream)?, &mut copy).map(|()| copy)
        };
        self.0.iter().map(copy).collect()
    }
}

fn copies(builder: IntervalStoreBuilder<u32>, of: &[&Store]) -> Result<IntervalStore<u32, Copies>> {
    let of: Vec<Store> = of.iter().map(|&store| store.clone()).collect();
    builder.build(move |demand| {
        let tables = of.iter().map(|store| demand.dependency(store));
        tables.collect::<Result<_>>().map(Copies)
    })
}

#[track_caller]
fn holds_copies(version: &Version<u32, Copies>, stream: &Stream, starts: &[u32]) -> Check {
    let buffers = version.get(stream)?;
    equal(buffers.len(), starts.len())?;
    (buffers.iter().zip(starts))
        .try_for_each(|(it, &start)| same(&fetch(stream, it)?, &[start; 64]))
}

fn a_dependent_product_changes_whenever_one_of_its_sources_does(lab: &Lab) -> Check {
    let (device, [stream]) = (lab.device(), lab.streams(Waits::Explicit)?);
    let (a, log) = logged(tens(lab))?;
    let (b, _) = logged(device.interval_store("odd").intervals([5..13, 13..27]))?;
    let builder = device.interval_store("both").depends_on(&a).depends_on(&b);
    let both = copies(builder.changes_at([0, 15]), &[&a, &b])?;
    for (key, interval, starts) in [
        (12, 10..13, [10, 5]),
        (5, 5..10, [0, 5]),
        (14, 13..15, [10, 13]),
        (19, 15..20, [10, 13]),
        (26, 20..27, [20, 13]),
    ] {
        let version = both.at(&key)?;
        equal(*version.interval(), interval.into())?;
        holds_copies(&version, &stream, &starts)?;
    }
    same(&log.transfers(), &[(0, 0), (10, 0), (20, 0)])?;
    let words = [
        "\"odd\" has no interval for 27",
        "neither has \"both\"",
        "13..27",
    ];
    refused(both.at(&27), InvalidArgument, &words).map(drop)
}

fn a_dependency_that_was_not_declared_is_refused(lab: &Lab) -> Check {
    let (tables, _) = logged(tens(lab))?;
    let builder = lab
        .device()
        .interval_store("stale")
        .intervals([0..10, 10..21]);
    let stale = copies(builder, &[&tables])?;
    holds_copies(&stale.at(&0)?, &lab.stream()?, &[0])?;
    let words = ["10..21", "\"tens\", which changes at 20", "depends_on"];
    refused(stale.at(&10), InvalidArgument, &words).map(drop)
}

fn a_dependent_product_neither_waits_for_room_nor_takes_any(lab: &Lab) -> Check {
    let ((tables, log), stream) = (
        logged(tens(lab).limit(1).timeout(Duration::ZERO))?,
        lab.stream()?,
    );
    let derived = copies(
        lab.device().interval_store("derived").depends_on(&tables),
        &[&tables],
    )?;
    let first = tables.at(&0)?;
    for start in [0, 10, 20] {
        holds_copies(&derived.at(&start)?, &stream, &[start])?;
    }
    drop(first);
    // These are the very tables that the dependent versions keep.
    for start in [20, 10, 0] {
        holds(&tables.at(&start)?, &stream, start)?;
    }
    equal((tables.stats().produced, log.transfers().len()), (3, 3))?;
    equal((derived.trim(), log.alive.load(SeqCst)), (3, 1))
}

fn a_dependency_counts_as_a_use_of_its_version(lab: &Lab) -> Check {
    let (tables, _) = logged(tens(lab).limit(2))?;
    let builder = lab.device().interval_store("derived").depends_on(&tables);
    let derived = copies(builder, &[&tables])?;
    for key in [0, 10, 0, 20] {
        derived.at(&key)?;
        derived.trim();
    }
    same(&live(&tables), &[0, 20])
}

fn a_graph_outlives_the_version_that_it_captured(lab: &Lab) -> Check {
    let ((tables, log), stream) = (logged(tens(lab).limit(1))?, lab.stream()?);
    let builder = lab.device().interval_store("derived").depends_on(&tables);
    let (derived, mut x) = (copies(builder.limit(1), &[&tables])?, stream.zeros(64)?);
    let graph = stream.capture(|s| s.copy(&derived.at(&10)?.get(s)?[0], &mut x))?;
    for start in [20, 30] {
        holds_copies(&derived.at(&start)?, &stream, &[start])?;
    }
    equal(log.alive.load(SeqCst), 1)?;
    stream.replay(&graph)?;
    same(&fetch(&stream, &x)?, &[10; 64])
}
