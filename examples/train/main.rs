//! Trains a small GPT on the bytes of a text file, on any backend.
//!
//! `cargo run --release --example train -- FILE`. Under `mpirun`, the processes share each batch.
//! `trainer.rs` has the step, `model.rs` the network, and `layers.rs` the launches of `kernels/`.

#![forbid(unsafe_code)]

mod attention;
mod layers;
pub(crate) mod matmul;
pub(crate) mod model;
mod optimizer;
mod options;
mod progress;
pub(crate) mod random;
pub(crate) mod sample;
mod text;
pub(crate) mod trainer;

use std::process::ExitCode;

use clap::Parser;
use gpulane::mock::Mock;
use gpulane::{Choice, CommunicatorOptions, Device, Error, ErrorKind, Placement, Result};
use model::Model;
use options::Options;
use progress::{Progress, say};
use sample::{printable, sample};
use text::Text;
use trainer::Trainer;

pub(crate) fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("train: {error}");
            if let ErrorKind::OutOfMemory | ErrorKind::Unsupported = error.kind() {
                eprintln!(
                    "help: if a size is the cause, lower --batch, --context, --width or --layers"
                );
            }
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let (shape, batch, seed) = (options.shape()?, options.batch, options.seed);
    let mut text = Text::open(&options.file, shape.context, options.binary, seed)?;
    let place = Placement::from_settings()?;
    if batch < place.size {
        let why = format!("{} processes cannot share a --batch of {batch}", place.size);
        return Err(Error::other(why));
    }
    let device = choose_device(&place)?;
    let join = || gpulane::world_with(&device, &CommunicatorOptions::from_settings()?);
    let world = (place.size > 1).then(join).transpose()?;

    // Every rank has the same seed, and so the same weights and the same batches.
    let stream = device.stream("compute")?;
    let model = Model::new(&stream, shape, seed)?;
    let mut progress = Progress::start(options, &place, &stream, &model)?;
    let rate = options.learning_rate();
    let mut trainer = Trainer::new(&stream, model, world.as_ref(), batch, rate)?;

    // The host queues a step before it waits for the one before, so the device never runs dry.
    let mut running = None;
    for _ in 0..options.steps {
        let step = trainer.step(text.draw(batch)?)?;
        if let Some(previous) = running.replace(step) {
            progress.add(previous.wait()?)?;
        }
    }
    if let Some(last) = running {
        progress.add(last.wait()?)?;
    }

    if place.rank == 0 && options.sample > 0 {
        let prompt = text.draw(1)?;
        let bytes = sample(&stream, &trainer.model, &prompt, options.sample, seed)?;
        say(&format!("\n{}", printable(&bytes)))?;
    }
    Ok(())
}

/// This process's device. If the machine has none and none was asked for, a simulated one.
fn choose_device(place: &Placement) -> Result<Device> {
    let choice = Choice::from_settings()?;
    match choice.devices() {
        Ok(mut devices) => {
            let index = choice.index().unwrap_or(place.local_rank % devices.len());
            Ok(devices.swap_remove(index))
        }
        Err(error) if error.kind() == ErrorKind::Unavailable && choice.backend().is_none() => {
            if place.rank == 0 {
                eprintln!("train: no GPU was found, so this runs on the simulator\n{error}");
            }
            // The tests check the kernels for races. Doing so on every run would only be slow.
            Mock::builder().allow_kernel_races().build().device(0)
        }
        Err(error) => Err(error),
    }
}
