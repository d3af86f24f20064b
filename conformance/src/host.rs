//! Threads, sleeps and futures through the backend's scheduler, so that a simulator sees them all.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use gpu_core::backend::{Blocked, Job, Origin, Scheduler};
pub(crate) use gpu_core::internal::lock;
use gpu_core::{Error, ErrorKind, Result};

use crate::check::{Check, Stop};

/// The backend's scheduler, on which a wait that lasts too long ends with what it waited for.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub scheduler: Arc<dyn Scheduler>,
    pub patience: Duration,
}

impl Scheduler for Host {
    fn now(&self) -> Duration {
        self.scheduler.now()
    }

    fn block(&self, blocked: &Blocked<'_>, ready: &mut dyn FnMut(&Waker) -> bool) -> Result<bool> {
        if blocked.deadline.is_some() {
            return self.scheduler.block(blocked, ready);
        }
        if self
            .scheduler
            .block(&blocked.until(Some(self.now() + self.patience)), ready)?
        {
            return Ok(true);
        }
        let (at, what) = (blocked.origin.location, (blocked.explain)());
        let text = format!(
            "the suite gave up after {:?} at {at}, waiting for {what}",
            self.patience
        );
        Err(Error::new(ErrorKind::Timeout, text))
    }

    fn spawn(&self, name: &str, job: Job) -> Result<()> {
        self.scheduler.spawn(name, job)
    }

    fn at(&self, deadline: Duration, job: Job) -> Result<()> {
        self.scheduler.at(deadline, job)
    }

    fn checkpoint(&self) {
        self.scheduler.checkpoint();
    }
}

impl Host {
    /// Calls `ready` whenever its waker is woken, until it has a value.
    #[track_caller]
    pub fn wait<T>(&self, what: &str, mut ready: impl FnMut(&Waker) -> Option<T>) -> Result<T> {
        let (explain, mut value) = (|| what.to_owned(), None);
        self.block(&Blocked::new(Origin::caller(), &explain), &mut |waker| {
            value = value.take().or_else(|| ready(waker));
            value.is_some()
        })?;
        value.ok_or_else(|| Error::other("the scheduler ended a wait that was not over"))
    }

    #[track_caller]
    pub fn block_on<T>(&self, future: impl IntoFuture<Output = Result<T>>) -> Result<T> {
        // Polling calls the backend, which a simulator's `block` need not allow inside `ready`.
        let mut future = pin!(future.into_future());
        loop {
            let woken = Signal::default();
            let waker = Waker::from(woken.0.clone());
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(value) => return value,
                Poll::Pending => woken.wait(self, "a future's waker")?,
            }
        }
    }

    pub fn sleep(&self, time: Duration) -> Result<()> {
        let explain = || "a sleep".to_owned();
        let sleep = Blocked::new(Origin::caller(), &explain).until(Some(self.now() + time));
        self.scheduler.block(&sleep, &mut |_| false).map(drop)
    }

    /// Asks `done` until it says yes, with no call that blocks on the device in between.
    pub fn poll(&self, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let (start, mut pause) = (Instant::now(), Duration::from_micros(5));
        while !done()? {
            if start.elapsed() > self.patience {
                let text = format!("polling never saw the work end, in {:?}", self.patience);
                return Err(Error::new(ErrorKind::Timeout, text));
            }
            self.sleep(pause)?;
            pause = (pause + pause / 4).min(Duration::from_millis(2));
        }
        Ok(())
    }

    pub fn thread<T: Send + 'static>(
        &self,
        body: impl FnOnce() -> Check<T> + Send + 'static,
    ) -> Result<Thread<T>> {
        let thread = Thread {
            host: self.clone(),
            ended: Signal::default(),
            outcome: Arc::default(),
        };
        let (ended, outcome) = (thread.ended.clone(), thread.outcome.clone());
        let job = move || {
            *lock(&outcome) = catch_unwind(AssertUnwindSafe(body)).ok();
            ended.set();
        };
        self.spawn("conformance", Box::new(job))?;
        Ok(thread)
    }

    /// Runs `body` on `count` threads at once, each with its number.
    pub fn threads<T: Send + 'static>(
        &self,
        count: usize,
        body: impl Fn(usize) -> Check<T> + Send + Sync + 'static,
    ) -> Check<Vec<T>> {
        let (body, go) = (Arc::new(body), Signal::default());
        let start = |number| {
            let (host, body, go) = (self.clone(), body.clone(), go.clone());
            self.thread(move || {
                go.wait(&host, "the other threads")?;
                body(number)
            })
        };
        let threads: Result<Vec<_>> = (0..count).map(start).collect();
        go.set();
        let outcomes: Vec<_> = threads?.into_iter().map(Thread::join).collect();
        outcomes.into_iter().collect()
    }
}

pub(crate) struct Thread<T> {
    host: Host,
    ended: Signal,
    outcome: Arc<Mutex<Option<Check<T>>>>,
}

impl<T> Thread<T> {
    #[track_caller]
    pub fn join(self) -> Check<T> {
        self.ended.wait(&self.host, "a thread to end")?;
        let outcome = lock(&self.outcome).take();
        outcome.unwrap_or_else(|| Err(Stop::failed("a thread panicked")))
    }
}

/// A flag that is set once, and can be waited for or used as a waker.
#[derive(Clone, Default)]
pub(crate) struct Signal(Arc<Flag>);

#[derive(Default)]
struct Flag(Mutex<(bool, Vec<Waker>)>);

impl std::task::Wake for Flag {
    fn wake(self: Arc<Self>) {
        let (_, waiters) = std::mem::replace(&mut *lock(&self.0), (true, Vec::new()));
        waiters.into_iter().for_each(Waker::wake);
    }
}

impl Signal {
    pub fn set(&self) {
        self.waker().wake();
    }

    pub fn is_set(&self) -> bool {
        lock(&self.0.0).0
    }

    pub fn waker(&self) -> Waker {
        self.0.clone().into()
    }

    #[track_caller]
    pub fn wait(&self, host: &Host, what: &str) -> Result<()> {
        host.wait(what, |waker| {
            let (set, waiters) = &mut *lock(&self.0.0);
            if !*set {
                waiters.push(waker.clone());
            }
            set.then_some(())
        })
    }
}
