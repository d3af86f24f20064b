//! The driver's stream captures that are open. What a thread queues during its own does not run.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, ThreadId};

use gpu_core::internal::lock;

/// It belongs to one profile, since a capture that outlasts that is never seen to end.
#[derive(Default)]
pub(super) struct Captures {
    /// Who began each, oldest first.
    threads: Mutex<Vec<ThreadId>>,
    /// Saves the lock while there is none.
    any: AtomicBool,
}

impl Captures {
    pub fn begun(&self) {
        let mut threads = lock(&self.threads);
        threads.push(thread::current().id());
        self.any.store(true, SeqCst);
    }

    /// A spoilt capture ends with an error. A relaxed one may be ended by another thread.
    pub fn ended(&self, succeeded: bool) {
        let (mut threads, this) = (lock(&self.threads), thread::current().id());
        let own = threads.iter().position(|&thread| thread == this);
        if let Some(at) = own.or((succeeded && !threads.is_empty()).then_some(0)) {
            threads.remove(at);
        }
        self.any.store(!threads.is_empty(), SeqCst);
    }

    pub fn on_any_thread(&self) -> bool {
        self.any.load(SeqCst)
    }

    pub fn on_this_thread(&self) -> bool {
        self.on_any_thread() && lock(&self.threads).contains(&thread::current().id())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    #[test]
    fn a_capture_hides_the_work_of_its_thread_until_any_thread_ends_it() {
        let captures = Captures::default();
        captures.begun();
        assert!(captures.on_this_thread() && !elsewhere(|| captures.on_this_thread()));
        elsewhere(|| captures.ended(false));
        assert!(captures.on_this_thread());
        elsewhere(|| captures.ended(true));
        assert!(!captures.on_this_thread() && !captures.on_any_thread());
    }

    #[test]
    fn a_spoilt_capture_ends_and_leaves_those_of_others() {
        let captures = Captures::default();
        elsewhere(|| captures.begun());
        captures.begun();
        captures.ended(false);
        assert!(!captures.on_this_thread() && captures.on_any_thread());
    }
}
