//! Gathers a rank's calls into a round, checks them, and queues it.

use std::any::type_name;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::Collective;
use super::captured::Captured;
use crate::access::{BufferAccess, Reservation, Submission};
use crate::agree::signature::{Element, GROUP_CALLS, Shape, TAG_BYTES};
use crate::backend::{Access, CollectiveKind, Origin};
use crate::comm::RankHandle;
use crate::comm::call::{Call, Plan};
use crate::error::error;
use crate::ir::Work;
use crate::memory::slice::{SharedView, View};
use crate::pool::Block;
use crate::track::ByteAccess;
use crate::{NumberType, Result, Slice, Stream};

/// Calls that run together, as one launch. See [`Collective::group`].
pub struct Group<'a> {
    pub(super) collective: &'a Collective,
    pub(super) stream: &'a Stream,
    plan: Plan,
    accesses: SmallVec<[(Arc<Block>, ByteAccess); 2]>,
    /// Keeps each buffer from the pool until its history has the access.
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
                part: None,
            },
            accesses: SmallVec::new(),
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
        let accesses = [(read, Access::Read), (written, Access::Write)];
        for view in [read, written].iter().flatten() {
            self.stream.check_local(view, "a collective")?;
        }
        for (view, access) in accesses {
            if let Some(view) = view {
                let mut bytes = view.access(access).bytes;
                bytes.overwrites =
                    access == Access::Write && !matches!(buffers, Buffers::InPlace { .. });
                self.accesses
                    .push((Arc::clone(&view.allocation.block), bytes));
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
        let mut order = Vec::from_iter(
            self.accesses
                .iter()
                .filter(|(_, bytes)| !bytes.extent.is_empty()),
        );
        order.sort_by_key(|(block, bytes)| (block.id, bytes.extent.start));
        for block in order.chunk_by(|(a, _), (b, _)| a.id == b.id) {
            let (mut used_to, mut written_to) = (0, 0);
            for (buffer, bytes) in block {
                let (writes, range) = (bytes.writes(), bytes.extent.hull());
                if range.start < if writes { used_to } else { written_to } {
                    return Err(error!(
                        InvalidArgument,
                        "two buffers of a collective or a group use the same elements of {buffer}, and one is written; use two groups, or the call's form in place"
                    ));
                }
                used_to = used_to.max(range.end);
                written_to = if writes { range.end } else { written_to };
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
        // Borrows keep the buffers of one call apart, unless they are concurrent views.
        let has_views = (self.accesses.iter()).any(|(_, bytes)| bytes.extent.view.is_some());
        if self.plan.calls.len() + self.own.len() > 1 || has_views {
            self.check_overlaps()?;
        }
        if !self.own.is_empty() {
            self.match_own_sends()?;
        }
        let Self {
            collective,
            stream,
            plan,
            accesses,
            copies,
            ..
        } = &*self;
        let accesses =
            SmallVec::<[_; 2]>::from_iter(accesses.iter().map(|(block, bytes)| BufferAccess {
                block,
                bytes: *bytes,
            }));
        if !copies.is_empty() || plan.calls.is_empty() {
            collective.check()?;
        }
        // With copies the group is several commands, which no other thread's replay may come between.
        let _reservation = match copies.is_empty() || stream.is_capturing() {
            true => Reservation::default(),
            false => Reservation::on_queue(stream.queue(), &accesses, &plan.origin)?,
        };
        for (from, to) in copies.iter().filter(|(from, _)| from.view().len > 0) {
            // The copy claims all that the group uses, so that a race refuses it before anything is queued.
            let claimed = [&accesses[..], &[to.view().access(Access::Write)]].concat();
            // SAFETY: these are two buffers of this device, of one length, and both are claimed.
            unsafe {
                stream.submit_copy("collective", plan.origin, &claimed, from.view(), to.view())
            }?;
        }
        if plan.calls.is_empty() {
            return Ok(());
        }
        let submission = stream.submission("collective", &plan.origin, &accesses);
        if stream.is_capturing() {
            collective.check()?;
            let round = Arc::new(Captured((*collective).clone(), plan.clone()));
            return crate::stream::capture(
                &stream.device().family.captures,
                &submission,
                &Work::Host(round),
            );
        }
        collective.queue_round(&submission, plan)
    }
}

impl Collective {
    pub(super) fn queue_round(&self, submission: &Submission<'_>, plan: &Plan) -> Result<()> {
        let RankHandle {
            communicator,
            member,
        } = &*self.handle;
        // A lone rank has nobody to agree with, and among local ranks agreement costs nothing.
        let checked = communicator.size > 1 && (self.checked || communicator.session.is_none());
        communicator.submit(*member, submission, plan, checked)
    }
}

impl fmt::Debug for Group<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.plan.calls.iter().map(|call| call.shape.to_string()))
            .finish()
    }
}
