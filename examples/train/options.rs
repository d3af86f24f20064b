//! The command line.

use std::path::PathBuf;

use clap::Parser;
use clap::builder::RangedU64ValueParser;
use gpulane::{Error, Result};

use super::model::Shape;

/// Trains a GPT on the bytes of a text file, on the device that GPULANE_DEVICE names or the best
/// one. Under mpirun, srun or torchrun, each process takes a device and a share of the batch.
#[derive(Parser)]
#[command(name = "train", allow_negative_numbers = true)]
pub struct Options {
    /// The text to learn
    pub file: PathBuf,
    /// Optimizer steps
    #[arg(long, default_value_t = 1000, value_parser = from(1, 1_000_000_000))]
    pub steps: usize,
    /// Sequences in a step, over all processes
    #[arg(long, default_value_t = 8, value_parser = from(1, 4096))]
    pub batch: usize,
    /// Bytes in a sequence; a multiple of 4
    #[arg(long, default_value_t = 32, value_parser = from(4, 8192))]
    context: usize,
    /// Transformer blocks
    #[arg(long, default_value_t = 2, value_parser = from(1, 128))]
    layers: usize,
    /// Numbers for each token; a multiple of 4 times the heads
    #[arg(long, default_value_t = 64, value_parser = from(4, 8192))]
    width: usize,
    /// Attention heads
    #[arg(long, default_value_t = 2, value_parser = from(1, 128))]
    heads: usize,
    /// AdamW's learning rate [default: 0.2 / width]
    #[arg(long, value_name = "RATE", value_parser = rate)]
    learning_rate: Option<f32>,
    /// Decides the first weights, the batches and the sample
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Bytes to generate at the end
    #[arg(long, value_name = "BYTES", default_value_t = 160, value_parser = from(0, 1_000_000))]
    pub sample: usize,
    /// Accept a file that is not text
    #[arg(long)]
    pub binary: bool,
    /// Save the first weights, every batch and every loss, to repeat the run elsewhere
    #[arg(long, value_name = "FOLDER")]
    pub record: Option<PathBuf>,
}

fn from(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

fn rate(text: &str) -> Result<f32, &'static str> {
    let rate = text
        .parse()
        .ok()
        .filter(|rate: &f32| rate.is_finite() && *rate > 0.0);
    rate.ok_or("give a number above zero, such as 3e-4")
}

impl Options {
    pub fn shape(&self) -> Result<Shape> {
        let Self {
            layers,
            width,
            heads,
            context,
            ..
        } = *self;
        for (flag, value, unit, why) in [
            ("--context", context, 4, String::new()),
            (
                "--width",
                width,
                4 * heads,
                format!(", which is 4 times --heads {heads}"),
            ),
        ] {
            if value % unit != 0 {
                let next = value.next_multiple_of(unit);
                return Err(Error::other(format!(
                    "{flag} {value} is not a multiple of {unit}{why}; try {next}"
                )));
            }
        }
        Ok(Shape {
            layers,
            width,
            heads,
            context,
        })
    }

    pub fn learning_rate(&self) -> f32 {
        self.learning_rate.unwrap_or(0.2 / self.width as f32)
    }
}
