//! The buffers in which CUPTI delivers the times of work that has ended.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;

use gpu_core::backend::{Activity, ActivityKind, Scheduler, SystemScheduler};
use gpu_core::internal::lock;

use super::api::text;
use super::layout::{self, CONCURRENT_KERNEL, DOWNLOADS, MEMCPY, MEMSET, PEER_MEMCPY, UPLOADS};
use super::{Tracing, names, tracing};
use crate::driver::sys::CUcontext;

/// A buffer holds about 1,200 kernels, which is how far a profile that is read while they run lags.
type Buffer = [u64; 32 << 10];

/// The addresses of the buffers that CUPTI has from us. It may also still have one from a tool that
/// came before, which it then hands to us.
static LENT: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// # Safety
///
/// The three pointers can be written.
pub(super) unsafe extern "C" fn request(buffer: *mut *mut u8, size: *mut usize, most: *mut usize) {
    let words = vec![0u64; size_of::<Buffer>() / size_of::<u64>()].into_boxed_slice();
    let words = Box::into_raw(words).cast::<u8>();
    lock(&LENT).insert(words.addr());
    // SAFETY: this is what the caller promises.
    unsafe { (*buffer, *size, *most) = (words, size_of::<Buffer>(), 0) };
}

/// # Safety
///
/// `buffer` is null, or starts with `valid` bytes of records and is not used afterwards.
pub(super) unsafe extern "C" fn complete(
    _: CUcontext,
    _: u32,
    buffer: *mut u8,
    _: usize,
    valid: usize,
) {
    if buffer.is_null() {
        return;
    }
    // SAFETY: this is what the caller promises.
    let read = || tracing().inspect(|tracing| unsafe { deliver(tracing, buffer, valid) });
    let _ = catch_unwind(AssertUnwindSafe(read));
    if lock(&LENT).remove(&buffer.addr()) {
        // SAFETY: `request` made it from a box of this layout.
        drop(unsafe { Box::from_raw(buffer.cast::<Buffer>()) });
    }
}

/// # Safety
///
/// `buffer` starts with `valid` bytes of records.
unsafe fn deliver(tracing: &Tracing, buffer: *mut u8, valid: usize) {
    let api = &tracing.cupti.api;
    // CUPTI's clock can be the wall clock, so it is compared with ours for each buffer.
    let mut theirs = 0;
    // SAFETY: `theirs` outlives the call.
    unsafe { (api.cuptiGetTimestamp)(&mut theirs) };
    let ours = SystemScheduler.now();

    let mut next = std::ptr::null_mut();
    // SAFETY: the caller vouches for the buffer, and `next` is null or its previous record.
    while unsafe { (api.cuptiActivityGetNextRecord)(buffer, valid, &mut next) } == 0 {
        // SAFETY: CUPTI has just pointed it at a record.
        let record = unsafe { Record::read(next) };
        // A forced flush also delivers work that has not ended.
        if let Some(record) = record.filter(|record| record.start > 0 && record.end >= record.start)
            && let Some(tickets) = { lock(&tracing.awaited).answer(record.id) }
            && let Some(ticket) = tickets.of_node(record.node)
        {
            let start =
                ours.saturating_sub(Duration::from_nanos(theirs.saturating_sub(record.start)));
            let end = start + Duration::from_nanos(record.end - record.start);
            let is_foreign = ticket.kind() == ActivityKind::Foreign;
            let name = is_foreign.then(|| names::readable(record.name));
            // A graph may do a copy by a kernel.
            let computes = is_foreign || ticket.kind() == ActivityKind::Kernel;
            let kind = if computes { record.kind } else { ticket.kind() };
            let mut activity = Activity::new(kind, start..end);
            (activity.name, activity.bytes) = (name.as_deref().unwrap_or_default(), record.bytes);
            ticket.ran(activity);
        }
    }
}

struct Record<'a> {
    id: u32,
    /// For work of a graph, how many of its nodes were made before this one.
    node: u32,
    kind: ActivityKind,
    start: u64,
    end: u64,
    bytes: u64,
    name: &'a CStr,
}

impl Record<'_> {
    /// # Safety
    ///
    /// `record` points to one of CUPTI's, which outlives the result.
    unsafe fn read(record: *const u32) -> Option<Self> {
        macro_rules! of {
            ($raw:ident, $kind:expr, $bytes:expr, $name:expr) => {
                Self {
                    id: $raw.correlationId,
                    // The upper half is the graph's id.
                    node: $raw.graphNodeId as u32,
                    kind: $kind,
                    start: $raw.start,
                    end: $raw.end,
                    bytes: $bytes,
                    name: $name,
                }
            };
        }
        // SAFETY: a record starts with its kind, which says what it is. Each struct is the start of
        // that kind's record in every known version, and a kernel's name lives as long as CUPTI.
        unsafe {
            Some(match record.read_unaligned() {
                CONCURRENT_KERNEL => {
                    let raw = record.cast::<layout::Kernel>().read_unaligned();
                    of!(raw, ActivityKind::Kernel, 0, text(raw.name))
                }
                MEMCPY => {
                    let raw = record.cast::<layout::Memcpy>().read_unaligned();
                    let kind = match raw.copyKind {
                        kind if UPLOADS.contains(&kind) => ActivityKind::Upload,
                        kind if DOWNLOADS.contains(&kind) => ActivityKind::Download,
                        _ => ActivityKind::Copy,
                    };
                    of!(raw, kind, raw.bytes, c"")
                }
                PEER_MEMCPY => {
                    let raw = record.cast::<layout::PeerMemcpy>().read_unaligned();
                    of!(raw, ActivityKind::Copy, raw.bytes, c"")
                }
                MEMSET => {
                    let raw = record.cast::<layout::Memset>().read_unaligned();
                    of!(raw, ActivityKind::Fill, raw.bytes, c"")
                }
                _ => return None,
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use super::*;

    #[test]
    fn only_our_own_buffers_are_freed() {
        let (mut ours, mut size, mut theirs) = (null_mut(), 0, [7u64; 8]);
        // SAFETY: the pointers can be written, and neither buffer has records.
        unsafe {
            request(&mut ours, &mut size, &mut 0);
            complete(null_mut(), 0, theirs.as_mut_ptr().cast(), 64, 0);
            assert_eq!(Vec::from_iter(lock(&LENT).clone()), [ours.addr()]);
            complete(null_mut(), 0, ours, size, 0);
        }
        assert_eq!((theirs, lock(&LENT).len()), ([7; 8], 0));
    }
}
