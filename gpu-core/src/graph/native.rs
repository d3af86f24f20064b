//! Turns partitions of plain operations into the backend's own graphs.

use crate::backend::{Access, Capability, GraphDescriptor, Op, Origin, OwnedOp};
use crate::ir::{GraphIr, KeptBlock, Partition, Work};
use crate::pool::{BlockRef, Space};
use crate::track::ByteAccess;
use crate::{Device, Result};

pub(super) fn compile(graph: &mut GraphIr, device: &Device, origin: &Origin) -> Result<()> {
    let sides = graph
        .sides
        .iter()
        .map(|side| device.sibling(side.queue.device));
    let (devices, mut frozen) = (
        Vec::from_iter([device.clone()].into_iter().chain(sides)),
        Vec::new(),
    );
    for (branch, partition) in graph.partitions_mut() {
        let device = &devices[branch.0];
        if partition.calls.len() > 1 && device.supports(Capability::Graphs) {
            frozen.extend(compile_partition(partition, device, origin)?);
        }
    }
    graph.blocks.extend(frozen.into_iter().map(KeptBlock::new));
    Ok(())
}

/// Gives the pinned memory that the native graph reads, if there is any.
fn compile_partition(
    partition: &mut Partition,
    device: &Device,
    origin: &Origin,
) -> Result<Option<BlockRef>> {
    let mut ops = Vec::new();
    for call in &partition.calls {
        match &call.work {
            Work::Ops(own) => ops.extend_from_slice(own),
            Work::Host(_) => return Ok(None),
        }
    }
    let frozen = pin_writes(&mut ops, device, origin)?;
    // SAFETY: the calls vouched for their operations on this device, and each new copy is between
    // pinned memory and the region of a write.
    let graph = unsafe { device.raw().graph(&GraphDescriptor { ops: &ops }) };
    partition.native = device.reporting(graph)?;
    Ok(frozen
        .filter(|_| partition.native.is_some())
        .inspect(|frozen| {
            let read = ByteAccess::new((0..frozen.capacity).into(), Access::Read);
            partition.accesses.0.insert(0, ((**frozen).clone(), read));
        }))
}

/// Makes each write of host bytes a copy from pinned memory, whose life the pool then looks after.
fn pin_writes(ops: &mut [OwnedOp], device: &Device, origin: &Origin) -> Result<Option<BlockRef>> {
    let written = |op: &Op<'_>| match op {
        Op::Write { data, .. } => data.len(),
        _ => 0,
    };
    let bytes = ops.iter().map(|op| op.with(written)).sum();
    if bytes == 0 {
        return Ok(None);
    }
    let (frozen, mut at) = (device.memory_pool(Space::Pinned).staging(bytes, origin)?, 0);
    for owned in ops {
        let copy = owned.with(|op| {
            let Op::Write { data, to } = *op else {
                return Ok::<_, crate::Error>(None);
            };
            let from = frozen.region(at..at + data.len());
            at += data.len();
            // SAFETY: the memory is this call's alone, and no work has been given it.
            unsafe { frozen.host_pointer(from.range(), Access::Write)?.as_mut() }
                .copy_from_slice(data);
            Ok(Some(OwnedOp::from(&Op::Copy { from, to })))
        })?;
        if let Some(copy) = copy {
            *owned = copy;
        }
    }
    Ok(Some(frozen))
}
