//! A process for each rank: on the simulator through the host, and on CUDA through NCCL.

use std::process::Command;
use std::time::{Duration, SystemTime};

use gpulane::cuda::libraries::Found;
use gpulane::{Collective, CommunicatorOptions, ErrorKind, Placement, Reduce, Result, Stream};
use libtest_mimic::Trial;

use crate::harness::{assert_error, is_installed, needing, needing_gpu, test};
use crate::model::Case;
use crate::{float8, job, local};

// The names of these choose a setting, in `run_as_rank`.
use {
    a_replay_matches_calls_that_are_made_one_by_one as over_sockets_a_replay_matches_calls_that_are_made_one_by_one,
    every_operation_is_right as over_sockets_every_operation_is_right,
    every_operation_is_right as with_no_nccl_every_operation_is_right,
};

type Program = fn(Collective, Stream) -> Result<()>;

macro_rules! programs {
    ($($name:ident: $sizes:expr),* $(,)?) => { &[$((stringify!($name), $name, &$sizes)),*] };
}

const PROGRAMS: &[(&str, Program, &[usize])] = programs![
    every_operation_is_right: [1, 2, 4],
    a_group_reduces_many_tensors_and_unchecked_calls_follow: [2],
    a_mismatch_is_reported_on_all_ranks: [2, 4],
    a_rank_that_is_killed_is_named_and_the_rest_regroup: [2, 4],
    a_rank_that_exits_with_no_teardown_holds_nobody_up: [2],
    a_rank_that_exits_with_a_live_graph_holds_nobody_up: [2],
    a_rank_that_never_calls_is_named_at_the_deadline: [3],
    communicators_used_in_opposite_orders_time_out: [2],
    a_split_makes_communicators_of_its_own: [4],
    ranks_that_ask_for_other_channels_get_a_mismatch: [2],
    floats_of_8_bits_reduce_and_saturate: [2],
    unchecked_every_operation_is_right: [2],
    unchecked_a_rank_that_never_calls_is_named_at_the_deadline: [2],
    over_sockets_every_operation_is_right: [2],
    over_sockets_a_replay_matches_calls_that_are_made_one_by_one: [3],
    a_replay_matches_calls_that_are_made_one_by_one: [2],
    with_no_nccl_every_operation_is_right: [1, 2],
];

/// Each launcher's command, and its flags before the program.
const LAUNCHERS: [(&str, &[&str]); 3] = [
    (
        "mpirun.openmpi",
        &["--allow-run-as-root", "--oversubscribe", "-np", "3"],
    ),
    ("mpirun.mpich", &["-np", "3"]),
    (
        "torchrun",
        &[
            "--no-python",
            "--master-addr=127.0.0.1",
            "--nproc-per-node=3",
        ],
    ),
];

pub fn tests() -> Vec<Trial> {
    let mut trials = Vec::new();
    for &(name, _, sizes) in PROGRAMS {
        for &size in sizes {
            let on = |backend| {
                test(
                    format!("processes::{backend}::{name}::{size}_ranks"),
                    move || run_job(backend, name, size),
                )
            };
            let mut cuda = needing_gpu(on("cuda"));
            if name.starts_with("floats_of_8_bits") && !cuda.has_ignored_flag() {
                let is_new = |nccl: Found| {
                    nccl.version
                        .split('.')
                        .flat_map(str::parse::<u32>)
                        .ge([2, 24])
                };
                cuda = needing(
                    cuda,
                    "NCCL 2.24",
                    gpulane::cuda::libraries::nccl().is_ok_and(is_new),
                );
            }
            trials.extend([on("mock"), cuda]);
        }
    }
    trials.push(needing_gpu(test(
        "processes::cuda::nccl_uses_the_network_and_the_channels_that_are_asked_for",
        nccl_uses_the_network_and_the_channels_that_are_asked_for,
    )));
    for (launcher, flags) in LAUNCHERS {
        let trial = test(
            format!("processes::two_jobs_of_{launcher}_on_one_host_do_not_meet"),
            move || launch_twice(launcher, flags),
        );
        // PyTorch is too large for CI, and is found where a GPU is.
        let trial = needing(trial, launcher, is_installed(launcher));
        trials.push(if launcher == "torchrun" {
            needing_gpu(trial)
        } else {
            trial
        });
    }
    trials
}

fn run_job(backend: &str, program: &str, size: usize) -> Result<()> {
    let outputs = job::run(
        backend,
        program,
        size,
        program.contains("killed").then_some(1),
    )?;
    // For the reader: how long the survivors took to learn of a death. No test depends on it.
    let time = |output: &String| {
        output
            .lines()
            .find_map(|line| line.strip_prefix("at ")?.parse::<f64>().ok())
    };
    if let Some((died, learnt)) = outputs
        .get(1)
        .and_then(time)
        .zip(outputs.iter().filter_map(time).reduce(f64::max))
    {
        println!(
            "{backend}, {size} ranks: the last survivor had its error {:.2} s after the death",
            learnt - died
        );
    }
    Ok(())
}

fn launch_twice(launcher: &str, flags: &[&str]) -> Result<()> {
    let start = |job: usize| {
        let mut command = Command::new(launcher);
        command
            .args(flags)
            .args((launcher == "torchrun").then(|| format!("--master-port={}", 29611 + job)));
        // A script in between, as many jobs have. The `exit` keeps the shell from replacing itself.
        command
            .args(["sh", "-c", "\"$0\"; exit $?"])
            .arg(std::env::current_exe()?);
        // Two of Open MPI's launchers that start together trip over each other's session folders.
        let folder = tempfile::tempdir()?;
        command.env("OMPI_MCA_orte_tmpdir_base", folder.path());
        job::prepare(&mut command, "mock", &format!("sum of {}", job + 1))
            .spawn()
            .map(|child| (child, folder))
    };
    for ((child, _folder), sum) in [start(0)?, start(1)?].into_iter().zip([3, 6]) {
        let output = job::finish(child, false)?;
        for rank in 0..3 {
            assert!(
                output.contains(&format!("rank {rank} of 3 on mock:{} has {sum}", rank % 2)),
                "{output}"
            );
        }
    }
    Ok(())
}

pub fn run_as_rank(program: &str) -> Result<()> {
    // NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    let host = format!("rank-{}", Placement::from_settings()?.rank);
    // SAFETY: the process has no other thread yet.
    unsafe { std::env::set_var("NCCL_HOSTID", host) };
    if let Some(options) = program.strip_prefix("options ") {
        // SAFETY: as above.
        unsafe { std::env::set_var("NCCL_DEBUG", "INFO") };
        return reduce_with_options(options);
    }
    for (prefix, name, value) in [
        ("over_sockets", "GPULANE_SHM", "off"),
        ("with_no_nccl", "GPULANE_LIBNCCL", "/nowhere"),
    ] {
        if program.starts_with(prefix) {
            // SAFETY: as above.
            unsafe { std::env::set_var(name, value) };
        }
    }
    let world = gpulane::world()?;
    let stream = world.device().stream("main")?;
    if let Some(value) = program.strip_prefix("sum of ") {
        let sum = sum(&gpulane::world()?, &stream, &[value.parse().unwrap()])?[0];
        println!(
            "rank {} of {} on {} has {sum}",
            world.rank(),
            world.size(),
            world.device()
        );
        return Ok(());
    }
    PROGRAMS
        .iter()
        .find(|(name, ..)| *name == program)
        .unwrap()
        .1(world, stream)
}

fn sum(world: &Collective, stream: &Stream, values: &[i32]) -> Result<Vec<i32>> {
    let mut buffer = stream.upload(values)?;
    world.all_reduce(stream, &mut buffer, Reduce::Sum)?;
    stream.download(&buffer)?.wait()
}

/// Waits until all ranks have the results of their earlier calls, which a failure could take away.
fn settle(world: &Collective, stream: &Stream) -> Result<()> {
    let apart = world.regroup(&(0..world.size()).collect::<Vec<_>>())?;
    stream.sync()?;
    apart.barrier(stream)?;
    stream.sync()
}

/// Another world, whose deadline is short. Joining must meet it too, so the ranks line up first.
fn impatient(world: &Collective, stream: &Stream) -> Result<Collective> {
    sum(world, stream, &[0])?;
    let seconds = if world.device().backend() == "cuda" {
        6
    } else {
        3
    };
    gpulane::world_with(
        world.device(),
        &CommunicatorOptions::default().with_timeout(Duration::from_secs(seconds)),
    )
}

fn every_operation_is_right(world: Collective, stream: Stream) -> Result<()> {
    // Long buffers are for NCCL's larger protocols. They would only slow an unoptimised simulator.
    let longest = if world.device().backend() == "mock" {
        1000
    } else {
        usize::MAX
    };
    let checks = Case::tour(world.size()).map(|case| {
        Case {
            count: case.count.min(longest),
            ..case
        }
        .queue(&world, &stream)
    });
    checks
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .try_for_each(|check| check())?;
    let mut large = stream.upload(&vec![world.rank() as u8; 3 << 20])?;
    world.broadcast(&stream, &mut large, world.size() - 1)?;
    assert!(stream.download(&large)?.wait()? == vec![world.size() as u8 - 1; 3 << 20]);
    world.barrier(&stream)?;
    stream.sync()
}

fn a_group_reduces_many_tensors_and_unchecked_calls_follow(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    let mut tensors = (1..=50)
        .map(|len| stream.upload(&vec![len as f32; len]))
        .collect::<Result<Vec<_>>>()?;
    world.group(&stream, |group| {
        tensors
            .iter_mut()
            .try_for_each(|tensor| group.all_reduce(tensor, Reduce::Sum))
    })?;
    // SAFETY: both ranks make the same calls through it.
    let (unchecked, side) = (unsafe { world.unchecked() }, world.device().stream("side")?);
    tensors
        .iter_mut()
        .try_for_each(|tensor| unchecked.all_reduce(&side, tensor, Reduce::Sum))?;
    assert_eq!(sum(&world, &stream, &[1])?, [2]);
    assert_eq!(sum(&unchecked, &stream, &[3])?, [6]);
    for (len, tensor) in (1..).zip(&tensors) {
        assert_eq!(
            stream.download(tensor)?.wait()?,
            vec![4.0 * len as f32; len]
        );
    }
    Ok(())
}

fn a_mismatch_is_reported_on_all_ranks(world: Collective, stream: Stream) -> Result<()> {
    assert_eq!(sum(&world, &stream, &[1])?, [world.size() as i32]);
    settle(&world, &stream)?;
    let outcome = sum(
        &world,
        &stream,
        &vec![0; if world.rank() == 1 { 6 } else { 4 }],
    );
    assert_error(
        outcome,
        ErrorKind::Mismatch,
        &[
            "call 2",
            "rank 1: all_reduce (sum) of 6 i32 at tests/",
            "of 4 i32",
        ],
    );
    assert_error(
        world.barrier(&world.device().stream("later")?),
        ErrorKind::Mismatch,
        &["call 2"],
    );
    Ok(())
}

fn print_time() {
    println!(
        "at {}",
        SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
    );
}

fn a_rank_that_is_killed_is_named_and_the_rest_regroup(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    sum(&world, &stream, &[1; 1 << 16])?;
    settle(&world, &stream)?;
    // Rank 1 makes the call, so the others start theirs on the device, and then wait there for it.
    let hold = (world.rank() == 1).then(|| stream.hold());
    let mut values = stream.upload(&[1; 1 << 16])?;
    world.all_reduce(&stream, &mut values, Reduce::Sum)?;
    if hold.is_some() {
        std::thread::sleep(Duration::from_millis(500));
        print_time();
        Command::new("sh").args(["-c", "kill -9 $PPID"]).status()?;
    }
    assert_error(
        stream.download(&values).and_then(|sum| sum.wait()),
        ErrorKind::PeerLost,
        &["rank 1 has died"],
    );
    print_time();

    assert_eq!(world.lost_ranks(), [1]);
    let rest = world.regroup(
        &(0..world.size())
            .filter(|&rank| rank != 1)
            .collect::<Vec<_>>(),
    )?;
    assert_eq!(
        sum(&rest, &rest.device().stream("again")?, &[1])?,
        [world.size() as i32 - 1]
    );
    Ok(())
}

fn a_rank_that_exits_with_no_teardown_holds_nobody_up(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    assert_eq!(sum(&world, &stream, &[1])?, [2]);
    if world.rank() == 1 {
        std::thread::sleep(Duration::from_millis(200));
        std::process::exit(0);
    }
    std::thread::sleep(Duration::from_millis(700));
    Ok(())
}

fn a_rank_that_exits_with_a_live_graph_holds_nobody_up(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    let mut x = stream.zeros::<i32>(1)?;
    let graph = stream.capture(|s| {
        s.fill(&mut x, 1)?;
        world.all_reduce(s, &mut x, Reduce::Sum)
    })?;
    // On CUDA the later replays are one graph, which holds NCCL's communicator.
    (0..3).try_for_each(|_| stream.replay(&graph))?;
    assert_eq!(stream.download(&x)?.wait()?, [2]);
    if world.rank() == 1 {
        std::thread::sleep(Duration::from_millis(200));
        std::process::exit(0);
    }
    let again = stream.replay(&graph).and_then(|()| stream.sync());
    assert_error(again, ErrorKind::PeerLost, &["rank 1"]);
    Ok(())
}

fn a_rank_that_never_calls_is_named_at_the_deadline(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    let (impatient, side) = (impatient(&world, &stream)?, world.device().stream("side")?);
    impatient.tagged("last seen here").barrier(&side)?;
    if world.rank() != 2 {
        let parts = [
            "rank 2: has not made the call",
            "last calls of rank 2:\n  call 1, barrier tagged \"last seen here\" at tests/",
        ];
        assert_error(sum(&impatient, &side, &[1]), ErrorKind::Timeout, &parts);
    }
    sum(&world, &stream, &[0]).map(drop)
}

fn communicators_used_in_opposite_orders_time_out(world: Collective, stream: Stream) -> Result<()> {
    let both = [impatient(&world, &stream)?, impatient(&world, &stream)?];
    let outcome = sum(&both[world.rank()], &world.device().stream("side")?, &[1]);
    assert_error(
        outcome,
        ErrorKind::Timeout,
        &[&format!("rank {}: has not made the call", 1 - world.rank())],
    );
    sum(&world, &stream, &[0]).map(drop)
}

fn a_split_makes_communicators_of_its_own(world: Collective, stream: Stream) -> Result<()> {
    local::split_and_gather(&world)?;
    assert_eq!(sum(&world, &stream, &[1])?, [4]);
    Ok(())
}

fn ranks_that_ask_for_other_channels_get_a_mismatch(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    let options = world
        .options()
        .clone()
        .with_channels(1..=2 + world.rank() as u32);
    let parts = ["rank 0 asks for any network and 1 to 2 channels", "1 to 3"];
    assert_error(
        world.split_with(Some(0), 0, &options),
        ErrorKind::Mismatch,
        &parts,
    );
    sum(&world, &stream, &[0]).map(drop)
}

fn unchecked_every_operation_is_right(world: Collective, stream: Stream) -> Result<()> {
    // SAFETY: all ranks make the same calls through it.
    every_operation_is_right(unsafe { world.unchecked() }, stream)
}

fn unchecked_a_rank_that_never_calls_is_named_at_the_deadline(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    let (impatient, side) = (impatient(&world, &stream)?, world.device().stream("side")?);
    if world.rank() == 0 {
        // SAFETY: no other rank makes a call that could differ.
        let (unchecked, mut x) = (unsafe { impatient.unchecked() }, side.upload(&[1])?);
        unchecked.all_reduce(&side, &mut x, Reduce::Sum)?;
        let parts = ["rank 1: has not made the call"];
        assert_error(side.sync(), ErrorKind::Timeout, &parts);
        // This waits until NCCL, which was still connecting, has let go of the memory.
        stream.fill(&mut x, 5)?;
        assert_eq!(stream.download(&x)?.wait()?, [5]);
    }
    sum(&world, &stream, &[0]).map(drop)
}

/// Each step adds the ranks' values up and moves them on by one place, so its order matters.
fn a_replay_matches_calls_that_are_made_one_by_one(
    world: Collective,
    stream: Stream,
) -> Result<()> {
    const STEPS: u32 = 35;
    let mut x = stream.zeros::<u64>(STEPS as usize + 1)?;
    let step = |s: &Stream, x: &mut gpulane::Buffer<u64>, at: u32| {
        let [mut from, to] = x.disjoint_mut([at, at + 1].map(|it| it as usize..it as usize + 1))?;
        world.all_reduce(s, &mut from, Reduce::Sum)?;
        s.copy(&from, to)
    };
    let mut graph = stream.capture(|s| (0..STEPS).try_for_each(|at| step(s, &mut x, at)))?;
    let mut results = Vec::new();
    for turn in 1..=9u64 {
        stream.fill(&mut x, turn)?;
        match (turn, world.rank()) {
            // It waits for each of its calls, so the others must not wait for its later votes.
            (4, 1) => (0..STEPS)
                .try_for_each(|at| step(&stream, &mut x, at).and_then(|()| stream.sync()))?,
            (6, 0) => {
                graph = stream.capture(|s| (0..STEPS).try_for_each(|at| step(s, &mut x, at)))?;
                stream.replay(&graph)?;
            }
            _ => stream.replay(&graph)?,
        }
        results.push((turn, stream.download(x.slice(STEPS as usize..)?)?));
        if turn > 4 {
            stream.sync()?;
        }
    }
    for (turn, result) in results {
        let factor = (world.size() as u64).wrapping_pow(STEPS);
        assert_eq!(result.wait()?, [turn.wrapping_mul(factor)], "turn {turn}");
    }
    Ok(())
}

/// `options` is a network's name and a number of channels.
fn reduce_with_options(options: &str) -> Result<()> {
    let (network, channels) = options.split_once(' ').unwrap();
    let channels = channels.parse().unwrap();
    let options = CommunicatorOptions::from_settings()?
        .with_network(network)
        .with_channels(channels..=channels);
    let world = gpulane::world_with(&gpulane::default_device()?, &options)?;
    assert_eq!(sum(&world, &world.device().stream("main")?, &[1])?, [2]);
    Ok(())
}

/// NCCL's log says what it has set up. Two counts show that neither bound is just its default.
fn nccl_uses_the_network_and_the_channels_that_are_asked_for() -> Result<()> {
    for channels in [1, 7] {
        for log in job::run("cuda", &format!("options Socket {channels}"), 2, None)? {
            let used = format!(" {channels} coll channels");
            assert!(
                log.contains("Using network Socket") && log.contains(&used),
                "{log}"
            );
        }
    }
    let outcome = job::run("cuda", "options Pigeons 1", 2, None);
    let text = outcome.expect_err("there is no such network").to_string();
    assert!(
        text.contains("the network \"Pigeons\"") && text.contains("invalid usage"),
        "{text}"
    );
    assert_eq!(text.matches("exit status: 1").count(), 2, "{text}");
    Ok(())
}

fn floats_of_8_bits_reduce_and_saturate(world: Collective, stream: Stream) -> Result<()> {
    float8::reduce_both(&world, &stream)
}
