//! Each thread's open ranges, kept properly nested for the sinks.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::{iter, mem};

use super::{Label, sinks};
use crate::backend::Range;

type Sinks = Rc<[Arc<dyn Range>]>;

struct Open {
    id: u64,
    label: Label,
    /// The sinks that saw it open.
    sinks: Sinks,
}

#[inline]
fn show(label: &Label, sinks: &Sinks) {
    let info = label.info();
    sinks.iter().for_each(|sink| sink.push(&info));
}

impl Open {
    #[inline]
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
#[inline]
fn with_stack<R: Default>(f: impl FnOnce(&mut Stack) -> R) -> R {
    let call = |stack: &RefCell<Stack>| stack.try_borrow_mut().ok().map(|mut it| f(&mut it));
    STACK.try_with(call).ok().flatten().unwrap_or_default()
}

/// Opens a range, and returns its id or zero. The label is taken from where it was made, and only
/// after the sinks have seen it: copies of it would be a third of a range's cost.
pub(super) fn push(label: &mut Label) -> u64 {
    with_stack(|stack| {
        if stack.sinks.0 != sinks::version() {
            stack.renew_sinks();
        }
        show(label, &stack.sinks.1);
        stack.opened += 1;
        // Unlike `push`, this makes the entry in its place.
        stack.open.extend(iter::once_with(|| Open {
            id: stack.opened,
            sinks: stack.sinks.1.clone(),
            label: mem::replace(label, Label::constant("")),
        }));
        stack.opened
    })
}

/// Closes a range. Those inside it close with it, and open again beside it.
pub(super) fn pop(id: u64) {
    with_stack(|stack| match &stack.open[..] {
        [outer @ .., innermost] if innermost.id == id => {
            innermost.pop();
            stack.open.truncate(outer.len());
        }
        _ => stack.pop_out_of_order(id),
    });
}

impl Stack {
    #[cold]
    fn renew_sinks(&mut self) {
        let (version, sinks) = sinks::current();
        self.sinks = (version, sinks.into());
    }

    #[cold]
    fn pop_out_of_order(&mut self, id: u64) {
        if let Some(at) = self.open.iter().rposition(|open| open.id == id) {
            self.open[at..].iter().rev().for_each(Open::pop);
            self.open.remove(at);
            (self.open[at..].iter()).for_each(|open| show(&open.label, &open.sinks));
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.open.iter().rev().for_each(Open::pop);
    }
}
