//! Runs a kernel's mutants on a real device, in a process of their own.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use gpulane::{Error, Kernel, Result};

use crate::mutate::Mutant;
use crate::subjects::Subject;

/// Names the subject that this process is to run, as the child of another.
pub const SUBJECT: &str = "MUTANTS_SUBJECT";
const IS_SANITIZED: &str = "MUTANTS_SANITIZED";

/// A race needs many launches to show, and enough workgroups to fill the device. These are the
/// problems' scales, and the launches of each.
const TRIALS: [(usize, usize); 2] = [(1, 50), (80, 10)];

const SECONDS: &str = "120";
const FINISHED: &str = "all mutants have run";

/// A sanitizer's report tells mutants apart by this.
const PREFIX: &str = "mutant_";

/// Prints the name of each mutant that gives a wrong result. Under a sanitizer it only runs each once.
pub fn child(subject: &Subject, mutants: &[Mutant]) -> Result<()> {
    let stream = gpulane::default_device()?.stream("mutants")?;
    let is_sanitized = std::env::var_os(IS_SANITIZED).is_some();
    let trials = if is_sanitized { &[(1, 1)] } else { &TRIALS[..] };
    let problems = Vec::from_iter(
        trials
            .iter()
            .map(|&(scale, count)| ((subject.problem)(scale), count)),
    );
    for (number, mutant) in mutants.iter().enumerate() {
        let name = format!("{PREFIX}{number}");
        let kernel = Kernel::wgsl(
            &mutant.source.replace("fn main", &format!("fn {name}")),
            &name,
        )?;
        for problem in problems
            .iter()
            .flat_map(|(problem, count)| vec![problem; *count])
        {
            if !problem.is_solved_by(&stream, &kernel)? && !is_sanitized {
                println!("{name} is wrong");
                break;
            }
        }
    }
    println!("{FINISHED}");
    Ok(())
}

pub fn has_sanitizer() -> bool {
    Command::new("compute-sanitizer")
        .arg("--version")
        .output()
        .is_ok()
}

/// The mutants that give a wrong result, or with a `tool` of compute-sanitizer, that it reports.
pub fn exposed(subject: &Subject, tool: Option<&str>) -> Result<BTreeSet<usize>> {
    let mut command = Command::new("timeout");
    command
        .args(["--signal=KILL", SECONDS])
        .env(SUBJECT, subject.name);
    if let Some(tool) = tool {
        command.args(["compute-sanitizer", "--tool", tool, "--print-limit", "0"]);
        command
            .args(["--show-backtrace", "no", "--report-api-errors", "no"])
            .env(IS_SANITIZED, "1");
    }
    let output = command
        .arg(std::env::current_exe().map_err(Error::other)?)
        .output();
    let output = output.map_err(Error::other)?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let run = format!("{}-{}", subject.name, tool.unwrap_or("plain"));
    if let Some(folder) = std::env::var_os("LOGS") {
        fs::write(
            std::path::Path::new(&folder).join(format!("mutants-{run}.log")),
            &text,
        )
        .map_err(Error::other)?;
    }
    if !text.contains(FINISHED) {
        return Err(Error::other(format!(
            "{run} did not finish ({}):\n{text}",
            output.status
        )));
    }
    let number = |rest: &str| {
        rest.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    Ok(text.split(PREFIX).skip(1).filter_map(number).collect())
}
