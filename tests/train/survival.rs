//! A rank is lost at a random moment. The others must end with the weights of an unbroken run.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use clap::Parser;
use gpulane::mock::{Fault, Mock};
use gpulane::{Error, Result};
use libtest_mimic::Trial;
use tempfile::tempdir;

use crate::example::checkpoint::Checkpoint;
use crate::example::options::Options;
use crate::example::random::Random;
use crate::example::tensors::Layout;
use crate::harness::{needing_gpu, stdout, test, tests};
use crate::program::{file, train};
use crate::{AS_EXAMPLE, assert_close, example};

/// Set, to a seed, for a process whose threads are the ranks.
pub const AS_THREADS: &str = "TRAIN_TEST_AS_THREADS";

const TEXT: &[u8] = b"the quick brown fox jumps over the lazy dog";
const RANKS: usize = 3;
const FLAGS: &str = "--layers 1 --width 4 --heads 1 --context 4 --batch 3 --precision f32 --sample 0 \
                     --learning-rate 0.01 --save-every 2 --steps";

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![simulated_ranks_go_on_from_memory_or_from_a_checkpoint];
    for seed in 0..3 {
        let on = |device, steps| {
            let name = format!("survival::{device}::processes_go_on_after_one_is_killed::{seed}");
            test(name, move || kill_a_process(device, steps, seed))
        };
        trials.extend([on("mock", 6), needing_gpu(on("cuda", 20))]);
    }
    trials
}

fn command(device: &str, text: &Path, steps: usize, folder: &Path) -> Command {
    let mut command = train(&[], device, text, &format!("{FLAGS} {steps}"));
    command.arg("--save").arg(folder);
    command
}

/// The matrices after the last step. A key's bias has no gradient but for rounding, which AdamW blows up.
fn weights(folder: &Path, steps: usize) -> Result<Vec<f32>> {
    let saved = Checkpoint::open(&folder.join(format!("step-{steps}")))?;
    let mut matrices = Layout::new(saved.shape).tensors();
    matrices.retain(|tensor| tensor.sizes.len() == 2);
    let all = saved.weights(|read| matrices.iter().map(read).collect::<Result<Vec<_>>>())?;
    Ok(all.concat())
}

fn unbroken(device: &str, text: &Path, steps: usize) -> Result<Vec<f32>> {
    let folder = tempdir()?;
    stdout(command(device, text, steps, folder.path()).output()?);
    weights(folder.path(), steps)
}

/// A step that is lost or taken twice moves weights by about the learning rate, which ends at 0.001.
const TOLERANCE: f32 = 2e-4;

fn kill_a_process(device: &str, steps: usize, seed: u64) -> Result<()> {
    let (text, folder, mut random) = (file(TEXT)?, tempdir()?, Random::new(seed));
    let expected = unbroken(device, text.path(), steps)?;
    let start = |rank: usize| {
        let mut command = command(device, text.path(), steps, folder.path());
        command.env("GPULANE_RANK", rank.to_string());
        command.env("GPULANE_SIZE", RANKS.to_string());
        command.env("GPULANE_JOB", folder.path());
        // NCCL refuses two ranks on one GPU unless it takes them for two hosts.
        command.env("NCCL_HOSTID", rank.to_string());
        command.envs([
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_RAS_ENABLE", "0"),
        ]);
        command.stdout(Stdio::piped()).spawn()
    };
    let mut ranks = (0..RANKS).map(start).collect::<Result<Vec<_>, _>>()?;
    let mut first = BufReader::new(ranks[0].stdout.take().unwrap());

    // After one of the early steps, and a random part of the time that it took.
    let (mut said, mut last_line) = (String::new(), Instant::now());
    for _ in 0..3 + random.bits() % (steps as u64 / 3) {
        last_line = Instant::now();
        first.read_line(&mut said)?;
    }
    std::thread::sleep(last_line.elapsed() * (random.bits() % 100) as u32 / 100);
    let victim = seed as usize % RANKS;
    ranks[victim].kill()?;

    first.read_to_string(&mut said)?;
    for (rank, child) in ranks.into_iter().enumerate() {
        let output = child.wait_with_output()?;
        said += &String::from_utf8_lossy(&output.stdout);
        assert_eq!(
            output.status.success(),
            rank != victim,
            "rank {rank} ended with {}: {said}",
            output.status
        );
    }
    let news = said.lines().find(|it| it.contains("2 of 3 ranks go on"));
    println!("{device}, rank {victim} killed: {}", news.expect(&said));
    assert_close(&said, &weights(folder.path(), steps)?, &expected, TOLERANCE);
    Ok(())
}

/// The simulator's own collectives run on the device, as NCCL's do. So an update may be queued behind
/// one that fails.
pub fn run_as_threads() -> ExitCode {
    let seed = std::env::var(AS_THREADS).unwrap().parse().unwrap();
    let (options, mut random) = (Options::parse(), Random::new(seed));
    let (rank, moment) = (seed as usize % RANKS, random.bits());
    // A step has three collectives.
    let fault = Fault::DeadRank {
        rank,
        call: 1 + moment % (3 * options.steps as u64),
    };
    let mock = Mock::builder()
        .devices(RANKS)
        .allow_kernel_races()
        .fault(fault);
    let outcomes = (mock.build()).ranks(|world| {
        example::run::train::<f32>(&options, world.device(), || Ok(Some(world.clone())))
    });
    for (theirs, outcome) in outcomes.into_iter().enumerate() {
        assert_eq!(
            outcome.is_err(),
            theirs == rank,
            "rank {theirs}: {outcome:?}"
        );
    }
    ExitCode::SUCCESS
}

fn simulated_ranks_go_on_from_memory_or_from_a_checkpoint() -> Result<()> {
    const STEPS: usize = 4;
    let text = file(TEXT)?;
    let (expected, mut all) = (unbroken("mock", text.path(), STEPS)?, String::new());
    for seed in 0..6 {
        let folder = tempdir()?;
        let mut command = command("mock", text.path(), STEPS, folder.path());
        command
            .env_remove(AS_EXAMPLE)
            .env(AS_THREADS, seed.to_string());
        let said = stdout(command.output()?);
        assert_close(&said, &weights(folder.path(), STEPS)?, &expected, TOLERANCE);
        all += &said;
    }
    let has_both = all.contains("from memory") && all.contains("from the last checkpoint");
    has_both.then_some(()).ok_or_else(|| Error::other(all))
}
