//! Tells a forked child that a driver has not come with it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Result, error};

/// Rises in each forked child, once a driver has been opened.
static DEPTH: AtomicUsize = AtomicUsize::new(0);

/// Knows which process opened one driver.
#[derive(Debug)]
pub struct Forks {
    driver: &'static str,
    opened_at: AtomicUsize,
}

impl Forks {
    /// For a `driver` that is not open yet.
    pub const fn new(driver: &'static str) -> Self {
        let opened_at = AtomicUsize::new(usize::MAX);
        Self { driver, opened_at }
    }

    /// Notes that this process has opened the driver.
    pub fn watch(&self) {
        if self.opened_at.fetch_min(DEPTH.load(Relaxed), Relaxed) == usize::MAX {
            count_forks();
        }
    }

    /// Fails in a fork of a process that had opened the driver.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match DEPTH.load(Relaxed) > self.opened_at.load(Relaxed) {
            true => self.refuse(),
            false => Ok(()),
        }
    }

    #[cold]
    fn refuse(&self) -> Result<()> {
        Err(error!(
            Unavailable,
            "this process is a fork of one that had opened {}, and a driver does not survive that\n\
             help: fork before opening a device, or start a new process",
            self.driver
        ))
    }
}

fn count_forks() {
    #[cfg(all(unix, not(miri)))]
    {
        type Handler = Option<extern "C" fn()>;
        unsafe extern "C" {
            fn pthread_atfork(before: Handler, parent: Handler, child: Handler) -> std::ffi::c_int;
        }
        extern "C" fn in_child() {
            DEPTH.fetch_add(1, Relaxed);
        }
        // SAFETY: the handler only adds to an atomic, which is allowed between `fork` and `exec`.
        unsafe { pthread_atfork(None, None, Some(in_child)) };
    }
}
