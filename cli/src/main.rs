//! The `gpulane` command.

mod bench;
mod conform;
mod doctor;
mod output;
mod report;

use std::process::ExitCode;

use clap::Parser;

/// Tools for gpulane, one safe API for GPU streams, kernels and collectives.
#[derive(Debug, Parser)]
#[command(name = "gpulane", version)]
enum Command {
    /// Show the devices, the paths between them and the libraries, and say what is missing
    Doctor(doctor::Options),
    /// Measure this machine
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Check that a device keeps every rule of gpulane's contract
    Conform(conform::Options),
    /// Print saved profiles, merge their ranks, or compare two runs
    Report(report::Options),
}

/// The status when a command could not do its job. It is also clap's, for bad arguments. A command
/// that has run and found a problem exits with 1.
const TROUBLE: u8 = 2;

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Doctor(options) => doctor::run(&options),
        Command::Bench(benchmark) => bench::run(&benchmark),
        Command::Conform(options) => conform::run(&options),
        Command::Report(options) => report::run(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::from(TROUBLE)
    })
}
