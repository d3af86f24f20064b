//! What each collective operation does with its ranks' bytes.

use std::ops::Range;

use gpu_core::Result;
use gpu_core::backend::CollectiveKind::{self, *};

use super::contents::{Run, shifted};
use super::reduce::reduce;
use super::{Part, breach};

/// Calls that belong together: one for each rank in order, or a send and its receive.
pub(super) struct Exchange {
    pub parts: Vec<Part>,
    kind: CollectiveKind,
    /// The bytes of one share.
    share: usize,
}

/// Bytes on their way, with the gaps in them.
#[derive(Default)]
struct Parcel {
    bytes: Vec<u8>,
    gaps: Vec<Run>,
}

impl Parcel {
    fn append(&mut self, other: &Parcel, part: Range<usize>) {
        let by = self.bytes.len().wrapping_sub(part.start);
        self.gaps
            .extend(other.gaps_in(part.clone()).map(|run| shifted(run, by)));
        self.bytes.extend_from_slice(&other.bytes[part]);
    }

    fn gaps_in(&self, part: Range<usize>) -> impl Iterator<Item = Run> {
        let clipped = self
            .gaps
            .iter()
            .map(move |(range, gap)| (range.start.max(part.start)..range.end.min(part.end), gap));
        clipped
            .filter(|(range, _)| !range.is_empty())
            .map(|(range, gap)| (range, gap.clone()))
    }
}

impl Exchange {
    /// Checks that `parts` agree, and that each has the device memory that its role needs.
    pub fn new(parts: Vec<Part>) -> Result<Self> {
        let (first, n) = (&parts[0], parts.len());
        let (kind, share) = (first.kind, first.count.saturating_mul(first.number.size()));
        for part in &parts {
            let at_root = |root: usize, shares: usize| if part.rank == root { shares } else { 0 };
            let (sends, receives) = match part.kind {
                AllReduce { .. } => (1, 1),
                Reduce { root, .. } if root < n => (1, at_root(root, 1)),
                Broadcast { root } if root < n => (at_root(root, 1), 1),
                AllGather => (1, n),
                ReduceScatter { .. } => (n, 1),
                Gather { root } if root < n => (1, at_root(root, n)),
                Scatter { root } if root < n => (at_root(root, n), 1),
                AllToAll => (n, n),
                Send { .. } => (1, 0),
                Receive { .. } => (0, 1),
                other => {
                    return Err(error!(
                        Unsupported,
                        "the simulator cannot do {other:?} among {n} ranks"
                    ));
                }
            };
            let agrees = (part.kind == kind || matches!(kind, Send { .. }))
                && (part.number, part.count) == (first.number, first.count);
            let device = Some(part.communicator.devices[part.rank]);
            let fits = [(&part.send, sends), (&part.receive, receives)]
                .into_iter()
                .all(|(place, shares)| match place {
                    Some(place) => {
                        shares > 0
                            && Some(place.len()) == share.checked_mul(shares)
                            && place.storage.device == device
                    }
                    None => shares == 0,
                });
            if !agrees || !fits || share == 0 {
                let flaw = if agrees {
                    "has the wrong regions"
                } else {
                    "differs from the other ranks' call"
                };
                return Err(breach(format_args!(
                    "{:?} of {} {} on rank {} {flaw}",
                    part.kind, part.count, part.number, part.rank
                )));
            }
        }
        Ok(Self { parts, kind, share })
    }

    /// What crosses the busiest link of a ring.
    pub fn bytes_over_a_link(&self) -> f64 {
        let (share, n) = (self.share as f64, self.parts.len() as f64);
        match self.kind {
            AllReduce { .. } => 2.0 * share * (n - 1.0) / n,
            AllGather | ReduceScatter { .. } | Gather { .. } | Scatter { .. } | AllToAll => {
                share * (n - 1.0)
            }
            _ => share * (n - 1.0).min(1.0),
        }
    }

    /// # Safety
    ///
    /// Nothing else touches the parts' places until this returns.
    pub unsafe fn run(&self) {
        // Everything is read before anything is written, which makes calls in place safe.
        let sent = self.parts.iter().filter_map(|part| {
            let place = part.send.as_ref()?;
            // SAFETY: the caller keeps others off, and nothing is written until the copy is made.
            let bytes = unsafe { place.bytes() }.to_vec();
            Some(Parcel {
                bytes,
                gaps: place.gaps(),
            })
        });
        let mut sent: Vec<_> = sent.collect();
        let share_of = |rank: usize| rank * self.share..(rank + 1) * self.share;
        let joined = |parcels: &[Parcel], part: Range<usize>| {
            let mut all = Parcel::default();
            parcels
                .iter()
                .for_each(|parcel| all.append(parcel, part.clone()));
            all
        };
        let common = match self.kind {
            AllReduce { reduce: how }
            | Reduce { reduce: how, .. }
            | ReduceScatter { reduce: how } => {
                let inputs: Vec<_> = sent.iter().map(|parcel| &parcel.bytes[..]).collect();
                let bytes = reduce(how, self.parts[0].number, &inputs);
                Parcel {
                    bytes,
                    gaps: sent
                        .iter_mut()
                        .flat_map(|parcel| parcel.gaps.drain(..))
                        .collect(),
                }
            }
            AllGather | Gather { .. } => joined(&sent, share_of(0)),
            AllToAll => Parcel::default(),
            _ => sent.pop().unwrap_or_default(),
        };
        for part in &self.parts {
            let Some(place) = &part.receive else { continue };
            let own = match self.kind {
                AllToAll => Some(joined(&sent, share_of(part.rank))),
                ReduceScatter { .. } | Scatter { .. } => {
                    Some(joined(std::slice::from_ref(&common), share_of(part.rank)))
                }
                _ => None,
            };
            let parcel = own.as_ref().unwrap_or(&common);
            // SAFETY: the caller keeps others off, and the parcel is a copy.
            unsafe { place.bytes_mut() }.copy_from_slice(&parcel.bytes);
            place.set_gaps(
                parcel
                    .gaps
                    .iter()
                    .map(|(range, gap)| (range.clone(), gap.clone().moved_at(part.source))),
            );
        }
    }
}
