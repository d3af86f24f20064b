//! `gpulane doctor`: what this machine has, and what it lacks.

mod findings;
mod text;

use std::process::ExitCode;

use findings::Findings;
use gpulane::{Choice, Error, Result};

use crate::output::print;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The device to try a kernel on, such as cuda:1 [default: GPULANE_DEVICE, else the best real one]
    #[arg(long, value_name = "NAME")]
    device: Option<Choice>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let choice = options.device.clone();
    let findings = Findings::gather(choice.map_or_else(Choice::from_settings, Ok));
    print(&if options.json {
        serde_json::to_string_pretty(&findings).map_err(Error::other)? + "\n"
    } else {
        findings.to_string()
    })?;
    Ok(match findings.trial.error {
        Some(_) => ExitCode::FAILURE,
        None => ExitCode::SUCCESS,
    })
}
