//! A long run with 8 threads, versions and sizes that change, graphs, and futures that are dropped.
//!
//! `cargo bench --bench soak -- [SECONDS] [--leak-host | --leak-device]` runs for 300 seconds on the
//! devices that `GPULANE_DEVICE` names. It fails on a wrong value, and unless this process's memory
//! stays flat on the host and on the devices. The two flags leak on purpose, to show that it would.

mod memory;
mod sizes;
mod tables;
mod worker;

use std::process::ExitCode;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use gpu_testkit::heap;
use gpulane::mock::Mock;
use gpulane::{Choice, Device, Error, Result, Waits};

use memory::Sample;
use worker::{Counts, Worker};

const THREADS: usize = 8;

/// The threads pause between rounds, so that memory is sampled with no work in flight.
const ROUNDS: u32 = 12;

/// However short or slow the run, caches have had this many steps of each thread to fill.
const LEAST_STEPS_IN_A_ROUND: u32 = 10;

#[global_allocator]
static HEAP: heap::CountingHeap = heap::CountingHeap::AllThreads;

#[derive(Default)]
struct Options {
    duration: Duration,
    leak_host: bool,
    leak_device: bool,
}

pub(crate) fn main() -> ExitCode {
    match options().and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("soak: {error}");
            ExitCode::FAILURE
        }
    }
}

fn options() -> Result<Options> {
    let mut options = Options {
        duration: Duration::from_secs(300),
        ..Options::default()
    };
    for argument in std::env::args().skip(1) {
        match (argument.as_str(), argument.parse::<u32>()) {
            ("--bench", _) => {}
            ("--leak-host", _) => options.leak_host = true,
            ("--leak-device", _) => options.leak_device = true,
            (_, Ok(seconds)) => options.duration = Duration::from_secs(seconds.into()),
            _ => {
                return Err(Error::other(
                    "usage: soak [SECONDS] [--leak-host | --leak-device]",
                ));
            }
        }
    }
    Ok(options)
}

fn devices() -> Result<Vec<Device>> {
    let choice = Choice::from_settings()?;
    let devices = match (choice.backend(), choice.index()) {
        // Its trace would look like a leak until it is full.
        (Some("mock"), _) => Mock::builder()
            .devices(2)
            .trace_limit(0)
            .build()
            .devices()?,
        (_, Some(_)) => vec![choice.device()?],
        (_, None) => choice.devices()?,
    };
    Ok(devices
        .iter()
        .map(|device| device.with_waits(Waits::Inferred))
        .collect())
}

fn run(options: &Options) -> Result<()> {
    let devices = devices()?;
    let (kernel, steps) = (tables::kernel()?, AtomicU64::new(0));
    let store = tables::store(&devices[0], &kernel)?;
    let mut workers = (0..THREADS)
        .map(|at| Worker::new(at, &devices[at % devices.len()], &store, &kernel, &steps))
        .collect::<Result<Vec<_>>>()?;
    println!(
        "{THREADS} threads on {devices:?} for {:?}\n",
        options.duration
    );

    Sample::print_heading();
    let (start, mut samples) = (Instant::now(), Vec::with_capacity(ROUNDS as usize));
    for round in 1..=ROUNDS {
        let end = start + options.duration * round / ROUNDS;
        std::thread::scope(|scope| {
            let threads: Vec<_> = (workers.iter_mut())
                .map(|worker| scope.spawn(move || worker.run(LEAST_STEPS_IN_A_ROUND, end)))
                .collect();
            let panicked = |_| Err(Error::other("a thread panicked"));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(panicked))
        })?;
        if options.leak_host {
            std::mem::forget(std::hint::black_box(vec![1u8; 2 << 20]));
        }
        if options.leak_device {
            std::mem::forget(devices[0].stream("leak")?.empty::<u8>(1 << 20)?);
        }
        memory::check_modest(&devices, workers.len())?;
        let sample = Sample::take(&devices);
        sample.print(start.elapsed());
        samples.push(sample);
    }

    let counts = workers
        .into_iter()
        .map(|worker| worker.counts)
        .fold(Counts::default(), Counts::add);
    println!(
        "\nno wrong value in {counts}; {} versions",
        store.stats().produced
    );
    memory::check_flat(&samples)?;
    drop(store);
    memory::check_all_freed(&devices)?;
    println!("memory stayed flat, and all of the pools' was freed");
    Ok(())
}
