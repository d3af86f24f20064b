//! Errors, which `gpu-core` turns into its own.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each kind is the one of the same name in `gpulane::ErrorKind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// A bad address, token or variable.
    InvalidArgument,
    /// A port or a folder cannot be used.
    Unavailable,
    /// The ranks disagree.
    Mismatch,
    /// A rank did not come in time.
    Timeout,
    /// A rank has died.
    PeerLost,
    /// Anything else.
    Other,
}

/// An error, which can also be sent to another process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
    /// What happened, and what to do.
    pub message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::Other, error)
    }
}

/// `Error::new` with a kind's bare name and a format string.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($text)+))
    };
}
pub(crate) use error;
