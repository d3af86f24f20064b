//! What a run tells as it goes: lines on the terminal, and the files of `--record`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use gpulane::{Error, Result, bytemuck};

/// Prints a line for each twentieth of the run, and at least one every few seconds.
pub struct Progress {
    steps: usize,
    tokens: usize,
    /// When the last line was printed, and the steps since.
    printed: Instant,
    unprinted: Vec<(f32, Option<Duration>)>,
}

impl Progress {
    /// For `steps` of `tokens` each.
    pub fn new(steps: usize, tokens: usize) -> Self {
        Self {
            steps,
            tokens,
            printed: Instant::now(),
            unprinted: Vec::new(),
        }
    }

    /// A line gives the means over the steps since the line before.
    pub fn show(&mut self, step: usize, loss: f32, time: Option<Duration>) -> Result<()> {
        self.unprinted.push((loss, time));
        let elapsed = self.printed.elapsed();
        let is_due =
            step == 1 || step == self.steps || step.is_multiple_of(self.steps.div_ceil(20));
        if !is_due && elapsed < Duration::from_secs(5) {
            return Ok(());
        }
        let (losses, times): (Vec<_>, Vec<_>) = self.unprinted.drain(..).unzip();
        let loss = losses.iter().sum::<f32>() / losses.len() as f32;
        let rate = (losses.len() * self.tokens) as f64 / elapsed.as_secs_f64();
        let time = times.into_iter().sum::<Option<Duration>>();
        let time = time.map(|time| format!("  {:>9.1?} on the device", time / losses.len() as u32));
        let digits = self.steps.to_string().len();
        self.printed = Instant::now();
        say(format_args!(
            "step {step:digits$}  loss {loss:.4}  {rate:9.0} tokens/s{}",
            time.unwrap_or_default()
        ))
    }
}

/// Like `println!`, which would panic once a reader such as `head` has seen enough.
pub fn say(line: std::fmt::Arguments) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => Ok(written?),
    }
}

/// Enough of a run for another program to repeat it.
pub struct Record {
    started: Instant,
    batches: BufWriter<File>,
    steps: BufWriter<File>,
}

impl Record {
    pub fn new(folder: &Path, weights: &[f32]) -> Result<Self> {
        let create = || {
            fs::create_dir_all(folder)?;
            fs::write(folder.join("weights.f32"), bytemuck::cast_slice(weights))?;
            let mut steps = BufWriter::new(File::create(folder.join("steps.csv"))?);
            writeln!(steps, "step,loss,seconds")?;
            let batches = BufWriter::new(File::create(folder.join("batches.u8"))?);
            io::Result::Ok(Self {
                started: Instant::now(),
                batches,
                steps,
            })
        };
        create().map_err(|error| Error::other(format!("cannot record in {folder:?}: {error}")))
    }

    pub fn add(&mut self, step: usize, windows: &[u8], loss: f32) -> Result<()> {
        self.batches.write_all(windows)?;
        let seconds = self.started.elapsed().as_secs_f64();
        Ok(writeln!(self.steps, "{step},{loss},{seconds:.6}")?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.batches.flush()?;
        Ok(self.steps.flush()?)
    }
}
