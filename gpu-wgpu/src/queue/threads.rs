//! The start and the end of a device's two threads.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, Once, Weak};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use super::Queue;
use crate::context::FORKS;
use crate::exit;

/// How long a drop, or the exit of the process, waits for work that is still running.
const PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
    static LAST_CALL: LastCall = LastCall(thread::current().name() == Some("main"));
}

/// Every device whose threads may still run.
static CREWS: Mutex<Vec<Weak<Crew>>> = Mutex::new(Vec::new());

/// Ends the threads when it is dropped. They first see all queued work through.
pub struct Threads(Arc<Crew>);

struct Crew {
    queue: Weak<Queue>,
    running: Mutex<usize>,
    ended: Condvar,
}

impl Threads {
    pub fn start(queue: &Arc<Queue>) -> Result<Self> {
        let threads = Self(Arc::new(Crew {
            queue: Arc::downgrade(queue),
            running: Mutex::new(0),
            ended: Condvar::new(),
        }));
        // The first tells the second when to end, so the second is never left alone.
        threads.spawn("wgpu submit", queue, Queue::submit_until_closed)?;
        threads.spawn("wgpu complete", queue, Queue::complete_until_closed)?;

        let mut crews = lock(&CREWS);
        crews.retain(|crew| crew.strong_count() > 0);
        crews.push(Arc::downgrade(&threads.0));
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| gpu_core::internal::at_exit(end_all));
        Ok(threads)
    }

    fn spawn(&self, name: &str, queue: &Arc<Queue>, life: fn(&Queue)) -> Result<()> {
        let (crew, queue) = (self.0.clone(), queue.clone());
        let mut running = lock(&self.0.running);
        let spawned = thread::Builder::new().name(name.into()).spawn(move || {
            IS_OURS.set(true);
            exit::exempt();
            life(&queue);
            drop(queue);
            *lock(&crew.running) -= 1;
            crew.ended.notify_all();
        });
        spawned.map(|_| *running += 1).map_err(|cause| {
            Error::caused_by(ErrorKind::Other, "cannot start a thread for wgpu", cause)
        })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.end(Instant::now() + PATIENCE);
    }
}

impl Crew {
    fn end(&self, deadline: Instant) {
        if let Some(queue) = self.queue.upgrade() {
            queue.close();
        }
        // A waker that runs on one of the threads may hold the last handle.
        if !IS_OURS.get() {
            let left = deadline.saturating_duration_since(Instant::now());
            let running = lock(&self.running);
            drop(self.ended.wait_timeout_while(running, left, |n| *n > 0));
        }
    }
}

/// Drivers tear themselves down at exit, and crash if another thread is still calling them. They
/// were loaded before this was registered, so it runs before they do.
extern "C" fn end_all() {
    exit::close(Instant::now() + PATIENCE);
    let deadline = Instant::now() + PATIENCE;
    crews().iter().for_each(|crew| crew.end(deadline));
}

/// What a driver or a layer builds on first use is torn down even before [`end_all`] runs. The main
/// thread's locals go first of all, so one of them ends the work. It says whether its thread is named so.
struct LastCall(bool);

/// Makes the process wait for queued work when the calling thread ends, if that is the main thread.
pub fn finish_work_before_exit() {
    let _ = LAST_CALL.try_with(|_| {});
}

impl Drop for LastCall {
    fn drop(&mut self) {
        if !self.0 {
            return;
        }
        // Other threads must stop too, which cannot be undone. So it takes more than a name.
        let is_leader = |task: PathBuf| task.ends_with(process::id().to_string());
        if fs::read_link("/proc/thread-self").is_ok_and(is_leader) {
            return gpu_core::internal::run_exit_handlers();
        }
        let deadline = Instant::now() + PATIENCE;
        for queue in crews().iter().filter_map(|crew| crew.queue.upgrade()) {
            let last = lock(&queue.pending).last;
            while matches!(queue.is_done(last), Ok(false)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

/// A forked child has none.
fn crews() -> Vec<Arc<Crew>> {
    if FORKS.check().is_err() {
        return Vec::new();
    }
    lock(&CREWS).iter().filter_map(Weak::upgrade).collect()
}
