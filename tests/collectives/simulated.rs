//! Ranks in one process, on the simulator's own collectives and through the host.

use std::time::Duration;

use gpulane::mock::{Builder, Mock};
use gpulane::{Collective, CommunicatorOptions, Reduce, Result, Stream};

pub fn simulator(size: usize, through_host: bool) -> Builder {
    let builder = Mock::builder().devices(size).schedules(8);
    if through_host {
        builder.without_collectives()
    } else {
        builder
    }
}

/// Runs `test` under several schedules, on both paths for the data.
pub fn on_both_paths(
    size: usize,
    test: impl Fn(&[(Collective, Stream)]) -> Result<()> + Sync,
) -> Result<()> {
    for through_host in [false, true] {
        simulator(size, through_host).check(|mock| test(&ranks(mock, 600)?));
    }
    Ok(())
}

pub fn ranks(mock: &Mock, timeout_seconds: u64) -> Result<Vec<(Collective, Stream)>> {
    let options = CommunicatorOptions::default().with_timeout(Duration::from_secs(timeout_seconds));
    Collective::connect(&mock.devices()?, &options)?
        .into_iter()
        .map(|rank| Ok((rank.clone(), rank.device().stream("main")?)))
        .collect()
}

pub fn sum(
    rank: &Collective,
    stream: &Stream,
    values: &[i32],
) -> Result<gpulane::Pending<Vec<i32>>> {
    let mut buffer = stream.upload(values)?;
    rank.all_reduce(stream, &mut buffer, Reduce::Sum)?;
    stream.download(&buffer)
}
