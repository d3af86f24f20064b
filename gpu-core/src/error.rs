//! The one error type of every gpulane call.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

/// The result of a gpulane call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that reacts to it. The [`Error`]'s text is for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A library, symbol or device is missing.
    Unavailable,
    /// The device cannot do this, or it lies past one of its limits.
    Unsupported,
    /// A bad range, length, type or setting.
    InvalidArgument,
    /// A buffer, event or stream belongs to another device or backend.
    WrongDevice,
    /// The device, or the pool's limit, has no room. The device stays usable.
    OutOfMemory,
    /// A kernel did not compile or load.
    Compile,
    /// Nothing orders two conflicting accesses, under [`Waits::Explicit`](crate::Waits::Explicit).
    Race,
    /// Memory that was never written was read.
    Uninitialized,
    /// A kernel faulted. The device is lost.
    KernelFault,
    /// The ranks of a collective disagree on the call.
    Mismatch,
    /// The wait could never end.
    Deadlock,
    /// A deadline passed.
    Timeout,
    /// Another rank died or left.
    PeerLost,
    /// The device failed earlier. [`source`](StdError::source) is the first failure.
    DeviceLost,
    /// The call breaks the rules of graph capture.
    Capture,
    /// Anything else, such as an error of the user's own code.
    Other,
}

/// An error that says what happened, where, and what to do.
///
/// `Debug` prints the kind and then the text of `Display`, so `unwrap` and `main` show a readable
/// report. That text is whole: it includes the text of the [`source`](StdError::source), which is
/// there for code that downcasts it.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Report>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Report {
    kind: ErrorKind,
    message: String,
    source: Option<Box<dyn StdError + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Report {
            kind,
            message: message.to_string(),
            source: None,
        }))
    }

    /// An error of the given kind that `cause` led to. The text ends with the cause's.
    #[cold]
    pub fn caused_by(
        kind: ErrorKind,
        message: impl fmt::Display,
        cause: impl Into<Box<dyn StdError + Send + Sync>>,
    ) -> Self {
        let cause = cause.into();
        Self(Arc::new(Report {
            kind,
            message: format!("{message}: {cause}"),
            source: Some(cause),
        }))
    }

    /// Wraps an error or a message of your own, with the kind [`ErrorKind::Other`].
    #[cold]
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let error = error.into();
        Self(Arc::new(Report {
            kind: ErrorKind::Other,
            message: error.to_string(),
            source: Some(error),
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The same kind and text, and causes as far as they are gpulane's. It owns none of the user's values.
    pub(crate) fn detached(&self) -> Self {
        let cause = self
            .0
            .source
            .as_ref()
            .and_then(|cause| cause.downcast_ref::<Self>());
        Self(Arc::new(Report {
            kind: self.kind(),
            message: self.0.message.clone(),
            source: cause.map(|cause| cause.detached().into()),
        }))
    }

    /// Whether the device that reported this can run nothing more.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(self.kind(), ErrorKind::KernelFault | ErrorKind::DeviceLost)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::other(error)
    }
}

#[doc(hidden)]
impl From<gpu_net::Error> for Error {
    fn from(error: gpu_net::Error) -> Self {
        let kind = match error.kind {
            gpu_net::ErrorKind::InvalidArgument => ErrorKind::InvalidArgument,
            gpu_net::ErrorKind::Unavailable => ErrorKind::Unavailable,
            gpu_net::ErrorKind::Mismatch => ErrorKind::Mismatch,
            gpu_net::ErrorKind::Timeout => ErrorKind::Timeout,
            gpu_net::ErrorKind::PeerLost => ErrorKind::PeerLost,
            gpu_net::ErrorKind::Other => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// `Error::new` with a kind's bare name and a format string.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format_args!($($text)+))
    };
}
pub(crate) use error;

/// The message of a caught panic.
pub fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned
        .or(payload.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}

/// A byte count that prints as people write it.
#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 30), ("MiB", 20), ("KiB", 10)];
        match units.into_iter().find(|(_, shift)| self.0 >> shift > 0) {
            Some((unit, shift)) => {
                write!(f, "{:.1} {unit}", self.0 as f64 / (1u64 << shift) as f64)
            }
            None => write!(f, "{} bytes", self.0),
        }
    }
}
