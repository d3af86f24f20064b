//! What a run tells as it goes: lines on the terminal, and the files of `--record`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use gpulane::{Error, Placement, Result, Stream, bytemuck, range};

use super::model::Model;
use super::options::Options;
use super::trainer::Outcome;

/// Prints a line for each twentieth of the run, or every few seconds if that is sooner.
pub struct Progress {
    /// Every rank has the same losses, so only the first speaks.
    speaks: bool,
    record: Option<Record>,
    steps: usize,
    done: usize,
    tokens_per_step: usize,
    printed: Instant,
    /// The losses and times of the steps since the last line.
    unprinted: Vec<(f32, Option<Duration>)>,
}

impl Progress {
    pub fn start(options: &Options, place: &Placement, s: &Stream, model: &Model) -> Result<Self> {
        range!("progress");
        let (speaks, mut record) = (place.rank == 0, None);
        if speaks {
            if let Some(folder) = &options.record {
                record = Some(Record::new(
                    folder,
                    &s.download(&model.parameters)?.wait()?,
                )?);
            }
            let (count, device) = (model.parameters.len(), s.device());
            let mut line = format!("{count} parameters on {device}, {}", device.info().name);
            if place.size > 1 {
                line += &format!(", the first of {} ranks", place.size);
            }
            tell(&line, record.is_some())?;
        }
        Ok(Self {
            speaks,
            record,
            steps: options.steps,
            done: 0,
            tokens_per_step: options.batch * model.shape.context,
            printed: Instant::now(),
            unprinted: Vec::new(),
        })
    }

    pub fn add(&mut self, outcome: Outcome) -> Result<()> {
        range!("progress");
        self.done += 1;
        let (step, loss) = (self.done, outcome.loss);
        if !loss.is_finite() {
            let why = format!("the loss is {loss} at step {step}; lower --learning-rate");
            return Err(Error::other(why));
        }
        if !self.speaks {
            return Ok(());
        }
        if let Some(record) = &mut self.record {
            record.add(step, &outcome)?;
        }
        self.unprinted.push((loss, outcome.time));
        let is_due =
            [1, self.steps].contains(&step) || step.is_multiple_of(self.steps.div_ceil(20));
        if is_due || self.printed.elapsed() > Duration::from_secs(5) {
            self.print()?;
        }
        Ok(())
    }

    /// A line gives the means over the steps since the line before.
    fn print(&mut self) -> Result<()> {
        let (losses, times): (Vec<_>, Vec<_>) = self.unprinted.drain(..).unzip();
        let (step, digits, count) = (self.done, self.steps.to_string().len(), losses.len());
        let loss = losses.iter().sum::<f32>() / count as f32;
        let rate = (count * self.tokens_per_step) as f64 / self.printed.elapsed().as_secs_f64();
        self.printed = Instant::now();
        let mut line = format!("step {step:digits$}  loss {loss:.4}  {rate:8.0} tokens/s");
        if let Some(time) = times.into_iter().sum::<Option<Duration>>() {
            line += &format!("  {:>8.1?} on the device", time / count as u32);
        }
        self.record.as_mut().map(Record::flush).transpose()?;
        tell(&line, self.record.is_some())
    }
}

/// Like `println!`, which would panic once a reader such as `head` has seen enough.
pub fn say(line: &str) -> Result<()> {
    tell(line, false)
}

/// With nobody left to read, the run ends, unless it is `recording`.
fn tell(line: &str, recording: bool) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe && recording => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => Ok(written?),
    }
}

/// Enough of a run for another program to repeat it.
struct Record {
    started: Instant,
    batches: BufWriter<File>,
    steps: BufWriter<File>,
}

impl Record {
    fn new(folder: &Path, weights: &[f32]) -> Result<Self> {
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

    fn add(&mut self, step: usize, outcome: &Outcome) -> io::Result<()> {
        self.batches.write_all(&outcome.windows)?;
        let seconds = self.started.elapsed().as_secs_f64();
        writeln!(self.steps, "{step},{},{seconds:.6}", outcome.loss)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.batches.flush()?;
        self.steps.flush()
    }
}
