//! The checks on a communicator's options, and their words in errors.

use crate::error::error;
use crate::{CommunicatorOptions, Error, Result};

/// The longest name of a network.
const NETWORK_BYTES: usize = 256;

impl CommunicatorOptions {
    /// What all ranks must choose alike, in words. NCCL does not compare it, and may hang.
    pub(crate) fn terms(&self) -> String {
        let network = self.network.as_ref();
        let network = network.map_or("any network".into(), |name| format!("the network {name:?}"));
        match (self.min_channels, self.max_channels) {
            (None, None) => format!("{network} and any number of channels"),
            (Some(least), None) => format!("{network} and at least {least} channels"),
            (None, Some(most)) => format!("{network} and at most {most} channels"),
            (Some(least), Some(most)) => format!("{network} and {least} to {most} channels"),
        }
    }

    /// Adds to a failure to connect the network that was asked for, which NCCL's own words leave out.
    pub(crate) fn explain(&self, cause: Error) -> Error {
        match &self.network {
            Some(name) => Error::caused_by(
                cause.kind(),
                format_args!("cannot connect over the network {name:?}"),
                cause,
            ),
            None => cause,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (least, most) = (
            self.min_channels.unwrap_or(1),
            self.max_channels.unwrap_or(u32::MAX),
        );
        if least == 0 || least > most {
            return Err(error!(
                InvalidArgument,
                "a communicator cannot have at least {least} and at most {most} channels; it needs one or more"
            ));
        }
        if let Some(name) = &self.network
            && !(1..=NETWORK_BYTES).contains(&name.len())
        {
            return Err(error!(
                InvalidArgument,
                "a network's name has 1 to {NETWORK_BYTES} bytes, and this one has {}",
                name.len()
            ));
        }
        if self.timeout.is_zero() {
            return Err(error!(
                InvalidArgument,
                "a communicator's timeout must be above zero"
            ));
        }
        Ok(())
    }
}
