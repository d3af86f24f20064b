//! Exchanges in which a rank is its own peer.

use gpulane::mock::Mock;
use gpulane::{Collective, ErrorKind, Result};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};

pub fn tests() -> Vec<Trial> {
    tests![
        an_exchange_of_uneven_shares_runs_alone_and_among_three,
        a_send_to_oneself_is_refused_unless_its_receive_matches,
    ]
}

/// Each rank sends `peer + 1` elements to each peer, as a mixture of experts routes its tokens.
fn exchange(world: &Collective) -> Result<()> {
    let (rank, size, stream) = (world.rank(), world.size(), world.device().stream("main")?);
    let outgoing = stream.upload(&vec![rank as u32; size])?;
    let mut incoming = stream.empty::<u32>(size * (rank + 1))?;
    world.group(&stream, |group| {
        (0..size).try_for_each(|peer| {
            group.send(outgoing.slice(..=peer)?, peer)?;
            group.receive(
                incoming.slice_mut(peer * (rank + 1)..(peer + 1) * (rank + 1))?,
                peer,
            )
        })
    })?;
    let expected: Vec<_> = (0..size as u32)
        .flat_map(|peer| vec![peer; rank + 1])
        .collect();
    assert_eq!(stream.download(&incoming)?.wait()?, expected);
    Ok(())
}

fn an_exchange_of_uneven_shares_runs_alone_and_among_three() -> Result<()> {
    for size in [1, 3] {
        let builder = Mock::builder().devices(size).schedules(5);
        for builder in [builder.clone(), builder.without_collectives()] {
            builder.check(|mock| mock.ranks(exchange).into_iter().collect::<Result<()>>());
        }
    }
    Ok(())
}

fn a_send_to_oneself_is_refused_unless_its_receive_matches() -> Result<()> {
    let world = Collective::local(&Mock::builder().build().devices()?)?.remove(0);
    let stream = world.device().stream("main")?;
    let mut x = stream.upload(&[1, 2, 3, 4])?;
    for (to, words) in [(2..3, "same type and length"), (1..3, "same elements")] {
        let outcome = world.group(&stream, |group| {
            group.send(x.slice(..2)?, 0)?;
            group.receive(x.slice_mut(to)?, 0)
        });
        assert_error(outcome, ErrorKind::InvalidArgument, &[words]);
    }
    assert_eq!(stream.download(&x)?.wait()?, [1, 2, 3, 4]);
    Ok(())
}
