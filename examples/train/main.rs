//! Trains a small GPT on the bytes of a text file, on any backend.
//!
//! `cargo run --release --example train -- FILE`. Under `mpirun`, the processes share each batch.
//! `trainer.rs` has the step, `model.rs` the network, and `layers.rs` the launches of `kernels/`.

#![forbid(unsafe_code)]

pub(crate) mod layers;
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
use gpulane::{Choice, CommunicatorOptions, Device, Error, ErrorKind, Placement, Result, range};
use model::Model;
use options::Options;
use progress::{Progress, Record, say};
use sample::{printable, sample};
use text::Text;
use trainer::Trainer;

pub(crate) fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("train: {error}");
            if error.kind() == ErrorKind::OutOfMemory {
                eprintln!("help: lower --batch, --context, --width or --layers");
            }
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let (shape, batch, seed) = (options.shape()?, options.batch, options.seed);
    let mut text = Text::open(&options.file, shape.context, options.binary, seed)?;
    let place = Placement::from_settings()?;
    let (leads, ranks) = (place.rank == 0, place.size);
    if batch < ranks {
        return Err(Error::other(format!(
            "{ranks} processes cannot share a --batch of {batch}; raise it"
        )));
    }
    let device = choose_device(&place)?;
    let join = || gpulane::world_with(&device, &CommunicatorOptions::from_settings()?);
    let world = (ranks > 1).then(join).transpose()?;

    // Every rank has the same seed, and so the same weights and the same batches.
    let stream = device.stream("compute")?;
    let model = Model::new(&stream, shape, seed)?;
    let mut record = match &options.record {
        Some(folder) if leads => Some(Record::new(
            folder,
            &stream.download(&model.parameters)?.wait()?,
        )?),
        _ => None,
    };
    if leads {
        let (name, parameters) = (&device.info().name, model.parameters.len());
        let others = if ranks > 1 {
            format!(", the first of {ranks} ranks")
        } else {
            String::new()
        };
        say(format_args!(
            "{parameters} parameters on {device}, {name}{others}"
        ))?;
    }
    let mut trainer = Trainer::new(
        &stream,
        model,
        world.as_ref(),
        batch,
        options.learning_rate(),
    )?;
    let mut progress = Progress::new(options.steps, batch * shape.context);

    // The host queues a step before it waits for the one before, so the device never runs dry.
    let mut queue_step = || {
        let windows = text.draw(batch)?;
        Ok::<_, Error>((trainer.step(&windows)?, windows))
    };
    let mut next = Some(queue_step()?);
    for number in 1.. {
        let Some((step, windows)) = next else { break };
        range!("train");
        next = (number < options.steps).then(&mut queue_step).transpose()?;
        let (loss, time) = step.wait()?;
        if !loss.is_finite() {
            return Err(Error::other(format!(
                "the loss is {loss} at step {number}; lower --learning-rate"
            )));
        }
        if let Some(record) = &mut record {
            record.add(number, &windows, loss)?;
        }
        if leads {
            progress.show(number, loss, time)?;
        }
    }
    record.map(Record::finish).transpose()?;

    if leads && options.sample > 0 {
        let bytes = sample(
            &stream,
            &trainer.model,
            &text.draw(1)?,
            options.sample,
            seed,
        )?;
        say(format_args!("\n{}", printable(&bytes)))?;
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
                eprintln!("train: no GPU was found, so this runs on the simulator");
            }
            // The tests check the kernels for races. Doing so on every run would only be slow.
            Mock::builder().allow_kernel_races().build().device(0)
        }
        Err(error) => Err(error),
    }
}
