//! Keeps a kernel's closure, which runs with the machine locked, from calling back in.

use std::cell::Cell;

use gpu_core::Result;

thread_local! {
    static IN_MACHINE: Cell<bool> = const { Cell::new(false) };
}

/// Refuses a call, or a wait, of a kernel's closure. Its own launch may be what holds the stream.
pub(crate) fn check_outside_kernel() -> Result<()> {
    if IN_MACHINE.get() {
        return Err(error!(
            InvalidArgument,
            "a kernel's closure cannot use a simulated device\nhelp: do that in `Stream::host_fn`"
        ));
    }
    Ok(())
}

/// Says that this thread has a machine locked, for as long as it lives.
pub(crate) struct InMachine(());

impl InMachine {
    pub fn enter() -> Result<Self> {
        check_outside_kernel()?;
        IN_MACHINE.set(true);
        Ok(Self(()))
    }
}

impl Drop for InMachine {
    fn drop(&mut self) {
        IN_MACHINE.set(false);
    }
}
