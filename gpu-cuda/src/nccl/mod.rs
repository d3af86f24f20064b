//! Collectives through NCCL.
//!
//! Communicators are non-blocking unless their options say otherwise, because only those can be
//! aborted safely while a call is stuck on the host.

pub(crate) mod api;
mod calls;
mod communicator;

use std::cell::RefCell;
use std::ffi::{CString, c_int};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use api::{Comm, Config, IN_PROGRESS, OLDEST, UniqueId};
use communicator::Communicator;
use gpu_core::backend::{
    self, Collective, CollectiveCall, CommunicatorId, CommunicatorOptions, Origin, setting,
};
use gpu_core::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::context::{Context, Entered};
use crate::stream::Stream;

/// This thread's open group.
struct Group {
    /// The communicators that have calls in it.
    members: SmallVec<[Arc<Communicator>; 1]>,
    /// NCCL sets the runtime's device, which replaces the context on top of the thread's stack.
    entered: Entered,
}

thread_local! {
    // It is empty between calls. With no destructor it also serves a call from a thread's destructors.
    static GROUP: RefCell<ManuallyDrop<Option<Group>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

pub(crate) fn new_id() -> Result<CommunicatorId> {
    let nccl = api::get()?;
    let mut id = UniqueId([0; 128]);
    // SAFETY: `id` outlives the call.
    unsafe { nccl.check((nccl.api.ncclGetUniqueId)(&mut id), "ncclGetUniqueId") }?;
    Ok(CommunicatorId::new(id.0))
}

/// Joins the communicator `id` of `size` ranks as each of `ranks`. If others are in other processes,
/// these may not be connected yet.
pub(crate) fn join(
    id: &CommunicatorId,
    ranks: &[(&'static Context, usize)],
    size: usize,
    options: &CommunicatorOptions,
) -> Result<Vec<Box<dyn Collective>>> {
    const UNSET: c_int = c_int::MIN;
    let invalid = |what| Error::new(ErrorKind::InvalidArgument, what);
    let nccl = api::get()?;
    let id = UniqueId(
        id.as_bytes()
            .try_into()
            .map_err(|_| invalid("the communicator's id is not NCCL's; do all ranks use CUDA?"))?,
    );
    let network = options
        .network
        .as_deref()
        .map(CString::new)
        .transpose()
        .map_err(|_| invalid("the network's name holds a zero byte"))?;
    let channels =
        |count: Option<u32>| count.map_or(UNSET, |count| count.try_into().unwrap_or(c_int::MAX));
    // NCCL refuses a minimum with no maximum, and lowers any maximum to its own.
    let most = options
        .max_channels
        .or(options.min_channels.map(|_| u32::MAX));

    let start = |(&(context, rank), raw): (&(&'static Context, usize), &mut Comm)| {
        let _entered = context.enter_anew()?;
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: OLDEST.cast_unsigned(),
            blocking: options.blocking.into(),
            cga_cluster_size: UNSET,
            min_ctas: channels(options.min_channels),
            max_ctas: channels(most),
            net_name: network
                .as_ref()
                .map_or(std::ptr::null(), |name| name.as_ptr()),
            split_share: UNSET,
        };
        // SAFETY: the rank's context is current, `config` is a valid one of its stated version, and
        // `raw` outlives the group that the call may be in.
        let status = unsafe {
            (nccl.api.ncclCommInitRankConfig)(raw, size as c_int, id, rank as c_int, &mut config)
        };
        nccl.check(status, "ncclCommInitRankConfig")
    };
    let mut raws: Vec<Comm> = vec![std::ptr::null_mut(); ranks.len()];
    let mut start_all = || ranks.iter().zip(&mut raws).try_for_each(start);
    // A blocking rank waits for the others, so one thread can start several only as a group. NCCL's
    // variable overrides the option.
    let blocking = options.blocking || setting("NCCL_COMM_BLOCKING").is_some_and(|on| on == "1");
    let started = match ranks {
        [(context, _), _, ..] if blocking => {
            let _entered = context.enter_anew()?;
            // SAFETY: only the unsafe `Backend::group` opens another, and the closure only calls NCCL.
            unsafe { group(&mut start_all) }
        }
        _ => start_all(),
    };
    let ranks: Vec<_> = ranks
        .iter()
        .zip(raws)
        .filter(|(_, raw)| !raw.is_null())
        .map(|(&(context, rank), raw)| Communicator::new(nccl, context, raw, rank, size))
        .map(|communicator| Rank(Arc::new(communicator)))
        .collect();
    let deadline = Instant::now().checked_add(options.timeout);
    let mut awaited = ranks.iter().filter(|_| ranks.len() == size);
    started
        .and_then(|()| awaited.try_for_each(|rank| rank.0.settle(deadline)))
        .inspect_err(|_| ranks.iter().for_each(|rank| rank.0.abort()))?;
    Ok(ranks.into_iter().map(|rank| Box::new(rank) as _).collect())
}

/// # Safety
///
/// As for `Backend::group`.
pub(crate) unsafe fn group(submit: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    let nccl = api::get()?;
    // SAFETY: the call has no precondition, and the group is ended below, as `submit` returns.
    unsafe { nccl.check((nccl.api.ncclGroupStart)(), "ncclGroupStart") }?;
    let submitted = submit();
    let group = GROUP.with_borrow_mut(|group| group.take());
    // SAFETY: a group is open, and none of its communicators can be torn down before `leave_group`.
    let status = unsafe { (nccl.api.ncclGroupEnd)() };
    let mut outcome = submitted.and(nccl.check(status, "ncclGroupEnd"));
    if let Some(Group { members, entered }) = group {
        drop(entered);
        members.iter().for_each(|member| member.leave_group());
        // The core's deadline ends this wait, through `abort`.
        for member in members.iter().filter(|_| status == IN_PROGRESS) {
            outcome = outcome.and(member.settle(None));
        }
    }
    outcome
}

#[derive(Debug)]
struct Rank(Arc<Communicator>);

impl Collective for Rank {
    unsafe fn submit(
        &self,
        stream: &dyn backend::Stream,
        call: &CollectiveCall<'_>,
        _: &Origin,
    ) -> Result<()> {
        let stream = Stream::of(stream)?;
        let raw = GROUP.with_borrow_mut(|group| {
            let is_this = |member: &_| Arc::ptr_eq(member, &self.0);
            match &mut **group {
                Some(group) if group.members.iter().any(is_this) => {}
                Some(group) => group.members.push(self.0.clone()),
                none => {
                    let entered = self.0.context.enter_anew()?;
                    let members = [self.0.clone()].into();
                    *none = Some(Group { members, entered });
                }
            }
            self.0.enter_group()
        })?;
        // SAFETY: `raw` stays alive while it is in the group, and the caller promises the rest.
        unsafe { calls::submit(&self.0, raw, stream, call) }
    }

    fn is_connected(&self) -> Result<bool> {
        self.0.is_settled()
    }

    fn health(&self) -> Result<()> {
        self.0.is_settled().map(drop)
    }

    fn abort(&self) {
        self.0.abort();
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.0.close();
    }
}
