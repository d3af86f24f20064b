//! What lies between two devices, and which way a copy between them takes.

use std::fmt;
use std::str::FromStr;

use crate::backend::{Capability, setting};
use crate::error::error;
use crate::{Device, Error, PeerPath, Result};

/// How far a copy between devices may go direct. Any other copy goes through the host, as does one
/// between devices that have no peer access.
///
/// It parses, in any letter case, from `never`, `any` or a [`PeerPath`]'s short name, and from NCCL's
/// `LOC`, which is `never`. `GPULANE_PEER_LEVEL` sets it for all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerLevel {
    /// No copy goes direct. This helps where a driver claims peer access that does not work.
    Never,
    /// Copies go direct over this path and nearer ones, but not over one that is unknown.
    UpTo(PeerPath),
    /// Copies go direct wherever there is peer access.
    #[default]
    Any,
}

impl PeerLevel {
    fn all() -> impl Iterator<Item = Self> {
        let bounded = PeerPath::ALL.iter().copied().map(Self::UpTo);
        [Self::Never].into_iter().chain(bounded).chain([Self::Any])
    }

    pub(crate) fn from_settings() -> Result<Self> {
        const NAME: &str = "GPULANE_PEER_LEVEL";
        let mistyped = |cause: Error| Error::caused_by(cause.kind(), NAME, cause);
        setting(NAME).map_or(Ok(Self::default()), |text| text.parse().map_err(mistyped))
    }
}

impl fmt::Display for PeerLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Never => f.pad("never"),
            Self::UpTo(path) => path.fmt(f),
            Self::Any => f.pad("any"),
        }
    }
}

impl FromStr for PeerLevel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is = |name: &str| name.eq_ignore_ascii_case(text.trim());
        Self::all()
            .find(|level| is(&level.to_string()))
            .or(is("LOC").then_some(Self::Never))
            .ok_or_else(|| {
                let names: Vec<_> = Self::all().map(|level| level.to_string()).collect();
                error!(
                    InvalidArgument,
                    "{text:?} is no peer level; use one of: {}",
                    names.join(", ")
                )
            })
    }
}

/// The way from one device to another. See [`Device::route_to`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Route {
    /// What lies between them, if that is known.
    pub path: Option<PeerPath>,
    /// Whether the first device can reach the other's memory.
    pub peer_access: bool,
    /// Whether a copy on a stream of the first goes direct, and not through the host.
    pub direct: bool,
}

impl Device {
    /// The way to `peer`, under this handle's [`PeerLevel`]. From a device to itself it is direct, and
    /// has no path.
    ///
    /// ```
    /// # use gpu_core::{Device, PeerLevel, PeerPath};
    /// # fn show(first: &Device, second: &Device) -> gpu_core::Result<()> {
    /// let cautious = first.with_peer_level(PeerLevel::UpTo(PeerPath::PcieSwitches));
    /// let route = cautious.route_to(second)?;
    /// if route.path == Some(PeerPath::AcrossSockets) {
    ///     assert!(!route.direct);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `WrongDevice` if `peer` is of another backend.
    pub fn route_to(&self, peer: &Device) -> Result<Route> {
        self.check_family(peer, "the other end of the route")?;
        Ok(Route {
            path: (self != peer).then(|| self.path_to(peer)).flatten(),
            peer_access: self == peer || self.has_access_to(peer),
            direct: self.copies_directly(peer),
        })
    }

    /// How far the copies of this handle's streams go direct.
    pub fn peer_level(&self) -> PeerLevel {
        self.peer_level
    }

    /// A handle to the same device, whose new streams copy under `level`.
    #[must_use]
    pub fn with_peer_level(&self, level: PeerLevel) -> Self {
        let mut device = self.clone();
        device.peer_level = level;
        device
    }

    /// Whether this device's streams may give the backend a copy with one end on `other`, which is of
    /// the same backend.
    pub(crate) fn copies_directly(&self, other: &Device) -> bool {
        self == other
            || match self.peer_level {
                PeerLevel::Never => false,
                PeerLevel::UpTo(furthest) => {
                    self.has_access_to(other)
                        && self.path_to(other).is_some_and(|path| path <= furthest)
                }
                PeerLevel::Any => self.has_access_to(other),
            }
    }

    fn has_access_to(&self, peer: &Device) -> bool {
        let topology = self.platform().backend.topology();
        self.supports(Capability::PeerCopies)
            && topology.is_none_or(|topology| topology.peer_access(self.index, peer.index))
    }

    fn path_to(&self, peer: &Device) -> Option<PeerPath> {
        self.platform()
            .backend
            .topology()?
            .path(self.index, peer.index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_parses_from_its_name_and_a_mistyped_one_lists_them() {
        for level in PeerLevel::all() {
            let text = format!(" {level} ").to_lowercase();
            assert_eq!(text.parse::<PeerLevel>().unwrap(), level);
        }
        assert_eq!("loc".parse::<PeerLevel>().unwrap(), PeerLevel::Never);
        assert_eq!(
            "2".parse::<PeerLevel>().unwrap_err().to_string(),
            "\"2\" is no peer level; use one of: never, NVL, PIX, PXB, PHB, NODE, SYS, any"
        );
    }
}
