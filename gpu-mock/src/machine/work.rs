//! Copies, fills and launches that own what they use.

use gpu_core::backend::Access;
use gpu_core::{Capability, Result};
use gpu_wgsl::interpreter::Dice;

use super::{KernelRun, Place, breach};
use crate::report::Source;
use crate::{Builder, Link, OperationKind};

pub(crate) enum Work {
    Copy { from: Place, to: Place },
    Write { data: Box<[u8]>, to: Place },
    Fill { pattern: Box<[u8]>, to: Place },
    Launch(KernelRun),
    External(Vec<(Place, Access)>),
}

impl Work {
    pub(super) fn places(&self) -> impl Iterator<Item = (&Place, Access)> {
        let (from, to, run, uses) = match self {
            Self::Copy { from, to } => (Some(from), Some(to), None, &[][..]),
            Self::Write { to, .. } | Self::Fill { to, .. } => (None, Some(to), None, &[][..]),
            Self::Launch(run) => (None, None, Some(run), &[][..]),
            Self::External(uses) => (None, None, None, &uses[..]),
        };
        let (from, to) = (
            from.map(|from| (from, Access::Read)),
            to.map(|to| (to, Access::Write)),
        );
        let buffers = run.into_iter().flat_map(KernelRun::buffers);
        from.into_iter()
            .chain(to)
            .chain(buffers)
            .chain(uses.iter().map(|(place, access)| (place, *access)))
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Copy { to, .. } | Self::Write { to, .. } | Self::Fill { to, .. } => to.size(),
            Self::Launch(run) => run.buffers().map(|(place, _)| place.len()).sum(),
            Self::External(_) => 0,
        }
    }

    pub(super) fn link(&self) -> Link {
        match self {
            Self::Copy { from, to } => match (from.storage.device, to.storage.device) {
                (None, _) => Link::Upload,
                (_, None) => Link::Download,
                (from, to) if from == to => Link::Local,
                _ => Link::Peer,
            },
            Self::Write { .. } => Link::Upload,
            Self::Fill { .. } | Self::Launch(_) | Self::External(_) => Link::Local,
        }
    }

    pub(super) fn kind(&self) -> OperationKind {
        match self {
            Self::Copy { .. } | Self::Write { .. } => OperationKind::Copy(self.link()),
            Self::Fill { .. } => OperationKind::Fill,
            Self::External(_) => OperationKind::External,
            Self::Launch(run) => OperationKind::Kernel(run.code.name.clone()),
        }
    }

    /// Checks what the core promises of every operation on a stream of `device`.
    pub(super) fn validate(&self, device: usize, settings: &Builder) -> Result<()> {
        let local = |place: &Place| place.storage.device == Some(device);
        let maps = settings.capabilities.contains(&Capability::MappedMemory);
        let bindable = |place: &Place| local(place) || (maps && place.storage.device.is_none());
        let (reachable, shapely) = match self {
            Self::External(uses) => (uses.iter().all(|(place, _)| bindable(place)), true),
            Self::Copy { from, to } => {
                let allowed = [from, to]
                    .iter()
                    .filter_map(|place| place.storage.device)
                    .all(|owner| settings.reaches(device, owner));
                (
                    allowed && (local(from) || local(to)),
                    from.size() == to.size() && to.len() > 0,
                )
            }
            Self::Write { data, to } => (local(to), data.len() == to.len() && to.len() > 0),
            Self::Fill { pattern, to } => {
                let fits = [to.range().start, to.len()]
                    .iter()
                    .all(|bytes| bytes.is_multiple_of(pattern.len()));
                (
                    local(to),
                    matches!(pattern.len(), 1 | 2 | 4) && fits && to.len() > 0,
                )
            }
            Self::Launch(run) => (
                run.buffers().all(|(place, _)| bindable(place)),
                run.fits_its_kernel(),
            ),
        };
        let overlapping = self.places().enumerate().any(|(at, (place, access))| {
            let mut earlier = self.places().take(at);
            earlier
                .any(|(other, its)| [access, its].contains(&Access::Write) && place.overlaps(other))
        });
        let flaw = match (reachable, shapely, overlapping) {
            (false, ..) => "uses memory that its device cannot reach",
            (_, false, _) => "is empty, or its sizes do not match",
            (.., true) => "writes bytes that it also uses as another region",
            _ => return Ok(()),
        };
        Err(breach(format_args!(
            "a {} on device {device} {flaw}",
            self.kind()
        )))
    }

    /// # Safety
    ///
    /// The work has passed [`validate`](Self::validate), and nothing else conflicts with its accesses
    /// until this returns.
    pub(super) unsafe fn run(
        &self,
        settings: &Builder,
        dice: &mut Dice,
        stream: &str,
        source: Source,
    ) -> Result<()> {
        match self {
            Self::Copy { from, to } => {
                for (from, to) in from.split().zip(to.split()) {
                    if !(from.storage.is_blank() && to.storage.is_blank()) {
                        // SAFETY: the places do not overlap, and the caller keeps others off them.
                        unsafe { to.bytes_mut().copy_from_slice(from.bytes()) };
                    }
                    let gaps = from.gaps().into_iter();
                    to.set_gaps(gaps.map(|(range, gap)| (range, gap.moved_at(source))));
                }
            }
            Self::Write { data, to } => {
                // SAFETY: the caller keeps others off the place.
                unsafe { to.bytes_mut() }.copy_from_slice(data);
                to.set_gaps([]);
            }
            Self::Fill { pattern, to } => {
                if !(to.storage.is_blank() && pattern.iter().all(|&byte| byte == 0)) {
                    // SAFETY: the caller keeps others off the place.
                    repeat(pattern, unsafe { to.bytes_mut() });
                }
                to.set_gaps([]);
            }
            Self::External(uses) => {
                let written = uses.iter().filter(|(_, access)| *access != Access::Read);
                written.for_each(|(place, _)| place.leave_to_foreign_code(source));
            }
            // SAFETY: what a validated launch writes overlaps none of its other buffers.
            Self::Launch(run) => return unsafe { run.run(settings, dice, stream, source) },
        }
        Ok(())
    }
}

/// Fills `to` with `pattern` by whole copies, which are fast in unoptimised builds too.
pub(super) fn repeat(pattern: &[u8], to: &mut [u8]) {
    // The source of each copy should stay in the cache.
    const BLOCK: usize = 32 << 10;
    let mut filled = pattern.len().min(to.len());
    to[..filled].copy_from_slice(&pattern[..filled]);
    let mut block = filled;
    while filled < to.len() {
        let len = block.min(to.len() - filled);
        to.copy_within(..len, filled);
        filled += len;
        if block < BLOCK {
            block = filled;
        }
    }
}
