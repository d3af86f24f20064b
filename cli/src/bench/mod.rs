//! `gpulane bench collectives`, with the flags and the columns of NVIDIA's nccl-tests.

mod case;
mod measure;
mod options;
mod table;

use std::process::ExitCode;

use case::Case;
use gpulane::{Choice, Collective, Error, ErrorKind, Placement, Result};
use measure::Bench;
use options::Options;
use table::Totals;

use crate::output::print;

#[derive(Debug, clap::Subcommand)]
pub enum Benchmark {
    /// Time and check collectives, like nccl-tests. Run it alone, or under mpirun, srun or torchrun
    Collectives(Options),
}

pub fn run(Benchmark::Collectives(options): &Benchmark) -> Result<ExitCode> {
    let place = Placement::from_settings()?;
    options.check(&place)?;
    let ranks = connect(options, &place)?;
    let size = ranks[0].size();
    let print = |text: String| {
        if place.rank == 0 {
            print(&text)
        } else {
            Ok(())
        }
    };

    let mut bench = Bench::new(options, ranks)?;
    print(table::preamble(options, &bench.describe_ranks()?))?;
    let mut right = true;
    for &operation in &options.operations {
        print(table::head(operation))?;
        let mut totals = Totals::default();
        for case in Case::all(options, operation, size) {
            let results = [bench.measure(&case, false)?, bench.measure(&case, true)?];
            print(totals.row(&case, results))?;
        }
        print(totals.foot())?;
        right &= totals.wrong.unwrap_or(0) == 0;
    }
    Ok(if right {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// This process's ranks.
fn connect(options: &Options, place: &Placement) -> Result<Vec<Collective>> {
    let choice = options.device.clone();
    let choice = choice.map_or_else(Choice::from_settings, Ok)?;
    let (devices, settings) = (choice.devices()?, options.communicator()?);
    let first = choice.index().unwrap_or(place.local_rank % devices.len());
    if place.size > 1 {
        return Ok(vec![gpulane::world_with(&devices[first], &settings)?]);
    }
    let wanted = options.gpus.get();
    let chosen = devices[first..].get(..wanted).ok_or_else(|| {
        let (first, last) = (&devices[first], &devices[devices.len() - 1]);
        Error::new(
            ErrorKind::Unavailable,
            format_args!("-g asks for {wanted} devices from {first} on, but the last is {last}"),
        )
    })?;
    Collective::connect(chosen, &settings)
}
