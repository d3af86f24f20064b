//! Gathers a rank's calls into a round, checks them, and queues it.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::Collective;
use super::call::{Call, Element, GROUP_CALLS, Plan, Shape, TAG_BYTES};
use super::communicator::Seat;
use crate::backend::{Access, CollectiveKind, Origin};
use crate::error::error;
use crate::graph::script::{Repeatable, Work};
use crate::memory::slice::{SharedView, View};
use crate::order::{Request, Use};
use crate::{NumberType, Result, Slice, Stream};

/// Calls that run together, as one launch. See [`Collective::group`].
pub struct Group<'a> {
    pub(super) collective: &'a Collective,
    pub(super) stream: &'a Stream,
    plan: Plan,
    uses: SmallVec<[Use; 2]>,
    /// Keeps each use's buffer from the pool until the tracker knows of it.
    held: Vec<SharedView>,
    /// Whether it is one call, whose arguments outlive it and so need not be held.
    lone: bool,
    /// Copies among the uses, from and to, that come before the calls.
    pub(super) copies: Vec<(SharedView, SharedView)>,
    /// The rank's sends to itself and its receives from itself, which become such copies.
    own: Vec<(Shape, SharedView)>,
}

/// The memory of one call.
#[derive(Clone, Copy)]
pub(super) enum Buffers<'a> {
    Send(View<'a>),
    Receive(View<'a>),
    Apart {
        send: View<'a>,
        receive: View<'a>,
    },
    /// `send` and `receive` are parts of `all`.
    InPlace {
        all: View<'a>,
        send: View<'a>,
        receive: View<'a>,
    },
}

impl Collective {
    /// Queues all the calls that `calls` makes as one launch, which costs far less than a launch for
    /// each. Sends and receives in a group can match in any order, as an exchange needs.
    ///
    /// Every rank groups its collective calls alike, and two ranks the sends and receives between them.
    /// Nothing that the group writes may overlap anything else in it. It holds at most 4,096 calls,
    /// and queues none if `calls` fails.
    #[track_caller]
    pub fn group(
        &self,
        stream: &Stream,
        calls: impl FnOnce(&mut Group<'_>) -> Result<()>,
    ) -> Result<()> {
        self.gather_and_queue(stream, Origin::caller(), false, calls)
    }

    /// With `lone`, `calls` makes one call, whose buffers outlive this or are adopted.
    #[inline]
    pub(super) fn gather_and_queue(
        &self,
        stream: &Stream,
        origin: Origin,
        lone: bool,
        calls: impl FnOnce(&mut Group<'_>) -> Result<()>,
    ) -> Result<()> {
        if stream.device() != self.device() {
            let (name, theirs, ours) = (stream.name(), stream.device(), self.device());
            return Err(error!(
                WrongDevice,
                "stream {name:?} is of {theirs}, but rank {} is on {ours}",
                self.rank()
            ));
        }
        if let Some(tag) = self.tag.as_ref().filter(|tag| tag.len() > TAG_BYTES) {
            return Err(error!(
                InvalidArgument,
                "a tag has at most {TAG_BYTES} bytes, and this one has {}",
                tag.len()
            ));
        }
        let mut group = Group {
            collective: self,
            stream,
            plan: Plan {
                calls: SmallVec::new(),
                tag: self.tag.clone(),
                origin,
            },
            uses: SmallVec::new(),
            held: Vec::new(),
            lone,
            copies: Vec::new(),
            own: Vec::new(),
        };
        calls(&mut group)?;
        group.queue()
    }
}

impl Group<'_> {
    /// Adds a call whose shares have `count` elements of `T`.
    pub(super) fn add<T: Pod>(
        &mut self,
        kind: CollectiveKind,
        count: usize,
        buffers: Buffers<'_>,
    ) -> Result<()> {
        let shape = Shape {
            kind,
            element: Some(Element {
                number: NumberType::of::<T>(),
                size: size_of::<T>(),
            }),
            count,
        };
        if let Some((_, NumberType::I16 | NumberType::U16)) = shape.reduction() {
            return Err(error!(
                Unsupported,
                "NCCL cannot reduce `{}`, so no backend does; widen it to 32 bits",
                type_name::<T>()
            ));
        }
        self.add_shape(shape, buffers)
    }

    pub(super) fn add_shape(&mut self, shape: Shape, buffers: Buffers<'_>) -> Result<()> {
        if self.plan.calls.len() + self.own.len() == GROUP_CALLS {
            return Err(error!(
                InvalidArgument,
                "a group holds at most {GROUP_CALLS} calls; use several groups"
            ));
        }
        let (send, receive, read, written) = match buffers {
            Buffers::Send(send) => (Some(send), None, Some(send), None),
            Buffers::Receive(receive) => (None, Some(receive), None, Some(receive)),
            Buffers::Apart { send, receive } => {
                (Some(send), Some(receive), Some(send), Some(receive))
            }
            Buffers::InPlace { all, send, receive } => (Some(send), Some(receive), None, Some(all)),
        };
        let uses = [(read, Access::Read), (written, Access::Write)];
        for view in [read, written].iter().flatten() {
            self.stream.check_local(view, "a collective")?;
        }
        for (view, access) in uses {
            if let Some(view) = view {
                self.uses.push(view.using(access));
                if !self.lone {
                    self.held.push(view.share());
                }
            }
        }
        let pair = shape.pair(self.collective.rank());
        if let Some(view) = send
            .or(receive)
            .filter(|_| pair.is_some_and(|pair| pair.from == pair.to))
        {
            self.own.push((shape, view.share()));
            return Ok(());
        }
        self.plan.calls.push(Call {
            shape,
            send: send.map(|view| view.region().into()),
            receive: receive.map(|view| view.region().into()),
        });
        Ok(())
    }

    /// Holds a buffer that the group has made for a call, even if that is a lone one.
    pub(super) fn adopt(&mut self, temporary: View<'_>) {
        self.held.extend(self.lone.then(|| temporary.share()));
    }

    /// Checks that `rank`, the root or the peer of a call, exists. Says whether it is this one.
    pub(super) fn is_me(&self, rank: usize) -> Result<bool> {
        let size = self.collective.size();
        if rank >= size {
            return Err(error!(
                InvalidArgument,
                "there is no rank {rank}: the communicator has {size}, from 0"
            ));
        }
        Ok(rank == self.collective.rank())
    }

    /// This rank's share of a buffer that has one for each rank.
    pub(super) fn own_share<'v, T: Pod>(&self, all: Slice<'v, T>) -> Result<Slice<'v, T>> {
        let (rank, size) = (self.collective.rank(), self.collective.size());
        if !all.len().is_multiple_of(size) {
            return Err(error!(
                InvalidArgument,
                "{} elements do not part into equal shares for {size} ranks; pad the buffer",
                all.len()
            ));
        }
        let count = all.len() / size;
        all.slice(rank * count..(rank + 1) * count)
    }

    fn check_overlaps(&self) -> Result<()> {
        let mut order: Vec<_> = self
            .uses
            .iter()
            .zip(&self.held)
            .filter(|(used, _)| !used.range.is_empty())
            .collect();
        order.sort_by_key(|(used, _)| (used.block, used.range.start));
        for block in order.chunk_by(|(a, _), (b, _)| a.block == b.block) {
            let (mut used_to, mut written_to) = (0, 0);
            for (used, held) in block {
                let writes = used.access == Access::Write;
                if used.range.start < if writes { used_to } else { written_to } {
                    let buffer = held.view().allocation;
                    return Err(error!(
                        InvalidArgument,
                        "two calls of a group use the same elements of {buffer}, and one writes them; use two groups"
                    ));
                }
                used_to = used_to.max(used.range.end);
                written_to = if writes { used.range.end } else { written_to };
            }
        }
        Ok(())
    }

    fn match_own_sends(&mut self) -> Result<()> {
        let (sends, receives): (Vec<_>, Vec<_>) = std::mem::take(&mut self.own)
            .into_iter()
            .partition(|(shape, _)| matches!(shape.kind, CollectiveKind::Send { .. }));
        let payload = |(shape, _): &(Shape, SharedView)| (shape.element, shape.count);
        if !sends.iter().map(payload).eq(receives.iter().map(payload)) {
            return Err(error!(
                InvalidArgument,
                "each send of rank {} to itself needs a receive of the same type and length in the same group; \
                 group them, or use `copy`",
                self.collective.rank()
            ));
        }
        let pairs = sends.into_iter().zip(receives);
        self.copies
            .extend(pairs.map(|((_, from), (_, to))| (from, to)));
        Ok(())
    }

    fn queue(&mut self) -> Result<()> {
        if self.plan.calls.len() + self.own.len() > 1 {
            self.check_overlaps()?;
        }
        if !self.own.is_empty() {
            self.match_own_sends()?;
        }
        let Self {
            collective,
            stream,
            plan,
            uses,
            copies,
            ..
        } = &*self;
        if !copies.is_empty() || plan.calls.is_empty() {
            collective.check()?;
        }
        for (from, to) in copies.iter().filter(|(from, _)| from.view().len > 0) {
            // The copy claims all that the group uses, so that a race refuses it before anything is queued.
            let claimed = [&uses[..], &[to.view().using(Access::Write)]].concat();
            // SAFETY: these are two buffers of this device, of one length, and both are claimed.
            unsafe {
                stream.submit_copy("collective", plan.origin, &claimed, from.view(), to.view())
            }?;
        }
        if plan.calls.is_empty() {
            return Ok(());
        }
        let request = stream.request("collective", plan.origin, uses);
        if stream.is_capturing() {
            collective.check()?;
            let round = Arc::new(Captured((*collective).clone(), plan.clone()));
            return stream.capture_call(&request, &Work::Gated(round));
        }
        collective.queue_round(stream, &request, plan)
    }
}

/// A round in a graph. Each replay is a call of its own, with a new number and a new agreement.
struct Captured(Collective, Plan);

impl Repeatable for Captured {
    fn check(&self) -> Result<()> {
        self.0.check()
    }

    fn queue(self: Arc<Self>, stream: &Stream, request: &Request<'_>) -> Result<()> {
        let Self(collective, plan) = &*self;
        let plan = Plan {
            origin: request.origin,
            ..plan.clone()
        };
        collective.queue_round(stream, request, &plan)
    }
}

impl Collective {
    fn queue_round(&self, stream: &Stream, request: &Request<'_>, plan: &Plan) -> Result<()> {
        let Seat {
            communicator,
            member,
        } = &*self.seat;
        // A lone rank has nobody to agree with, and among local ranks agreement costs nothing.
        let checked = communicator.size > 1 && (self.checked || communicator.session.is_none());
        // A profile measures rounds at their gates.
        let direct = !checked && !plan.origin.is_profiled();
        if direct && communicator.queue_direct(stream, request, plan)? {
            return Ok(());
        }
        communicator.queue_gated(*member, stream, request, plan.clone(), checked)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.plan.calls.iter().map(|call| call.shape.to_string()))
            .finish()
    }
}
