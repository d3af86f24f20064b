//! `gpulane conform`: the conformance suite from a prebuilt binary.

mod junit;
mod table;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use gpu_conformance::{Case, Outcome, Subject, Workers, cases, serve_if_worker};
use gpulane::backend::Backend;
use gpulane::{Choice, Error, ErrorKind, Result};

use crate::output::print;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Run only the cases whose names contain one of these, such as O3 or raw
    filters: Vec<String>,
    /// The device, such as cuda:1, wgpu or mock [default: GPULANE_DEVICE, else the best real one]
    #[arg(long, value_name = "NAME")]
    device: Option<Choice>,
    /// How many random programs to run
    #[arg(long, value_name = "N", default_value_t = 1000)]
    programs: u32,
    /// Choose other random programs
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How long one case may take
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = seconds)]
    time_limit: Duration,
    /// How many cases to run at once, each in a process of its own
    #[arg(long, short, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// A case that is known to fail, by the end of its name. If it passes, that fails
    #[arg(long, value_name = "CASE")]
    expect_failure: Vec<String>,
    /// Also write the outcomes as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Print the names of the cases and run nothing
    #[arg(long)]
    list: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let limit = text
        .trim()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit
        .filter(|limit| !limit.is_zero())
        .ok_or("give a number of seconds above zero")
}

/// A case that has run.
struct Ran {
    case: Case,
    outcome: Outcome,
    time: Duration,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let cases = options.cases()?;
    if options.list {
        print(
            &cases
                .iter()
                .map(|case| case.name() + "\n")
                .collect::<String>(),
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let subject = options.subject()?;
    serve_if_worker(std::slice::from_ref(&subject));

    let info = subject.info()?;
    // A path that cannot be written is better refused before the run than after it.
    let junit = options
        .junit
        .as_deref()
        .map(|path| File::create(path).map_err(unwritable(path)))
        .transpose()?;
    let (name, programs, seed) = (subject.name(), options.programs, options.seed);
    print(&format!(
        "{name}: {}, {} cases, {programs} random programs, seed {seed}\n\n",
        info.name,
        cases.len()
    ))?;

    let start = Instant::now();
    let ran = run_all(&subject, &cases, options.jobs.get());
    print(&table::render(&ran, start.elapsed()))?;
    if let Some((mut file, path)) = junit.zip(options.junit.as_deref()) {
        file.write_all(junit::render(name, &ran).as_bytes())
            .map_err(unwritable(path))?;
    }
    let failed = ran
        .iter()
        .any(|ran| matches!(ran.outcome, Outcome::Failed(_)));
    Ok(if failed {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

impl Options {
    fn cases(&self) -> Result<Vec<Case>> {
        let mut cases = cases();
        let names: Vec<_> = cases.iter().map(Case::name).collect();
        let matches =
            |name: &str, filter: &str| name.to_lowercase().contains(&filter.trim().to_lowercase());
        let idle_filter = self
            .filters
            .iter()
            .find(|filter| !names.iter().any(|name| matches(name, filter)));
        let unknown = self
            .expect_failure
            .iter()
            .find(|end| !names.iter().any(|name| name.ends_with(*end)));
        if let Some(text) = idle_filter.or(unknown) {
            let message =
                format!("no case matches {text:?}; `gpulane conform --list` names them all");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        cases.retain(|case| {
            self.filters.is_empty()
                || self
                    .filters
                    .iter()
                    .any(|filter| matches(&case.name(), filter))
        });
        Ok(cases)
    }

    fn subject(&self) -> Result<Subject> {
        let device = self
            .device
            .clone()
            .map_or_else(Choice::from_settings, Ok)?
            .device()?;
        let (backend, seed) = (device.backend().to_owned(), self.seed);
        let subject = Subject::new(&device.to_string(), move || open(&backend, seed))
            .device(device.index())
            .programs(self.programs)
            .seed(seed)
            .time_limit(self.time_limit);
        Ok(self.expect_failure.iter().fold(subject, |subject, case| {
            subject.expect_failure(case, "--expect-failure")
        }))
    }
}

/// A fresh instance of a backend. The facade hands out only its one shared set of devices.
#[cfg_attr(
    not(feature = "mock"),
    expect(unused_variables, reason = "only the simulator has a seed")
)]
fn open(backend: &str, seed: u64) -> Result<Arc<dyn Backend>> {
    match backend {
        #[cfg(feature = "cuda")]
        "cuda" => gpulane::cuda::backend(),
        #[cfg(feature = "wgpu")]
        "wgpu" => Ok(Arc::new(gpulane::wgpu::Wgpu::new()?)),
        #[cfg(feature = "mock")]
        "mock" => Ok(gpulane::mock::Mock::builder()
            .devices(3)
            .seed(seed)
            .backend()),
        _ => {
            let message = format!(
                "this program was built without {backend}; turn on the `{backend}` feature"
            );
            Err(Error::new(ErrorKind::Unavailable, message))
        }
    }
}

fn run_all(subject: &Subject, cases: &[Case], jobs: usize) -> Vec<Ran> {
    let (workers, next, on_terminal) = (
        Workers::default(),
        AtomicUsize::new(0),
        io::stderr().is_terminal(),
    );
    let take = || {
        let at = next.fetch_add(1, Ordering::Relaxed);
        let (case, start) = (*cases.get(at)?, Instant::now());
        if on_terminal {
            eprint!("case {} of {}\r", at + 1, cases.len());
        }
        Some((
            at,
            Ran {
                case,
                outcome: workers.run(subject, &case),
                time: start.elapsed(),
            },
        ))
    };
    let mut ran: Vec<_> = std::thread::scope(|scope| {
        let job = |_| scope.spawn(|| std::iter::from_fn(take).collect::<Vec<_>>());
        let jobs: Vec<_> = (0..jobs.min(cases.len())).map(job).collect();
        jobs.into_iter()
            .flat_map(|job| {
                job.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
            .collect()
    });
    if on_terminal {
        eprint!("{:20}\r", "");
    }
    ran.sort_by_key(|(at, _)| *at);
    ran.into_iter().map(|(_, ran)| ran).collect()
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        Error::caused_by(
            ErrorKind::Other,
            format_args!("cannot write {}", path.display()),
            cause,
        )
    }
}
