//! Ranges as debug groups.
//!
//! Commands are encoded later and on another thread, so each one carries the ranges that were open
//! when it was queued.

use std::cell::Cell;
use std::sync::{Arc, Mutex, Weak};

use gpu_core::backend::{Range, RangeInfo, RangeSubscription, subscribe_to_ranges};
use gpu_core::internal::lock;

/// Ranges nested deeper than this make no groups. It bounds the recursion of a [`Group`]'s `Drop`.
const DEEPEST: usize = 256;

/// An open range, with those around it.
#[derive(Debug)]
pub struct Group {
    name: String,
    depth: usize,
    outer: Option<Arc<Group>>,
}

#[derive(Default)]
struct Stack {
    innermost: Option<Arc<Group>>,
    too_deep: usize,
}

thread_local! {
    static STACK: Cell<Stack> = Cell::default();
}

/// Gives the default while the thread is being torn down.
fn with_stack<R: Default>(f: impl FnOnce(&mut Stack) -> R) -> R {
    let outcome = STACK.try_with(|cell| {
        let mut stack = cell.take();
        let result = f(&mut stack);
        cell.set(stack);
        result
    });
    outcome.unwrap_or_default()
}

/// Follows every thread's ranges for as long as it lives.
#[derive(Debug)]
pub struct Listener {
    _subscription: RangeSubscription,
}

/// The process's one listener, as a second would put each range on the stack twice.
pub fn listen() -> Arc<Listener> {
    static CURRENT: Mutex<Weak<Listener>> = Mutex::new(Weak::new());
    let mut current = lock(&CURRENT);
    current.upgrade().unwrap_or_else(|| {
        let _subscription = subscribe_to_ranges(Arc::new(Sink));
        let listener = Arc::new(Listener { _subscription });
        *current = Arc::downgrade(&listener);
        listener
    })
}

impl Listener {
    /// The calling thread's innermost range.
    pub fn innermost(&self) -> Option<Arc<Group>> {
        with_stack(|stack| stack.innermost.clone())
    }
}

struct Sink;

impl Range for Sink {
    fn push(&self, range: &RangeInfo<'_>) {
        with_stack(|stack| match depth(&stack.innermost) {
            DEEPEST.. => stack.too_deep += 1,
            depth => {
                stack.innermost = Some(Arc::new(Group {
                    // Drivers take C strings.
                    name: range.name.replace('\0', "\u{fffd}"),
                    depth: depth + 1,
                    outer: stack.innermost.take(),
                }));
            }
        });
    }

    fn pop(&self) {
        with_stack(|stack| match stack.too_deep {
            0 => stack.innermost = stack.innermost.take().and_then(|group| group.outer.clone()),
            _ => stack.too_deep -= 1,
        });
    }

    // A range that belongs to no thread holds no commands.
    fn start(&self, _: &RangeInfo<'_>) -> u64 {
        0
    }

    fn end(&self, _: u64) {}
}

fn depth(group: &Option<Arc<Group>>) -> usize {
    group.as_ref().map_or(0, |group| group.depth)
}

/// Goes from one group to another: `step` gets a name to open a group, and `None` to close one.
pub fn switch(
    from: &Option<Arc<Group>>,
    to: &Option<Arc<Group>>,
    step: &mut impl FnMut(Option<&str>),
) {
    match (from, to) {
        (Some(from), Some(to)) if Arc::ptr_eq(from, to) => {}
        (_, Some(inner)) if inner.depth > depth(from) => {
            switch(from, &inner.outer, step);
            step(Some(&inner.name));
        }
        (Some(inner), _) => {
            step(None);
            switch(&inner.outer, to, step);
        }
        (None, _) => {}
    }
}
