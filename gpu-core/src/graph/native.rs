//! Turns runs of plain operations into the backend's own graphs.

use super::script::{Action, Run, Script, Work};
use crate::backend::{Access, Capability, GraphDescriptor, Op, Origin, OwnedOp};
use crate::memory::allocation::Allocation;
use crate::order::Kept;
use crate::{Device, Result};

pub(super) fn compile(script: &mut Script, device: &Device, origin: Origin) -> Result<()> {
    for step in &mut script.steps {
        let side = step.branch.0.checked_sub(1);
        let device = side.map_or(device, |side| script.sides[side].device());
        if let Action::Run(run) = &mut step.action
            && run.calls.len() > 1
            && device.supports(Capability::Graphs)
        {
            script.kept.extend(compile_run(run, device, origin)?);
        }
    }
    Ok(())
}

/// Gives the pinned memory that the run's graph reads, if there is any.
fn compile_run(run: &mut Run, device: &Device, origin: Origin) -> Result<Option<Kept>> {
    let mut ops = Vec::new();
    for call in &run.calls {
        match &call.work {
            Work::Ops(own) => ops.extend_from_slice(own),
            Work::Gated(_) => return Ok(None),
        }
    }
    let frozen = pin_writes(&mut ops, device, origin)?;
    // SAFETY: the calls vouched for their operations on this device, and each new copy is between
    // pinned memory and the region of a write.
    let graph = unsafe { device.raw().graph(&GraphDescriptor { ops: &ops }) };
    run.native = device.reporting(graph)?;
    Ok(frozen.filter(|_| run.native.is_some()).map(|frozen| {
        run.uses.insert(0, frozen.view().using(Access::Read));
        Kept::unguarded(frozen)
    }))
}

/// Makes each write of host bytes a copy from pinned memory, whose life the pool then looks after.
fn pin_writes(ops: &mut [OwnedOp], device: &Device, origin: Origin) -> Result<Option<Allocation>> {
    let written = |op: &Op<'_>| match op {
        Op::Write { data, .. } => data.len(),
        _ => 0,
    };
    let bytes = ops.iter().map(|op| op.with(written)).sum();
    if bytes == 0 {
        return Ok(None);
    }
    let (frozen, mut at) = (Allocation::staging(device, bytes, origin)?, 0);
    for owned in ops {
        let copy = owned.with(|op| {
            let Op::Write { data, to } = *op else {
                return Ok::<_, crate::Error>(None);
            };
            let from = frozen.view().part(at, data.len());
            at += data.len();
            // SAFETY: the memory is this call's alone, and no work has been given it.
            unsafe { from.host_mut() }?.copy_from_slice(data);
            let from = from.region();
            Ok(Some(OwnedOp::from(&Op::Copy { from, to })))
        })?;
        if let Some(copy) = copy {
            *owned = copy;
        }
    }
    Ok(Some(frozen))
}
