//! A rank's calls in one round, with its memory for them.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::agree::signature::{Shape, Signature};
use crate::backend::{self, CollectiveCall, Origin, OwnedRegion};
use crate::sched::contain;
use crate::{NumberType, Result};

#[derive(Clone)]
pub(crate) struct Call {
    pub shape: Shape,
    pub send: Option<OwnedRegion>,
    pub receive: Option<OwnedRegion>,
}

impl Call {
    /// The call for the backend, unless it has no elements.
    #[inline]
    fn raw(&self) -> Option<CollectiveCall<'_>> {
        let (number, count) = match self.shape.reduction() {
            Some((_, number)) => (number, self.shape.count),
            None => (NumberType::U8, self.shape.share_bytes()),
        };
        let (send, receive) = (
            self.send.as_ref().map(OwnedRegion::borrow),
            self.receive.as_ref().map(OwnedRegion::borrow),
        );
        (count > 0).then(|| CollectiveCall::new(self.shape.kind, number, count, send, receive))
    }
}

/// All that one rank does in one round.
#[derive(Clone)]
pub(crate) struct Plan {
    pub calls: SmallVec<[Call; 1]>,
    pub tag: Option<Arc<str>>,
    pub origin: Origin,
}

impl Plan {
    /// The signature of those of its calls that have these shapes.
    #[inline]
    pub fn signature(&self, shapes: impl Into<SmallVec<[Shape; 1]>>) -> Signature {
        Signature {
            shapes: shapes.into(),
            tag: self.tag.clone(),
            file: self.origin.location.file().into(),
            line: self.origin.location.line(),
        }
    }

    #[inline]
    pub fn whole_signature(&self) -> Signature {
        match &self.calls[..] {
            [call] => self.signature([call.shape]),
            _ => self.signature(self.shapes().collect::<Vec<_>>()),
        }
    }

    /// Gives the backend the calls that have elements, inside its group.
    ///
    /// # Safety
    ///
    /// As for [`backend::Collective::submit`]. Each call's regions were checked against its shape.
    #[inline]
    pub unsafe fn submit(
        &self,
        rank: &dyn backend::Collective,
        stream: &dyn backend::Stream,
    ) -> Result<()> {
        for call in &self.calls {
            if let Some(call) = call.raw() {
                // SAFETY: the caller's promise is the same.
                contain(|| unsafe { rank.submit(stream, &call, &self.origin) })?;
            }
        }
        Ok(())
    }

    /// The bytes that the rank sends or receives, whichever are more in each call.
    pub fn bytes(&self) -> usize {
        let len = |region: &Option<OwnedRegion>| region.as_ref().map_or(0, |it| it.borrow().len);
        let larger = |call: &Call| len(&call.send).max(len(&call.receive));
        self.calls.iter().map(larger).sum()
    }

    pub fn shapes(&self) -> impl Iterator<Item = Shape> + '_ {
        self.calls.iter().map(|call| call.shape)
    }
}
