//! Starts this binary again as the ranks of a job.

use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpulane::{Error, Result};

/// Names what a rank is to run.
pub const PROGRAM: &str = "COLLECTIVES_TEST_PROGRAM";

/// Settings for a process that starts ranks, or is one.
pub fn prepare<'a>(command: &'a mut Command, backend: &str, program: &str) -> &'a mut Command {
    command
        .env(PROGRAM, program)
        .env("GPULANE_DEVICE", backend)
        .env("GPULANE_TIMEOUT", "120");
    command.envs([
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
        ("NCCL_RAS_ENABLE", "0"),
    ]);
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
}

/// Each rank's output, once all have ended well but for `may_die`.
pub fn run(
    backend: &str,
    program: &str,
    size: usize,
    may_die: Option<usize>,
) -> Result<Vec<String>> {
    // Ranks of several jobs on one GPU would take turns for so long that deadlines pass.
    static GPU: Mutex<()> = Mutex::new(());
    let _gpu = (backend == "cuda").then(|| GPU.lock());
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let job = JOBS.fetch_add(1, Ordering::Relaxed).to_string();
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command.envs([
            ("GPULANE_RANK", rank.to_string()),
            ("GPULANE_SIZE", size.to_string()),
            ("GPULANE_JOB", job.clone()),
        ]);
        prepare(&mut command, backend, program).spawn()
    };
    let ranks = (0..size).map(start).collect::<std::io::Result<Vec<_>>>()?;
    let outputs: Vec<_> = ranks
        .into_iter()
        .enumerate()
        .map(|(rank, child)| finish(child, may_die == Some(rank)))
        .collect();
    let failures: Vec<_> = outputs
        .iter()
        .enumerate()
        .filter_map(|(rank, output)| Some(format!("rank {rank}: {}", output.as_ref().err()?)))
        .collect();
    if failures.is_empty() {
        outputs.into_iter().collect()
    } else {
        Err(Error::other(failures.join("\n")))
    }
}

pub fn finish(child: Child, may_die: bool) -> Result<String> {
    let output = child.wait_with_output()?;
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() || may_die {
        return Ok(text);
    }
    Err(Error::other(format!(
        "{}\n{text}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    )))
}
