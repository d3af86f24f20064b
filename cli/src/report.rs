//! `gpulane report`: print, merge, convert and compare saved profiles.

use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;

use gpulane::profile::{Comparison, Job, Metric, Profile};
use gpulane::{Error, ErrorKind, Result};

use crate::output::print;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What GPULANE_PROFILE=json=FILE saved: one file, or one for each rank
    #[arg(required = true, value_name = "PROFILE")]
    profiles: Vec<PathBuf>,
    /// Leave out no row, and across ranks no metric
    #[arg(long)]
    all: bool,
    /// Also write one web page, with the tree, the timeline and a roofline plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write one trace of all ranks, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Compare with an earlier run of the same work, and exit with 1 on a regression
    #[arg(long, value_name = "PROFILE", num_args = 1..)]
    baseline: Vec<PathBuf>,
    /// What to compare, such as host-time, launches, peak-memory or measured-bytes
    #[arg(
        long,
        value_name = "NAME",
        default_value = "device-time",
        requires = "baseline"
    )]
    metric: Metric,
    /// The growth of a range or kernel that is still no regression
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent, requires = "baseline")]
    threshold: f64,
    /// A range or kernel below this share of the whole is never a regression
    #[arg(long, value_name = "PERCENT", default_value = "1", value_parser = share, requires = "baseline")]
    floor: f64,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim_end().parse::<f64>();
    (number
        .ok()
        .filter(|number| number.is_finite() && *number >= 0.0))
    .map(|number| number / 100.0)
    .ok_or("give a percentage that is not negative, such as 5 or 2.5%")
}

fn share(text: &str) -> Result<f64, &'static str> {
    (percent(text).ok().filter(|&share| share <= 1.0)).ok_or("give a percentage from 0 to 100")
}

pub fn run(options: &Options) -> Result<ExitCode> {
    options.check_outputs()?;
    let job = open(&options.profiles)?;
    if let Some(path) = &options.html {
        job.save_html(path)?;
    }
    if let Some(path) = &options.trace {
        job.save_trace(path)?;
    }
    if options.baseline.is_empty() {
        options.print(&job)?;
        return Ok(ExitCode::SUCCESS);
    }
    let baseline = open(&options.baseline)?;
    let comparison = Comparison::new(&baseline, &job, options.metric)?
        .threshold(options.threshold)
        .floor(options.floor);
    options.print(&comparison)?;
    Ok(ExitCode::from(u8::from(comparison.regressions() > 0)))
}

fn open(paths: &[PathBuf]) -> Result<Job> {
    Job::new(
        paths
            .iter()
            .map(Profile::open)
            .collect::<Result<Vec<_>>>()?,
    )
}

impl Options {
    /// `--trace run.*.json` would otherwise replace the first profile that the shell lists.
    fn check_outputs(&self) -> Result<()> {
        let refuse = |message| Err(Error::new(ErrorKind::InvalidArgument, message));
        if self.html.is_some() && self.html == self.trace {
            return refuse("--html and --trace name the same file".into());
        }
        let is_profile = |path: &&PathBuf| path.is_file() && Profile::open(path).is_ok();
        match self.html.iter().chain(&self.trace).find(is_profile) {
            Some(path) => refuse(format!(
                "{path:?} is a saved profile; give the output another name"
            )),
            None => Ok(()),
        }
    }

    fn print(&self, report: &impl Display) -> Result<()> {
        match self.all {
            true => print(&format!("{report:#}")),
            false => print(&report.to_string()),
        }
    }
}
