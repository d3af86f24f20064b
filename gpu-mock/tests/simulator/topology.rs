//! Which way copies take between devices.

use gpu_core::{Capability, ErrorKind, PeerLevel, PeerPath, Result};
use gpu_mock::{Builder, Link, Mock};

use crate::assert_fails;

/// Device 0 has each path in turn to devices 1 to 6, an unknown one to 7, and no access to 8.
fn machine() -> Builder {
    Mock::builder()
        .devices(9)
        .paths(|_, peer| match peer {
            8 => Some(PeerPath::NvLink),
            _ => PeerPath::ALL.get(peer - 1).copied(),
        })
        .peer_access(|device, peer| (device, peer) != (0, 8))
}

#[test]
fn a_copy_goes_direct_only_with_peer_access_and_within_the_level() -> Result<()> {
    for (level, direct_peers) in [
        (PeerLevel::Never, 0),
        (PeerLevel::UpTo(PeerPath::NvLink), 1),
        (PeerLevel::UpTo(PeerPath::PcieSwitches), 3),
        (PeerLevel::UpTo(PeerPath::AcrossSockets), 6),
        (PeerLevel::Any, 7),
    ] {
        let mock = machine().build();
        let device = mock.device(0)?.with_peer_level(level);
        let stream = device.stream("main")?;
        let x = stream.upload(&[1, 2, 3])?;
        for peer in &mock.devices()?[1..] {
            let before = mock.trace().copies(Link::Peer).count();
            let (mut far, mut back) = (peer.stream("far")?.empty(3)?, stream.empty(3)?);
            stream.copy(&x, &mut far)?;
            stream.copy(&far, &mut back)?;
            assert_eq!(stream.download(&back)?.wait()?, [1, 2, 3]);

            let direct = peer.index() <= direct_peers;
            let copies = mock.trace().copies(Link::Peer).count() - before;
            assert_eq!(copies, 2 * usize::from(direct), "{peer} under {level}");
            assert_eq!(device.route_to(peer)?.direct, direct);
        }
    }
    Ok(())
}

#[test]
fn a_route_has_one_path_both_ways_and_access_for_each_way() -> Result<()> {
    let devices = machine().build().devices()?;
    let route = |from: usize, to: usize| {
        let route = devices[from].route_to(&devices[to])?;
        Ok::<_, gpu_core::Error>((route.path, route.peer_access))
    };
    assert_eq!(route(4, 0)?, (Some(PeerPath::HostBridge), true));
    assert_eq!(route(0, 7)?, (None, true));
    assert_eq!(route(0, 8)?, (Some(PeerPath::NvLink), false));
    assert_eq!(route(8, 0)?, (Some(PeerPath::NvLink), true));

    let lone = devices[0].with_peer_level(PeerLevel::Never);
    assert!(lone.route_to(&devices[0])?.direct);
    let weak = machine().without(Capability::PeerCopies).build();
    assert!(!weak.device(0)?.route_to(&weak.device(1)?)?.peer_access);
    assert_fails(
        devices[0].route_to(&weak.device(1)?),
        ErrorKind::WrongDevice,
        &["shares nothing"],
    );
    Ok(())
}

#[test]
fn each_device_reports_its_own_numa_node_and_rdma() -> Result<()> {
    let builder = Mock::builder()
        .devices(2)
        .numa_nodes(|device| (device == 1).then_some(3))
        .gpudirect_rdma(|device| device == 0);
    let devices = builder.build().devices()?;
    let found = devices
        .iter()
        .map(|device| (device.info().numa_node, device.info().gpudirect_rdma));
    assert_eq!(found.collect::<Vec<_>>(), [(None, true), (Some(3), false)]);
    Ok(())
}
