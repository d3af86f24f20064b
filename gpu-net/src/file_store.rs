//! How ranks on one host meet with no settings: rank 0 leaves its invitation in a file that only the
//! user can read, under a name that only the processes of this job work out.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Invitation, Place, Result, Settings};

/// What tells apart jobs that one launcher process runs, in turn or side by side.
const JOB_VARIABLES: [&str; 7] = [
    "GPULANE_JOB",
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_PORT",
];

/// The file that holds one job's invitation.
#[derive(Debug)]
pub struct FileStore(PathBuf);

/// Removes the file when it is dropped.
#[derive(Debug)]
pub struct Published {
    path: PathBuf,
    /// Its lock ends with the process, which tells this file from one that a killed job has left behind.
    _locked: File,
}

impl FileStore {
    /// The place for the invitation to this process's next world.
    pub fn next(place: &Place, setting: Settings<'_>) -> Result<Self> {
        static WORLDS: AtomicU64 = AtomicU64::new(0);
        let launcher = place
            .launcher
            .and_then(|launcher| launcher_process(launcher.rank));
        let mut job = DefaultHasher::new();
        (
            launcher,
            JOB_VARIABLES.map(setting),
            place.size,
            WORLDS.fetch_add(1, Ordering::Relaxed),
        )
            .hash(&mut job);
        let folder = private_folder()
            .map_err(|cause| unusable("a private folder for the ranks to meet in", cause))?;
        Ok(Self(folder.join(format!("job-{:016x}", job.finish()))))
    }

    /// Writes the file, as rank 0.
    pub fn publish(self, invitation: &Invitation) -> Result<Published> {
        let unfinished = self.0.with_extension("new");
        let written = File::create(&unfinished).and_then(|mut file| {
            // Where files cannot be locked, every one counts as live.
            let _ = try_lock(&file, Lock::Exclusive);
            file.write_all(invitation.to_string().as_bytes())?;
            fs::rename(&unfinished, &self.0).map(|()| file)
        });
        written
            .map_err(|cause| unusable(&self.0.to_string_lossy(), cause))
            .map(|file| Published {
                path: self.0,
                _locked: file,
            })
    }

    /// Waits for rank 0 to write the file, for at most `timeout`.
    pub fn read(self, timeout: Duration) -> Result<Invitation> {
        let start = Instant::now();
        loop {
            let live = File::open(&self.0).and_then(|file| match try_lock(&file, Lock::Shared) {
                true => Err(io::ErrorKind::NotFound.into()),
                false => io::read_to_string(file),
            });
            match live {
                Ok(text) => return text.parse(),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(unusable(&self.0.to_string_lossy(), cause));
                }
                Err(_) if start.elapsed() < timeout => std::thread::sleep(
                    (start.elapsed() / 4)
                        .clamp(Duration::from_millis(2), Duration::from_millis(200)),
                ),
                Err(_) => {
                    let message = format!(
                        "rank 0 did not start the job within {timeout:.1?}; see that rank's output\n\
                         help: ranks that do not share a launcher and a temporary folder need GPULANE_ADDRESS and GPULANE_TOKEN"
                    );
                    return Err(Error::new(ErrorKind::Timeout, message));
                }
            }
        }
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

enum Lock {
    Shared,
    Exclusive,
}

/// Whether the lock was there to be had. It lasts until `file` is closed.
#[cfg(unix)]
fn try_lock(file: &File, lock: Lock) -> bool {
    use std::os::fd::AsRawFd;

    let operation = match lock {
        Lock::Shared => libc::LOCK_SH,
        Lock::Exclusive => libc::LOCK_EX,
    };
    // SAFETY: the descriptor is open.
    unsafe { libc::flock(file.as_raw_fd(), operation | libc::LOCK_NB) == 0 }
}

#[cfg(not(unix))]
fn try_lock(_: &File, _: Lock) -> bool {
    false
}

fn unusable(what: &str, cause: io::Error) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format_args!(
            "cannot use {what}: {cause}; set TMPDIR, or GPULANE_ADDRESS and GPULANE_TOKEN"
        ),
    )
}

#[cfg(unix)]
fn private_folder() -> io::Result<PathBuf> {
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};

    // SAFETY: the call has no precondition and cannot fail.
    let user = unsafe { libc::geteuid() };
    let folder = std::env::temp_dir().join(format!("gpulane-{user}"));
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)?;
    let metadata = fs::symlink_metadata(&folder)?;
    if !metadata.is_dir() || metadata.uid() != user || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!(
            "{} is not a folder of this user's alone",
            folder.display()
        )));
    }
    Ok(folder)
}

/// Each user has a temporary folder of their own there.
#[cfg(not(unix))]
fn private_folder() -> io::Result<PathBuf> {
    let folder = std::env::temp_dir().join("gpulane");
    fs::create_dir_all(&folder).map(|()| folder)
}

/// The id and start time of the nearest ancestor that is not itself this rank. Scripts between the
/// launcher and the program have inherited the rank's variable, and the launcher has not.
#[cfg(unix)]
fn launcher_process(rank_variable: &str) -> Option<(u32, Option<String>)> {
    let own_rank = format!("{rank_variable}={}", std::env::var(rank_variable).ok()?);
    let mut process = std::os::unix::process::parent_id();
    loop {
        // After the name, which may hold anything, the parent is field 2 and the start time field 20.
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
        let field = |at: usize| stat.rsplit_once(')')?.1.split_whitespace().nth(at - 1);
        let environment = fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        let is_rank = environment
            .split(|&byte| byte == 0)
            .any(|entry| entry == own_rank.as_bytes());
        match field(2)
            .and_then(|parent| parent.parse().ok())
            .filter(|_| is_rank)
        {
            Some(parent) => process = parent,
            None => return Some((process, field(20).map(str::to_owned))),
        }
    }
}

#[cfg(not(unix))]
fn launcher_process(_: &str) -> Option<(u32, Option<String>)> {
    None
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_a_killed_job_has_left_behind_is_passed_over() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let store = || FileStore(folder.path().join("job"));
        fs::write(store().0, "old@127.0.0.1:1")?;
        let stale = store().read(Duration::ZERO);
        assert_eq!(stale.map_err(|error| error.kind), Err(ErrorKind::Timeout));

        let invitation = Invitation::new("127.0.0.1:2", "new")?;
        let _published = store().publish(&invitation)?;
        assert_eq!(store().read(Duration::ZERO)?, invitation);
        Ok(())
    }
}
