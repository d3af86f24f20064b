//! Puts off the user's code while this thread holds something that the code may need.
//!
//! A future's waker, or the `Drop` of an adopted buffer's owner, may call gpulane. If it ran while
//! its own thread was submitting to a stream, it would wait for that stream for ever.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{assert_unlocked, thread_local};

type Job = Box<dyn FnOnce()>;

/// The low bit of `STATE` says that jobs are waiting. The rest counts the open sections.
const HAS_JOBS: usize = 1;
const SECTION: usize = 2;

thread_local! {
    static STATE: Cell<usize> = const { Cell::new(0) };
    /// Empty outside a section. With no destructor, it works in other thread-locals' destructors.
    static JOBS: RefCell<ManuallyDrop<Vec<Job>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// While one of these lives, [`defer`] keeps this thread's jobs. They run when the last is dropped.
pub(crate) struct CriticalSection(PhantomData<*const ()>);

impl CriticalSection {
    #[inline(always)]
    pub fn enter() -> Self {
        STATE.with(|state| state.set(state.get() + SECTION));
        Self(PhantomData)
    }
}

impl Drop for CriticalSection {
    #[inline(always)]
    fn drop(&mut self) {
        if STATE.with(|state| state.replace(state.get() - SECTION)) == SECTION + HAS_JOBS {
            run_jobs();
        }
    }
}

#[cold]
fn run_jobs() {
    STATE.with(|state| state.set(0));
    let jobs = JOBS.with(|jobs| std::mem::take(&mut **jobs.borrow_mut()));
    jobs.into_iter().for_each(run);
}

/// Runs `job` on this thread as soon as it is in no [`CriticalSection`], which may be now.
pub(crate) fn defer(job: impl FnOnce() + 'static) {
    if STATE.with(Cell::get) == 0 {
        return run(job);
    }
    JOBS.with(|jobs| jobs.borrow_mut().push(Box::new(job)));
    STATE.with(|state| state.set(state.get() | HAS_JOBS));
}

fn run(job: impl FnOnce()) {
    assert_unlocked();
    // The panic hook has printed it, and the caller has no part in it.
    let _ = catch_unwind(AssertUnwindSafe(job));
}
