//! Trains GPT-2 in mixed precision, on any backend.
//!
//! `cargo run --release --example train -- FILE`. Under `mpirun`, the processes share each batch.
//! `trainer.rs` has the step, `model.rs` the network, and `layers.rs` the launches of `kernels/`.

#![forbid(unsafe_code)]

pub(crate) mod checkpoint;
mod corpus;
pub(crate) mod kernels;
pub(crate) mod layers;
pub(crate) mod model;
pub(crate) mod optimizer;
mod options;
mod progress;
pub(crate) mod random;
pub(crate) mod sample;
pub(crate) mod tensors;
pub(crate) mod trainer;

use std::process::ExitCode;

use checkpoint::{Checkpoint, Saver};
use clap::Parser;
use corpus::Corpus;
use gpulane::mock::Mock;
use gpulane::{
    Capability, Choice, CommunicatorOptions, Device, Error, ErrorKind, Placement, Result,
    WgslFeature, bf16,
};
use kernels::Real;
use model::{Model, random_weights};
use optimizer::AdamW;
use options::{Options, Precision};
use progress::{Progress, say};
use random::Random;
use sample::{printable, sample};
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
    let place = Placement::from_settings()?;
    if options.batch < place.size {
        let why = format!(
            "{} processes cannot share a --batch of {}",
            place.size, options.batch
        );
        return Err(Error::other(why));
    }
    let device = choose_device(&place)?;
    let has_bf16 = device.supports(Capability::WgslFeature(WgslFeature::Int16));
    match (options.precision, has_bf16) {
        (Some(Precision::Bf16), _) | (None, true) => train::<bf16>(options, &place, &device),
        (Some(Precision::F32), _) | (None, false) => train::<f32>(options, &place, &device),
    }
}

fn train<T: Real>(options: &Options, place: &Placement, device: &Device) -> Result<()> {
    let (batch, seed) = (options.batch, options.seed);
    let mut corpus = Corpus::open(&options.file, options.binary)?;
    let start = options.resume.as_deref().or(options.from.as_deref());
    let start = start.map(Checkpoint::open).transpose()?;
    let shape = options.shape(start.as_ref().map(|start| start.shape), corpus.vocabulary)?;
    corpus.check(shape)?;
    let join = || gpulane::world_with(device, &CommunicatorOptions::from_settings()?);
    let world = (place.size > 1).then(join).transpose()?;

    // Every rank has the same seed, and so the same weights and the same batches.
    let s = device.stream("compute")?;
    let model = match &start {
        Some(start) => start.weights(|weights| Model::<T>::new(&s, shape, weights))?,
        None => Model::new(&s, shape, random_weights(shape, seed))?,
    };
    let mut optimizer = AdamW::new(&s, &model.layout, options.recipe(shape))?;
    if let Some(start) = start.filter(|_| options.resume.is_some()) {
        start.restore(&s, &model.layout, &mut optimizer)?;
    }
    let (done, mut random) = (optimizer.steps, Random::new(seed));
    random.skip((done * batch) as u64);
    let saver = options.save.as_deref().filter(|_| place.rank == 0);
    let saver = saver.map(|folder| Saver::new(folder, done)).transpose()?;
    let mut progress = Progress::start(options, place, &s, &model, done)?;
    let mut trainer = Trainer::new(&s, model, optimizer, world.as_ref(), batch)?;

    // The host queues a step before it waits for the one before, so the device does not run dry. It
    // catches up only for a line or a checkpoint, which must cover just the steps so far.
    let mut running = None;
    for step in done + 1..=options.steps {
        let queued = trainer.step(corpus.draw(shape, batch, &mut random)?)?;
        if let Some(previous) = running.replace(queued) {
            progress.add(previous.wait()?)?;
        }
        let saves = options.saves_after(step);
        if let Some(last) = running.take_if(|_| saves || progress.is_due(step)) {
            progress.add(last.wait()?)?;
            progress.print()?;
        }
        if let Some(saver) = saver.as_ref().filter(|_| saves) {
            progress.pause(|| saver.save(&s, &trainer))?;
        }
    }
    progress.end(device)?;

    if place.rank == 0 && options.sample > 0 {
        let prompt = corpus.draw(shape, 1, &mut random)?;
        let tokens = sample(&s, &trainer.model, &prompt, options.sample, seed)?;
        say(&format!("\n{}", printable(&tokens, shape.vocabulary)))?;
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
