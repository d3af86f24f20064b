//! Host memory that devices copy to and from, and the guards through which the host reaches it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::allocation::Allocation;
use super::buffer::owned_memory;
use super::slice::View;
use crate::backend::{Access, Origin};
use crate::order::Completion;
use crate::{Device, PinnedMemory, Result, Slice, SliceMut};

/// Elements in page-locked host memory, which copy at full speed and overlap with kernels.
///
/// The host reaches them through [`read`](Self::read) and [`write`](Self::write), which wait for the
/// queued work that conflicts. It may be dropped at any time.
pub struct Pinned<T> {
    allocation: Allocation,
    element: PhantomData<fn() -> T>,
}

owned_memory!(Pinned, PinnedMemory);

impl<T: Pod> Pinned<T> {
    #[track_caller]
    pub(crate) fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let allocation = Allocation::of::<T>(device, None, len, Origin::caller())?;
        // SAFETY: the pool hands out pinned memory only when all work that used it is complete.
        unsafe { allocation.view().host_mut::<u8>() }?.fill(0);
        Ok(Self {
            allocation,
            element: PhantomData,
        })
    }

    /// Waits for the queued work that writes this memory, and lends its elements.
    #[track_caller]
    pub fn read(&self) -> Result<PinnedRead<'_, T>> {
        Slice::new(self.view()).read()
    }

    /// Waits for all queued work that uses this memory, and lends its elements.
    #[track_caller]
    pub fn write(&mut self) -> Result<PinnedWrite<'_, T>> {
        SliceMut::new(self.view()).write()
    }

    /// Like [`read`](Self::read), but waits as a future.
    pub async fn read_async(&self) -> Result<PinnedRead<'_, T>> {
        Slice::new(self.view()).read_async().await
    }

    /// Like [`write`](Self::write), but waits as a future.
    pub async fn write_async(&mut self) -> Result<PinnedWrite<'_, T>> {
        SliceMut::new(self.view()).write_async().await
    }
}

impl<'a, T: Pod> Slice<'a, T, PinnedMemory> {
    /// Like [`Pinned::read`], but waits only for work on these elements.
    #[track_caller]
    pub fn read(self) -> Result<PinnedRead<'a, T>> {
        settle(self.view, Access::Read, Origin::caller())?;
        // SAFETY: the writes are complete, and the shared borrow keeps new ones from being queued.
        unsafe { self.view.host() }.map(PinnedRead)
    }

    /// Like [`read`](Self::read), but waits as a future.
    pub async fn read_async(self) -> Result<PinnedRead<'a, T>> {
        settle_async(self.view, Access::Read).await?;
        self.read()
    }
}

impl<'a, T: Pod> SliceMut<'a, T, PinnedMemory> {
    /// Like [`Pinned::write`], but waits only for work on these elements.
    #[track_caller]
    pub fn write(self) -> Result<PinnedWrite<'a, T>> {
        settle(self.view, Access::Write, Origin::caller())?;
        // SAFETY: all uses are complete, and the mutable borrow keeps new ones from being queued.
        unsafe { self.view.host_mut() }.map(PinnedWrite)
    }

    /// Like [`write`](Self::write), but waits as a future.
    pub async fn write_async(self) -> Result<PinnedWrite<'a, T>> {
        settle_async(self.view, Access::Write).await?;
        self.write()
    }
}

fn settle(view: View<'_>, access: Access, origin: Origin) -> Result<()> {
    let engine = &view.allocation.device.engine;
    engine
        .host_conflicts(&view.using(access))
        .iter()
        .try_for_each(|seen| engine.observe(seen, origin))
}

async fn settle_async(view: View<'_>, access: Access) -> Result<()> {
    let engine = &view.allocation.device.engine;
    for seen in engine.host_conflicts(&view.using(access)) {
        Completion::new(engine.clone(), seen).await?;
    }
    Ok(())
}

/// The elements of a [`Pinned`], for the host to read.
#[derive(Debug)]
pub struct PinnedRead<'a, T>(&'a [T]);

/// The elements of a [`Pinned`], for the host to read and write.
#[derive(Debug)]
pub struct PinnedWrite<'a, T>(&'a mut [T]);

impl<T> Deref for PinnedRead<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0
    }
}

impl<T> Deref for PinnedWrite<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0
    }
}

impl<T> DerefMut for PinnedWrite<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.0
    }
}
