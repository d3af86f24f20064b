//! The process: who it is, and the profile that `GPULANE_PROFILE` runs from its start to its exit.

use std::io::Write;
use std::panic::catch_unwind;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use gpu_core::Result;
use gpu_core::backend::setting;
use gpu_core::internal::profiler::RankSource;
use gpu_core::internal::{Starter, inventory, lock};

use super::{Profiler, signals};
use crate::model::Process;
use crate::{Options, Profile};

inventory::submit! { Starter(start_from_settings) }

pub(super) fn describe() -> Process {
    let place = inventory::iter::<RankSource>().find_map(|source| source.0());
    let program = std::env::current_exe().unwrap_or_default();
    let host = ["/proc/sys/kernel/hostname", "/etc/hostname"]
        .into_iter()
        .find_map(|file| Some(std::fs::read_to_string(file).ok()?.trim().to_owned()));
    let host = host.or_else(|| ["HOSTNAME", "COMPUTERNAME"].into_iter().find_map(setting));
    Process {
        program: (program.file_name().unwrap_or_default().to_string_lossy()).into_owned(),
        host: host.unwrap_or_default(),
        id: std::process::id(),
        rank: place.and_then(|(rank, _)| rank.try_into().ok()),
        ranks: place.and_then(|(_, size)| size.try_into().ok()),
        started: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

/// The profile that the environment asked for, until it has been written.
static AT_EXIT: Mutex<Option<(Profiler, Options)>> = Mutex::new(None);
/// The process that started it. A forked child has a copy of it, but none of its threads.
static OWNER: OnceLock<u32> = OnceLock::new();

pub(super) fn start_from_settings() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || {
        if let Some(options) = Options::from_settings()? {
            let interval = options.interval;
            *lock(&AT_EXIT) = Some((Profiler::begin(&options, None)?, options));
            OWNER.get_or_init(std::process::id);
            report_before_drivers_exit();
            signals::before_termination(write_before_termination)?;
            if let Some(interval) = interval {
                signals::spawn(move || write_every(interval))?;
            }
        }
        Ok(())
    };
    STARTED.get_or_init(start).clone()
}

/// Exit handlers run newest first, and a driver shuts down in one of its own. So this is called
/// again once each device is in use, and the first handler to run does the work.
pub(super) fn report_before_drivers_exit() {
    if OWNER.get() == Some(&std::process::id()) {
        gpu_core::internal::at_exit(report);
    }
}

extern "C" fn report() {
    let _ = catch_unwind(|| {
        // A signal that comes meanwhile must let the files be finished.
        let mut asked = lock(&AT_EXIT);
        if let Some((profiler, options)) = asked.take() {
            write(&profiler.stop(), &options);
        }
    });
}

fn write(profile: &Profile, options: &Options) {
    if let Err(error) = profile.write(options) {
        let _ = writeln!(std::io::stderr(), "GPULANE_PROFILE: {error}");
    }
}

fn write_every(interval: Duration) {
    loop {
        std::thread::sleep(interval);
        match &*lock(&AT_EXIT) {
            Some((profiler, options)) => write(&profiler.snapshot(), options),
            None => return,
        }
    }
}

/// The program's threads still run, so the profile is read and not stopped. The lock is held until
/// `terminate`, which keeps a `main` that returns meanwhile from ending the process as a success.
fn write_before_termination(terminate: &dyn Fn()) {
    let asked = lock(&AT_EXIT);
    if let Some((profiler, options)) = &*asked {
        write(&profiler.snapshot(), options);
    }
    terminate();
}
