//! Errors of the backend.

use gpu_core::backend::Event;
use gpu_core::{Capability, DeviceKind, ErrorKind, Kernel, NativeKernel, Result};

use super::rig::Rig;
use crate::Subject;
use crate::case::Fixture;
use crate::check::{Check, Stop, refused, same};
use crate::host::Signal;
use crate::kernels::MIX_WGSL;

cases! {
    M5: an_impossible_allocation_is_out_of_memory_and_harms_nothing;
    F1: a_backend_can_be_dropped_with_work_in_flight;
    F2: the_backend_and_its_device_have_names,
        a_kernel_that_cannot_run_is_refused_when_it_is_loaded;
    F3: a_kernel_fault_reaches_the_host_and_repeats,
        a_kernel_fault_reaches_pollers_and_wakers;
}

fn an_impossible_allocation_is_out_of_memory_and_harms_nothing(rig: &Rig) -> Check {
    const IMPOSSIBLE: usize = isize::MAX as usize / 2 + 1;
    // The core never asks for device memory past the limit.
    if rig.info.limits.buffer_bytes >= IMPOSSIBLE as u64 {
        refused(
            rig.device().allocate(IMPOSSIBLE),
            ErrorKind::OutOfMemory,
            &[],
        )?;
    }
    refused(
        rig.device().allocate_pinned(IMPOSSIBLE),
        ErrorKind::OutOfMemory,
        &[],
    )?;
    same(
        &rig.contents(&rig.queue()?, &rig.memory(&[1, 2])?)?,
        &[1, 2],
    )
}

fn a_backend_can_be_dropped_with_work_in_flight(subject: &Subject) -> Check {
    let doomed = Rig::open(subject)?;
    let (queue, x, out) = (
        doomed.queue()?,
        doomed.memory(&[1; 64])?,
        doomed.pinned(&[0; 64])?,
    );
    doomed.stall(&queue)?;
    queue.copy(x.all(), out.all())?;
    drop((queue, x, out, doomed));

    let rig = Rig::open(subject)?;
    let (queue, mine) = (rig.queue()?, rig.pinned(&[5; 64])?);
    rig.stall(&queue)?;
    queue.sync()?;
    same(&mine.peek()?, &[5; 64])
}

fn the_backend_and_its_device_have_names(rig: &Rig) -> Check {
    let name = rig.opened.backend.name();
    let plain = |letter: char| {
        letter.is_ascii_lowercase() || letter.is_ascii_digit() || "-_".contains(letter)
    };
    ensure!(
        !name.is_empty() && name.chars().all(plain),
        "GPULANE_DEVICE cannot spell {name:?}"
    );
    ensure!(!rig.info.name.trim().is_empty(), "the device has no name");
    Ok(())
}

fn a_kernel_that_cannot_run_is_refused_when_it_is_loaded(rig: &Rig) -> Check {
    if rig.info.supports(Capability::Wgsl) && !rig.info.supports(Capability::NativeKernels) {
        return rig.require(Capability::NativeKernels);
    }
    if rig.info.kind == DeviceKind::Simulated && rig.info.supports(Capability::NativeKernels) {
        return Err(Stop::Unsupported(
            "a simulator compiles no native code".into(),
        ));
    }
    if !rig.info.supports(Capability::NativeKernels) {
        return refused(
            rig.load(&Kernel::wgsl(MIX_WGSL, "mix_in")?),
            ErrorKind::Unsupported,
            &[],
        )
        .map(drop);
    }
    // SAFETY: it is never launched.
    let broken = unsafe { NativeKernel::cuda("not a program", "broken").declare() }?;
    refused(rig.load(&broken), ErrorKind::Compile, &["broken"])?;
    Ok(rig.load(&rig.kernels()?.mix).map(drop)?)
}

#[track_caller]
fn fatal<T>(outcome: Result<T>) -> Check {
    let kind = outcome.err().map(|error| error.kind());
    let is_fatal = matches!(kind, Some(ErrorKind::KernelFault | ErrorKind::DeviceLost));
    ensure!(
        is_fatal,
        "expected KernelFault or DeviceLost after a fault, found {kind:?}"
    );
    Ok(())
}

/// An event behind a kernel that faults, unless a call on the way has already said so.
fn after_fault(rig: &Rig) -> Check<Option<Box<dyn Event>>> {
    rig.require(Capability::NativeKernels)?;
    let (queue, module) = (rig.queue()?, rig.load(&rig.kernels()?.fault)?);
    rig.stall(&queue)?;
    match queue
        .launch(&module, [1; 3], &[])
        .and_then(|()| queue.record())
    {
        Ok(event) => Ok(Some(event)),
        early => fatal(early).map(|()| None),
    }
}

fn a_kernel_fault_reaches_the_host_and_repeats(rig: &Rig) -> Check {
    let Some(event) = after_fault(rig)? else {
        return Ok(());
    };
    fatal(event.wait())?;
    fatal(event.is_done())?;
    fatal(event.wait())
}

fn a_kernel_fault_reaches_pollers_and_wakers(rig: &Rig) -> Check {
    let Some(event) = after_fault(rig)? else {
        return Ok(());
    };
    let woken = Signal::default();
    if event.notify(&woken.waker()) {
        woken.wait(&rig.host, "the waker of an event behind a fault")?;
    }
    fatal(rig.host.poll(|| event.is_done()))?;
    fatal(event.is_done())
}
