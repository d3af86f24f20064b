//! Each thread's open ranges, kept properly nested for the sinks.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::{Label, sinks};
use crate::backend::Range;

type Sinks = Rc<[Arc<dyn Range>]>;

struct Open {
    id: u64,
    label: Label,
    /// The sinks that saw it open.
    sinks: Sinks,
}

impl Open {
    fn push(&self) {
        let info = self.label.info();
        self.sinks.iter().for_each(|sink| sink.push(&info));
    }

    fn pop(&self) {
        self.sinks.iter().rev().for_each(|sink| sink.pop());
    }
}

#[derive(Default)]
struct Stack {
    open: Vec<Open>,
    opened: u64,
    /// The thread's own copy of the sinks, so that threads share no counter, with its version.
    sinks: (u64, Sinks),
}

thread_local! {
    static STACK: RefCell<Stack> = RefCell::default();
}

/// Does nothing inside a sink's own call, or once the thread is being torn down.
fn with_stack<R: Default>(f: impl FnOnce(&mut Stack) -> R) -> R {
    STACK
        .try_with(|stack| {
            stack
                .try_borrow_mut()
                .map(|mut stack| f(&mut stack))
                .unwrap_or_default()
        })
        .unwrap_or_default()
}

/// Opens a range, and returns its id or zero.
pub(super) fn push(label: Label) -> u64 {
    with_stack(|stack| {
        if stack.sinks.0 != sinks::version() {
            let (version, sinks) = sinks::current();
            stack.sinks = (version, sinks.into());
        }
        stack.opened += 1;
        let open = Open {
            id: stack.opened,
            label,
            sinks: stack.sinks.1.clone(),
        };
        open.push();
        stack.open.push(open);
        stack.opened
    })
}

/// Closes a range. Those inside it close with it, and open again beside it.
pub(super) fn pop(id: u64) {
    with_stack(|stack| {
        if let Some(at) = stack.open.iter().rposition(|open| open.id == id) {
            stack.open[at..].iter().rev().for_each(Open::pop);
            stack.open.remove(at);
            stack.open[at..].iter().for_each(Open::push);
        }
    });
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.open.iter().rev().for_each(Open::pop);
    }
}
