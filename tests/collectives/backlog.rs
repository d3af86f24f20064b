//! Long runs: what a communicator keeps of its calls, and a host that is far ahead of its devices.

use std::time::Duration;

use gpulane::mock::{Link, Mock};
use gpulane::{Collective, CommunicatorOptions, ErrorKind, Reduce, Result};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};

pub fn tests() -> Vec<Trial> {
    tests![
        a_call_that_has_ended_keeps_no_memory,
        a_backlog_that_moves_outlasts_the_timeout_and_one_that_stops_does_not,
    ]
}

fn a_call_that_has_ended_keeps_no_memory() -> Result<()> {
    let mock = Mock::builder().memory(3 << 20).build();
    let world = Collective::local(&mock.devices()?)?.remove(0);
    let stream = world.device().stream("main")?;
    world.all_reduce(&stream, &mut stream.zeros::<u8>(1 << 20)?, Reduce::Sum)?;
    stream.sync()?;
    stream.empty::<u8>(3 << 20).map(drop)
}

fn a_backlog_that_moves_outlasts_the_timeout_and_one_that_stops_does_not() -> Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let slow = Mock::builder().devices(2).latency(Link::Local, SECOND);
    for builder in [slow.clone(), slow.without_collectives()] {
        builder.schedules(3).check(|mock| {
            let options = CommunicatorOptions::default().with_timeout(4 * SECOND);
            let ranks = Collective::connect(&mock.devices()?, &options)?;
            let streams = [mock.device(0)?.stream("a")?, mock.device(1)?.stream("b")?];
            // Each barrier fills a byte first, which takes a second here.
            for (rank, stream) in ranks.iter().zip(&streams) {
                (0..20).try_for_each(|_| rank.barrier(stream))?;
            }
            let moving = streams[0].record()?;
            ranks[0].barrier(&streams[0])?;
            moving.wait()?;
            assert!(mock.now() >= 20 * SECOND);

            mock.sleep(3 * SECOND);
            ranks[0].check()?;
            mock.sleep(2 * SECOND);
            // The timer's own thread needs a turn.
            mock.sleep(SECOND / 100);
            assert_error(ranks[0].check(), ErrorKind::Timeout, &["call 21"]);
            Ok(())
        });
    }
    Ok(())
}
