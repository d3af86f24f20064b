//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use gpulane::{Error, Result};

use super::optimizer::Recipe;
use super::tensors::Shape;

/// Trains GPT-2 on the bytes of a text file or on one of llm.c's token files, on the device that
/// GPULANE_DEVICE names or the best one. Under mpirun, srun or torchrun, each process takes a device
/// and a share of the batch.
#[derive(Parser)]
#[command(name = "train", allow_negative_numbers = true)]
pub struct Options {
    /// The text or the tokens to learn
    pub file: PathBuf,
    /// Optimizer steps, including those before a --resume
    #[arg(long, default_value_t = 1000, value_parser = from(1, 1_000_000_000))]
    pub steps: usize,
    /// Sequences in a step, over all processes
    #[arg(long, default_value_t = 8, value_parser = from(1, 4096))]
    pub batch: usize,
    /// Tokens in a sequence; a multiple of 4 [default: 32, or the checkpoint's]
    #[arg(long, value_parser = from(4, 8192))]
    context: Option<usize>,
    /// Transformer blocks [default: 2, or the checkpoint's]
    #[arg(long, value_parser = from(1, 128))]
    layers: Option<usize>,
    /// Numbers for each token; a multiple of 4 and of the heads [default: 64, or the checkpoint's]
    #[arg(long, value_parser = from(4, 8192))]
    width: Option<usize>,
    /// Attention heads [default: 2, or the checkpoint's]
    #[arg(long, value_parser = from(1, 128))]
    heads: Option<usize>,
    /// What activations are stored as and products read [default: bf16, if the device has it]
    #[arg(long)]
    pub precision: Option<Precision>,
    /// AdamW's highest learning rate [default: 0.2 / width]
    #[arg(long, value_name = "RATE", value_parser = above_zero)]
    learning_rate: Option<f32>,
    /// The steps over which the rate rises [default: a twentieth of --steps]
    #[arg(long, value_name = "STEPS", value_parser = from(0, 1_000_000_000))]
    warmup: Option<usize>,
    /// The share of the rate that is left at the last step
    #[arg(long, value_name = "SHARE", default_value_t = 0.1, value_parser = not_negative)]
    decay_to: f32,
    /// AdamW's weight decay, for the matrices and the tables
    #[arg(long, value_name = "DECAY", default_value_t = 0.01, value_parser = not_negative)]
    weight_decay: f32,
    /// The largest norm of the gradient, or 0 for any
    #[arg(long, value_name = "NORM", default_value_t = 1.0, value_parser = not_negative)]
    clip: f32,
    /// Decides the first weights, the batches and the sample
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Tokens to generate at the end
    #[arg(long, value_name = "TOKENS", default_value_t = 160, value_parser = from(0, 1_000_000))]
    pub sample: usize,
    /// Accept a file that is not text
    #[arg(long)]
    pub binary: bool,
    /// Start from the weights of a GPT-2 in Hugging Face's layout
    #[arg(long, value_name = "FOLDER")]
    pub from: Option<PathBuf>,
    /// Save a checkpoint at the end, as FOLDER/step-N
    #[arg(long, value_name = "FOLDER")]
    pub save: Option<PathBuf>,
    /// Save one after every so many steps too
    #[arg(long, value_name = "STEPS", requires = "save", value_parser = from(1, 1_000_000_000))]
    save_every: Option<usize>,
    /// Go on from a checkpoint, or from the last one in a folder
    #[arg(long, value_name = "FOLDER")]
    pub resume: Option<PathBuf>,
    /// Save the first weights, every batch and every loss, to repeat the run elsewhere
    #[arg(long, value_name = "FOLDER")]
    pub record: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    Bf16,
    F32,
}

fn from(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

fn not_negative(text: &str) -> Result<f32, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|it: &f32| it.is_finite() && *it >= 0.0);
    number.ok_or("give a number from zero up, such as 0.1")
}

fn above_zero(text: &str) -> Result<f32, &'static str> {
    let number = not_negative(text).ok().filter(|it| *it > 0.0);
    number.ok_or("give a number above zero, such as 3e-4")
}

impl Options {
    /// The shape of a checkpoint's model, or else of a new one with this vocabulary.
    pub fn shape(&self, saved: Option<Shape>, vocabulary: usize) -> Result<Shape> {
        let refuse = |why: String| Err(Error::other(why));
        let mut shape = saved.unwrap_or(Shape {
            vocabulary,
            layers: self.layers.unwrap_or(2),
            width: self.width.unwrap_or(64),
            heads: self.heads.unwrap_or(2),
            positions: self.context.unwrap_or(32),
            context: 32,
        });
        let Shape {
            layers,
            width,
            heads,
            positions,
            ..
        } = shape;
        for (flag, given, size) in [
            ("layers", self.layers, layers),
            ("width", self.width, width),
            ("heads", self.heads, heads),
        ] {
            if let Some(given) = given.filter(|&given| given != size) {
                return refuse(format!(
                    "--{flag} is {given}, but the checkpoint's is {size}; leave it out"
                ));
            }
        }
        shape.context = self.context.unwrap_or(positions);
        if shape.context > positions {
            return refuse(format!(
                "--context is {}, but the checkpoint takes at most {positions}",
                shape.context
            ));
        }
        let for_heads = heads << 2u32.saturating_sub(heads.trailing_zeros());
        for (flag, value, unit, why) in [
            ("--context", shape.context, 4, String::new()),
            (
                "--width",
                width,
                for_heads,
                format!(", as 4 and --heads {heads} must divide it"),
            ),
        ] {
            if value % unit != 0 {
                let next = value.next_multiple_of(unit);
                return refuse(format!(
                    "{flag} {value} is not a multiple of {unit}{why}; try {next}"
                ));
            }
        }
        Ok(shape)
    }

    pub fn recipe(&self, shape: Shape) -> Recipe {
        let peak = self
            .learning_rate
            .map_or(0.2 / shape.width as f64, f64::from);
        Recipe {
            peak,
            last: peak * f64::from(self.decay_to),
            warmup: self.warmup.unwrap_or(self.steps / 20),
            steps: self.steps,
            weight_decay: self.weight_decay,
            clip: self.clip,
        }
    }

    pub fn saves_after(&self, step: usize) -> bool {
        self.save.is_some()
            && (step == self.steps
                || self
                    .save_every
                    .is_some_and(|every| step.is_multiple_of(every)))
    }
}
