//! The program, from its command line.

use std::path::Path;
use std::process::Command;

use gpulane::Result;
use libtest_mimic::Trial;
use tempfile::{NamedTempFile, tempdir};

use crate::example::sample::printable;
use crate::harness::{is_installed, needing, needing_gpu, stdout, test, tests};
use crate::{AS_EXAMPLE, assert_close, needing_wgpu};

const MPIRUN: [&str; 5] = [
    "mpirun.openmpi",
    "--allow-run-as-root",
    "--oversubscribe",
    "-np",
    "2",
];
pub const SMALL: &str = "--layers 1 --width 8 --context 4 --batch 2";

pub fn tests() -> Vec<Trial> {
    let mut trials = tests![
        with_no_gpu_it_says_so_and_takes_the_shortest_file_on_the_simulator,
        each_mistake_is_named_and_nothing_runs,
        a_record_is_whole_though_nobody_reads_the_output,
        a_sample_cannot_control_the_terminal,
    ];
    let learning = "the_loss_falls_and_the_sample_continues_the_text";
    let mpirun = test("two_processes_of_mpirun_learn_as_one_does", under_mpirun);
    trials.extend([
        needing_wgpu(test(format!("wgpu::{learning}"), || learns_on("wgpu"))),
        needing_gpu(test(format!("cuda::{learning}"), || learns_on("cuda"))),
        needing(mpirun, "Open MPI", is_installed(MPIRUN[0])),
    ]);
    trials
}

pub fn file(bytes: &[u8]) -> Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    Ok(file)
}

pub fn train(launcher: &[&str], device: &str, text: impl AsRef<Path>, flags: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    let mut words = launcher.iter().map(Into::into).chain([program]);
    let mut command = Command::new(words.next().unwrap());
    command
        .args(words)
        .arg(text.as_ref())
        .args(flags.split_whitespace());
    command.envs([
        (AS_EXAMPLE, "1"),
        ("GPULANE_DEVICE", device),
        ("GPULANE_TIMEOUT", "120"),
    ]);
    command
}

pub fn losses(stdout: &str) -> Vec<f32> {
    let steps = stdout.lines().filter(|line| line.contains("tokens/s"));
    Vec::from_iter(steps.map(|line| line.split_whitespace().nth(3).unwrap().parse().unwrap()))
}

/// Which letter follows a `b` depends on the one before it, so this takes attention.
fn learns_on(device: &str) -> Result<()> {
    let text = "abcxby".repeat(50);
    let flags = "--layers 1 --width 16 --context 8 --steps 120 --learning-rate 0.02 --sample 18";
    let said = stdout(train(&[], device, &file(text.as_bytes())?, flags).output()?);
    let (losses, sample) = (losses(&said), said.lines().last().unwrap());
    assert!(
        (losses[0] - 256f32.ln()).abs() < 0.2 && losses[losses.len() - 1] < 0.1,
        "{said}"
    );
    assert!(sample.len() == 18 && text.contains(sample), "{said}");
    Ok(())
}

fn under_mpirun() -> Result<()> {
    let (text, folder) = (
        file(b"the quick brown fox jumps over the lazy dog")?,
        tempdir()?,
    );
    let run = |launcher| -> Result<_> {
        let mut command = train(
            launcher,
            "mock",
            &text,
            &format!("{SMALL} --steps 3 --sample 0"),
        );
        let said = stdout(command.arg("--record").arg(folder.path()).output()?);
        Ok((std::fs::read(folder.path().join("batches.u8"))?, said))
    };
    let ((expected_batches, alone), (batches, together)) = (run(&[])?, run(&MPIRUN)?);
    assert!(together.contains("2 ranks"), "{together}");
    assert_eq!((batches.len(), losses(&together).len()), (3 * 2 * 5, 3));
    assert_eq!(batches, expected_batches);
    assert_close("the losses", &losses(&together), &losses(&alone), 2e-4);
    Ok(())
}

fn with_no_gpu_it_says_so_and_takes_the_shortest_file_on_the_simulator() -> Result<()> {
    let hidden = ["GPULANE_LIBCUDA", "VK_DRIVER_FILES"].map(|name| (name, "no-such-driver"));
    let flags = format!("{SMALL} --steps 2 --sample 1 --binary");
    let output = train(&[], "", &file(b"\0\xff\0\xfe\0")?, &flags)
        .envs(hidden)
        .output()?;
    let said = String::from_utf8_lossy(&output.stderr).contains("no GPU was found");
    // Metal and DX12 cannot be hidden.
    assert!(said || !cfg!(target_os = "linux"));
    let losses = losses(&stdout(output));
    assert!(losses.len() == 2 && losses[1] < losses[0], "{losses:?}");
    Ok(())
}

fn each_mistake_is_named_and_nothing_runs() -> Result<()> {
    let (good, folder) = (file(&[b'a'; 40])?, tempdir()?);
    let (empty, short, binary) = (file(b"")?, file(&[b'a'; 32])?, file(&[0; 40])?);
    let reading = |path: &Path| train(&[], "mock", path, "");
    let with = |flags| train(&[], "mock", &good, flags);
    let (mut crowded, mut unwritable) = (with("--batch 2"), with(SMALL));
    crowded.envs([("GPULANE_RANK", "0"), ("GPULANE_SIZE", "3")]);
    unwritable.arg("--record").arg(good.path());
    for (command, part) in [
        (reading(&folder.path().join("missing.txt")), "missing.txt"),
        (reading(folder.path()), "is a folder"),
        (reading(empty.path()), "is empty"),
        (reading(short.path()), "needs 33 bytes, and it has 32"),
        (reading(binary.path()), "pass --binary"),
        (with("--step 5"), "'--steps'"),
        (with("--steps 0"), "0 is not in 1..="),
        (with("--heads many"), "'many' for '--heads"),
        (with("--context 30"), "try 32"),
        (with("--heads 3"), "not a multiple of 12"),
        (with("--learning-rate NaN"), "above zero"),
        (with("--clip -1"), "from zero up"),
        (with("--save-every 5"), "--save <FOLDER>"),
        (with("--layers 128 --width 8192"), "lower --batch"),
        (crowded, "3 processes cannot share"),
        (unwritable, "cannot record in"),
        (train(&[], "cdua", &good, ""), "\"cdua\""),
        (train(&[], "mock:5", &good, ""), "no mock:5"),
    ] {
        assert_refused(command, part)?;
    }
    Ok(())
}

pub fn assert_refused(mut command: Command, part: &str) -> Result<()> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let refused = matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty();
    assert!(
        refused && said.contains(part),
        "expected {part:?} in {said:?}"
    );
    Ok(())
}

fn a_record_is_whole_though_nobody_reads_the_output() -> Result<()> {
    let (text, folder, (_, closed)) = (file(&[b'a'; 40])?, tempdir()?, std::io::pipe()?);
    let mut command = train(&[], "mock", &text, &format!("{SMALL} --steps 3 --sample 0"));
    stdout(
        command
            .arg("--record")
            .arg(folder.path())
            .stdout(closed)
            .output()?,
    );
    let steps = std::fs::read_to_string(folder.path().join("steps.csv"))?;
    assert_eq!(steps.lines().count(), 1 + 3, "{steps}");
    Ok(())
}

fn a_sample_cannot_control_the_terminal() -> Result<()> {
    assert_eq!(
        printable(&b"\xc3\xa9\t\x1b[2J\r\n\xff\r".map(u32::from), 256),
        "é\t\u{fffd}[2J\n\u{fffd}\u{fffd}"
    );
    Ok(())
}
