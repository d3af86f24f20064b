//! The CUDA backend on a fake machine with many GPUs, since a real one with one card has no pairs.

use std::process::Command;

use gpu_testkit::fake_cuda;
use gpulane::cuda::{devices, libraries};
use gpulane::{Collective, CommunicatorOptions, Error, ErrorKind, Meeting, Result};
use libtest_mimic::Trial;

use crate::harness::{assert_error, tests};
use crate::job;

pub fn tests() -> Vec<Trial> {
    tests![
        each_level_of_nvml_is_a_path_and_nvlink_comes_first,
        without_nvml_the_driver_shows_nvlink_and_sockets,
        the_peer_level_setting_decides_the_way_of_a_copy,
        the_options_of_each_communicator_reach_nccl,
        a_rank_stops_nccl_before_it_reports_that_another_failed_to_join,
    ]
}

/// What `program` prints in a child on the fake machine.
pub fn run(program: &str, settings: &[(&str, &str)]) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let [machine, nccl, file] =
        ["m.c", "nccl.c", "machine.so"].map(|name| folder.path().join(name));
    std::fs::write(&machine, include_str!("machine.c"))?;
    std::fs::write(&nccl, include_str!("nccl.c"))?;
    let compiled = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wl,--no-as-needed", "-o"])
        .args([&file, &machine, &nccl, &fake_cuda::driver(&[])])
        .status()?;
    assert!(compiled.success());
    let mut command = Command::new(std::env::current_exe()?);
    let command = job::prepare(&mut command, "cuda", &format!("machine {program}"))
        .envs(["CUDA", "NVML", "NCCL"].map(|name| (format!("GPULANE_LIB{name}"), &file)))
        .envs(settings.iter().copied());
    job::finish(command.spawn()?, false)
}

pub fn run_as_child(program: &str) -> Result<()> {
    match program {
        "routes" => print_routes(),
        "copy" => print_way_of_copy(),
        "options" => connect_with_options(),
        "no network" => join_on_no_network(),
        _ => crate::stuck::run_as_child(program),
    }
}

fn print_routes() -> Result<()> {
    let devices = devices()?;
    for peer in &devices[1..] {
        let (route, info) = (devices[0].route_to(peer)?, peer.info());
        assert_eq!(route, peer.route_to(&devices[0])?);
        let path = route.path.map_or("?".into(), |path| path.to_string());
        let (access, node, rdma) = (route.peer_access, info.numa_node, info.gpudirect_rdma);
        println!("{peer} {path}, access {access}, node {node:?}, RDMA {rdma}");
    }
    match libraries::nvml() {
        Ok(found) => println!("version {}", found.version),
        Err(error) => println!("{error:?}"),
    }
    Ok(())
}

fn paths(output: &str) -> Vec<&str> {
    let rows = output.lines().filter(|line| line.starts_with("cuda:"));
    rows.filter_map(|row| row.split([' ', ',']).nth(1))
        .collect()
}

fn each_level_of_nvml_is_a_path_and_nvlink_comes_first() -> Result<()> {
    let output = run("routes", &[])?;
    let expected = ["NVL", "PIX", "PIX", "PXB", "PHB", "NODE", "SYS", "?"];
    assert_eq!(paths(&output), expected);
    for line in [
        "cuda:1 NVL, access true, node Some(0), RDMA true",
        "cuda:7 SYS, access false, node Some(1), RDMA true",
        "cuda:8 ?, access true, node None, RDMA false",
        "version 12.550.1",
    ] {
        assert!(output.contains(line), "{output}");
    }
    Ok(())
}

fn without_nvml_the_driver_shows_nvlink_and_sockets() -> Result<()> {
    for (setting, words) in [
        (
            ("GPULANE_LIBNVML", "/nowhere"),
            "comes with NVIDIA's driver",
        ),
        (("FAKE_NVML_MISMATCH", "1"), "cannot start"),
    ] {
        let output = run("routes", &[setting])?;
        assert_eq!(paths(&output), ["NVL", "?", "?", "?", "?", "?", "SYS", "?"]);
        assert!(
            output.contains("Unavailable: NVML") && output.contains(words),
            "{output}"
        );
    }
    Ok(())
}

fn print_way_of_copy() -> Result<()> {
    let devices = devices()?;
    let (here, there) = (devices[0].stream("here")?, devices[1].stream("there")?);
    // Long enough for a copy through the host to take several turns.
    let values: Vec<u32> = (0..5 << 20).collect();
    let mut far = there.empty(values.len())?;
    here.copy(&here.upload(&values)?, &mut far)?;
    assert!(there.download(&far)?.wait()? == values);
    // SAFETY: this is our own library, already loaded, and the function has this type.
    let enabled = unsafe {
        let driver = libloading::Library::new(libraries::driver()?.path).map_err(Error::other)?;
        let count = driver.get::<extern "C" fn() -> i32>("fakePeers");
        count.map_err(Error::other)?()
    };
    println!("{}", if enabled > 0 { "direct" } else { "host" });
    Ok(())
}

fn the_peer_level_setting_decides_the_way_of_a_copy() -> Result<()> {
    let way = |level| run("copy", &[("GPULANE_PEER_LEVEL", level)]);
    // Only a level that names a path has to wait for NVML to start.
    assert_eq!(way("")?, "direct\n");
    assert_eq!(way("Never")?, "host\n");
    let bounded = way("nvl")?;
    assert!(bounded.contains("direct") && bounded.contains("NVML starts"));
    let parts = ["InvalidArgument: GPULANE_PEER_LEVEL", "never, NVL, PIX"];
    assert_error(way("near"), ErrorKind::Other, &parts);
    Ok(())
}

fn connect_with_options() -> Result<()> {
    let devices = &devices()?[..2];
    let plain = Collective::local(devices)?;
    let mut options = CommunicatorOptions::default()
        .with_network("IB")
        .with_channels(2..=8)
        .with_blocking(true);
    let tuned = Collective::connect(devices, &options)?;
    tuned[1].regroup(&[1])?;
    (options.network, options.min_channels, options.blocking) = (None, None, false);
    plain[0].regroup_with(&[0], &options).map(drop)
}

fn the_options_of_each_communicator_reach_nccl() -> Result<()> {
    for settings in [&[][..], &[("NCCL_COMM_BLOCKING", "1")]] {
        assert_eq!(
            run("options", settings)?.lines().collect::<Vec<_>>(),
            [
                "rank 0 of 2: blocking 0, network unset",
                "rank 1 of 2: blocking 0, network unset",
                "rank 0 of 2: blocking 1, network IB, at least 2, at most 8",
                "rank 1 of 2: blocking 1, network IB, at least 2, at most 8",
                "rank 0 of 1: blocking 1, network IB, at least 2, at most 8",
                "rank 0 of 1: blocking 0, network unset, at most 8",
            ]
        );
    }
    Ok(())
}

fn join_on_no_network() -> Result<()> {
    let (devices, meeting) = (devices()?, Meeting::open("127.0.0.1:0")?);
    let options = CommunicatorOptions::default().with_network("Pigeons");
    let invitation = meeting.invitation().clone();
    std::thread::scope(|scope| {
        scope.spawn(|| meeting.start(&devices[0], 2, &options));
        let joined = Collective::join(&devices[1], 1, 2, &invitation, &options);
        let parts = ["rank 0 has failed: cannot connect over the network \"Pigeons\""];
        assert_error(joined, ErrorKind::PeerLost, &parts);
        println!("rank 1 returns");
    });
    Ok(())
}

fn a_rank_stops_nccl_before_it_reports_that_another_failed_to_join() -> Result<()> {
    let output = run("no network", &[])?;
    assert!(
        output.ends_with("aborted in state 7\nrank 1 returns\n"),
        "{output}"
    );
    Ok(())
}
