//! The collective operations. Each is written once, for a [`Group`], and is also a method of
//! [`Collective`] that makes a group of one.

use bytemuck::Pod;

use super::group::Buffers;
use super::{Collective, Group};
use crate::agree::signature::Shape;
use crate::backend::{CollectiveKind as Kind, Origin};
use crate::error::error;
use crate::memory::slice::View;
use crate::{AsSlice, AsSliceMut, DeviceMemory, Number, Reduce, Result, Stream};

macro_rules! operations {
    ($(
        $(#[$doc:meta])*
        fn $name:ident$(<$t:ident: $bound:path>)?($group:ident $(, $arg:ident: $ty:ty)*) $body:block
    )*) => {
        impl Group<'_> {$(
            $(#[$doc])*
            #[track_caller]
            #[allow(unused_mut)]
            pub fn $name$(<$t: $bound>)?(&mut self $(, mut $arg: $ty)*) -> Result<()> {
                let $group = self;
                $body
            }
        )*}

        impl Collective {$(
            $(#[$doc])*
            #[track_caller]
            #[allow(unused_mut)]
            pub fn $name$(<$t: $bound>)?(&self, stream: &Stream $(, mut $arg: $ty)*) -> Result<()> {
                // The body only borrows the arguments, so a buffer that is passed by value lives on here.
                self.gather_and_queue(stream, Origin::caller(), true, |$group| $body)
            }
        )*}
    };
}

fn in_place(all: View<'_>) -> Buffers<'_> {
    Buffers::InPlace {
        all,
        send: all,
        receive: all,
    }
}

fn check_len(what: &str, len: usize, needed: usize) -> Result<()> {
    if len == needed {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "{what} has {len} elements, but this call needs {needed}"
    ))
}

operations! {
    /// Replaces `buffer` with the reduction of all ranks' buffers.
    fn all_reduce<T: Number>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>, reduce: Reduce) {
        let buffer = buffer.as_slice_mut();
        group.add::<T>(Kind::AllReduce { reduce }, buffer.len(), in_place(buffer.view))
    }

    /// Puts the reduction of all ranks' `from` in each rank's `to`.
    fn all_reduce_into<T: Number>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        reduce: Reduce
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        check_len("`to`", to.len(), from.len())?;
        group.add::<T>(Kind::AllReduce { reduce }, from.len(), Buffers::Apart { send: from.view, receive: to.view })
    }

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers.
    fn reduce<T: Number>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>, reduce: Reduce, root: usize) {
        let buffer = buffer.as_slice_mut();
        let buffers = if group.is_me(root)? { in_place(buffer.view) } else { Buffers::Send(buffer.view) };
        group.add::<T>(Kind::Reduce { reduce, root }, buffer.len(), buffers)
    }

    /// Puts the reduction of all ranks' `from` in the root's `to`. Other ranks' `to` may be empty.
    fn reduce_into<T: Number>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        reduce: Reduce,
        root: usize
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        let mut buffers = Buffers::Send(from.view);
        if group.is_me(root)? {
            check_len("the root's `to`", to.len(), from.len())?;
            buffers = Buffers::Apart { send: from.view, receive: to.view };
        }
        group.add::<T>(Kind::Reduce { reduce, root }, from.len(), buffers)
    }

    /// Replaces each rank's `buffer` with the root's.
    fn broadcast<T: Pod>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>, root: usize) {
        let buffer = buffer.as_slice_mut();
        let buffers = if group.is_me(root)? { in_place(buffer.view) } else { Buffers::Receive(buffer.view) };
        group.add::<T>(Kind::Broadcast { root }, buffer.len(), buffers)
    }

    /// Puts the root's `from` in each rank's `to`. Other ranks' `from` may be empty.
    fn broadcast_into<T: Pod>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        root: usize
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        let mut buffers = Buffers::Receive(to.view);
        if group.is_me(root)? {
            check_len("the root's `from`", from.len(), to.len())?;
            buffers = Buffers::Apart { send: from.view, receive: to.view };
        }
        group.add::<T>(Kind::Broadcast { root }, to.len(), buffers)
    }

    /// Fills each share of `buffer` from the rank that it belongs to, on every rank.
    fn all_gather<T: Pod>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>) {
        let all = buffer.as_slice_mut();
        let own = group.own_share(all.as_slice())?;
        group.add::<T>(Kind::AllGather, own.len(), Buffers::InPlace { all: all.view, send: own.view, receive: all.view })
    }

    /// Puts each rank's `from` in its share of every rank's `to`.
    fn all_gather_into<T: Pod>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        check_len("`to`", to.len(), from.len().saturating_mul(group.collective.size()))?;
        group.add::<T>(Kind::AllGather, from.len(), Buffers::Apart { send: from.view, receive: to.view })
    }

    /// Replaces each rank's own share of `buffer` with the reduction of that share over all ranks.
    fn reduce_scatter<T: Number>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>, reduce: Reduce) {
        let all = buffer.as_slice_mut();
        let own = group.own_share(all.as_slice())?;
        group.add::<T>(Kind::ReduceScatter { reduce }, own.len(), Buffers::InPlace { all: all.view, send: all.view, receive: own.view })
    }

    /// Puts in each rank's `to` the reduction of its share of all ranks' `from`.
    fn reduce_scatter_into<T: Number>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        reduce: Reduce
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        check_len("`from`", from.len(), to.len().saturating_mul(group.collective.size()))?;
        group.add::<T>(Kind::ReduceScatter { reduce }, to.len(), Buffers::Apart { send: from.view, receive: to.view })
    }

    /// Fills each share of the root's `buffer` from the rank that it belongs to. On the other ranks
    /// `buffer` is just their one share.
    fn gather<T: Pod>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>, root: usize) {
        let all = buffer.as_slice_mut();
        if !group.is_me(root)? {
            return group.add::<T>(Kind::Gather { root }, all.len(), Buffers::Send(all.view));
        }
        let own = group.own_share(all.as_slice())?;
        group.add::<T>(Kind::Gather { root }, own.len(), Buffers::InPlace { all: all.view, send: own.view, receive: all.view })
    }

    /// Puts each rank's `from` in its share of the root's `to`. Other ranks' `to` may be empty.
    fn gather_into<T: Pod>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        root: usize
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        let mut buffers = Buffers::Send(from.view);
        if group.is_me(root)? {
            check_len("the root's `to`", to.len(), from.len().saturating_mul(group.collective.size()))?;
            buffers = Buffers::Apart { send: from.view, receive: to.view };
        }
        group.add::<T>(Kind::Gather { root }, from.len(), buffers)
    }

    /// Gives each rank its share of the root's `buffer`. On the other ranks `buffer` is just their
    /// one share.
    fn scatter<T: Pod>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>, root: usize) {
        let all = buffer.as_slice_mut();
        if !group.is_me(root)? {
            return group.add::<T>(Kind::Scatter { root }, all.len(), Buffers::Receive(all.view));
        }
        let own = group.own_share(all.as_slice())?;
        group.add::<T>(Kind::Scatter { root }, own.len(), Buffers::InPlace { all: all.view, send: all.view, receive: own.view })
    }

    /// Puts in each rank's `to` its share of the root's `from`. Other ranks' `from` may be empty.
    fn scatter_into<T: Pod>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>,
        root: usize
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        let mut buffers = Buffers::Receive(to.view);
        if group.is_me(root)? {
            check_len("the root's `from`", from.len(), to.len().saturating_mul(group.collective.size()))?;
            buffers = Buffers::Apart { send: from.view, receive: to.view };
        }
        group.add::<T>(Kind::Scatter { root }, to.len(), buffers)
    }

    /// Swaps share `j` of rank `i`'s `buffer` with share `i` of rank `j`'s, through a temporary copy.
    fn all_to_all<T: Pod>(group, buffer: impl AsSliceMut<Element = T, Memory = DeviceMemory>) {
        let mut buffer = buffer.as_slice_mut();
        group.own_share(buffer.as_slice())?;
        let copy = group.stream.empty(buffer.len())?;
        group.all_to_all_into(&copy, &mut buffer)?;
        group.copies.push((buffer.view.share(), copy.view().share()));
        Ok(())
    }

    /// Puts share `j` of rank `i`'s `from` in share `i` of rank `j`'s `to`.
    fn all_to_all_into<T: Pod>(
        group,
        from: impl AsSlice<Element = T, Memory = DeviceMemory>,
        to: impl AsSliceMut<Element = T, Memory = DeviceMemory>
    ) {
        let (from, to) = (from.as_slice(), to.as_slice_mut());
        check_len("`to`", to.len(), from.len())?;
        let count = group.own_share(from)?.len();
        group.add::<T>(Kind::AllToAll, count, Buffers::Apart { send: from.view, receive: to.view })
    }

    /// Sends `from` to `peer`, whose receives from this rank match in order. The stream waits for
    /// the receive, so two ranks that exchange data put both calls in a group. So does a rank
    /// that sends to itself.
    fn send<T: Pod>(group, from: impl AsSlice<Element = T, Memory = DeviceMemory>, peer: usize) {
        group.is_me(peer)?;
        let from = from.as_slice();
        group.add::<T>(Kind::Send { peer }, from.len(), Buffers::Send(from.view))
    }

    /// Receives into `to` the next send of `peer`, which has the same length.
    fn receive<T: Pod>(group, to: impl AsSliceMut<Element = T, Memory = DeviceMemory>, peer: usize) {
        group.is_me(peer)?;
        let to = to.as_slice_mut();
        group.add::<T>(Kind::Receive { peer }, to.len(), Buffers::Receive(to.view))
    }

    /// Makes the stream wait until every rank's stream has got here. For the host to wait too, `sync`.
    fn barrier(group) {
        let byte = group.stream.zeros::<u8>(1)?;
        group.adopt(byte.view());
        group.add_shape(Shape { kind: Kind::AllReduce { reduce: Reduce::Max }, element: None, count: 1 }, in_place(byte.view()))
    }
}
