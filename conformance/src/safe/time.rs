//! Timestamps.

use std::time::Duration;

use gpu_core::backend::Scheduler;
use gpu_core::{Capability, ErrorKind, Waits};

use crate::check::{Check, equal, refused};
use crate::lab::Lab;

cases! {
    T1: since_waits_for_both_timestamps_and_leaves_out_the_hosts_time,
        timestamps_of_two_streams_share_a_clock,
        since_takes_only_timestamps_of_one_device,
        a_timestamp_is_refused_exactly_where_it_is_not_claimed;
}

const NAP: Duration = Duration::from_millis(20);

fn since_waits_for_both_timestamps_and_leaves_out_the_hosts_time(lab: &Lab) -> Check {
    lab.require(Capability::Timestamps)?;
    let (stream, host, before) = (lab.stream()?, lab.host.clone(), lab.host.now());
    let start = stream.timestamp()?;
    stream.host_fn(move || host.sleep(NAP))?;
    let end = stream.timestamp()?;
    let (elapsed, around) = (end.since(&start)?, lab.host.now() - before);
    ensure!(
        elapsed >= NAP * 9 / 10,
        "a stream that stood still for {NAP:?} took {elapsed:?}"
    );
    ensure!(
        elapsed <= around * 11 / 10,
        "the device took {elapsed:?} within the host's {around:?}"
    );
    lab.host.sleep(NAP)?;
    equal(end.since(&start)?, elapsed)?;
    equal(start.since(&end)?, Duration::ZERO)
}

fn timestamps_of_two_streams_share_a_clock(lab: &Lab) -> Check {
    lab.require(Capability::Timestamps)?;
    let ([a, b], host) = (lab.streams(Waits::Explicit)?, lab.host.clone());
    let start = a.timestamp()?;
    a.host_fn(move || host.sleep(NAP))?;
    b.wait(&a.record()?)?;
    let elapsed = b.timestamp()?.since(&start)?;
    ensure!(
        elapsed >= NAP * 9 / 10,
        "a wait of {NAP:?} took {elapsed:?}"
    );
    Ok(())
}

fn since_takes_only_timestamps_of_one_device(lab: &Lab<2>) -> Check {
    lab.require(Capability::Timestamps)?;
    let [here, there] = lab.stream_on_each(Waits::Inferred)?;
    let (timed, plain) = (here.timestamp()?, here.record()?);
    refused(
        timed.since(&plain),
        ErrorKind::InvalidArgument,
        &["timestamp"],
    )?;
    refused(
        plain.since(&timed),
        ErrorKind::InvalidArgument,
        &["timestamp"],
    )?;
    refused(
        there.timestamp()?.since(&timed),
        ErrorKind::WrongDevice,
        &[],
    )
    .map(drop)
}

fn a_timestamp_is_refused_exactly_where_it_is_not_claimed(lab: &Lab) -> Check {
    let timestamp = lab.stream()?.timestamp();
    if lab.device().supports(Capability::Timestamps) {
        return Ok(timestamp?.wait()?);
    }
    refused(timestamp, ErrorKind::Unsupported, &[]).map(drop)
}
