//! The error of a call that takes a value and gives it back when it fails.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use crate::Error;

/// An [`Error`], with the value that the call would have consumed. `?` turns it into the error alone.
///
/// ```
/// # let stream = gpu_mock::Mock::builder().build().device(0)?.stream("main")?;
/// let refused = stream.upload(&[1u8, 2, 3])?.into_cast::<u32>().unwrap_err();
/// assert_eq!(stream.download(&refused.into_inner())?.wait()?, [1, 2, 3]);
/// # Ok::<(), gpu_core::Error>(())
/// ```
pub struct Refused<T> {
    error: Error,
    /// The mutex makes this `Sync`, as boxed errors must be, whatever the value is.
    value: Box<Mutex<T>>,
}

impl<T> Refused<T> {
    #[cold]
    pub(crate) fn new(error: Error, value: T) -> Self {
        let value = Box::new(Mutex::new(value));
        Self { error, value }
    }

    /// Pairs `value` with what `check` makes of it, or gives it back with the error.
    #[inline]
    pub(crate) fn unless<R>(
        mut value: T,
        check: impl FnOnce(&mut T) -> Result<R, Error>,
    ) -> Result<(T, R), Self> {
        match check(&mut value) {
            Ok(outcome) => Ok((value, outcome)),
            Err(error) => Err(Self::new(error, value)),
        }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value, as it was before the call.
    pub fn into_inner(self) -> T {
        (self.value.into_inner()).unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
