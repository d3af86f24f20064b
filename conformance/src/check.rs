//! How a case says that it cannot go on.

use std::fmt::{Debug, Display};
use std::panic::Location;

use gpu_core::{Error, ErrorKind, Refused, Result};

pub(crate) type Check<T = ()> = Result<T, Stop>;

#[derive(Debug)]
pub(crate) enum Stop {
    Failed(String),
    /// The device does not claim what the case needs. No error of a backend ever turns into this,
    /// so a claimed capability that is refused fails.
    Unsupported(String),
}

impl Stop {
    #[track_caller]
    pub fn failed(why: impl Display) -> Self {
        Self::Failed(format!("{why}\n  at {}", Location::caller()))
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::failed(format_args!("{error:?}"))
    }
}

impl<T> From<Refused<T>> for Stop {
    #[track_caller]
    fn from(refused: Refused<T>) -> Self {
        Error::from(refused).into()
    }
}

macro_rules! ensure {
    ($holds:expr, $($why:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::check::Stop::failed(format_args!($($why)+)));
        }
    };
}

#[track_caller]
pub(crate) fn equal<T: PartialEq + Debug>(found: T, expected: T) -> Check {
    ensure!(found == expected, "expected {expected:?}, found {found:?}");
    Ok(())
}

/// Compares slices, and shows only the place where they start to differ.
#[track_caller]
pub(crate) fn same<T: PartialEq + Debug>(found: &[T], expected: &[T]) -> Check {
    if found == expected {
        return Ok(());
    }
    let at = found
        .iter()
        .zip(expected)
        .take_while(|(a, b)| a == b)
        .count();
    let window = |all: &[T]| format!("{:?} of {}", &all[at..all.len().min(at + 8)], all.len());
    Err(Stop::failed(format_args!(
        "from element {at}: expected {}, found {}",
        window(expected),
        window(found)
    )))
}

/// The error of a call that must fail with `kind`, and whose text must have all of `words`.
#[track_caller]
pub(crate) fn refused<T>(
    outcome: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    words: &[&str],
) -> Check<Error> {
    let Err(error) = outcome.map_err(Into::<Error>::into) else {
        return Err(Stop::failed(format_args!(
            "expected {kind:?}, but the call succeeded"
        )));
    };
    ensure!(error.kind() == kind, "expected {kind:?}, found {error:?}");
    for word in words {
        ensure!(
            error.to_string().contains(word),
            "the error does not say {word:?}: {error}"
        );
    }
    Ok(error)
}

/// Bytes with no short period, so that a shifted or repeated copy shows.
pub(crate) fn noise(len: usize, salt: u8) -> Vec<u8> {
    const PERIOD: usize = 8191;
    let byte = |at: usize| ((at as u32 + 1).wrapping_mul(0x9e37_79b1) >> 23) as u8 ^ salt;
    let period: Vec<_> = (0..len.min(PERIOD)).map(byte).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}
